"""Convolution and pooling, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tarry as ty
from tarry.torch_backend.table import Call, lowers, widened

Sizes = Sequence[int]

# PyTorch's weights would be laid out for a direct convolution at every call. With this many
# features to each position of the result, it costs less to lay out the image's windows instead.
_FEATURES_PER_POSITION = 8


def _each(values: Sizes, rank: int) -> tuple[int, ...]:
    """A list of one number stands for that number on every axis."""
    return tuple(values) * (rank if len(values) == 1 else 1)


def _pulled_back(function: Callable[..., ty.Tensor], cotangent: ty.Tensor, *xs: ty.Tensor) -> Any:
    return ty.vjp(function, *map(widened, xs))[1](widened(cotangent))


def _has_elements(x: Any, weight: Any, *rest: Any) -> bool:
    return bool(x.numel() != 0 and weight.numel() != 0)


def _windows(
    x: ty.Tensor, window: Sizes, stride: Sizes, dilation: Sizes, borders: Sequence[tuple[int, int]]
) -> ty.Tensor:
    """The last axes of `x` become the positions of windows, and as many more run within each."""
    rank = len(window)
    padded = ty.pad(x, [*[(0, 0)] * (x.ndim - rank), *borders])
    spans = tuple([(size - 1) * gap + 1 for size, gap in zip(window, dilation)])
    slid = ty.sliding_window_view(padded, spans, tuple(range(-rank, 0)))
    return slid[(..., *[slice(None, None, step) for step in (*stride, *dilation)])]


def _convolved(
    x: ty.Tensor,
    weight: ty.Tensor,
    bias: ty.Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> ty.Tensor:
    rank = x.ndim - 2
    placing: dict[str, Any] = {
        "stride": _each(stride, rank),
        "padding": _each(padding, rank),
        "dilation": _each(dilation, rank),
        "groups": groups,
    }
    if transposed:
        return ty.conv_transpose(
            x, weight, bias, output_padding=_each(output_padding, rank), **placing
        )
    return ty.conv(x, weight, bias, **placing)


@lowers("convolution", accepts=_has_elements)
def convolution(
    call: Call, x: ty.Tensor, weight: ty.Tensor, bias: ty.Tensor | None, *placing: Any
) -> ty.Tensor:
    stride, padding, dilation, transposed, _, groups = placing
    is_static = all(type(size) is int for size in (*x.shape, *weight.shape))
    if transposed or groups != 1 or not is_static:
        return _convolved(x, weight, bias, *placing)
    rank, features = x.ndim - 2, weight.shape[0]
    borders = [(width, width) for width in _each(padding, rank)]
    windows = _windows(x, weight.shape[2:], _each(stride, rank), _each(dilation, rank), borders)
    windows = ty.moveaxis(windows, 1, rank + 1)
    positions = windows.shape[: rank + 1]
    if math.prod(positions) * _FEATURES_PER_POSITION > features:
        return _convolved(x, weight, bias, *placing)
    rows = ty.reshape(widened(windows), (math.prod(positions), -1))
    sums = rows @ ty.reshape(widened(weight), (features, -1)).mT
    sums = sums if bias is None else sums + widened(bias)
    return ty.moveaxis(ty.reshape(sums, (*positions, features)), -1, 1)


@lowers("convolution_backward", accepts=_has_elements)
def convolution_gradients(
    call: Call, cotangent: ty.Tensor, x: ty.Tensor, weight: ty.Tensor, bias_shape: Any, *rest: Any
) -> tuple[ty.Tensor, ...]:
    *placing, _ = rest
    gradients = _pulled_back(lambda x, w: _convolved(x, w, None, *placing), cotangent, x, weight)
    return *gradients, ty.sum(widened(cotangent), axis=(0, *range(2, x.ndim)))


def _as_batch(x: ty.Tensor, rank: int, function: Callable[[ty.Tensor], ty.Tensor]) -> ty.Tensor:
    return function(x) if x.ndim == rank + 2 else function(x[None])[0]


def _placing(rank: int, window: Sizes, stride: Sizes, padding: Sizes, ceil: bool) -> dict[str, Any]:
    return {
        "kernel_size": _each(window, rank),
        "stride": _each(stride or window, rank),
        "padding": _each(padding, rank),
        "ceil_mode": ceil,
    }


def _winners(x: ty.Tensor, peaks: ty.Tensor, placing: dict[str, Any]) -> ty.Tensor:
    """Where in its plane each window has its peak: the last NaN, or else the first of equals."""
    rank = len(placing["stride"])
    space, places = x.shape[-rank:], [slice(count) for count in peaks.shape[-rank:]]
    borders = [(width, width + step) for width, step in zip(placing["padding"], placing["stride"])]

    def windows(plane: ty.Tensor) -> ty.Tensor:
        slid = _windows(
            plane, placing["kernel_size"], placing["stride"], placing["dilation"], borders
        )
        return slid[(..., *places, *[slice(None)] * rank)]

    # They count from 1, so that the border's zeros are no position.
    size = math.prod(space)
    positions = windows(ty.reshape(ty.iota((size,), dtype=ty.int64) + 1, space))
    values, axes = windows(x), tuple(range(-rank, 0))
    is_peak = (values == peaks[(..., *[None] * rank)]) & (positions > 0)
    first = ty.min(ty.where(is_peak, positions, size), axis=axes)
    last_nan = ty.max(ty.where(values != values, positions, 0), axis=axes)
    return ty.where(last_nan > 0, last_nan, first) - 1


def _pooling(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        call: Call,
        x: ty.Tensor,
        window: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil: bool,
    ) -> tuple[ty.Tensor, ty.Tensor | None]:
        placing = _placing(rank, window, stride, padding, ceil)
        placing["dilation"] = _each(dilation, rank)
        peaks = _as_batch(x, rank, lambda x: ty.max_pool(x, **placing))
        return peaks, _winners(x, peaks, placing) if 1 in call.used else None

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def max_pool_gradient(call: Call, cotangent: ty.Tensor, x: ty.Tensor, *rest: Any) -> ty.Tensor:
        planes, size = x.shape[:-rank], math.prod(x.shape[-rank:])
        starts = ty.reshape(ty.iota((math.prod(planes),), dtype=ty.int64), (*planes, *[1] * rank))
        cotangent = widened(cotangent)
        sums = ty.index_add(
            ty.zeros((x.size,), cotangent.dtype), starts * size + rest[-1], cotangent
        )
        return ty.reshape(sums, x.shape)

    def is_plain_average(x: Any, *rest: Any) -> bool:
        return bool(x.is_floating_point()) and rest[-1] is None

    @lowers(f"avg_pool{rank}d", accepts=is_plain_average)
    def average_pool(
        call: Call,
        x: ty.Tensor,
        window: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil: bool,
        counts_padding: bool,
        divisor: None,
    ) -> ty.Tensor:
        placing = _placing(rank, window, stride, padding, ceil)
        return _as_batch(
            x, rank, lambda x: ty.avg_pool(x, count_include_pad=counts_padding, **placing)
        )

    @lowers(f"avg_pool{rank}d_backward", accepts=is_plain_average)
    def average_pool_gradient(call: Call, cotangent: ty.Tensor, x: ty.Tensor, *rest: Any) -> Any:
        return _pulled_back(lambda x: average_pool(call, x, *rest), cotangent, x)[0]

    @lowers(f"_adaptive_avg_pool{rank}d", accepts=lambda x, size: x.numel() != 0 and all(size))
    def adaptive_pool(call: Call, x: ty.Tensor, size: Sizes) -> ty.Tensor:
        return _as_batch(x, rank, lambda x: ty.interpolate(x, tuple(size), mode="area"))

    @lowers(f"_adaptive_avg_pool{rank}d_backward", accepts=_has_elements)
    def adaptive_pool_gradient(call: Call, cotangent: ty.Tensor, x: ty.Tensor) -> Any:
        size = cotangent.shape[-rank:]
        return _pulled_back(lambda x: adaptive_pool(call, x, size), cotangent, x)[0]


_pooling(2)
_pooling(3)
