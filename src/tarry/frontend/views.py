"""Views: how a tensor's elements are found in its storage.

A view is a short chain of steps. Reading replays it on the storage's node, and writing inverts it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tarry.core import guards, sizes
from tarry.core.sizes import Shape, Size
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.node import Node


class Window(NamedTuple):
    """Basic indexing, transposing, flipping and broadcasting, all in one step.

    Moving one place along axis `k` moves `steps[k]` places along axis `axes[k]` of the base, or
    nowhere if that is None. The first element is at `starts` in the base.
    """

    shape: Shape
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    starts: Shape
    is_broadcast: bool = False
    """Whether it is, or was cut from, a view that repeats elements."""


class Reshape(NamedTuple):
    shape: Shape


class Diagonal(NamedTuple):
    """Two axes of one size give way to a last axis, which moves along both."""

    shape: Shape
    axes: tuple[int, int]


class Slide(NamedTuple):
    """Overlapping windows: a new last axis also moves along `axis`."""

    shape: Shape
    axis: int


class Strided(NamedTuple):
    """Another library's layout, with gaps or overlaps, on a flat base. The strides are positive."""

    shape: Shape
    strides: tuple[int, ...]
    overlaps: bool


Step: TypeAlias = Window | Reshape | Diagonal | Slide | Strided
View: TypeAlias = tuple[Step, ...]


def fit(node: Node, shape: Shape) -> Node:
    """`node` under another spelling of its shape, which a guard makes equal."""
    if node.shape == shape:
        return node
    return build.slice_(node, (0,) * len(shape), (1,) * len(shape), shape)


def rearranging(base: Shape, axes: Sequence[int | None]) -> Window:
    """The whole of some axes of `base` in a new order, with a unit axis for each None."""
    shape = tuple([1 if axis is None else base[axis] for axis in axes])
    return Window(shape, tuple(axes), (1,) * len(shape), (0,) * len(base))


def broadcasting(base: Shape, shape: Shape) -> Window:
    """`base` stretched to `shape`, which its axes must match or meet with the int 1."""
    added = len(shape) - len(base)
    axes = [None] * added + [
        None if size == 1 and shape[added + axis] != 1 else axis for axis, size in enumerate(base)
    ]
    repeats = any(axis is None and size != 1 for axis, size in zip(axes, shape))
    return Window(shape, tuple(axes), (1,) * len(shape), (0,) * len(base), repeats)


def sealed(base: Shape) -> Window:
    """All of `base`, refusing writes as a broadcast does."""
    return rearranging(base, range(len(base)))._replace(is_broadcast=True)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _composed(inner: Window, outer: Window) -> Window:
    starts = list(inner.starts)
    for axis, step, start in zip(inner.axes, inner.steps, outer.starts):
        if axis is not None:
            starts[axis] += step * start
    axes = tuple([None if middle is None else inner.axes[middle] for middle in outer.axes])
    steps = [
        1 if middle is None or axis is None else step * inner.steps[middle]
        for axis, middle, step in zip(axes, outer.axes, outer.steps)
    ]
    is_broadcast = inner.is_broadcast or outer.is_broadcast
    return Window(outer.shape, axes, tuple(steps), tuple(starts), is_broadcast)


def extended(base: Shape, view: View, step: Step) -> View:
    """`view` of `base`, and then `step`, in as few steps as it takes."""
    if view and type(last := view[-1]) is type(step) and isinstance(step, (Window, Reshape)):
        view = view[:-1]
        if isinstance(last, Window) and isinstance(step, Window):
            step = _composed(last, step)
    before = view[-1].shape if view else base
    if step.shape == before and (
        isinstance(step, Reshape) or step == rearranging(before, range(len(before)))
    ):
        return view
    return (*view, step)


