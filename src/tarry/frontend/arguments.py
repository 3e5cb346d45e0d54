"""Checks on the axes, shapes and dtypes that users pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tarry.core import dtypes, guards
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.options import current
from tarry.core.sizes import Shape, Size
from tarry.frontend import symbolic
from tarry.frontend.record import origins
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor

Number: TypeAlias = "bool | int | float | complex | np.generic"
Operand: TypeAlias = "Tensor | Number | NDArray[Any]"
Axis: TypeAlias = "int | str"
Axes: TypeAlias = "Axis | Sequence[Axis] | None"
ShapeLike: TypeAlias = "int | Sequence[int]"
DeviceLike: TypeAlias = "Device | str | None"

# NumPy's limit, so that every tensor can be read.
MAX_RANK = 64
# Sizes in bytes then fit the signed 64-bit integers that kernels index with.
MAX_ELEMENTS = 1 << 59

# NumPy works out a dtype's name in Python, and slowly.
_KNOWN = {each.numpy: each for each in dtypes.NATIVE if not each.is_narrow_float}


class AxisError(ShapeError, IndexError):
    """An axis is out of range. NumPy's error for this is both of these builtins too."""


def size(value: Any, what: str) -> Size:
    """An integer, which stays symbolic if it is."""
    if type(value) is int:
        return value
    if not isinstance(value, Tensor):
        try:
            return symbolic.size_of(value)
        except TypeError:
            pass
    elif value._shape == () and value.dtype.is_integer:
        return int(value)
    shown = "a tensor with axes or fractions" if isinstance(value, Tensor) else repr(value)
    raise DTypeError(f"{what} must be an integer, not {shown}")


def integer(value: Any, what: str) -> int:
    return guards.pin(size(value, what))


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def extents(value: Any) -> Shape:
    """A shape whose sizes are not yet checked."""
    values = value if is_sequence(value) else (value,)
    check_rank(len(values))
    return tuple([size(each, "a size") for each in values])


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, not {rank}")


def shape(value: Any) -> Shape:
    found = extents(value)
    if not all(guards.at_most(0, each) for each in found):
        raise ShapeError(f"the shape {static(found)} has a negative size")
    check_size(found)
    return found


def check_size(shape: Shape) -> None:
    if math.prod([each or 1 for each in static(shape)]) >= MAX_ELEMENTS:
        raise ShapeError(f"the shape {static(shape)} has too many elements for any memory")


def _named_axis(name: str, x: Tensor, added: int) -> int:
    if added:
        raise DTypeError(f"the place of a new axis is a number, not a name such as {name!r}")
    if name not in x.axis_names:
        known = f"the names are {x.axis_names}" if x._names else "the tensor has no axis_names"
        raise AxisError(f"no axis is named {name!r}: {known}", origins=origins(("the tensor", x)))
    return x.axis_names.index(name)


def axis(value: Any, x: Tensor, added: int = 0) -> int:
    """An axis of `x`, or of a result with `added` more axes, counted from the front."""
    if isinstance(value, str):
        return _named_axis(value, x, added)
    if isinstance(value, bool):
        raise DTypeError(f"an axis must be an integer, not {value}")
    rank = len(x._shape) + added
    found = value if type(value) is int else integer(value, "an axis")
    if not -rank <= found < rank:
        valid = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
        raise AxisError(
            f"axis {found} is out of range for a tensor of shape {static(x._shape)}: {valid}",
            origins=origins(("the tensor", x)),
        )
    return found % rank


def axes(value: Any, x: Tensor, added: int = 0) -> tuple[int, ...]:
    """Distinct axes in the order given. None means all."""
    if value is None:
        return tuple(range(len(x._shape)))
    found = tuple([axis(each, x, added) for each in (value if is_sequence(value) else (value,))])
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {tuple(value)} name one axis twice")
    return found


def memory_order(name: Any, x: Tensor) -> tuple[int, ...]:
    """The axes of `x` from outermost to innermost, in an order that a user names."""
    axes = tuple(range(len(x._shape)))
    if name == "C":
        return axes
    if name == "F":
        return axes[::-1]
    if name == "channels_last":
        return (*axes[:1], *axes[2:], *axes[1:2])
    raise ArgumentError(f"the order must be 'C', 'F' or 'channels_last', not {name!r}")


def dtype(value: Any) -> DType:
    """One of ours, given as itself, as NumPy's, by name, or as `bool`, `int` or `float`."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) and value in _KNOWN:
        return _KNOWN[value]
    if value is float:
        return current().default_float
    if value is complex:
        return current().default_float.complex
    if isinstance(value, str) and value in dtypes.BY_NAME:
        return dtypes.named(value)
    try:
        return dtypes.named("none" if value is None else np.dtype(value).name)
    except (KeyError, TypeError, ValueError):
        known = ", ".join(dtypes.BY_NAME)
        raise DTypeError(f"Tarry has no dtype {value}: its dtypes are {known}") from None


def device(value: DeviceLike) -> Device:
    return current().device if value is None else Device.of(value)
