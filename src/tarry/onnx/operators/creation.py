"""Tensors that are made from sizes and positions."""

from __future__ import annotations

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    axis_of,
    converted,
    positions,
    require_count,
    require_rank,
)
from tarry.onnx.table import operator
from tarry.onnx.values import Known, dtype_of


def _only(name: str, value: Known) -> float:
    numbers: list[float] = value.numbers()
    require_count(name, numbers, 1)
    return numbers[0]


@operator("ConstantOfShape", 9, 25)
def constant_of_shape(shape: list[int], /, *, value: Known | None = None) -> Tensor:
    if value is None:
        return ty.zeros(shape, ty.float32)
    return ty.full(shape, _only("value", value), value.dtype)


@operator("Range", 11, 27)
def range_(start: Known, limit: Known, delta: Known, /, *, stash_type: int = 1) -> Tensor:
    first, end, step = _only("start", start), _only("limit", limit), _only("delta", delta)
    if not ty.isdtype(start.dtype, "integral") or step == 0:
        return ty.arange(first, end, step, start.dtype)
    # A symbolic range may be empty in some calls and not in others.
    count = max(-((first - end) // step), 0)
    return converted(ty.arange(count) * step + first, start.dtype)


@operator("EyeLike", 9, 22)
def eye_like(x: Tensor, /, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank("the input", x, 2)
    return ty.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu", 14, 14)
def triangle(x: Tensor, k: Tensor | None = None, /, *, upper: int = 1) -> Tensor:
    rows, columns = (x.shape[axis_of(axis, x.ndim)] for axis in (-2, -1))
    diagonals = positions(columns, 1, 2) - positions(rows, 0, 2)
    edge = 0 if k is None else ty.reshape(k, ())
    return ty.where(diagonals >= edge if upper else diagonals <= edge, x, ty.zeros((), x.dtype))


@operator("OneHot", 11, 28)
def one_hot(indices: Tensor, depth: Known, values: Tensor, /, *, axis: int = -1) -> Tensor:
    number = _only("depth", depth)
    classes = number if isinstance(number, int) else int(number)
    axis = axis_of(axis, indices.ndim + 1)
    chosen = ty.expand_dims(converted(indices, ty.int64), axis=axis)
    chosen = ty.where(chosen < 0, chosen + classes, chosen)
    off, on = ty.unstack(ty.reshape(values, (2,)))
    return ty.where(chosen == positions(classes, axis, chosen.ndim), on, off)
