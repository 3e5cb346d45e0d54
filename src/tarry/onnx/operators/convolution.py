"""Convolutions."""

from __future__ import annotations

import math
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators import windows
from tarry.onnx.operators.common import (
    along,
    converted,
    is_always,
    require_count,
    require_rank,
    widened,
)
from tarry.onnx.operators.sampling import sampled
from tarry.onnx.operators.windows import AutoPad, Sweep
from tarry.onnx.table import operator


def _window(weight: Tensor, kernel_shape: list[int] | None) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ty.ShapeError(f"kernel_shape is {kernel_shape}, and the weight is {weight.shape}")
    return weight.shape[2:]


@operator("Conv", 1, 22)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sweeps = windows.sweeps_of(_window(weight, kernel_shape), strides, dilations, pads)
    x, placement = windows.prepared(x, windows.placed(x, sweeps, auto_pad), 0)
    return ty.conv(x, weight, bias, groups=group, **placement)


def _trimming(sweep: Sweep, excess: int, auto_pad: AutoPad) -> Sweep:
    """A sweep that cuts `excess` off the result. A shortfall is made up at the end."""
    return sweep.sharing(excess, auto_pad) if excess > 0 else sweep._replace(before=0, after=excess)


@operator("ConvTranspose", 11, 22)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sweeps = windows.sweeps_of(_window(weight, kernel_shape), strides, dilations, pads)
    sweeps = windows.placed(x, sweeps, "VALID" if auto_pad == "VALID" else "NOTSET")
    extras = output_padding or [0] * len(sweeps)
    require_count("output_padding", extras, len(sweeps))
    if output_shape:
        require_count("output_shape", output_shape, len(sweeps))
    growths = []
    for axis, (sweep, extent, extra) in enumerate(zip(sweeps, x.shape[2:], extras)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis] if output_shape else extent * sweep.stride
            whole = (extent - 1) * sweep.stride + sweep.span + extra
            sweep = _trimming(sweep, int(whole - wanted), auto_pad)
        sweeps[axis] = sweep._replace(after=max(sweep.after - extra, 0))
        growths.append(max(extra - sweep.after, 0))
    x, placement = windows.prepared(x, sweeps, 0)
    if all(growth < sweep.stride for growth, sweep in zip(growths, sweeps)):
        return ty.conv_transpose(x, weight, bias, output_padding=growths, groups=group, **placement)
    result = ty.conv_transpose(x, weight, groups=group, **placement)
    result = ty.pad(result, [(0, growth) for growth in (0, 0, *growths)])
    return result if bias is None else result + along(bias, 1, x.ndim)


@operator("CausalConvWithState", 27, 29)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    /,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    require_rank("the input", x, 3)
    require_rank("the weight", weight, 3)
    batch, channels, length = x.shape
    state = (batch, channels, (weight.shape[2] - 1) * dilation)
    past = ty.zeros(state, x.dtype) if past is None else ty.reshape(past, state)
    if is_always(length, 0):
        return x, past
    whole = ty.concat([past, x], axis=2)
    result = ty.conv(widened(whole), weight, bias, dilation=dilation, groups=int(channels))
    result = result if activation == "none" else ty.silu(result)
    return converted(result, x.dtype), whole[:, :, length:]


@operator("DeformConv", 19, 22)
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    /,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = _window(weight, kernel_shape)
    sweeps = windows.placed(x, windows.sweeps_of(window, strides, dilations, pads), "NOTSET")
    batch, channels, *space = x.shape
    places = [sweep.places(extent) for sweep, extent in zip(sweeps, space)]
    # Each group of channels that shares its offsets is an image of its own.
    count, rank = batch * offset_group, len(space)
    images = ty.reshape(widened(x), (count, channels // offset_group, *space))
    shifts = ty.unstack(ty.reshape(offsets, (count, *window, rank, *places)), axis=1 + rank)
    points = [widened(a) + b for a, b in zip(shifts, windows.tap_positions(sweeps, places))]
    taps = sampled(images, points, "linear", "zeros")
    if mask is not None:
        taps = taps * ty.reshape(mask, (count, 1, *window, *places))
    depth = math.prod(weight.shape[1:])
    columns = ty.reshape(taps, (batch, group, depth, math.prod(places)))
    filters = ty.reshape(weight, (group, weight.shape[0] // group, depth))
    result = ty.reshape(filters @ columns, (batch, weight.shape[0], *places))
    return converted(result if bias is None else result + along(bias, 1, x.ndim), x.dtype)


@operator("Col2Im", 18, 18)
def columns_to_image(
    x: Tensor,
    space: list[int],
    window: list[int],
    /,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    require_rank("the input", x, 3)
    require_count("image_shape", space, len(window))
    sweeps = windows.sweeps_of(window, strides, dilations, pads)
    places = [sweep.places(extent) for sweep, extent in zip(sweeps, space)]
    flat, is_inside = windows.flat_positions(windows.tap_positions(sweeps, places), space)
    planes = (x.shape[0], x.shape[1] // math.prod(window))
    values = ty.where(is_inside, ty.reshape(x, (*planes, *window, *places)), 0)
    image = ty.index_add(ty.zeros((*planes, math.prod(space)), x.dtype), flat, values, axis=2)
    return ty.reshape(image, (*planes, *space))
