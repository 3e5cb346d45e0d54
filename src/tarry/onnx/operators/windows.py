"""The attributes that place a window on an image, for convolutions and pooling alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import positions, require_count
from tarry.onnx.values import is_symbolic

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def places(self, extent: int) -> int:
        return (self.before + extent + self.after - self.span) // self.stride + 1

    def sharing(self, padding: int, auto_pad: AutoPad) -> Sweep:
        """With some padding shared between the ends. Only SAME_UPPER has an odd unit last."""
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return self._replace(before=before, after=padding - before)


def sweeps_of(
    window: Sequence[int],
    strides: list[int] | None,
    dilations: list[int] | None,
    pads: list[int] | None,
) -> list[Sweep]:
    rank = len(window)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    require_count("strides", strides, rank)
    require_count("dilations", dilations, rank)
    require_count("pads", pads, 2 * rank)
    if not rank or min(*window, *strides, *dilations) < 1:
        raise ty.ArgumentError(
            f"a window needs positive sizes, strides and dilations, not {list(window)}, {strides} "
            f"and {dilations}"
        )
    return list(map(Sweep, map(int, window), strides, dilations, pads[:rank], pads[rank:]))


def placed(x: Tensor, sweeps: list[Sweep], auto_pad: AutoPad) -> list[Sweep]:
    """The sweeps over an image, with the padding that `auto_pad` asks for."""
    require_count(f"a window on shape {x.shape}", sweeps, x.ndim - 2)
    if auto_pad == "NOTSET":
        return sweeps
    return [
        sweep.sharing(0 if auto_pad == "VALID" else _keeping_size(sweep, extent), auto_pad)
        for sweep, extent in zip(sweeps, x.shape[2:])
    ]


def _keeping_size(sweep: Sweep, extent: int) -> int:
    """The least padding that gives `ceil(extent / stride)` places."""
    if sweep.span == 1:
        return 0
    return max(sweep.span - 1 - (extent - 1) % sweep.stride, 0)


def has_fixed_borders(sweeps: list[Sweep]) -> bool:
    return not any(is_symbolic(sweep.before) or is_symbolic(sweep.after) for sweep in sweeps)


def prepared(x: Tensor, sweeps: list[Sweep], fill: float) -> tuple[Tensor, dict[str, Any]]:
    """An image and the keywords for one of Tarry's windowed operations.

    Those take only fixed padding, so any that depends on a symbolic size is put on here.
    """
    borders = [(sweep.before, sweep.after) for sweep in sweeps]
    steps = {
        "stride": [sweep.stride for sweep in sweeps],
        "dilation": [sweep.dilation for sweep in sweeps],
    }
    if has_fixed_borders(sweeps):
        return x, {**steps, "padding": borders}
    return ty.pad(x, [(0, 0), (0, 0), *borders], constant_values=fill), steps


def tap_positions(sweeps: list[Sweep], places: Sequence[int]) -> list[Tensor]:
    """For each axis, where each tap falls in the image. They broadcast to `(*taps, *places)`."""
    rank = len(sweeps)
    return [
        positions(sweep.taps, axis, 2 * rank) * sweep.dilation
        + positions(count, rank + axis, 2 * rank) * sweep.stride
        - sweep.before
        for axis, (sweep, count) in enumerate(zip(sweeps, places))
    ]


def flat_positions(coordinates: Sequence[Tensor], extents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Row-major positions in an image, and which are inside it. The others are 0."""
    flat, is_inside = ty.zeros((), ty.int64), ty.ones((), ty.bool)
    for coordinate, extent in zip(coordinates, extents):
        flat = flat * extent + coordinate
        is_inside = is_inside & (coordinate >= 0) & (coordinate < extent)
    return ty.where(is_inside, flat, 0), is_inside
