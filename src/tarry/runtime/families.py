"""Graphs of one structure, and the general programs that serve them at any size.

A program made for its sizes may be faster, and a general one saves compiling. Each choice between
them is made by counting the work done so far, never by a clock, so that a process repeats itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tarry.core import sizes
from tarry.core.sizes import Size, Symbol
from tarry.ir.node import Node
from tarry.runtime.programs import Prepared
from tarry.runtime.relations import Relations
from tarry.runtime.structure import Structure
from tarry.schedule.estimates import SHORT_AXIS

# Sizes of a new magnitude get a plan of their own once a run has this many points, or the runs
# together have enough that a poor plan could have cost as much as a compile.
LARGE_RUN, MISPLANNED_WORK = 1 << 20, 1 << 25
# One size gets a program of its own after this many runs, and this many points in all.
RECURRING_RUNS, RECURRING_WORK = 2, 1 << 21
# Limits to what one family remembers.
MOST_SAMPLES, MOST_PROGRAMS = 32, 64

# The positions of the outputs, and the inputs that may be overwritten.
Variant: TypeAlias = tuple[tuple[int, ...], frozenset[int]]
Magnitude: TypeAlias = tuple[int, ...]


class General(NamedTuple):
    program: Prepared
    symbols: list[Symbol]
    """One for each root of the relations that it was built under."""


class Request(NamedTuple):
    """A general program that a family lacks."""

    numbers: list[Size]
    symbols: list[Symbol]
    magnitudes: list[Magnitude | None]
    """What it will serve. None stands for any magnitude that has no plan of its own."""


class Family:
    __slots__ = ("_extents", "_misplanned", "key", "programs", "relations", "samples")

    def __init__(self, key: Hashable, structure: Structure) -> None:
        self.key = key
        self.samples = [structure.numbers]
        """The first graph's numbers, and those of each that broke a guess."""
        self.relations: Relations | None = None
        self.programs: dict[tuple[Variant, Magnitude | None], General] = {}
        self._extents = structure.extents
        self._misplanned: Counter[Magnitude] = Counter()

    def admit(self, numbers: tuple[int, ...], nodes: Sequence[Node]) -> list[int] | None:
        """The roots' values, after widening the relations if need be. None if nothing varies."""
        if self.relations is None and numbers == self.samples[0]:
            return None
        if self.relations is None or (values := self.relations.bind(numbers)) is None:
            self.samples = [*self.samples[1 - MOST_SAMPLES :], numbers]
            self.programs.clear()
            self._misplanned.clear()
            self.relations = Relations(self.samples, self._extents, nodes)
            return self.relations.bind(numbers)
        return values

    def program_for(
        self, variant: Variant, numbers: tuple[int, ...], work: int
    ) -> General | Request:
        """The best program for admitted numbers."""
        assert self.relations is not None
        magnitude = tuple([_magnitude(numbers[each]) for each in self.relations.varying_extents])
        if general := self.programs.get((variant, magnitude)):
            return general
        if len(self._misplanned) >= MOST_PROGRAMS**2:
            self._misplanned.clear()
        self._misplanned[magnitude] += work
        is_earned = work >= LARGE_RUN or self._misplanned[magnitude] >= MISPLANNED_WORK
        if not is_earned and (general := self.programs.get((variant, None))):
            return general

        symbols, values = [], dict[Symbol, Size]()
        for root, place in self.relations.roots.items():
            symbols.append(Symbol(root.name, *self.relations.bounds[root], hint=numbers[place]))
            # A short axis is unrolled, which takes knowing its length.
            is_pinned = is_earned and place < self._extents and numbers[place] <= SHORT_AXIS
            values[root] = numbers[place] if is_pinned else symbols[-1]
        magnitudes: list[Magnitude | None] = [magnitude, None]
        if min(magnitude, default=SHORT_AXIS + 1) <= SHORT_AXIS:
            magnitudes = [magnitude if is_earned else None]
        formulas = {each: sizes.substitute(each, values) for each in set(self.relations.formulas)}
        return Request([formulas[each] for each in self.relations.formulas], symbols, magnitudes)

    def add(self, variant: Variant, request: Request, program: Prepared) -> General:
        if len(self.programs) >= MOST_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        general = General(program, request.symbols)
        for magnitude in request.magnitudes:
            self.programs.setdefault((variant, magnitude), general)
        return general

    def patience(self, work: int) -> float:
        """The runs at one size after which that size is worth a program of its own."""
        assert self.relations is not None
        if not self.relations.varying_extents or not work:
            return float("inf")  # Offsets steer no plan.
        return max(RECURRING_RUNS, RECURRING_WORK // work)


def _magnitude(extent: int) -> int:
    """A short extent itself, and for the others one number to each factor of eight."""
    return extent if extent <= SHORT_AXIS else SHORT_AXIS + extent.bit_length() // 3
