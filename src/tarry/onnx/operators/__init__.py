"""The converters. Importing a module enters its operators in the table."""

from tarry.onnx.operators import constants, control, sequences  # noqa: F401
