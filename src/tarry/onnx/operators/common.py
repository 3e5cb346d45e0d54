"""What several families of converters share.

A size may be symbolic, and comparing one leaves a condition that every call has to meet. So
converters choose with arithmetic, `min` and `max` where they can, and compare only to require.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tarry as ty
from tarry import Tensor
from tarry.onnx.values import is_symbolic


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ty.ShapeError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def axes_of(axes: Sequence[int] | None, rank: int) -> list[int]:
    """Distinct axes counted from the front. None is all of them."""
    found = [axis_of(axis, rank) for axis in (range(rank) if axes is None else axes)]
    if len(set(found)) != len(found):
        raise ty.ArgumentError(f"the axes {axes} name one axis twice")
    return found


def require_count(name: str, numbers: Sequence[Any], count: int) -> None:
    if len(numbers) != count:
        raise ty.ShapeError(f"{name} needs {count} numbers, and has {len(numbers)}")


def require_rank(name: str, x: Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ty.ShapeError(f"{name} needs {wanted} axes, and has shape {x.shape}")


def is_always(size: Any, value: int) -> bool:
    """Whether a size is `value` in every call. Asking leaves no condition."""
    return not is_symbolic(size) and bool(size == value)


def is_float(x: Tensor) -> bool:
    return ty.isdtype(x.dtype, "real floating")


def converted(x: Tensor, dtype: ty.DType) -> Tensor:
    return x.astype(dtype, copy=False)


def widened(x: Tensor) -> Tensor:
    """A narrow float as float32, so that a formula of several steps is rounded only once."""
    return converted(x, ty.float32) if is_float(x) and x.dtype != ty.float64 else x


def extremes(dtype: ty.DType) -> tuple[Any, Any]:
    """The least and the greatest value of a dtype."""
    if dtype == ty.bool:
        return False, True
    if ty.isdtype(dtype, "integral"):
        return ty.iinfo(dtype).min, ty.iinfo(dtype).max
    return -ty.inf, ty.inf


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, with unit axes that make it run along one of `rank` axes."""
    return ty.reshape(vector, [vector.size if each == axis else 1 for each in range(rank)])


def positions(extent: int, axis: int, rank: int) -> Tensor:
    return along(ty.arange(extent), axis, rank)


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]
