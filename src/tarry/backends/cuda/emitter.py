"""Generating the code of terms.

A thread may work on several points of a loop at once. A term then has a value for each
combination of the copies that it depends on, and work that copies have in common is done once.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple, TypeAlias

from tarry.backends.cuda import accesses
from tarry.backends.cuda.cpp import Cell, Code
from tarry.backends.cuda.indices import Indices, linear
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import DType, int32, int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir import primitives
from tarry.ir.combiners import Combiner
from tarry.ir.node import Node
from tarry.schedule.indexing import variables_of
from tarry.schedule.kernel import (
    Apply,
    Argument,
    Constant,
    Fold,
    Indexed,
    Load,
    Loops,
    Position,
    Result,
    Scattered,
    Store,
    Term,
    in_order,
)


class Axis(NamedTuple):
    """Copies of some code: for the points of a nest that a thread takes, or for vector lanes."""

    name: Hashable
    length: int


Point: TypeAlias = Mapping[Axis, int]


class Copies(NamedTuple):
    """Values by the copy along each of `axes`. A fold has several at each point."""

    axes: tuple[Axis, ...]
    values: Mapping[tuple[int, ...], Sequence[Value]]

    def at(self, point: Point) -> Sequence[Value]:
        return self.values[tuple(point[axis] for axis in self.axes)]


class Opened(NamedTuple):
    """A nest of loops, at the points that a thread is working on."""

    copies: Axis
    lanes: Axis
    is_valid: Sequence[Value | None]
    """For each copy, unless it is certain. One that is not valid repeats some point that is."""


def points_of(axes: Iterable[Axis]) -> list[dict[Axis, int]]:
    axes = tuple(axes)
    numbers = itertools.product(*(range(axis.length) for axis in axes))
    return [dict(zip(axes, each)) for each in numbers]


class Emitter:
    """Computes terms inside the loops that its user opens. It runs folds in one thread."""

    def __init__(self, index_dtype: DType = int32) -> None:
        self.code = Code()
        self.indices = Indices(self.code, index_dtype)
        self._loops: dict[Variable, Copies] = {}
        self._nests: dict[Variable, Opened] = {}
        self._computed: dict[Term, Copies] = {}

    def source(self, most_threads: int) -> str:
        return self.code.kernel(self.indices.declarations, most_threads)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """Like `Code.block`. What is opened or computed inside is forgotten at its end."""
        with self.code.block(head), self.scope():
            yield

    @contextmanager
    def scope(self) -> Iterator[None]:
        saved = dict(self._loops), dict(self._nests), dict(self._computed)
        yield
        self._loops, self._nests, self._computed = saved

    @contextmanager
    def stepping(
        self, start: Value, stop: Value | int, step: Value | int, at_once: int = 1
    ) -> Iterator[Value]:
        """A loop. Most bodies have copies of their own, and the compiler should make no more."""
        name, end, stride = self.code.fresh("k"), start.like(stop).name, start.like(step).name
        self.code.line(f"#pragma unroll {at_once}")
        head = f"{start.dtype} {name} = {start.name}; {name} < {end}; {name} += {stride}"
        with self.block(f"for ({head})"):
            yield self.code.named(name, start.dtype)

    def open(
        self,
        loops: Loops,
        digits: Sequence[Sequence[Value]],
        is_valid: Sequence[Value | None] | None = None,
        lanes: int = 1,
    ) -> Opened:
        """Set `loops` to `digits`, which has a row for each copy.

        With lanes, the last digit counts vectors, and every access that is contiguous along that
        loop must be aligned to them.
        """
        copies, along = Axis(loops, len(digits)), Axis((loops, "lanes"), lanes)
        opened = Opened(copies, along, is_valid or [None] * len(digits))
        for position, loop in enumerate(loops):
            values = [row[position] for row in digits]
            if lanes > 1 and loop is loops[-1]:
                at: dict[tuple[int, ...], list[Value]] = {
                    (copy, lane): [self.code.value(f"{value.name} * {lanes} + {lane}", value.dtype)]
                    for copy, value in enumerate(values)
                    for lane in range(lanes)
                }
                self._loops[loop] = Copies((copies, along), at)
            else:
                self._loops[loop] = Copies((copies,), {(k,): [v] for k, v in enumerate(values)})
            self._nests[loop] = opened
        return opened

    def open_flat(
        self,
        loops: Loops,
        flats: Sequence[Value],
        is_valid: Sequence[Value | None] | None = None,
        lanes: int = 1,
    ) -> Opened:
        """Set `loops` to the points with these row-major positions, counted in vectors."""
        indices, extents = self.indices, in_vectors(loops, lanes)
        digits = [indices.unflatten(loops, flat.to(indices.dtype), extents) for flat in flats]
        return self.open(loops, digits, is_valid, lanes)

    def count(self, loops: Loops, lanes: int = 1) -> Value:
        """The vectors in a nest. It is unsigned, so that a step past the end cannot overflow."""
        total = sizes.product(in_vectors(loops, lanes))
        (point,) = points_of(self.axes(variables_of(total)))
        count = self.indices.size(loops, total, self._symbols(total, point))
        return count.to(self.indices.unsigned)

    def axes(self, variables: Iterable[Variable]) -> tuple[Axis, ...]:
        """In the order in which they were opened, so that source never depends on a set's."""
        wanted = set(variables)
        found = (copies.axes for loop, copies in self._loops.items() if loop in wanted)
        return tuple(dict.fromkeys(itertools.chain.from_iterable(found)))

    def is_open(self, loop: Variable) -> bool:
        return loop in self._loops

    def bind(self, term: Term, found: Iterable[Sequence[Value]]) -> None:
        """Give a term its values, at each of its `points`."""
        axes = self.axes(term.variables)
        keys = (tuple(point.values()) for point in points_of(axes))
        self._computed[term] = Copies(axes, dict(zip(keys, found, strict=True)))

    def points(self, term: Term) -> list[dict[Axis, int]]:
        return points_of(self.axes(term.variables))

    def at(self, term: Term, point: Point) -> Value:
        return self._computed[term].at(point)[0]

    def value(self, term: Term) -> Value:
        """The value of a term whose loops are open at one point each."""
        self.compute([term])
        (point,) = self.points(term)
        return self.at(term, point)

    def compute(self, needed: Sequence[Term]) -> None:
        """Compute every term under `needed` whose loops are all open."""
        ready = [term for term in in_order(needed) if term.variables <= self._loops.keys()]
        # Folds go first, so that little is held across them. Then the loads, so that they are all
        # in flight before anything waits for one.
        for term in sorted(self._missing(ready, needed), key=_urgency):
            if term not in self._computed:
                self.bind(term, self._compute(term))

    def _missing(self, ready: list[Term], needed: Iterable[Term]) -> list[Term]:
        """Those of `ready` that are not merely parts of something that is known."""
        wanted, pending = set(), list(needed)
        while pending:
            term = pending.pop()
            if term not in wanted and term not in self._computed:
                wanted.add(term)
                if not (isinstance(term, Fold) and term.variables <= self._loops.keys()):
                    pending += term.operands
        return [term for term in ready if term in wanted]

    def _compute(self, term: Term) -> Sequence[Sequence[Value]]:
        if isinstance(term, Fold):
            return self.fold(term)
        if isinstance(term, Load):
            return [[value] for value in self.load(term.slot, term, self.points(term))]
        return [[self._element(term, point)] for point in self.points(term)]

    def _element(self, term: Term, point: Point) -> Value:
        if isinstance(term, Apply):
            operands = [self.at(operand, point) for operand in term.operands]
            return self.code.apply(term.primitive, operands, term.dtype)
        if isinstance(term, Result):
            return self._computed[term.operands[0]].at(point)[term.accumulator]
        if isinstance(term, Argument):
            return self.indices.scalar(term.slot, term.dtype)
        if isinstance(term, Position):
            return self.indices.size(term, term.index, self._symbols(term, point), int64)
        assert isinstance(term, Constant), f"{type(term).__name__} has no code of its own"
        return self.code.constant(term.literal.value, term.dtype)

    def _symbols(self, place: Indexed | Size, point: Point) -> dict[Symbol, Value]:
        index = place.index if isinstance(place, Indexed) else place
        found: dict[Symbol, Value] = {
            loop: self._loops[loop].at(point)[0] for loop in variables_of(index)
        }
        if isinstance(place, Indexed):
            found.update({lookup: self.at(term, point) for lookup, term in place.looked_up})
        return found

    def _lanes(self, place: Indexed) -> Axis | None:
        """The lanes along which an access is contiguous, if there are any."""
        for loop in variables_of(place.index):
            axes = self._loops[loop].axes
            if len(axes) > 1 and place.stride(loop) == 1:
                return axes[1]
        return None

    def address(self, slot: int, place: Indexed, point: Point) -> tuple[str, Value]:
        """A pointer, and the index of an element from there."""
        index = self.indices.relative(place.index, self._symbols(place, point))
        if place.dtype.is_packed:
            parity = self.indices.number(place, linear(place.index).offset % 2)
            index = self.indices.add(index, parity)
        return self.indices.pointer(slot, place.index, place.dtype), index

    def load(self, slot: int, place: Indexed, points: Sequence[Point]) -> list[Value]:
        lanes = self._lanes(place)
        if lanes is None:
            addresses = (self.address(slot, place, point) for point in points)
            return [accesses.load(self.code, *address, place.dtype) for address in addresses]
        vectors = {}
        for point in points:
            if point[lanes] == 0:
                address = self.address(slot, place, point)
                found = accesses.load_vector(self.code, *address, place.dtype, lanes.length)
                vectors[_without(point, lanes)] = found
        return [vectors[_without(point, lanes)][point[lanes]] for point in points]

    def write(
        self,
        slot: int,
        place: Indexed,
        points: Sequence[Point],
        values: Sequence[Value],
        only_if: Term | None = None,
    ) -> None:
        """Store `values` at those of `points` that are valid."""
        lanes = self._lanes(place)
        runs: dict[Hashable, tuple[Point, list[Value]]] = {}
        for point, value in zip(points, values, strict=True):
            runs.setdefault(_without(point, lanes), (point, []))[1].append(value)
        for point, run in runs.values():
            address = self.address(slot, place, point)
            if lanes is None:
                statement = accesses.store(self.code, *address, run[0])
            else:
                statement = accesses.store_vector(self.code, *address, run)
            test = "" if only_if is None else f"if ({self.at(only_if, point).name}) "
            self.guarded(point, test + statement)

    def guarded(self, point: Point, statement: str) -> None:
        nests = {nest.copies: nest for nest in self._nests.values() if nest.copies in point}
        found = (nest.is_valid[point[axis]] for axis, nest in nests.items())
        conditions = " && ".join(each.name for each in found if each is not None)
        self.code.line(f"if ({conditions}) {statement}" if conditions else statement)

    def store(self, stores: Sequence[Store]) -> None:
        """Every value is computed before any is stored, since one may overwrite an operand."""
        self.compute([store.value for store in stores])
        for store in stores:
            points = points_of(self.axes(variables_of(store.index) | store.value.variables))
            values = [self.at(store.value, point) for point in points]
            self.write(store.slot, place_of(store), points, values)

    def combine(
        self, combiner: Combiner, left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        def compute(node: Node, operands: list[Value]) -> Value:
            if node.primitive is primitives.CONSTANT:
                return self.code.constant(node.attributes[0].value, node.dtype)
            return self.code.apply(node.primitive, operands, node.dtype)

        return combiner.apply(left, right, compute)

    def identities(self, combiner: Combiner) -> list[Value]:
        return [self.code.constant(each.value, each.dtype) for each in combiner.identities]

    def accumulators(self, fold: Fold) -> list[list[Cell]]:
        identities = self.identities(fold.combiner)
        return [list(map(self.code.cell, identities)) for _ in self.points(fold)]

    def accumulate(self, fold: Fold, cells: Sequence[Sequence[Cell]]) -> None:
        """Take in the fold's operands, at every point at which its loops are open."""
        self.compute(fold.operands)
        nests = {self._nests[loop].copies: self._nests[loop] for loop in fold.loops}
        lanes = [nest.lanes for nest in nests.values()]
        for point, own in zip(self.points(fold), cells):
            totals = [cell.get() for cell in own]
            for copy in points_of(nests):
                places = ({**point, **copy, **lane} for lane in points_of(lanes))
                values = [[self.at(term, at) for term in fold.operands] for at in places]
                while len(values) > 1:
                    pairs = zip(values[::2], values[1::2])
                    values = [self.combine(fold.combiner, *pair) for pair in pairs]
                updated = self.combine(fold.combiner, totals, values[0])
                found = (nest.is_valid[copy[axis]] for axis, nest in nests.items())
                if conditions := [each for each in found if each is not None]:
                    is_valid = reduce(operator.and_, conditions)
                    updated = list(map(is_valid.choose, updated, totals))
                totals = updated
            for cell, total in zip(own, totals):
                cell.set(total)

    def fold(self, fold: Fold) -> list[list[Value]]:
        """In order, in this thread. Those of its loops that are open already are unrolled."""
        cells = self.accumulators(fold)
        with self.serial([loop for loop in fold.loops if not self.is_open(loop)], fold.operands):
            self.accumulate(fold, cells)
        return [[cell.get() for cell in own] for own in cells]

    @contextmanager
    def serial(self, loops: Sequence[Variable], needed: Sequence[Term]) -> Iterator[None]:
        """Run `loops` in this thread, with each of `needed` computed as far out as it can be."""
        self.compute(needed)
        if not loops:
            yield
            return
        (loop, *inner), name = loops, self.code.fresh("k")
        count, dtype = self.count((loop,)).to(self.indices.dtype), self.indices.dtype
        with self.block(f"for ({dtype} {name} = 0; {name} < {count.name}; ++{name})"):
            self.open((loop,), [[self.code.named(name, dtype)]])
            with self.serial(inner, needed):
                yield


def in_vectors(loops: Loops, lanes: int) -> list[Size]:
    """The extents of `loops`, with the last one counted in vectors."""
    return [loop.extent // lanes if loop is loops[-1] else loop.extent for loop in loops]


def place_of(store: Store) -> Indexed:
    """Where a store writes."""
    value = store.value
    return value if isinstance(value, Scattered) else Indexed(value.dtype, (), store.index, ())


def _without(point: Point, lanes: Axis | None) -> tuple[int, ...]:
    return tuple(number for axis, number in point.items() if axis != lanes)


def _urgency(term: Term) -> int:
    if isinstance(term, Fold):
        return 0
    return 1 if isinstance(term, Load) and not term.operands else 2