def _cut(window: Window) -> tuple[Shape, tuple[int, ...], tuple[int, ...]]:
    """The extents and steps on each axis of the base, and the order that the view has them in."""
    rank = len(window.starts)
    extents: list[Size] = [1] * rank
    steps = [1] * rank
    used = []
    for size, axis, step in zip(window.shape, window.axes, window.steps):
        if axis is not None:
            extents[axis], steps[axis] = size, 1 if size == 1 else step
            if size != 1:
                used.append(axis)
    # Unit axes stay where they are, so that only a true change of order is a transpose.
    order = list(range(rank))
    for place, axis in zip(sorted(used), used):
        order[place] = axis
    return tuple(extents), tuple(steps), tuple(order)


def _read_window(node: Node, window: Window) -> Node:
    extents, steps, order = _cut(window)
    node = build.transpose(build.slice_(node, window.starts, steps, extents), order)
    distinct = tuple([1 if axis is None else size for axis, size in zip(window.axes, window.shape)])
    added = len(distinct) - len(extents)
    if distinct == window.shape or distinct != (1,) * added + node.shape:
        node = build.reshape(node, distinct)
    return build.broadcast(node, window.shape)


def _read_strided(node: Node, step: Strided) -> Node:
    # Each axis picks evenly spaced windows that are just long enough for the axes inside it.
    for axis, (size, stride) in enumerate(zip(step.shape, step.strides)):
        inner = zip(step.shape[axis + 1 :], step.strides[axis + 1 :])
        span = 1 + sizes.total((extent - 1) * jump for extent, jump in inner)
        node = build.slide(node, axis, span)
        steps = (*[1] * axis, stride, 1)
        node = build.slice_(node, (0,) * len(steps), steps, (*step.shape[:axis], size, span))
    return build.reshape(node, step.shape)


def read(node: Node, view: View) -> Node:
    for step in view:
        if isinstance(step, Window):
            node = _read_window(node, step)
        elif isinstance(step, Reshape):
            node = build.reshape(node, step.shape)
        elif isinstance(step, Diagonal):
            node = build.gather(node, [build.iota(step.shape[-1:], 0)] * 2, step.axes)
            node = fit(build.transpose(node, (*range(1, len(step.shape)), 0)), step.shape)
        elif isinstance(step, Slide):
            node = fit(build.slide(node, step.axis, step.shape[-1]), step.shape)
        else:
            node = _read_strided(node, step)
    return node


def _affine(start: Size, step: int, positions: Node) -> Node:
    if step != 1:
        factor = build.size(step, positions.shape)
        positions = build.elementwise(primitives.MULTIPLY, positions, factor)
    if start == 0:
        return positions
    return build.elementwise(primitives.ADD, positions, build.size(start, positions.shape))


def _write_step(base: Node, step: Step, value: Node) -> Node:
    if isinstance(step, Window):
        extents, steps, order = _cut(step)
        value = build.reshape(value, tuple([extents[axis] for axis in order]))
        return build.update_slice(base, build.transpose(value, inverse(order)), step.starts, steps)
    if isinstance(step, Reshape):
        return build.reshape(value, base.shape)
    if isinstance(step, Diagonal):
        last, length = len(step.shape) - 1, step.shape[-1:]
        rest = [size for axis, size in enumerate(base.shape) if axis not in step.axes]
        value = fit(build.transpose(value, (last, *range(last))), (*length, *rest))
        return build.scatter(base, value, [build.iota(length, 0)] * 2, step.axes)
    assert isinstance(step, Strided)
    moves = [_affine(0, jump, build.iota(step.shape, k)) for k, jump in enumerate(step.strides)]
    positions = functools.reduce(functools.partial(build.elementwise, primitives.ADD), moves)
    return build.scatter(base, value, [positions], (0,))


def _lost_an_axis(view: View) -> bool:
    """Whether an axis that the base lacks is cut down to nothing, which no slice of it can say."""
    return any(
        axis is None and guards.equal(size, 0)
        for step in view
        if isinstance(step, Window)
        for axis, size in zip(step.axes, step.shape)
    )


