"""Reading and writing at positions that tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tarry as ty
from tarry.torch_backend.operations.elementwise import scaled
from tarry.torch_backend.operations.movement import written
from tarry.torch_backend.table import Call, along, cast, lowers, widened


def _from_start(indices: ty.Tensor, x: ty.Tensor, axis: int) -> ty.Tensor:
    """For operations that refuse a negative index, which Tarry would count from the end."""
    return ty.where(indices < 0, x.shape[axis], cast(indices, ty.int64))


@lowers("embedding")
def embedding(call: Call, table: ty.Tensor, indices: ty.Tensor, *for_gradients: Any) -> ty.Tensor:
    return ty.take(table, _from_start(indices, table, 0), axis=0)


@lowers("index_select", needs_an_axis=True)
def index_select(call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor) -> ty.Tensor:
    return ty.take(x, _from_start(indices, x, axis), axis=axis)


@lowers("gather", needs_an_axis=True)
def gather(call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, sparse_grad: bool) -> ty.Tensor:
    if indices.size == 0:
        return ty.zeros(indices.shape, x.dtype)
    rows = [slice(None) if k == axis % x.ndim else slice(n) for k, n in enumerate(indices.shape)]
    return ty.take_along_axis(x[tuple(rows)], _from_start(indices, x, axis), axis=axis)


def _key(indices: Sequence[ty.Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _has_no_mask(x: Any, indices: Sequence[Any], *rest: Any) -> bool:
    return all(each is None or each.dtype not in (torch.bool, torch.uint8) for each in indices)


@lowers("index.Tensor _unsafe_index.Tensor", accepts=_has_no_mask)
def index(call: Call, x: ty.Tensor, indices: Sequence[ty.Tensor | None]) -> ty.Tensor:
    return x[_key(indices)]


def _added(x: ty.Tensor, key: tuple[Any, ...], values: ty.Tensor) -> ty.Tensor:
    """`x[key] += values`, but a position that is repeated adds again."""
    x, values = widened(x) if x.dtype is not ty.bool else cast(x, ty.int64), widened(values)
    axes = [axis for axis, entry in enumerate(key) if isinstance(entry, ty.Tensor)]
    if len(axes) == 1:
        return ty.index_add(x, key[axes[0]], values, axis=axes[0])
    places = ty.reshape(ty.iota((x.size,), dtype=ty.int64), x.shape)[key]
    return ty.reshape(ty.index_add(ty.reshape(x, (x.size,)), places, values), x.shape)


def _is_simple_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> bool:
    """With a mask, how many values there must be depends on the data, unless there is just one."""
    given = [each for each in indices if each is not None]
    is_fill = len(given) == 1 and given[0].dtype is torch.bool and values.ndim == 0
    return is_fill or _has_no_mask(x, indices)


@lowers("index_put _unsafe_index_put", accepts=_is_simple_put)
def index_put(
    call: Call, x: ty.Tensor, indices: Sequence[Any], values: ty.Tensor, accumulate: bool
) -> ty.Tensor:
    values = call.tensor(values)
    axis, first = next((k, each) for k, each in enumerate(indices) if each is not None)
    if first.dtype is ty.bool:
        mask = first[(..., *[None] * (x.ndim - axis - first.ndim))]
        return ty.where(
            mask, call.tensor(widened(x) + widened(values)) if accumulate else values, x
        )
    return (_added if accumulate else written)(x, _key(indices), values)


@lowers("index_add", needs_an_axis=True)
def index_add(
    call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, values: ty.Tensor, alpha: Any
) -> ty.Tensor:
    key = along(axis, _from_start(indices, x, axis), x)
    return _added(x, key, scaled(call, call.operand(values), call.operand(alpha)))


@lowers("index_copy", needs_an_axis=True)
def index_copy(
    call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, values: ty.Tensor
) -> ty.Tensor:
    return written(x, along(axis, _from_start(indices, x, axis), x), values)


@lowers("index_fill.int_Scalar index_fill.int_Tensor", needs_an_axis=True)
def index_fill(call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, value: Any) -> ty.Tensor:
    """PyTorch would make this an `index_copy`, which refuses the negative indices that it takes."""
    return written(x, along(axis, indices, x), call.tensor(value))


@lowers("masked_scatter", accepts=lambda x, mask, values: values.numel() != 0)
def masked_scatter(call: Call, x: ty.Tensor, mask: ty.Tensor, values: ty.Tensor) -> ty.Tensor:
    x, mask = ty.broadcast_arrays(x, mask)
    counts = ty.cumulative_sum(ty.reshape(cast(mask, ty.int64), (mask.size,)))
    return ty.where(mask, ty.take(values, ty.reshape(counts, mask.shape) - 1), x)


def _scattering(
    call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, values: Any
) -> tuple[tuple[ty.Tensor, ...], ty.Tensor]:
    """The positions that a scatter writes, and as many values."""
    key = [ty.iota(indices.shape, each, ty.int64) for each in range(x.ndim)]
    key[axis] = _from_start(indices, x, axis)
    values = call.tensor(values)
    return tuple(key), values[tuple(map(slice, indices.shape))] if values.ndim else values


@lowers("scatter.src scatter.value", needs_an_axis=True)
def scatter(call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, values: Any) -> ty.Tensor:
    return x if indices.size == 0 else written(x, *_scattering(call, x, axis, indices, values))


@lowers("scatter_add", needs_an_axis=True)
def scatter_add(call: Call, x: ty.Tensor, axis: int, indices: ty.Tensor, values: Any) -> ty.Tensor:
    return x if indices.size == 0 else _added(x, *_scattering(call, x, axis, indices, values))


@lowers(
    "scatter_reduce.two",
    accepts=lambda x, axis, indices, values, how, include_self: how == "sum",
    needs_an_axis=True,
)
def scatter_sum(
    call: Call,
    x: ty.Tensor,
    axis: int,
    indices: ty.Tensor,
    values: ty.Tensor,
    how: str,
    include_self: bool,
) -> ty.Tensor:
    start = x if include_self else scatter(call, x, axis, indices, 0)
    return scatter_add(call, start, axis, indices, values)
