"""The lazy tensor and its operations."""

# The class and the operations need each other. Its module defines it and then imports them, so
# that module has to be the first to load.
from tarry.frontend import tensor as tensor
