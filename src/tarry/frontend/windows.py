"""What convolution and pooling share: the arguments that place a window, and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tarry.core import guards, sizes
from tarry.core.errors import ArgumentError, ShapeError
from tarry.core.sizes import Size
from tarry.frontend import arguments, broadcasting, record, views
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.node import Node

PerAxis: TypeAlias = "int | Sequence[int]"
Widths: TypeAlias = "int | Sequence[int | Sequence[int]]"
Padding: TypeAlias = "Widths | Literal['same', 'valid']"
Border: TypeAlias = "tuple[Size, Size]"

# Of a stride, a dilation or a window's taps. Indices multiply them, and must stay within 64 bits.
LARGEST_COUNT = (1 << 31) - 1


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    extent: Size
    taps: int
    stride: int
    dilation: int
    before: Size = 0
    after: Size = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def slack(self) -> Size:
        """How far the window can move."""
        return self.before + self.extent + self.after - self.span


def spatial_rank(name: str, x: Tensor) -> int:
    if x.ndim < 3:
        raise ShapeError(
            f"{name} takes a tensor of shape (batch, channels, *space), not {static(x._shape)}: "
            "add the missing axes, as in x[None]",
            origins=record.origins(("the tensor", x)),
        )
    return x.ndim - 2


def channels_last(x: Tensor) -> tuple[int, ...]:
    return arguments.memory_order("channels_last", x)


def order_of(x: Tensor) -> broadcasting.Order:
    """The memory order of `x`. Strides do not place a unit axis, and here that may grow."""
    step = x._view[0] if len(x._view) == 1 else None
    if isinstance(step, views.Window) and step.axes == views.inverse(channels_last(x)):
        return channels_last(x)
    return broadcasting.order_of([x], x.ndim)


def for_each_axis(given: Any, x: Tensor, name: str) -> list[Any]:
    rank = x.ndim - 2
    if not arguments.is_sequence(given):
        return [given] * rank
    if len(given) != rank:
        raise ShapeError(
            f"{name} is one number, or one for each of the {rank} axes after the batch and the "
            f"channels of shape {static(x._shape)}, not {given!r}",
            origins=record.origins(("the tensor", x)),
        )
    return list(given)


def at_least(least: int, given: Any, name: str) -> int:
    value = arguments.integer(given, name)
    if value < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value}")
    return value


def counts(given: Any, x: Tensor, name: str, least: int = 1) -> list[int]:
    values = [at_least(least, each, name) for each in for_each_axis(given, x, name)]
    if max(values) > LARGEST_COUNT:
        raise ArgumentError(f"{name} must be at most {LARGEST_COUNT}, not {max(values)}")
    return values


def _border(given: Any) -> Border:
    pair = given if arguments.is_sequence(given) else (given, given)
    if len(pair) != 2:
        raise ArgumentError(
            f"the padding of an axis is a number or a (before, after) pair, not {given!r}"
        )
    return at_least(0, pair[0], "padding"), at_least(0, pair[1], "padding")


def _keeping_size(sweep: Sweep) -> Border:
    """The least border that gives `ceil(extent / stride)` places, with an odd unit at the end."""
    last = (sizes.ceil_divide(sweep.extent, sweep.stride) - 1) * sweep.stride
    total = sizes.maximum(last + sweep.span - sweep.extent, 0)
    return total // 2, total - total // 2


def sweeps(
    x: Tensor, window: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> list[Sweep]:
    """The user's arguments, checked, for each spatial axis of `x`."""
    strides, dilations = counts(stride, x, "stride"), counts(dilation, x, "dilation")
    bare = list(map(Sweep, x._shape[2:], window, strides, dilations))
    if not isinstance(padding, str):
        borders = list(map(_border, for_each_axis(padding, x, "padding")))
    elif padding in ("same", "valid"):
        borders = [_keeping_size(each) if padding == "same" else (0, 0) for each in bare]
    else:
        raise ArgumentError(f"padding is 'same', 'valid' or numbers, not {padding!r}")
    return [each._replace(before=b, after=a) for each, (b, a) in zip(bare, borders)]


def require_room(x: Tensor, along: Sequence[Sweep], overhang: bool = False) -> None:
    """Refuse a window that fits nowhere. With `overhang` it may stick out by less than a stride."""
    for axis, sweep in enumerate(along, 2):
        room = sweep.slack + sweep.span + (sweep.stride - 1 if overhang else 0)
        if not guards.at_most(sweep.span, room):
            raise ShapeError(
                f"a window that spans {sweep.span} does not fit along axis {axis} of shape "
                f"{static(x._shape)}, which is {sizes.hint(sweep.slack) + sweep.span} long with "
                "its padding",
                origins=record.origins(("the tensor", x)),
            )


def bordered(node: Node, borders: dict[int, Border], fill: float) -> Node:
    """`node` with a border on some axes. As one update, its producer writes it into place."""
    pairs = [borders.get(axis, (0, 0)) for axis in range(len(node.shape))]
    shape = tuple(before + extent + after for extent, (before, after) in zip(node.shape, pairs))
    arguments.check_size(shape)
    starts = tuple(before for before, _ in pairs)
    return build.update_slice(
        build.constant(fill, shape, node.dtype), node, starts, (1,) * len(shape)
    )
