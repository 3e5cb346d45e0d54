"""Fusing a concatenation into its reader, by cutting the reader's loops where the parts meet.

Each cell between the cuts becomes a kernel that reads one part, so no element pays for a test.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cmp_to_key
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Shape, Size, Variable
from tarry.ir.node import Node
from tarry.schedule.indexing import symbols_that_vary
from tarry.schedule.kernel import Loops

# Enough for a stencil that wraps or is padded in three dimensions.
MOST_CELLS = 27


class Span(NamedTuple):
    start: Size
    stop: Size


def starts_of(concat: Node) -> list[Size]:
    """Where each part begins along the axis."""
    extents = [part.shape[concat.attributes[0]] for part in concat.operands]
    return [0, *itertools.accumulate(extents[:-1])]


def _crossings(concat: Node, index: Shape) -> tuple[Variable | None, list[Size]] | None:
    """The loop that moves along the axis, and the step at which it crosses each border."""
    position, borders = index[concat.attributes[0]], starts_of(concat)[1:]
    moving = symbols_that_vary(position)
    if not moving:
        return None, [border - position for border in borders]
    loop = next(iter(moving))
    if len(moving) > 1 or not isinstance(loop, Variable):
        return None
    if sizes.coefficient_of(position, loop) == 1:
        return loop, [border - (position - loop) for border in borders]
    if sizes.coefficient_of(position, loop) == -1:
        return loop, [position + loop - border + 1 for border in borders]
    return None


def part_at(concat: Node, index: Shape, cell: Mapping[Variable, Span]) -> int:
    """The part that `index` falls in throughout `cell`."""
    found = _crossings(concat, index)
    assert found is not None
    loop, crossings = found
    start = cell[loop].start if loop in cell and loop is not None else 0
    behind = sum(sizes.at_most(crossing, start) for crossing in crossings)
    is_rising = loop is None or sizes.coefficient_of(index[concat.attributes[0]], loop) == 1
    return behind if is_rising else len(crossings) - behind


class Cuts:
    """Where a kernel's outer loops are cut. It never changes."""

    def __init__(self, points: Mapping[Variable, tuple[Size, ...]]) -> None:
        self._points = points
        """For each loop, in no order, with its ends and any crossings that lie beyond them."""

    @staticmethod
    def none(loops: Loops) -> Cuts:
        return Cuts({loop: (0, loop.extent) for loop in loops})

    def with_concat(self, concat: Node, index: Shape) -> Cuts | None:
        """These cuts and those that `concat` needs, if they are few and their order is certain."""
        found = _crossings(concat, index)
        if found is None or len(concat.operands) > MOST_CELLS:
            return None
        loop, crossings = found
        if loop is None:
            return self if all(_are_ordered(crossing, 0) for crossing in crossings) else None
        if loop not in self._points:
            return None
        points = tuple(dict.fromkeys([*self._points[loop], *crossings]))
        if not all(_are_ordered(*pair) for pair in itertools.combinations(points, 2)):
            return None
        cuts = Cuts({**self._points, loop: points})
        return cuts if cuts.count <= MOST_CELLS else None

    def _spans(self, loop: Variable) -> list[Span]:
        inside = [
            point
            for point in self._points[loop]
            if not sizes.at_most(point, 0) and not sizes.at_most(loop.extent, point)
        ]
        inside.sort(key=cmp_to_key(_compare))
        return [Span(*pair) for pair in itertools.pairwise([0, *inside, loop.extent])]

    @property
    def count(self) -> int:
        return math.prod(len(self._spans(loop)) for loop in self._cut)

    @property
    def _cut(self) -> list[Variable]:
        return [loop for loop, points in self._points.items() if len(points) > 2]

    def cells(self) -> Iterator[dict[Variable, Span]]:
        for spans in itertools.product(*map(self._spans, self._cut)):
            yield dict(zip(self._cut, spans))


def _compare(a: Size, b: Size) -> int:
    return -1 if sizes.at_most(a, b) else 1


def _are_ordered(a: Size, b: Size) -> bool:
    """Whether one is certain to come first. Two that may coincide would leave a doubt."""
    return a == b or sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a)
