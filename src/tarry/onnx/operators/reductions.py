"""Reductions, running totals and orderings."""

from __future__ import annotations

import math
from collections.abc import Callable

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    axes_of,
    axis_of,
    converted,
    extremes,
    is_float,
    sliced,
    widened,
)
from tarry.onnx.operators.elementwise import divide
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported, is_symbolic

Axes = tuple[int, ...]
Fold = Callable[[Tensor, Axes], Tensor]

# Unique sorts once for each element of a slice.
_WIDEST_SLICE = 256


def _total(x: Tensor, axes: Axes) -> Tensor:
    return ty.sum(x, axis=axes, keepdims=True)


def _inexact(x: Tensor) -> Tensor:
    return widened(x) if is_float(x) else converted(x, ty.float64)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x):
        return ty.mean(x, axis=axes, keepdims=True)
    total = _total(x, axes)
    return divide(total, ty.full((), math.prod(x.shape[axis] for axis in axes), total.dtype))


def _extreme(x: Tensor, axes: Axes, is_greatest: bool) -> Tensor:
    """That of nothing is the other end of the dtype's range, where Tarry's own would raise."""
    if not any(is_symbolic(x.shape[axis]) or x.shape[axis] == 0 for axis in axes):
        return (ty.max if is_greatest else ty.min)(x, axis=axes, keepdims=True)
    least, greatest = extremes(x.dtype)
    start, choose = (least, ty.maximum) if is_greatest else (greatest, ty.minimum)
    result: Tensor = ty.reduce(x, start, choose, axes, keepdims=True)
    return result


# Each with its last version. The folds keep their axes, and may give a wider dtype.
_FOLDS: dict[str, tuple[int, Fold]] = {
    "ReduceL1": (18, lambda x, axes: _total(abs(x), axes)),
    "ReduceL2": (18, lambda x, axes: ty.sqrt(_total(ty.square(_inexact(x)), axes))),
    "ReduceLogSum": (28, lambda x, axes: ty.log(_total(_inexact(x), axes))),
    "ReduceLogSumExp": (28, lambda x, axes: ty.logsumexp(_inexact(x), axes, keepdims=True)),
    "ReduceMax": (20, lambda x, axes: _extreme(x, axes, is_greatest=True)),
    "ReduceMean": (18, _mean),
    "ReduceMin": (20, lambda x, axes: _extreme(x, axes, is_greatest=False)),
    "ReduceProd": (18, lambda x, axes: ty.prod(x, axis=axes, keepdims=True)),
    "ReduceSum": (13, _total),
    "ReduceSumSquare": (18, lambda x, axes: _total(ty.square(widened(x)), axes)),
}


def _enter_reduction(name: str, last: int, fold: Fold) -> None:
    axes_became_an_input = 13 if name == "ReduceSum" else 18

    @operator(name, axes_became_an_input, last)
    def by_input(
        x: Tensor,
        axes: list[int] | None = None,
        /,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = tuple(axes_of(axes or ([] if noop_with_empty_axes else None), x.ndim))
        result = converted(fold(x, chosen), x.dtype)
        return result if keepdims else ty.squeeze(result, axis=chosen)

    @operator(name, 1, axes_became_an_input - 1)
    def by_attribute(x: Tensor, /, *, axes: list[int] | None = None, keepdims: int = 1) -> Tensor:
        return by_input(x, axes, keepdims=keepdims)


for _name, (_last, _fold) in _FOLDS.items():
    _enter_reduction(_name, _last, _fold)


def _enter_search(name: str, search: Callable[..., Tensor]) -> None:
    @operator(name, 1, 13)
    def convert(
        x: Tensor, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return search(x, axis=axis, keepdims=bool(keepdims))
        from_the_end = search(ty.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - from_the_end


_enter_search("ArgMax", ty.argmax)
_enter_search("ArgMin", ty.argmin)


def _enter_running(name: str, first: int, last: int, running: Callable[..., Tensor]) -> None:
    @operator(name, first, last)
    def convert(x: Tensor, axis: int, /, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis_of(axis, x.ndim)
        flipped = (axis,) if reverse else ()
        result = running(ty.flip(x, axis=flipped), axis=axis, include_initial=bool(exclusive))
        return converted(ty.flip(sliced(result, axis, 0, x.shape[axis]), axis=flipped), x.dtype)


_enter_running("CumSum", 11, 14, ty.cumulative_sum)
_enter_running("CumProd", 26, 26, ty.cumulative_prod)


@operator("LogCumSumExp", 29, 29)
def running_log_sum_exp(x: Tensor, /, *, axis: int = 0) -> Tensor:
    """Each round doubles how far back a sum reaches. No one shift would suit every prefix."""
    axis = axis_of(axis, x.ndim)
    sums, extent = widened(x), int(x.shape[axis])
    for level in range(max(extent - 1, 0).bit_length()):
        reach = 1 << level
        later = ty.logaddexp(sliced(sums, axis, reach, None), sliced(sums, axis, 0, -reach))
        sums = ty.concat([sliced(sums, axis, 0, reach), later], axis=axis)
    return converted(sums, x.dtype)


@operator("TopK", 10, 24)
def top_k(
    x: Tensor, k: int, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    return tuple(ty.topk(x, k, axis=axis, largest=bool(largest)))


@operator("Unique", 11, 28)
def unique(x: Tensor, /, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    """The distinct slices, where each first occurs, which one each slice is, and their counts."""
    if axis is None:
        x, axis = ty.flatten(x), 0
    slices = ty.moveaxis(x, axis, 0)
    count, width = slices.shape[0], int(math.prod(slices.shape[1:]))
    if width > _WIDEST_SLICE:
        raise Unsupported(f"slices of more than {_WIDEST_SLICE} elements")
    rows, order = ty.reshape(slices, (count, width)), ty.arange(count)
    for column in reversed(range(width)):
        order = order[ty.argsort(rows[order, column])]
    rows = rows[order]
    before = ty.roll(rows, 1, axis=0)
    is_same = (rows == before) | ty.isnan(rows) & ty.isnan(before)
    is_new = ~ty.all(is_same, axis=1) | (ty.arange(count) == 0)
    (starts,) = ty.nonzero(is_new)
    firsts, counts = order[starts], ty.diff(starts, append=ty.full((1,), count))
    inverse = (ty.cumulative_sum(is_new) - 1)[ty.argsort(order)]
    if not sorted:
        arrival = ty.argsort(firsts)
        firsts, counts, inverse = firsts[arrival], counts[arrival], ty.argsort(arrival)[inverse]
    return ty.take(x, firsts, axis=axis), firsts, inverse, counts
