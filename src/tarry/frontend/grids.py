"""Identity matrices, evenly spaced points, and grids of coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from tarry.core.dtypes import DType, complex128, float64, int64
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.options import current
from tarry.frontend import arguments, broadcasting, creation, importing, lines, record
from tarry.frontend.arguments import DeviceLike
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives


@operation()
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """A matrix with ones on its `k`th diagonal, counted upward, and zeros elsewhere.

    >>> ty.eye(2, 3, k=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = arguments.shape((n_rows, n_rows if n_cols is None else n_cols))
    dtype = current().default_float if dtype is None else arguments.dtype(dtype)
    above = Term(build.iota(shape, 1)) - Term(build.iota(shape, 0))
    diagonal = Term(record.number(exposed(arguments.size(k, "k")), shape, int64))
    return record.result(above.equals(diagonal).astype(dtype).node, arguments.device(device))


def _spaced(start: Term, stop: Term, intervals: Term) -> Term:
    place = Term(build.iota(start.node.shape, 0))
    # Ends whose distance overflows are halved first, which is exact for numbers so large.
    scale = abs(stop - start).equals(math.inf).choose(start.like(2), 1)
    step = (stop / scale - start / scale) / intervals.astype(float64)
    between = (place.astype(float64) * step + start / scale) * scale
    return place.equals(0).choose(start, place.equals(intervals).choose(stop, between))


@operation()
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int = 50,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, worked out in float64 and cast once.

    An integer dtype rounds them down.

    >>> ty.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    shape = arguments.shape([num])
    ends = importing.as_operands([start, stop])
    if any(isinstance(each, Tensor) and each.ndim for each in ends):
        raise ShapeError("the start and stop of linspace must be single numbers")
    if any(isinstance(each, Tensor) for each in ends) and device is None:
        device = record.device_of(ends)
    is_complex, default = importing.promoted(ends).is_complex, current().default_float
    if dtype is None:
        dtype = default.complex if is_complex else default
    dtype = arguments.dtype(dtype)
    if is_complex and not dtype.is_complex:
        raise DTypeError(f"points between complex numbers cannot be {dtype}")
    wide = complex128 if is_complex else float64
    first, last = (Term(creation.filled(each)(shape, wide)) for each in ends)
    intervals = Term(build.size(shape[0] - bool(endpoint), shape))
    if is_complex:
        real = _spaced(first.real, last.real, intervals)
        points = Term.complex(real, _spaced(first.imag, last.imag, intervals))
    else:
        points = _spaced(first, last, intervals)
    if dtype.is_integer:
        points = points.apply(primitives.FLOOR)
    return record.result(points.astype(dtype).node, arguments.device(device))


@operation()
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """For each vector, its coordinate at every point of the grid that the vectors span.

    With "ij" vector `k` runs along axis `k`. With "xy" the first two axes are swapped.

    >>> [grid.tolist() for grid in ty.meshgrid(ty.asarray([1, 2]), ty.asarray([8, 9]))]
    [[[1, 2], [1, 2]], [[8, 8], [9, 9]]]
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    device = record.device_of(arrays)
    vectors = [importing.as_tensor(each, device) for each in arrays]
    for x in vectors:
        if x.ndim != 1:
            raise ShapeError(
                f"meshgrid takes vectors, not shape {static(x._shape)}",
                origins=record.origins(("the tensor", x)),
            )
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = arguments.shape([vectors[axis].shape[0] for axis in axes])
    upright = (
        build.reshape(record.read(x), lines.resized((1,) * len(shape), axis, x._shape[0]))
        for x, axis in zip(vectors, axes)
    )
    return tuple(record.result(build.broadcast(node, shape), device) for node in upright)


@operation()
def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that tensors of these shapes would broadcast to.

    >>> ty.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    checked: list[Any] = [arguments.shape(each) for each in shapes]
    return tuple(map(exposed, broadcasting.common_shape(checked, "broadcast", ())))
