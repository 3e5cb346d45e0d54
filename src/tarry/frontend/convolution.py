"""Convolution and its transpose. Operands have PyTorch's axes; results are channels-last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tarry.core import guards, sizes
from tarry.core.dtypes import REALS, DType
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import arguments, broadcasting, importing, lines, naming, record, windows
from tarry.frontend.declaration import operation
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.frontend.windows import Padding, PerAxis, Sweep, Widths
from tarry.ir import build, primitives
from tarry.ir.node import Node


class _Operands:
    """The checked operands of either operation, in the dtype that they are accumulated in."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Any, groups: int, transposed: bool) -> None:
        self.name = "conv_transpose" if transposed else "conv"
        self.x, self.weight = x, weight
        self.bias = None if bias is None else importing.as_tensor_among(bias, [x, weight])
        given = [x, weight] if self.bias is None else [x, weight, self.bias]
        self.device = record.device_of(given)
        self.dtype: DType = importing.promoted(given)
        if self.dtype not in REALS:
            raise DTypeError(f"{self.name} takes integers or floats, not a bias of {self.dtype}")
        self.rank = windows.spatial_rank(self.name, x)
        self.groups = windows.at_least(1, groups, "groups")
        self.order = windows.channels_last(x)
        self.channels, self.features = self._sizes_of_a_group(transposed)
        self.window = [guards.pin(size) for size in weight._shape[2:]]
        if 0 in self.window:
            raise self.mismatch("the window is empty")

    def _sizes_of_a_group(self, transposed: bool) -> tuple[Size, Size]:
        layout = "(in, out / groups, *window)" if transposed else "(out, in / groups, *window)"
        if self.weight.ndim != self.x.ndim:
            raise self.mismatch(f"the weight is {layout}, and needs as many axes as the input")
        whole, share = self.weight._shape[:2]
        if not guards.equal(whole % self.groups, 0):
            raise self.mismatch(
                f"the weight is {layout}, and {self.groups} groups cannot share its first axis"
            )
        channels, features = whole // self.groups, share
        if not transposed:
            channels, features = features, channels
        if not guards.equal(self.x._shape[1], self.groups * channels):
            raise self.mismatch(
                f"the input has {sizes.hint(self.x._shape[1])} channels on axis 1, and the "
                f"weight, which is {layout}, takes {self.groups * sizes.hint(channels)}"
            )
        outputs, bias = self.groups * features, self.bias
        if bias is not None and not (bias.ndim == 1 and guards.equal(bias._shape[0], outputs)):
            raise self.mismatch(
                f"the bias has shape {static(bias._shape)}, and needs ({sizes.hint(outputs)},)"
            )
        return channels, features

    def mismatch(self, reason: str) -> ShapeError:
        return ShapeError(
            f"{self.name} cannot apply a weight of shape {static(self.weight._shape)} to shape "
            f"{static(self.x._shape)}: {reason}",
            origins=record.origins(
                ("the input", self.x), ("the weight", self.weight), ("the bias", self.bias)
            ),
        )

    def _wide(self, node: Node) -> Node:
        return record.widened(record.convert(node, self.dtype))

    def images(self, borders: Sequence[windows.Border]) -> Node:
        """The input, padded, as `[batch, *space, groups, channels]`."""
        node = self._wide(broadcasting.read_in(self.x, self.x._shape, self.order))
        node = fit(node, (*node.shape[:-1], self.groups * self.channels))
        node = windows.bordered(node, dict(enumerate(borders, 1)), 0)
        return build.reshape(node, (*node.shape[:-1], self.groups, self.channels))

    def filters(self, first: Size, second: Size) -> Node:
        """The weight as `[groups, first, second, *window]`."""
        node = fit(
            self._wide(record.read(self.weight)), (self.groups * first, second, *self.window)
        )
        return build.reshape(node, (self.groups, first, second, *self.window))

    def result(self, sums: Node) -> Tensor:
        """What the user sees of `[batch, *positions, groups, features]`."""
        shape = (*sums.shape[:-2], self.groups * self.features)
        arguments.check_size(shape)
        node = build.reshape(sums, shape)
        if self.bias is not None:
            bias = build.broadcast(fit(self._wide(record.read(self.bias)), shape[-1:]), shape)
            node = build.elementwise(primitives.ADD, node, bias)
        made = record.result(build.convert(node, self.dtype), self.device)
        return broadcasting.restored(made, self.order)


