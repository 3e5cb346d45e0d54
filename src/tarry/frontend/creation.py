"""Making tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tarry.core.dtypes import ALL, DType, float32, float64, int64, uint64
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.options import current
from tarry.core.sizes import Shape
from tarry.frontend import (
    arguments,
    broadcasting,
    datatypes,
    importing,
    naming,
    record,
    sharing,
    symbolic,
)
from tarry.frontend.arguments import DeviceLike, Number, ShapeLike
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.naming import AxisNames
from tarry.frontend.storage import refuse_if_differentiated, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.node import Node
from tarry.runtime import transfers

Filler = Callable[[Shape, DType], Node]


@operation()
def asarray(
    obj: Any,
    /,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """A tensor from a number, nested lists, a NumPy array or a tensor.

    Foreign memory is copied, since a later write to it could not be seen; `copy=False` shares it
    as `from_dlpack` does. A tensor that needs no change is returned as it is, unless `copy` is set.

    >>> x = ty.asarray([[1.0, 2.0]])
    >>> x.shape, x.dtype
    ((1, 2), float32)
    """
    dtype = None if dtype is None else arguments.dtype(dtype)
    if isinstance(obj, Tensor):
        made = datatypes.astype(obj, dtype or obj.dtype, copy=bool(copy), device=device)
        if copy is False and made is not obj:
            raise ArgumentError("copy=False, but a change of dtype or device needs a copy")
    elif copy is False:
        made = sharing.shared(obj, dtype, device)
    elif (place := arguments.device(device)).kind == "cuda" and sharing.gpu_holding(obj):
        made = sharing.from_dlpack(obj, device=place, copy=True)
        made = datatypes.astype(made, dtype or made.dtype, copy=False)
    else:
        made = record.result(transfers.node_for(place, importing.node_of(obj, dtype)), place)
    return naming.named(made, axis_names)


def _new(
    fill: Filler, shape: ShapeLike, dtype: DType | None, device: DeviceLike, names: AxisNames
) -> Tensor:
    dtype = current().default_float if dtype is None else arguments.dtype(dtype)
    made = record.result(fill(arguments.shape(shape), dtype), arguments.device(device))
    return naming.named(made, names)


def _like(fill: Filler, x: Tensor, dtype: DType | None, device: DeviceLike) -> Tensor:
    order = broadcasting.order_of([x], x.ndim)
    dtype = x.dtype if dtype is None else arguments.dtype(dtype)
    node = fill(broadcasting.reordered(x._shape, order), dtype)
    return broadcasting.restored(record.result(node, arguments.device(device or x.device)), order)


def _constant(value: int) -> Filler:
    return lambda shape, dtype: build.constant(value, shape, dtype)


def filled(value: Any) -> Filler:
    value = importing.weak(value)
    if isinstance(value, Tensor) and value.ndim == 0:
        return lambda shape, dtype: build.broadcast(record.read(value, dtype), shape)
    if not importing.is_number(value):
        raise DTypeError(f"fill_value must be one number, not {type(value).__name__}")
    return lambda shape, dtype: record.number(value, shape, dtype)


@operation()
def zeros(
    shape: ShapeLike,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """A tensor of zeros.

    >>> ty.zeros(2).tolist()
    [0.0, 0.0]
    """
    return _new(_constant(0), shape, dtype, device, axis_names)


@operation()
def ones(
    shape: ShapeLike,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """A tensor of ones.

    >>> ty.ones((1, 2), dtype=ty.int8).tolist()
    [[1, 1]]
    """
    return _new(_constant(1), shape, dtype, device, axis_names)


@operation()
def empty(
    shape: ShapeLike,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """A tensor that is to be written before it is read. Until then it holds zeros.

    >>> ty.empty((2, 3)).shape
    (2, 3)
    """
    return _new(_constant(0), shape, dtype, device, axis_names)


@operation()
def full(
    shape: ShapeLike,
    fill_value: Number,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """A tensor with one value everywhere.

    >>> ty.full(2, 7).tolist()
    [7, 7]
    """
    fill = filled(fill_value)
    if dtype is None:
        dtype = getattr(fill_value, "dtype", importing.dtype_of_number(fill_value))
    return _new(fill, shape, dtype, device, axis_names)


@operation(x=ALL, names=naming.kept)
def zeros_like(x: Tensor, /, dtype: DType | None = None, *, device: DeviceLike = None) -> Tensor:
    """Zeros with the shape, dtype, device and memory order of `x`.

    >>> ty.zeros_like(ty.asarray([4, 5])).tolist()
    [0, 0]
    """
    return _like(_constant(0), x, dtype, device)


@operation(x=ALL, names=naming.kept)
def ones_like(x: Tensor, /, dtype: DType | None = None, *, device: DeviceLike = None) -> Tensor:
    """Ones with the shape, dtype, device and memory order of `x`.

    >>> ty.ones_like(ty.asarray([4, 5])).tolist()
    [1, 1]
    """
    return _like(_constant(1), x, dtype, device)


@operation(x=ALL, names=naming.kept)
def empty_like(x: Tensor, /, dtype: DType | None = None, *, device: DeviceLike = None) -> Tensor:
    """`empty` with the shape, dtype, device and memory order of `x`.

    >>> ty.empty_like(ty.asarray([4, 5])).dtype
    int64
    """
    return _like(_constant(0), x, dtype, device)


@operation(x=ALL, names=naming.kept)
def full_like(
    x: Tensor, /, fill_value: Number, dtype: DType | None = None, *, device: DeviceLike = None
) -> Tensor:
    """`full` with the shape, dtype, device and memory order of `x`.

    >>> ty.full_like(ty.asarray([4.0, 5.0]), 7).tolist()
    [7.0, 7.0]
    """
    return _like(filled(fill_value), x, dtype, device)


@operation()
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DType | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Evenly spaced values from `start` up to but not including `stop`.

    >>> ty.arange(3).tolist(), ty.arange(1, 0, -0.5).tolist()
    ([0, 1, 2], [1.0, 0.5])
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    for x in given:
        if isinstance(x, Tensor):
            refuse_if_differentiated(x._storage.node, "give a tensor to arange")
    first, end, stride = (x.item() if isinstance(x, Tensor) else importing.weak(x) for x in given)
    if not all(isinstance(each, (int, float)) for each in (first, end, stride)):
        raise DTypeError("the start, stop and step of arange must be real numbers")
    if stride == 0:
        raise ArgumentError("the step of arange cannot be zero")
    if all(isinstance(each, int) for each in (first, end, stride)):
        length, counted, default = -((first - end) // stride), int64, int64
        if dtype is uint64:
            counted, stride = uint64, stride % (1 << 64) if stride < 0 else stride
    else:
        steps = (end - first) / stride
        if not abs(steps) < math.inf:
            raise ArgumentError("arange needs a finite start, stop and step")
        length, counted, default = math.ceil(steps), float64, current().default_float
    shape = arguments.shape(max(length, 0))
    values = Term(build.iota(shape, 0)).astype(counted)
    if isinstance(stride, symbolic.Symbolic) or stride != 1:
        values = values * Term(record.number(stride, shape, counted))
    if stop is not None:
        values = values + Term(record.number(first, shape, counted))
    node = values.astype(default if dtype is None else arguments.dtype(dtype)).node
    return record.result(node, arguments.device(device))


def chosen_axis(axis: int, dim: int | None) -> int:
    """The axis for the few operations that also take it as `dim=`."""
    if dim is not None and axis != 0:
        raise ArgumentError("axis= and dim= mean the same: give only one")
    return axis if dim is None else dim


def _counting(axis: int) -> Filler:
    def fill(shape: Shape, dtype: DType) -> Node:
        along, rank = arguments.integer(axis, "an axis"), max(len(shape), 1)
        if not -rank <= along < rank:
            raise arguments.AxisError(f"axis {along} is out of range for shape {static(shape)}")
        if not shape:
            return build.constant(0, (), dtype)
        return build.convert(build.iota(shape, along % rank), dtype)

    return fill


@operation()
def iota(
    shape: ShapeLike,
    axis: int = 0,
    dtype: DType = float32,
    *,
    device: DeviceLike = None,
    dim: int | None = None,
    axis_names: AxisNames = None,
) -> Tensor:
    """Each element's position along `axis`, counted in integers and cast once.

    >>> ty.iota((2, 3), axis=1).tolist()
    [[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]]
    """
    return _new(_counting(chosen_axis(axis, dim)), shape, dtype, device, axis_names)


@operation(x=ALL, names=naming.kept)
def iota_like(
    x: Tensor, /, axis: int = 0, dtype: DType | None = None, *, dim: int | None = None
) -> Tensor:
    """`iota` with the shape, dtype and device of `x`.

    >>> ty.iota_like(ty.asarray([7, 7, 7])).tolist()
    [0, 1, 2]
    """
    along = chosen_axis(axis, dim)
    along = arguments.axis(along, x) if x.ndim else along
    return iota(x.shape, along, x.dtype if dtype is None else dtype, device=x.device)


def _triangle(x: Tensor, k: int, is_lower: bool) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(
            f"a triangle needs two axes, and the shape is {static(x._shape)}",
            origins=record.origins(("the tensor", x)),
        )
    shape = x._shape
    above = Term(build.iota(shape, x.ndim - 1)) - Term(build.iota(shape, x.ndim - 2))
    diagonal = Term(record.number(symbolic.exposed(arguments.size(k, "k")), shape, int64))
    values = Term(record.read(x))
    is_outside = above > diagonal if is_lower else above < diagonal
    return record.result(is_outside.choose(values.like(0), values).node, x.device)


@operation(x=ALL, names=naming.kept)
def tril(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`th diagonal.

    >>> ty.tril(ty.ones((2, 2))).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    return _triangle(x, k, is_lower=True)


@operation(x=ALL, names=naming.kept)
def triu(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`th diagonal.

    >>> ty.triu(ty.ones((2, 2)), k=1).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    return _triangle(x, k, is_lower=False)
