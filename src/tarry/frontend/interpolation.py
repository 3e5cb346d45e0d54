"""Resizing signals, images and volumes, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, float64, int64
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import (
    arguments,
    broadcasting,
    importing,
    lines,
    naming,
    record,
    repetition,
    symbolic,
    windows,
)
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import ADD, FLOOR

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "cubic", "area"]

# How many elements each filter reaches to either side.
_RADII = {"linear": 1, "cubic": 2}
_PYTORCH_MODES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


class _Stretch(NamedTuple):
    """How one axis changes. Coordinates are float64, so those of whole sizes floor exactly."""

    old: Size
    new: Size
    factor: float | None
    """The user's scale factor, if it is not just `new / old`."""

    def source(self, place: Term) -> Term:
        """A distance from the start of the new axis, as one along the old."""
        if self.factor is not None:
            return place / self.factor
        return place * _number(self.old, place) / _number(self.new, place)

    def covering(self, count: int) -> Size:
        """How many old elements the length of `count` new ones is, rounded up."""
        if self.factor is not None:
            return math.ceil(count / self.factor)
        return sizes.ceil_divide(count * self.old, self.new)


def _number(size: Size, like: Term) -> Term:
    return Term(build.size(size, like.node.shape)).astype(float64)


def _positions(shape: Shape, axis: int) -> Term:
    return Term(build.iota(shape, axis)).astype(float64)


def _sum(values: Term, axis: int) -> Term:
    return Term(build.reduce([values.node], (axis,), combiners.folding(ADD, values.dtype))[0])


def _nearest(node: Node, axis: int, stretch: _Stretch, offset: float) -> Node:
    times = sizes.exact_quotient(stretch.new, stretch.old)
    if stretch.factor is None and times is not None:
        return repetition.copied(node, axis, times, each_element=True)
    sources = stretch.source(_positions((stretch.new,), 0) + offset).astype(int64)
    return lines.moved(build.gather(node, [sources.node], (axis,)), 0, axis)


def _blended(node: Node, axis: int, sources: Term, weights: Term) -> Node:
    """Weighted sums along `axis`, given `[new, taps]` of each. Sources past an end repeat it."""
    rank = len(node.shape)
    taken = build.gather(node, [sources.astype(int64).node], (axis,))
    values = Term(build.transpose(taken, (*range(2, 2 + axis), 0, *range(2 + axis, rank + 1), 1)))
    new, taps = weights.node.shape
    spaced = (*lines.resized((1,) * rank, axis, new), taps)
    shares = build.reshape(weights.astype(node.dtype).node, spaced)
    share = Term(build.broadcast(shares, values.node.shape))
    # A tap with no share must not bring in a NaN or an infinity.
    return _sum(share.equals(0).choose(0, values * share), rank).node


def _area(node: Node, axis: int, stretch: _Stretch) -> Node:
    times = sizes.exact_quotient(stretch.old, stretch.new)
    if times is not None:
        blocks = (*node.shape[:axis], stretch.new, times, *node.shape[axis + 1 :])
        total = _sum(Term(build.reshape(node, blocks)), axis + 1)
        return (total / _number(times, total).astype(total.dtype)).node
    shape = (stretch.new, stretch.covering(1) + 1)
    place = _positions(shape, 0)
    first, end = (
        stretch.source(place).apply(FLOOR),
        stretch.source(place + 1).apply(primitives.CEIL),
    )
    sources = first + _positions(shape, 1)
    return _blended(node, axis, sources, (sources < end).choose(1 / (end - first), 0))


def _filter(mode: str, distance: Term, slope: float) -> Term:
    """A tent, or Keys's cubic with the given slope at a distance of 1."""
    x = abs(distance)
    if mode == "linear":
        return (x < 1).choose(1 - x, 0)
    near = (x * (slope + 2) - (slope + 3)) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * slope
    return (x < 1).choose(near, (x < 2).choose(far, 0))


def _sampled(node: Node, axis: int, stretch: _Stretch, mode: str, align_corners: bool) -> Node:
    radius = _RADII[mode]
    shape = (stretch.new, 2 * radius)
    place = _positions(shape, 0)
    if align_corners:
        gaps = sizes.maximum(stretch.new - 1, 1)
        centre = _Stretch(stretch.old - 1, gaps, None).source(place)
    else:
        centre = stretch.source(place + 0.5) - 0.5
    sources = centre.apply(FLOOR) + (1 - radius) + _positions(shape, 1)
    return _blended(node, axis, sources, _filter(mode, sources - centre, slope=-0.75))