def write(node: Node, view: View, value: Node) -> Node:
    """`node`, with `value` where `view` looks. The view must not repeat elements."""
    if not view:
        return value
    if _lost_an_axis(view):
        return node
    bases = [node]
    for step in view[:-1]:
        bases.append(read(bases[-1], (step,)))
    for step, base in zip(reversed(view), reversed(bases)):
        value = _write_step(base, step, value)
    return value


def scatter(
    node: Node,
    view: View,
    values: Node,
    positions: Sequence[Node],
    axes: tuple[int, ...],
    combiner: Combiner | None,
) -> Node:
    """`node`, after `build.scatter` into what `view` sees of it.

    A last window becomes part of the positions, so that the cost is that of the values alone.
    """
    window = view[-1] if view else None
    if (
        not isinstance(window, Window)
        or any(window.axes[axis] is None for axis in axes)
        or _lost_an_axis(view)
    ):
        return write(node, view, build.scatter(read(node, view), values, positions, axes, combiner))
    base, chosen = read(node, view[:-1]), positions[0].shape
    # The window's other axes, by the axis of the base that each moves along.
    rest = {along: k for k, along in enumerate(window.axes) if k not in axes and along is not None}
    whole = [
        along
        for along, k in sorted(rest.items())
        if (window.starts[along], window.steps[k], window.shape[k]) == (0, 1, base.shape[along])
    ]
    partial = [along for along in rest if along not in whole]
    shape = (*chosen, *(window.shape[rest[along]] for along in partial))
    padded = (*chosen, *[1] * len(partial))
    moves = {
        window.axes[k]: (window.steps[k], build.broadcast(build.reshape(each, padded), shape))
        for k, each in zip(axes, positions)
    }
    for place, along in enumerate(partial, len(chosen)):
        moves[along] = window.steps[rest[along]], build.iota(shape, place)
    indexed = tuple([along for along in range(len(base.shape)) if along not in whole])
    indices = [
        _affine(window.starts[along], *moves[along])
        if along in moves
        else build.size(window.starts[along], shape)
        for along in indexed
    ]
    values = build.reshape(values, (*chosen, *(window.shape[k] for k in rest.values())))
    order = [len(chosen) + list(rest).index(along) for along in partial + whole]
    values = build.transpose(values, (*range(len(chosen)), *order))
    return write(node, view[:-1], build.scatter(base, values, indices, indexed, combiner))


def is_reshape(base: Shape, view: View) -> bool:
    """Whether `view` is plainly all of `base`, in row-major order."""
    if len(view) != 1 or isinstance(step := view[0], Reshape):
        return len(view) <= 1
    return (
        isinstance(step, Window)
        and sizes.product(step.shape) == sizes.product(base) != 0
        and not step.is_broadcast
        and set(step.steps) <= {1}
        and not is_permuted(view)
    )


def is_broadcast(view: View) -> bool:
    return any(isinstance(step, Window) and step.is_broadcast for step in view)


def overlaps(view: View) -> bool:
    """Whether it is, or was cut from, windows that share elements."""
    return any(
        isinstance(step, Slide) or (isinstance(step, Strided) and step.overlaps) for step in view
    )


def is_static(view: View) -> bool:
    return all(
        type(size) is int
        for step in view
        for size in (step.shape + step.starts if isinstance(step, Window) else step.shape)
    )


def with_sizes(view: View, change: Callable[[Size], Size]) -> View:
    """`view` with each extent and start passed through `change`."""
    return tuple(
        [
            step._replace(
                shape=tuple(map(change, step.shape)), starts=tuple(map(change, step.starts))
            )
            if isinstance(step, Window)
            else step._replace(shape=tuple(map(change, step.shape)))
            for step in view
        ]
    )


def is_permuted(view: View) -> bool:
    """Whether its axes may lie in memory in another order than their own."""
    for step in view:
        if isinstance(step, Window):
            axes = [axis for axis in step.axes if axis is not None]
            if axes != sorted(axes):
                return True
        elif isinstance(step, Diagonal):
            return True
    return False