def _convolved(x: Node, weight: Node, strides: tuple[int, ...], dilations: tuple[int, ...]) -> Node:
    """`build.conv` of a window that is known to fit, so its sizes need no floor at zero."""
    sums = build.conv(x, weight, strides, dilations)
    places = [
        (extent - (taps - 1) * dilation - 1) // stride + 1
        for extent, taps, stride, dilation in zip(x.shape[1:], weight.shape, strides, dilations)
    ]
    return fit(sums, (x.shape[0], *places, *sums.shape[-2:]))


@operation(x=REALS, weight=REALS, names=naming.kept)
def conv(
    x: Tensor,
    weight: Tensor,
    /,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Slides `(out, in / groups, *window)` filters over `(batch, in, *space)`, without a flip.

    `stride`, `padding` and `dilation` are one number, or one for each spatial axis. An axis's
    padding, which is of zeros, may also be a (before, after) pair. `padding="same"` gives
    `ceil(size / stride)` places. The result is channels-last in memory.

    >>> x, weight = ty.asarray([[[1.0, 2.0, 4.0]]]), ty.asarray([[[-1.0, 1.0]]])
    >>> ty.conv(x, weight).tolist(), ty.conv(x, weight, padding=[(1, 0)]).tolist()
    ([[[1.0, 2.0]]], [[[1.0, 1.0, 2.0]]])
    """
    operands = _Operands(x, weight, bias, groups, transposed=False)
    along = windows.sweeps(x, operands.window, stride, padding, dilation)
    windows.require_room(x, along)
    filters = operands.filters(operands.features, operands.channels)
    sums = _convolved(
        operands.images([(each.before, each.after) for each in along]),
        build.transpose(filters, (*range(3, 3 + operands.rank), 0, 2, 1)),
        tuple(each.stride for each in along),
        tuple(each.dilation for each in along),
    )
    return operands.result(sums)


class _Phases(NamedTuple):
    """Neighbouring places in each stride of a transposed convolution that use equally many taps.

    Place `phase + p` of stride `j`, for `p < width`, is the sum over `t` of
    `x[j - delay - t * dilation] * weight[first_tap + p + t * tap_step]`.
    """

    phase: int
    width: int
    first_tap: int
    taps: int
    tap_step: int
    delay: int
    dilation: int

    @property
    def reach(self) -> int:
        """How far back it reads."""
        return self.delay + (self.taps - 1) * self.dilation


def _phases(sweep: Sweep) -> list[_Phases]:
    """The places that any tap reaches. Without dilation they come in at most two runs."""
    common = math.gcd(sweep.stride, sweep.dilation)
    tap_step, dilation = sweep.stride // common, sweep.dilation // common
    runs: list[_Phases] = []
    for first_tap in range(min(sweep.taps, tap_step)):
        delay, phase = divmod(first_tap * sweep.dilation, sweep.stride)
        taps = len(range(first_tap, sweep.taps, tap_step))
        if runs and sweep.dilation == 1 and runs[-1].taps == taps:
            runs[-1] = runs[-1]._replace(width=runs[-1].width + 1)
        else:
            runs.append(_Phases(phase, 1, first_tap, taps, tap_step, delay, dilation))
    return runs


def _phase_sums(images: Node, filters: Node, runs: Sequence[_Phases]) -> Node:
    """One convolution with a run's phases as features: `[batch, j, p, j, p..., groups, features]`.

    `filters` is `[groups, channels, features, *window]`.
    """
    rank, (groups, channels, features) = len(runs), filters.shape[:3]
    for axis, run in enumerate(runs, 3):
        last_tap = run.first_tap + (run.taps - 1) * run.tap_step
        filters = build.slide(filters, axis, run.width)
        filters = lines.part(filters, axis, last_tap, run.taps, -run.tap_step)
    counts = [run.width for run in runs]
    order = (*range(3, 3 + rank), 0, 1, *range(3 + rank, 3 + 2 * rank), 2)
    shape = (*(run.taps for run in runs), groups, channels, math.prod(counts) * features)
    filters = build.reshape(build.transpose(filters, order), shape)
    sums = _convolved(images, filters, (1,) * rank, tuple(run.dilation for run in runs))
    sums = build.reshape(sums, (*sums.shape[:-1], *counts, features))
    pairs = _interleaved(range(1, 1 + rank), range(2 + rank, 2 + 2 * rank))
    return build.transpose(sums, (0, *pairs, 1 + rank, 2 + 2 * rank))


def _interleaved(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(zip(first, second)))


def _spread(operands: _Operands, along: Sequence[Sweep], extents: Shape) -> Node:
    """The transposed convolution, worked out in whole strides and then cut to `extents`."""
    phases = [_phases(sweep) for sweep in along]
    strides = [sweep.stride for sweep in along]
    firsts = [sweep.before // sweep.stride for sweep in along]
    ends = [sizes.ceil_divide(s.before + extent, s.stride) for s, extent in zip(along, extents)]
    lengths = [end - first for first, end in zip(firsts, ends)]
    borders = [
        (sizes.maximum(max(run.reach for run in runs) - first, 0), sizes.maximum(end - s.extent, 0))
        for s, runs, first, end in zip(along, phases, firsts, ends)
    ]
    images = operands.images(borders)
    filters = operands.filters(operands.channels, operands.features)
    batch, tail = images.shape[0], (operands.groups, operands.features)
    whole = build.constant(0, (batch, *_interleaved(lengths, strides), *tail), images.dtype)
    for runs in itertools.product(*phases):
        seen = images
        for axis, run in enumerate(runs):
            start = borders[axis][0] + firsts[axis] - run.reach
            seen = lines.part(seen, 1 + axis, start, lengths[axis] + run.reach - run.delay)
        starts = (0, *_interleaved([0] * len(runs), [run.phase for run in runs]), 0, 0)
        sums = _phase_sums(seen, filters, runs)
        whole = build.update_slice(whole, sums, starts, (1,) * len(starts))
    merged = (batch, *(length * stride for length, stride in zip(lengths, strides)), *tail)
    starts = (0, *(sweep.before % sweep.stride for sweep in along), 0, 0)
    steps = (1,) * len(starts)
    return build.slice_(build.reshape(whole, merged), starts, steps, (batch, *extents, *tail))


@operation(x=REALS, weight=REALS, names=naming.kept)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    /,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Widths = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`: each element adds a copy of an `(in, out / groups, *window)` filter.

    The copies are `stride` apart. `padding` is cut from the ends of the result, and then
    `output_padding` is given back at the far end. The result is channels-last in memory.

    >>> x, weight = ty.asarray([[[1.0, 10.0]]]), ty.asarray([[[1.0, 2.0, 3.0]]])
    >>> ty.conv_transpose(x, weight, stride=2).tolist()
    [[[1.0, 2.0, 13.0, 20.0, 30.0]]]
    """
    operands = _Operands(x, weight, bias, groups, transposed=True)
    if isinstance(padding, str):
        raise ArgumentError(f"the padding of conv_transpose is numbers, not {padding!r}")
    along = windows.sweeps(x, operands.window, stride, padding, dilation)
    extents = []
    for sweep, extra in zip(along, windows.counts(output_padding, x, "output_padding", least=0)):
        if extra >= max(sweep.stride, sweep.dilation):
            raise ArgumentError(
                f"output_padding ({extra}) must be less than the stride ({sweep.stride}) or the "
                f"dilation ({sweep.dilation})"
            )
        full = (sweep.extent - 1) * sweep.stride + sweep.span + extra
        extents.append(full - sweep.before - sweep.after)
        if not (guards.at_most(1, sweep.extent) and guards.at_most(1, extents[-1])):
            raise operands.mismatch("nothing is left of an axis once its padding is cut off")
    return operands.result(_spread(operands, along, tuple(extents)))
