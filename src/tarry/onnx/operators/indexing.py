"""Gathers, scatters and selections."""

from __future__ import annotations

from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    along,
    axis_of,
    converted,
    is_float,
    positions,
    require_rank,
    widened,
)
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, tensor_of

Key = tuple[Tensor, ...]
Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("Gather", 1, 13)
def gather(x: Tensor, indices: Operand, /, *, axis: int = 0) -> Tensor:
    if isinstance(indices, Known) and indices.ndim == 0:
        # One known position gives a view.
        return x[(*[slice(None)] * axis_of(axis, x.ndim), indices.numbers()[0], ...)]
    return ty.take(x, tensor_of(indices), axis=axis)


def _element_key(x: Tensor, indices: Tensor, axis: int) -> Key:
    """Along the other axes `indices` may be shorter than `x`, and does not broadcast."""
    require_rank("indices", indices, x.ndim)
    axis = axis_of(axis, x.ndim)
    return tuple(
        indices if each == axis else positions(size, each, x.ndim)
        for each, size in enumerate(indices.shape)
    )


def _with_a_first_index(x: Tensor, indices: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    """An empty tuple names the whole tensor, which is the only element of a new axis."""
    if indices.shape[-1] != 0:
        return x, indices
    return ty.expand_dims(x, axis=axis), ty.zeros((*indices.shape[:-1], 1), ty.int64)


def _tuple_key(indices: Tensor, batch_dims: int = 0) -> Key:
    axis_of(batch_dims, indices.ndim)
    batches = [positions(indices.shape[k], k, indices.ndim - 1) for k in range(batch_dims)]
    return (*batches, *ty.unstack(indices, axis=-1))


@operator("GatherElements", 11, 13)
def gather_elements(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    return x[_element_key(x, indices, axis)]


@operator("GatherND", 11, 29)
def gather_tuples(x: Tensor, indices: Tensor, /, *, batch_dims: int = 0) -> Tensor:
    x, indices = _with_a_first_index(x, indices, batch_dims)
    return x[_tuple_key(indices, batch_dims)]


def _replaced(x: Tensor, key: Key, updates: Tensor) -> Tensor:
    """Where a place is named twice, the later update stays."""
    result = x.copy()
    result[key] = updates
    return result


def _products(places: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The updates by place, each multiplied by all the earlier ones for its place."""
    order = ty.argsort(places)
    places, values = places[order], values[order]
    for level in range(max(int(places.size) - 1, 0).bit_length()):
        reach = 1 << level
        later, earlier = values[reach:], values[:-reach]
        later = ty.where(places[reach:] == places[:-reach], later * earlier, later)
        values = ty.concat([values[:reach], later])
    return places, values


def _combined(x: Tensor, places: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    """A vector, with all the values for each place folded into it."""
    if reduction == "add":
        return ty.index_add(x, places, values)
    if reduction == "mean":
        counts = ty.index_add(ty.ones_like(x, dtype=ty.int64), places, 1)
        if is_float(x):
            return ty.index_add(widened(x), places, widened(values)) / counts
        wide = ty.uint64 if x.dtype == ty.uint64 else ty.int64
        sums = ty.index_add(converted(x, wide), places, converted(values, wide))
        return sums // converted(counts, wide)
    if reduction == "mul":
        places, values = _products(places, values)
        return x * _replaced(ty.ones_like(x), (places,), values)
    # In order of merit, the winner is written last. NaN sorts last, and wins either way.
    order = ty.argsort(values if reduction == "max" else -values if is_float(x) else ~values)
    winners = _replaced(x, (places[order],), values[order])
    return ty.maximum(x, winners) if reduction == "max" else ty.minimum(x, winners)


def _scattered(x: Tensor, key: Key, updates: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return _replaced(x, key, updates)
    if x.dtype == ty.bool and reduction in ("add", "mul"):
        reduction = "max" if reduction == "add" else "min"
    places = ty.broadcast_to(ty.reshape(ty.arange(x.size), x.shape)[key], updates.shape)
    result = _combined(ty.flatten(x), ty.flatten(places), ty.flatten(updates), reduction)
    return converted(ty.reshape(result, x.shape), x.dtype)


@operator("ScatterElements", 11, 29)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, /, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(x, _element_key(x, indices, axis), updates, reduction)


@operator("Scatter", 9, 11)
def scatter(x: Tensor, indices: Tensor, updates: Tensor, /, *, axis: int = 0) -> Tensor:
    return scatter_elements(x, indices, updates, axis=axis)


@operator("ScatterND", 11, 29)
def scatter_tuples(
    x: Tensor, indices: Tensor, updates: Tensor, /, *, reduction: Reduction = "none"
) -> Tensor:
    whole, indices = _with_a_first_index(x, indices)
    return ty.reshape(_scattered(whole, _tuple_key(indices), updates, reduction), x.shape)


@operator("TensorScatter", 24, 24)
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    /,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    if axis == 0:
        raise ty.ArgumentError("axis cannot be 0, which is the batch")
    rows = positions(update.shape[axis], 1, 2)
    if starts is not None:
        rows = rows + along(starts, 0, 2)
    if mode == "circular":
        rows = rows % cache.shape[axis]
    result = cache.copy()
    ty.moveaxis(result, axis, 1)[positions(cache.shape[0], 0, 2), rows] = ty.moveaxis(
        update, axis, 1
    )
    return result


@operator("ReverseSequence", 10, 28)
def reverse_sequence(
    x: Tensor,
    lengths: Tensor,
    /,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Tensor:
    times = positions(x.shape[time_axis], time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return ty.take_along_axis(x, ty.where(times < ends, ends - 1 - times, times), axis=time_axis)


@operator("NonZero", 9, 13)
def nonzero(x: Tensor, /) -> Tensor:
    return ty.stack(ty.nonzero(x)) if x.ndim else ty.stack(ty.nonzero(x[None]))[:0]


@operator("Compress", 9, 28)
def compress(x: Tensor, condition: Tensor, /, *, axis: int | None = None) -> Tensor:
    require_rank("the condition", condition, 1)
    return ty.take(x, ty.nonzero(condition)[0], axis=axis)
