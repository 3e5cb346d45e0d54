"""Checks that the layers share, so that a mistake is reported in the layer's own terms."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import tarry as ty


def size(layer: object, name: str, value: int, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ty.ArgumentError(
            f"{type(layer).__name__}'s {name} must be an integer, at least {least}, not {value!r}"
        )
    return int(value)


def trailing_shape(layer: object, x: ty.Tensor, expected: tuple[int, ...]) -> None:
    if x.shape[-len(expected) :] != expected:
        raise misshapen(layer, x, f"(..., {', '.join(map(str, expected))})")


def widened(operation: str, x: ty.Tensor) -> ty.Tensor:
    """`x` in at least float32: sums of squares and exponentials overflow 16 bits."""
    if not ty.isdtype(x.dtype, "real floating"):
        raise ty.DTypeError(f"{operation} takes floating-point input, not {x.dtype}")
    return x if x.dtype in (ty.float32, ty.float64) else x.astype(ty.float32)


def per_axis(layer: object, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """An option that is one integer, or one for each spatial axis."""
    listed = value if isinstance(value, tuple | list) else [value] * rank
    if len(listed) != rank:
        raise ty.ArgumentError(
            f"{type(layer).__name__}'s {name} is one number or {rank} of them, not {value!r}"
        )
    return tuple(size(layer, name, each, least) for each in listed)


def integer(owner: str, name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ty.ArgumentError(f"{owner}'s {name} must be an integer, not {value!r}")
    return int(value)


def fraction(owner: str, name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= value <= 1:
        raise ty.ArgumentError(f"{owner}'s {name} must be from 0 to 1, not {value!r}")
    return value


def epsilon(layer: object, value: float) -> float:
    if not isinstance(value, numbers.Real) or not value >= 0:
        raise ty.ArgumentError(
            f"{type(layer).__name__}'s eps must be a number, at least 0, not {value!r}"
        )
    return value


def on_batch(
    layer: object,
    x: ty.Tensor,
    rank: int,
    channels: int | None,
    function: Callable[[ty.Tensor], ty.Tensor],
) -> ty.Tensor:
    """`function` of an input with `rank` spatial axes, which may come without a batch axis."""
    x = ty.asarray(x)
    if x.ndim - rank not in (1, 2) or (channels is not None and x.shape[-rank - 1] != channels):
        raise misshapen(layer, x, layout(rank, channels))
    return function(x) if x.ndim == rank + 2 else function(x[None])[0]


def layout(rank: int, channels: int | None) -> str:
    space = ("", ", length", ", height, width", ", depth, height, width")[rank]
    return f"(batch, {'channels' if channels is None else channels}{space})"


def misshapen(layer: object, x: ty.Tensor, expected: str) -> ty.ShapeError:
    return ty.ShapeError(
        f"this {type(layer).__name__} takes an input of shape {expected}, not {x.shape}"
    )


def from_the_start(ids: ty.Tensor, count: int) -> ty.Tensor:
    """Indices in which a negative one, such as a label of -100, is a mistake.

    It is moved out of range, where indexing reports it, or it would count from the end.
    """
    if not ty.isdtype(ids.dtype, "signed integer"):
        return ids
    ids = ids.astype(ty.int64, copy=False)
    return ty.where(ids < 0, ids - count, ids)
