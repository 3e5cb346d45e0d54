"""Pooling."""

from __future__ import annotations

import math
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators import windows
from tarry.onnx.operators.common import converted, extremes, require_count, widened
from tarry.onnx.operators.windows import AutoPad, Sweep
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported


def _rounds_up(ceil_mode: int, auto_pad: AutoPad) -> bool:
    """With automatic padding, the specification gives one size for both modes."""
    return bool(ceil_mode) and auto_pad == "NOTSET"


def _winners(x: Tensor, peaks: Tensor, sweeps: list[Sweep], is_column_major: bool) -> Tensor:
    """Where in the flattened `x` each window first has its greatest element."""
    planes, space, rank = x.shape[:2], x.shape[2:], len(sweeps)
    area = math.prod(space)
    flat, is_inside = windows.flat_positions(windows.tap_positions(sweeps, peaks.shape[2:]), space)
    values = ty.reshape(x, (*planes, area))[:, :, flat]
    taps = tuple(range(2, 2 + rank))
    is_peak = (values == ty.expand_dims(peaks, axis=taps)) | ty.isnan(values)
    found = ty.min(ty.where(is_inside & is_peak, flat, area - 1), axis=taps)
    if is_column_major:
        found = ty.flatten(ty.reshape(ty.arange(area), space[::-1]).T)[found]
    return found + ty.reshape(ty.arange(math.prod(planes)) * area, (*planes, *[1] * rank))


@operator("MaxPool", 8, 22)
def max_pool(
    x: Tensor,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: list[int] | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    sweeps = windows.placed(x, windows.sweeps_of(kernel_shape, strides, dilations, pads), auto_pad)
    image, placement = windows.prepared(x, sweeps, extremes(x.dtype)[0])
    peaks = ty.max_pool(image, kernel_shape, ceil_mode=_rounds_up(ceil_mode, auto_pad), **placement)
    return (peaks,) if outputs == 1 else (peaks, _winners(x, peaks, sweeps, bool(storage_order)))


def _refuse_overhang(x: Tensor, sweeps: list[Sweep]) -> None:
    """Without `pads`, ONNX's reference counts what hangs over the end, unlike ONNX Runtime."""
    if any((extent - sweep.span) % sweep.stride != 0 for sweep, extent in zip(sweeps, x.shape[2:])):
        raise Unsupported("count_include_pad=1 and no pads, for a window that hangs over the end")


@operator("AveragePool", 7, 22)
def average_pool(
    x: Tensor,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sweeps = windows.placed(x, windows.sweeps_of(kernel_shape, strides, dilations, pads), auto_pad)
    if count_include_pad and not pads and _rounds_up(ceil_mode, auto_pad):
        _refuse_overhang(x, sweeps)

    def averages(image: Tensor) -> Tensor:
        image, placement = windows.prepared(image, sweeps, 0)
        return ty.avg_pool(
            image,
            kernel_shape,
            ceil_mode=_rounds_up(ceil_mode, auto_pad),
            count_include_pad=bool(count_include_pad),
            **placement,
        )

    if count_include_pad or windows.has_fixed_borders(sweeps):
        return averages(x)
    # The padding has become part of the image, so the share that it has is taken out again.
    wide = widened(x)
    return converted(averages(wide) / averages(ty.ones((1, 1, *x.shape[2:]), wide.dtype)), x.dtype)


def _check_order(p: int) -> None:
    if p < 1:
        raise ty.ArgumentError(f"p must be at least 1, not {p}")


@operator("LpPool", 2, 22)
def norm_pool(
    x: Tensor,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    kernel_shape: list[int],
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    _check_order(p)
    sweeps = windows.placed(x, windows.sweeps_of(kernel_shape, strides, dilations, pads), auto_pad)

    def averages(image: Tensor, rounds_up: bool) -> Tensor:
        image, placement = windows.prepared(image, sweeps, 0)
        return ty.avg_pool(image, kernel_shape, ceil_mode=rounds_up, **placement)

    powers = abs(widened(x)) ** p
    if _rounds_up(ceil_mode, auto_pad):
        # A window that hangs over the end has to count as a whole one, for its sum to be had.
        places = averages(powers, True).shape[2:]
        powers = ty.pad(powers, [(0, 0), (0, 0), *[(0, sweep.stride - 1) for sweep in sweeps]])
        means = averages(powers, False)[(..., *map(slice, places))]
    else:
        means = averages(powers, False)
    return converted((means * math.prod(kernel_shape)) ** (1 / p), x.dtype)


def _space(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool", 1, 22)
def global_average_pool(x: Tensor, /) -> Tensor:
    return ty.mean(x, axis=_space(x), keepdims=True)


@operator("GlobalMaxPool", 1, 22)
def global_max_pool(x: Tensor, /) -> Tensor:
    return ty.max(x, axis=_space(x), keepdims=True)


@operator("GlobalLpPool", 2, 22)
def global_norm_pool(x: Tensor, /, *, p: int = 2) -> Tensor:
    _check_order(p)
    return converted(
        ty.linalg.vector_norm(widened(x), axis=_space(x), keepdims=True, ord=p), x.dtype
    )


@operator("MaxUnpool", 9, 22)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: list[int] | None = None,
    /,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sweeps = windows.placed(x, windows.sweeps_of(kernel_shape, strides, None, pads), "NOTSET")
    if shape is None:
        shape = [*x.shape[:2]] + [
            (extent - 1) * sweep.stride + sweep.span - sweep.before - sweep.after
            for sweep, extent in zip(sweeps, x.shape[2:])
        ]
    require_count("output_shape", shape, x.ndim)
    result = ty.zeros(math.prod(shape), x.dtype)
    result[indices] = x
    return ty.reshape(result, shape)
