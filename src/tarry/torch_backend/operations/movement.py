"""Views, joins and borders."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tarry as ty
from tarry.torch_backend.table import Call, along, lowers, number

# What PyTorch writes for a slice with no end.
_ENDLESS = (1 << 63) - 1


@lowers("view _unsafe_view")
def view(call: Call, x: ty.Tensor, shape: Sequence[int]) -> ty.Tensor:
    return ty.reshape(x, tuple(shape))


@lowers("permute")
def permute(call: Call, x: ty.Tensor, axes: Sequence[int]) -> ty.Tensor:
    return ty.permute_dims(x, tuple(axes))


@lowers("transpose.int t", needs_an_axis=True)
def transpose(call: Call, x: ty.Tensor, first: int = 0, second: int = -1) -> ty.Tensor:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return ty.permute_dims(x, tuple(axes))


@lowers("expand")
def expand(call: Call, x: ty.Tensor, shape: Sequence[int], implicit: bool) -> ty.Tensor:
    sizes = [
        x.shape[axis] if type(size) is int and size == -1 else size
        for axis, size in enumerate(shape, -len(shape))
    ]
    return ty.broadcast_to(x, tuple(sizes))


@lowers("unsqueeze")
def unsqueeze(call: Call, x: ty.Tensor, axis: int) -> ty.Tensor:
    return ty.expand_dims(x, axis=axis)


@lowers("squeeze squeeze.dim squeeze.dims", needs_an_axis=True)
def squeeze(call: Call, x: ty.Tensor, axes: Any = None) -> ty.Tensor:
    named = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return ty.squeeze(x, axis=tuple(axis for axis in named if x.shape[axis] == 1))


def _span(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if type(end) is int and end >= _ENDLESS else end, step)


@lowers("slice.Tensor")
def slice_(call: Call, x: ty.Tensor, axis: int, start: Any, end: Any, step: int) -> ty.Tensor:
    return x[along(axis, _span(start, end, step), x)]


@lowers("select.int")
def select(call: Call, x: ty.Tensor, axis: int, index: int) -> ty.Tensor:
    return x[along(axis, index, x)]


@lowers("diagonal")
def diagonal(call: Call, x: ty.Tensor, offset: int, first: int, second: int) -> ty.Tensor:
    return ty.diagonal(x, offset, first, second)


@lowers("unfold", accepts=lambda x, axis, size, step: x.ndim > 0 and size != 0)
def unfold(call: Call, x: ty.Tensor, axis: int, size: int, step: int) -> ty.Tensor:
    windows = ty.sliding_window_view(x, size, axis % x.ndim)
    return windows[along(axis, slice(None, None, step), x)]


@lowers("split_with_sizes")
def split(call: Call, x: ty.Tensor, sizes: Sequence[int], axis: int) -> list[ty.Tensor]:
    ends = list(itertools.accumulate(sizes))
    return [x[along(axis, slice(start, end), x)] for start, end in zip([0, *ends], ends)]


@lowers("split.Tensor")
def split_evenly(call: Call, x: ty.Tensor, size: int, axis: int) -> list[ty.Tensor]:
    parts = range(len(call.dtypes))
    return [x[along(axis, slice(part * size, (part + 1) * size), x)] for part in parts]


@lowers("cat")
def concatenate(call: Call, parts: Sequence[ty.Tensor], axis: int) -> ty.Tensor:
    # A tensor of shape (0,) joins one of any rank.
    rank = max(x.ndim for x in parts)
    return ty.concat([call.tensor(x) for x in parts if x.ndim == rank], axis=axis)


@lowers("repeat")
def repeat(call: Call, x: ty.Tensor, counts: Sequence[int]) -> ty.Tensor:
    return ty.tile(x, tuple(counts))


@lowers("flip", needs_an_axis=True)
def flip(call: Call, x: ty.Tensor, axes: Sequence[int]) -> ty.Tensor:
    return ty.flip(x, axis=tuple(axes))


@lowers("tril")
def lower_triangle(call: Call, x: ty.Tensor, offset: int) -> ty.Tensor:
    return ty.tril(x, offset)


@lowers("triu")
def upper_triangle(call: Call, x: ty.Tensor, offset: int) -> ty.Tensor:
    return ty.triu(x, offset)


def written(x: ty.Tensor, key: Any, values: ty.Tensor) -> ty.Tensor:
    copy = x.copy()
    copy[key] = values
    return copy


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: ty.Tensor, values: ty.Tensor, axis: int, start: Any, end: Any, step: int
) -> ty.Tensor:
    return written(x, along(axis, _span(start, end, step), x), call.tensor(values))


@lowers("select_scatter")
def select_scatter(call: Call, x: ty.Tensor, values: ty.Tensor, axis: int, index: int) -> ty.Tensor:
    return written(x, along(axis, index, x), call.tensor(values))


@lowers("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: ty.Tensor, values: ty.Tensor, offset: int, first: int, second: int
) -> ty.Tensor:
    copy = x.copy()
    ty.diagonal(copy, offset, first, second)[...] = call.tensor(values)
    return copy


def _borders(x: ty.Tensor, widths: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists them from the last axis."""
    pairs = list(zip(widths[::2], widths[1::2]))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def _padded(x: ty.Tensor, widths: Sequence[int], mode: Any, value: Any = 0) -> ty.Tensor:
    """A negative width cuts, once the other end has been padded."""
    if x.ndim == 0:
        return x
    borders = _borders(x, widths)
    added = [(max(before, 0), max(after, 0)) for before, after in borders]
    x = ty.pad(x, added, mode, constant_values=value)
    kept = [
        slice(max(-before, 0), size + min(after, 0))
        for (before, after), size in zip(borders, x.shape)
    ]
    return x[tuple(kept)]


@lowers("constant_pad_nd")
def constant_pad(call: Call, x: ty.Tensor, widths: Sequence[int], value: Any) -> ty.Tensor:
    return _padded(x, widths, "constant", number(value, x.dtype))


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(call: Call, x: ty.Tensor, widths: Sequence[int]) -> ty.Tensor:
    return _padded(x, widths, "reflect")


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(call: Call, x: ty.Tensor, widths: Sequence[int]) -> ty.Tensor:
    return _padded(x, widths, "edge")
