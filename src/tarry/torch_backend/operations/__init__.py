"""The rules, by family. Importing a module enters its rules in the table."""

from tarry.torch_backend.operations import (
    creation,
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    windows,
)

__all__ = ["creation", "elementwise", "indexing", "layers", "movement", "reductions", "windows"]
