"""ONNX models as compiled functions."""

from __future__ import annotations

import os
from pathlib import Path

import tarry as ty

try:
    from tarry.onnx import backend
    from tarry.onnx.model import Model, model_of
except ModuleNotFoundError as error:
    raise ty.ModelError(
        f"this needs the package {error.name}: install Tarry with its `onnx` extra"
    ) from None

__all__ = ["Model", "backend", "load"]


def load(path: str | os.PathLike[str], device: ty.Device | str | None = None) -> Model:
    """Read an ONNX file and compile it for `device`, for every size that its inputs may have.

    The model takes tensors or arrays by name, or one dict of them, and returns a dict of tensors.

    >>> import tarry.onnx
    >>> tarry.onnx.load("nowhere.onnx")  # doctest: +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    FileError: cannot read nowhere.onnx: no such file or directory
    """
    if not isinstance(path, (str, os.PathLike)):
        raise ty.DTypeError(
            f"load takes a file's path, not {type(path).__name__}. For a model in memory, use "
            "tarry.onnx.backend.prepare"
        )
    return model_of(Path(path), device)
