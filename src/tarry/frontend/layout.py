"""Logical strides. They alone decide contiguity, whether a reshape copies, and results' order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tarry.core import guards, sizes
from tarry.core.sizes import Shape, Size
from tarry.frontend.views import (
    Diagonal,
    Reshape,
    Slide,
    Step,
    View,
    Window,
    is_permuted,
    with_sizes,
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
            layout = layout._after(step)
        return layout

    def _after(self, step: Step) -> Layout:
        offset, old = self.offset, self.strides
        strides: Sequence[Size]
        if isinstance(step, Reshape):
            reshaped = self.reshaped(step.shape)
            assert reshaped is not None
            return reshaped
        if isinstance(step, Window):
            for start, stride in zip(step.starts, old):
                offset += start * stride
            strides = [0 if k is None else old[k] * jump for k, jump in zip(step.axes, step.steps)]
        elif isinstance(step, Diagonal):
            others = [stride for axis, stride in enumerate(old) if axis not in step.axes]
            strides = [*others, old[step.axes[0]] + old[step.axes[1]]]
        elif isinstance(step, Slide):
            strides = [*old, old[step.axis]]
        else:
            strides = step.strides
        return Layout(step.shape, tuple(strides), offset)

    def permuted(self, order: Sequence[int]) -> Layout:
        shape, strides = ([each[axis] for axis in order] for each in (self.shape, self.strides))
        return Layout(tuple(shape), tuple(strides), self.offset)

    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, with the axes in some order."""
        order = sorted(range(len(self.shape)), key=lambda axis: -sizes.hint(self.strides[axis]))
        return self.permuted(order).is_contiguous()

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


def _keeps_order(view: View) -> bool:
    return not is_permuted(view) and not any(isinstance(step, Slide) for step in view)


def axis_ranks(base: Shape, view: View) -> list[int | None]:
    """For each axis a number that grows towards the inside of memory; None if it does not move."""
    shape = view[-1].shape if view else base
    axes: Sequence[int | None]
    if not view or (len(view) == 1 and isinstance(view[0], Reshape)):
        axes = range(len(shape))
    elif isinstance(last := view[-1], Window) and _keeps_order(view[:-1]):
        axes = last.axes
    else:
        layout = Layout.of(tuple(map(sizes.hint, base)), with_sizes(view, sizes.hint))
        axes = [-abs(sizes.hint(stride)) or None for stride in layout.strides]
    return [None if size == 1 else axis for axis, size in zip(axes, shape)]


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