def _smoothed(node: Node, axis: int, stretch: _Stretch, mode: str) -> Node:
    """Pillow's way: the filter widens as the axis shrinks, and what lies past an end has no say."""
    radius = _RADII[mode]
    shape = (stretch.new, sizes.maximum(stretch.covering(2 * radius), 2 * radius))
    place = _positions(shape, 0)
    centre = stretch.source(place + 0.5) - 0.5
    width = stretch.source(place.like(1)).apply(primitives.MAXIMUM, 1)
    sources = (centre - width * radius).apply(FLOOR) + 1 + _positions(shape, 1)
    inside = (sources > -1) & (sources < _number(stretch.old, place))
    weights = inside.choose(_filter(mode, (sources - centre) / width, slope=-0.5), 0)
    totals = build.reshape(_sum(weights, 1).node, (stretch.new, 1))
    return _blended(node, axis, sources, weights / Term(build.broadcast(totals, shape)))


def _scaled(old: Size, given: Any) -> _Stretch:
    factor = symbolic.concrete(importing.weak(given))
    if not isinstance(factor, (int, float)) or not 0 < factor < math.inf:
        raise ArgumentError(f"scale_factor must be a positive number, not {factor!r}")
    if factor == int(factor):
        return _Stretch(old, old * int(factor), None)
    return _Stretch(old, symbolic.size_of(math.floor(symbolic.exposed(old) * factor)), factor)


def _stretches(x: Tensor, size: Any, scale_factor: Any) -> list[_Stretch]:
    windows.spatial_rank("interpolate", x)
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes either size or scale_factor")
    if size is None:
        factors = windows.for_each_axis(scale_factor, x, "scale_factor")
        found = list(map(_scaled, x._shape[2:], factors))
    else:
        wanted = [arguments.size(each, "size") for each in windows.for_each_axis(size, x, "size")]
        found = [_Stretch(old, new, None) for old, new in zip(x._shape[2:], wanted)]
    shape = (*x._shape[:2], *(each.new for each in found))
    if not all(guards.at_most(1, each) for each in (*x._shape[2:], *shape[2:])):
        raise ShapeError(
            f"cannot interpolate from shape {static(x._shape)} to {static(shape)}: each spatial "
            "axis needs an element",
            origins=record.origins(("the tensor", x)),
        )
    arguments.check_size(shape)
    return found


def _check_options(x: Tensor, mode: Mode, align_corners: bool, antialias: bool) -> None:
    if mode not in get_args(Mode):
        known = ", ".join(map(repr, get_args(Mode)))
        ours = _PYTORCH_MODES.get(str(mode))
        advice = f": use {ours!r}, for any number of axes" if ours else ""
        raise ArgumentError(f"the mode of interpolate is one of {known}, not {mode!r}{advice}")
    if (align_corners or antialias) and mode not in _RADII:
        raise ArgumentError(
            f"align_corners and antialias are for 'linear' and 'cubic', not {mode!r}"
        )
    if align_corners and antialias:
        raise ArgumentError("interpolate takes align_corners or antialias, not both")
    if not (mode.startswith("nearest") or x.dtype.is_float):
        raise DTypeError(
            f"{mode} interpolation takes floats, not {x.dtype}: convert with astype",
            origins=record.origins(("the tensor", x)),
        )


@operation(x=ALL, names=naming.kept)
def interpolate(
    x: Tensor,
    /,
    size: int | Sequence[int] | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """`(batch, channels, *space)` resized to `size`, or by `scale_factor`, as in PyTorch.

    "nearest" takes the element at the start of each new one, and "nearest-exact" that at its
    middle. "area" averages all that it overlaps. For "linear" and "cubic", `align_corners` lines up
    the middles of the end elements instead of their outer edges, and `antialias` filters as Pillow
    does. The result keeps the memory order of `x`.

    >>> x = ty.asarray([[[0.0, 4.0]]])
    >>> ty.interpolate(x, 4).tolist(), ty.interpolate(x, scale_factor=2, mode="linear").tolist()
    ([[[0.0, 0.0, 4.0, 4.0]]], [[[0.0, 1.0, 3.0, 4.0]]])
    """
    _check_options(x, mode, align_corners, antialias)
    stretches = dict(enumerate(_stretches(x, size, scale_factor), 2))
    order = windows.order_of(x)
    node = broadcasting.read_in(x, x._shape, order)
    if not mode.startswith("nearest"):
        node = record.widened(node)
    # An outer axis is resized in whole rows, which is cheap. So inner ones, which look up each
    # element, take their turn when there are fewest: first if the tensor grows, last if it shrinks.
    turns = [(axis, stretches[k]) for axis, k in enumerate(order or range(x.ndim)) if k >= 2]
    grows = sum(sizes.hint(each.new - each.old) for each in stretches.values()) > 0
    for axis, stretch in reversed(turns) if grows else turns:
        if stretch.new == stretch.old and stretch.factor is None:
            continue
        if mode == "area":
            node = _area(node, axis, stretch._replace(factor=None))
        elif mode not in _RADII:
            node = _nearest(node, axis, stretch, 0.5 if mode == "nearest-exact" else 0)
        elif antialias:
            node = _smoothed(node, axis, stretch, mode)
        else:
            node = _sampled(node, axis, stretch, mode, align_corners)
    return broadcasting.restored(record.result(record.convert(node, x.dtype), x.device), order)
