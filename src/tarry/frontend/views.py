"""Views: how a tensor's elements are found in its storage.

A view is a short chain of steps. Reading replays it on the storage's node, and writing inverts it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tarry.core import guards, sizes
from tarry.core.sizes import Shape, Size
from tarry.ir import build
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


View: TypeAlias = tuple[Window | Reshape, ...]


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


def extended(base: Shape, view: View, step: Window | Reshape) -> View:
    """`view` of `base`, and then `step`, in as few steps as it takes."""
    if view and type(last := view[-1]) is type(step):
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


def read(node: Node, view: View) -> Node:
    for step in view:
        if isinstance(step, Reshape):
            node = build.reshape(node, step.shape)
            continue
        extents, steps, order = _cut(step)
        node = build.transpose(build.slice_(node, step.starts, steps, extents), order)
        distinct = tuple([1 if axis is None else size for axis, size in zip(step.axes, step.shape)])
        added = len(distinct) - len(extents)
        if distinct == step.shape or distinct != (1,) * added + node.shape:
            node = build.reshape(node, distinct)
        node = build.broadcast(node, step.shape)
    return node


def write(node: Node, view: View, value: Node) -> Node:
    """`node`, with `value` where `view` looks. The view must not repeat elements."""
    for step in view:
        # An axis that the base lacks can be cut down to nothing, which no slice of the base says.
        if isinstance(step, Window) and any(
            axis is None and guards.equal(size, 0) for axis, size in zip(step.axes, step.shape)
        ):
            return node
    bases = [node]
    for step in view[:-1]:
        bases.append(read(bases[-1], (step,)))
    for step, base in zip(reversed(view), reversed(bases)):
        if isinstance(step, Reshape):
            value = build.reshape(value, base.shape)
            continue
        extents, steps, order = _cut(step)
        value = build.reshape(value, tuple([extents[axis] for axis in order]))
        value = build.update_slice(base, build.transpose(value, inverse(order)), step.starts, steps)
    return value


def is_reshape(base: Shape, view: View) -> bool:
    """Whether `view` is plainly all of `base`, in row-major order."""
    if len(view) != 1 or isinstance(step := view[0], Reshape):
        return len(view) <= 1
    return (
        sizes.product(step.shape) == sizes.product(base) != 0
        and not step.is_broadcast
        and set(step.steps) <= {1}
        and not is_permuted(view)
    )


def is_broadcast(view: View) -> bool:
    return any(isinstance(step, Window) and step.is_broadcast for step in view)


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
            else Reshape(tuple(map(change, step.shape)))
            for step in view
        ]
    )


class Layout(NamedTuple):
    """Where a view's elements would be if its storage were in memory, counted in elements."""

    shape: Shape
    strides: Shape
    offset: Size

    @staticmethod
    def of(base: Shape, view: View) -> Layout:
        layout = Layout(base, sizes.row_major_strides(base), 0)
        for step in view:
            if isinstance(step, Reshape):
                reshaped = layout.reshaped(step.shape)
                assert reshaped is not None
                layout = reshaped
                continue
            offset = layout.offset
            for start, stride in zip(step.starts, layout.strides):
                offset += start * stride
            strides = [
                0 if axis is None else layout.strides[axis] * jump
                for axis, jump in zip(step.axes, step.steps)
            ]
            layout = Layout(step.shape, tuple(strides), offset)
        return layout

    def _runs(self) -> list[tuple[Size, Size]]:
        """The lengths and strides of the longest evenly spaced runs, innermost first."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(reversed(self.shape), reversed(self.strides)):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size == 1 or (runs and guards.equal(size, 1)):
                continue
            elif runs and guards.equal(runs[-1][0], 1):
                runs[-1] = (size, stride)
            elif runs and guards.equal(stride, runs[-1][0] * runs[-1][1]):
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        return runs

    def _is_empty(self) -> bool:
        return any(guards.equal(size, 0) for size in self.shape)

    def is_contiguous(self) -> bool:
        runs = self._runs()
        if len(runs) > 1:
            return self._is_empty()
        return not runs or guards.equal(runs[0][1], 1) or guards.at_most(runs[0][0], 1)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or None if no strides give that."""
        runs = self._runs()
        if len(runs) <= 1 or self._is_empty():
            unit = runs[0][1] if len(runs) == 1 else 1
            strides = [stride * unit for stride in sizes.row_major_strides(shape)]
            return Layout(shape, tuple(strides), self.offset)
        # Each run has to be shared out exactly among neighbouring new axes.
        strides, waiting = [], list(shape)
        for length, stride in runs:
            covered: Size = 1
            while covered == 1 or not guards.equal(covered, length):
                if not waiting:
                    return None
                strides.append(stride * covered)
                covered = covered * waiting.pop()
        return Layout(shape, (0,) * len(waiting) + tuple(reversed(strides)), self.offset)


def axis_ranks(base: Shape, view: View) -> list[int | None]:
    """For each axis a number that grows towards the inside of memory; None if it does not move."""
    shape = view[-1].shape if view else base
    axes: Sequence[int | None]
    if not view or (len(view) == 1 and isinstance(view[0], Reshape)):
        axes = range(len(shape))
    elif isinstance(last := view[-1], Window) and (len(view) == 1 or not is_permuted(view[:-1])):
        axes = last.axes
    else:
        layout = Layout.of(tuple(map(sizes.hint, base)), with_sizes(view, sizes.hint))
        axes = [-abs(sizes.hint(stride)) or None for stride in layout.strides]
    return [None if size == 1 else axis for axis, size in zip(axes, shape)]


def is_permuted(view: View) -> bool:
    for step in view:
        if isinstance(step, Window):
            axes = [axis for axis in step.axes if axis is not None]
            if axes != sorted(axes):
                return True
    return False


def memory_order(operands: Sequence[Sequence[int | None]], rank: int) -> tuple[int, ...]:
    """Axes from outermost to innermost, given each operand's `axis_ranks`.

    As in NumPy, one axis moves inside another only if every operand that has a view agrees.
    """
    order: list[int] = []
    for axis in reversed(range(rank)):
        place = 0
        for position, other in enumerate(order):
            votes = [
                mine > theirs
                for ranks in operands
                if (mine := ranks[axis]) is not None and (theirs := ranks[other]) is not None
            ]
            if not all(votes):
                break
            if votes:
                place = position + 1
        order.insert(place, axis)
    return tuple(order)
