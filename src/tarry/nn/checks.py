"""Checks that the layers share, so that a mistake is reported in the layer's own terms."""

from __future__ import annotations

import numbers

import tarry as ty


def size(layer: object, name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise ty.ArgumentError(
            f"{type(layer).__name__}'s {name} must be an integer, at least 0, not {value!r}"
        )
    return int(value)


def trailing_shape(layer: object, x: ty.Tensor, expected: tuple[int, ...]) -> None:
    if x.shape[-len(expected) :] != expected:
        raise ty.ShapeError(
            f"this {type(layer).__name__} takes an input of shape "
            f"(..., {', '.join(map(str, expected))}), not {x.shape}"
        )


def widened(operation: str, x: ty.Tensor) -> ty.Tensor:
    """`x` in at least float32: sums of squares and exponentials overflow 16 bits."""
    if not ty.isdtype(x.dtype, "real floating"):
        raise ty.DTypeError(f"{operation} takes floating-point input, not {x.dtype}")
    return x if x.dtype in (ty.float32, ty.float64) else x.astype(ty.float32)
