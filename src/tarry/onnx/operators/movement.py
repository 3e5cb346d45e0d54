"""Operators that rearrange, cut, join and pad tensors."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    axes_of,
    axis_of,
    is_always,
    require_count,
    require_rank,
    sliced,
)
from tarry.onnx.table import operator
from tarry.onnx.values import is_symbolic

# No axis is this long, so such a bound says "to the end" without entering a symbolic size.
_ENDLESS = 1 << 62


@operator("Reshape", 5, 25)
def reshape(x: Tensor, shape: list[int], /, *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [_kept_if_zero(size, x, axis) for axis, size in enumerate(shape)]
    return ty.reshape(x, shape)


def _kept_if_zero(size: int, x: Tensor, axis: int) -> int:
    """A size of 0 stands for that of the same axis of `x`, even if it was worked out."""
    if axis < x.ndim and is_always(size - x.shape[axis], 0):
        return size
    return x.shape[axis_of(axis, x.ndim)] if size == 0 else size


@operator("Flatten", 1, 25)
def flatten(x: Tensor, /, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return ty.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", 13, 25)
def squeeze(x: Tensor, axes: list[int] | None = None, /) -> Tensor:
    if axes is None:
        return ty.squeeze(x)
    dropped = axes_of(axes, x.ndim)
    if any(is_symbolic(x.shape[axis]) for axis in dropped):
        # A reshape makes it a requirement that the size is 1, where a squeeze would doubt it.
        return ty.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])
    return ty.squeeze(x, axis=tuple(dropped))


@operator("Squeeze", 1, 11)
def squeeze_11(x: Tensor, /, *, axes: list[int] | None = None) -> Tensor:
    return squeeze(x, axes or None)


@operator("Unsqueeze", 13, 25)
def unsqueeze(x: Tensor, axes: list[int], /) -> Tensor:
    return ty.expand_dims(x, axis=tuple(axes))


@operator("Unsqueeze", 1, 11)
def unsqueeze_11(x: Tensor, /, *, axes: list[int]) -> Tensor:
    return unsqueeze(x, axes)


@operator("Transpose", 1, 25)
def transpose(x: Tensor, /, *, perm: list[int] | None = None) -> Tensor:
    return ty.transpose(x, perm)


@operator("Expand", 8, 13)
def expand(x: Tensor, shape: list[int], /) -> Tensor:
    return ty.broadcast_to(x, ty.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", 6, 13)
def tile(x: Tensor, repeats: list[int], /) -> Tensor:
    require_count("repeats", repeats, x.ndim)
    return ty.tile(x, tuple(repeats))


@operator("Concat", 4, 13)
def concat(first: Tensor, /, *others: Tensor, axis: int) -> Tensor:
    return ty.concat([first, *others], axis=axis)


@operator("Split", 13, 18)
def split_13(
    x: Tensor,
    lengths: list[int] | None = None,
    /,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    extent = x.shape[axis]
    if num_outputs not in (None, outputs):
        raise ty.ArgumentError(f"num_outputs is {num_outputs}, and there are {outputs} outputs")
    if not lengths and num_outputs:
        length = (extent + outputs - 1) // outputs
        return tuple(sliced(x, axis, k * length, (k + 1) * length) for k in range(outputs))
    lengths = lengths or [extent // outputs] * outputs
    require_count("split", lengths, outputs)
    if sum(lengths) != extent or any(not is_symbolic(each) and each < 0 for each in lengths):
        raise ty.ShapeError(f"parts of {lengths} do not make up axis {axis} of shape {x.shape}")
    cuts = itertools.accumulate(lengths, initial=0)
    return tuple(sliced(x, axis, start, stop) for start, stop in itertools.pairwise(cuts))


@operator("Split", 2, 11)
def split_11(
    x: Tensor, /, *, axis: int = 0, outputs: int, split: list[int] | None = None
) -> tuple[Tensor, ...]:
    return split_13(x, split, axis=axis, outputs=outputs)


@operator("Slice", 10, 13)
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
    /,
) -> Tensor:
    axes = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    for name, numbers in (("ends", ends), ("axes", axes), ("steps", steps)):
        require_count(name, numbers, len(starts))
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, map(int, steps)):
        if step < 0 and (is_symbolic(start) or start < -1):
            # Going backwards from before the front gives the first element, and in Python none.
            start = max(start, -x.shape[axis])
        is_endless = not is_symbolic(end) and (end if step > 0 else -end) >= _ENDLESS
        key[axis] = slice(start, None if is_endless else end, step)
    return x[(*key, ...)]


def _cropped(x: Tensor, borders: list[tuple[int, int]]) -> Tensor:
    """`x` without what its negative borders take away."""
    for axis, (before, after) in enumerate(borders):
        front, back = max(-before, 0), max(-after, 0)
        if not (is_always(front, 0) and is_always(back, 0)):
            x = sliced(x, axis, front, max(x.shape[axis] - back, 0))
    return x


@operator("Pad", 11, 25)
def pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | None = None,
    axes: list[int] | None = None,
    /,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes = axes_of(axes, x.ndim)
    require_count("pads", pads, 2 * len(axes))
    given = dict(zip(axes, zip(pads, pads[len(axes) :])))
    borders = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [(max(before, 0), max(after, 0)) for before, after in borders]
    if not borders:
        return x
    if mode != "constant":
        return ty.pad(_cropped(x, borders), widths, mode)
    fill = ty.zeros((), x.dtype) if value is None else ty.reshape(value, ())
    return _cropped(ty.pad(x, widths, constant_values=fill), borders)  # type: ignore[arg-type]


@operator("CenterCropPad", 18, 18)
def center_crop_pad(x: Tensor, shape: list[int], /, *, axes: list[int] | None = None) -> Tensor:
    axes = axes_of(axes, x.ndim)
    require_count("shape", shape, len(axes))
    growths = [size - x.shape[axis] for axis, size in zip(axes, shape)]
    befores = [max(each, 0) // 2 - max(-each, 0) // 2 for each in growths]
    return pad(x, befores + [each - before for each, before in zip(growths, befores)], None, axes)


@operator("DepthToSpace", 1, 28)
def depth_to_space(x: Tensor, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    _check_blocks(x, blocksize)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        parts, order = (blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    blocks = ty.permute_dims(ty.reshape(x, (batch, *parts, height, width)), order)
    return ty.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth", 1, 28)
def space_to_depth(x: Tensor, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    _check_blocks(x, blocksize)
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    blocks = ty.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    blocks = ty.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ty.reshape(blocks, (batch, channels * blocksize**2, height, width))


def _check_blocks(x: Tensor, blocksize: int) -> None:
    require_rank("the input", x, 4)
    if blocksize < 1:
        raise ty.ArgumentError(f"blocksize must be at least 1, not {blocksize}")
