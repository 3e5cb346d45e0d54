"""Generating index arithmetic, loads and stores for the loops that are open."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tarry.backends.cpu.llvm import Function, Pointer
from tarry.backends.cpu.vectorise import LONGEST_SHUFFLED_STRIDE, Layout, is_multiple, lane_stride
from tarry.codegen.builder import Value
from tarry.core import dtypes, sizes
from tarry.core.dtypes import int8, int32, int64, uint8, uint32
from tarry.core.sizes import Operation, Size, Symbol, Variable
from tarry.schedule.indexing import Lookup, variables_of
from tarry.schedule.kernel import Indexed

Point: TypeAlias = Mapping[Variable, int]
"""One copy of each loop that has several."""
Lookups: TypeAlias = Mapping[Lookup, Value]

CACHE_LINE = 64

_NO_LOOKUPS: Lookups = {}


class Addressing:
    def __init__(self, code: Function, symbols: Mapping[Symbol, Value]) -> None:
        self.code = code
        self.loops: dict[Variable, Layout] = {}
        self._known: dict[Size, Value] = dict(symbols.items())
        self._gaps: dict[Variable, Symbol] = {}
        self.masks: dict[Variable, Value] = {}
        """For a loop that is in its masked tail, the lanes that lie within it."""

    def bind(self, symbol: Symbol, value: Value) -> None:
        self._known[symbol] = value

    def open(self, loop: Variable, index: Value | None, layout: Layout) -> None:
        """Enter a loop whose first point is `index`. An unrolled loop has none."""
        self.loops[loop] = layout
        self.bind(loop, self.code.constant(0, int64) if index is None else index)

    def mask(self, loop: Variable, points: Value) -> None:
        """Keep the open `loop` from touching memory beyond its next `points`."""
        lanes = self.loops[loop].lanes
        self.masks[loop] = self.code.constants(range(lanes), int32) < points.min(lanes).to(int32)

    def spread(self, loop: Variable, gap: Value) -> None:
        """Set the distance between the copies of a loop that is about to open."""
        self._gaps[loop] = Symbol(f"gap{gap.name}")
        self.bind(self._gaps[loop], gap)

    @contextmanager
    def scope(self) -> Iterator[None]:
        saved = dict(self.loops), dict(self._known), dict(self.masks)
        yield
        self.loops, self._known, self.masks = saved

    def copied(self, loops: Iterable[Variable]) -> tuple[Variable, ...]:
        several = (loop for loop in loops if self.loops[loop].copies > 1)
        return tuple(sorted(several, key=lambda loop: loop.name))

    def points_of(self, loops: Sequence[Variable]) -> Iterator[Point]:
        for copies in itertools.product(*(range(self.loops[loop].copies) for loop in loops)):
            yield dict(zip(loops, copies))

    def _vector(self, loops: Iterable[Variable]) -> Variable | None:
        return next((loop for loop in loops if self.loops[loop].lanes > 1), None)

    def index(self, size: Size) -> Value:
        """The value of `size` at the first point of every open loop."""
        if isinstance(size, int):
            return self.code.constant(size, int64)
        if size not in self._known:
            self._known[size] = self._compute(size)
        return self._known[size]

    def _compute(self, size: sizes.Expression) -> Value:
        if isinstance(size, Operation):
            # LLVM would divide again at every trip of an inner loop.
            with self.code.hoisting(divisors_are_positive=True):
                return self._operation(size)
        assert not isinstance(size, Symbol), f"{size} is not bound"
        *others, (atoms, coefficient) = size.terms
        if others:
            last = sizes.product([coefficient, *atoms])
            return self.index(size - last) + self.index(last)
        if coefficient != 1:
            return self.index(sizes.product(atoms)) * coefficient
        return self.index(atoms[0]) * self.index(sizes.product(atoms[1:]))

    def _operation(self, size: Operation) -> Value:
        left, right = self.index(size.left), self.index(size.right)
        if size.name in ("min", "max"):
            return left.min(right) if size.name == "min" else left.max(right)
        if isinstance(size.right, int) and size.right > 0 and size.right.bit_count() == 1:
            shift = size.right.bit_length() - 1
            return left & size.right - 1 if size.name == "mod" else left >> shift
        # Divisors are extents. One that is zero belongs to a loop that does not run.
        right = right.max(1)
        rest = left % right
        if size.name == "mod":
            return (rest < 0).choose(rest + right, rest)
        return left / right - (rest < 0).to(int64)

    def _at(
        self,
        index: Size,
        point: Point,
        lookups: Lookups,
        vector: Variable | None = None,
        lane: int = 0,
    ) -> Value:
        """The value of `index` in one lane of one copy."""
        shifts: dict[Variable, Size] = {
            loop: copy * (self._gaps[loop] if layout.is_spread else layout.lanes)
            for loop, copy in point.items()
            for layout in [self.loops[loop]]
        }
        if vector is not None:
            shifts[vector] = shifts.get(vector, 0) + lane
        moved: dict[Symbol, Size] = {
            loop: shifts.get(loop, 0) + (0 if self.loops[loop].is_unrolled else loop)
            for loop in variables_of(index)
        }
        # A lookup has another value at each point, so each gets a symbol of its own.
        for lookup, value in lookups.items():
            moved[lookup] = fresh = Symbol(f"{lookup.name}{value.name}.{lane}")
            self.bind(fresh, self.code.lane(value, lane))
        return self.index(_shifted(index, moved))

    def position(self, term: Indexed, point: Point, lookups: Lookups) -> Value:
        vector = self._vector(term.variables)
        if vector is None:
            return self._at(term.index, point, lookups)
        lanes, stride = self.loops[vector].lanes, term.stride(vector)
        if stride is None or variables_of(stride):
            return self.code.join(
                [self._at(term.index, point, lookups, vector, k) for k in range(lanes)]
            )
        return self._at(term.index, point, lookups) + self.code.ramp(lanes) * self.index(stride)

    def load(
        self, array: Pointer, term: Indexed, points: Sequence[Point], lookups: Sequence[Lookups]
    ) -> list[Value]:
        vector = self._vector(term.variables)
        stride = 0 if vector is None else lane_stride(term, vector, self.loops[vector].lanes)
        if stride == 0:
            vector = None
        load = self._load_packed if term.dtype.is_packed else self._load
        if vector is not None and stride not in (None, 1, -1) and not term.lookups:
            across = self._across(term.index, vector)
            if across is not None and not term.dtype.is_packed:
                return self._transposed(array, term.index, points, vector, across)
        return [load(array, term.index, vector, stride, *each) for each in zip(points, lookups)]

    def byte(self, array: Pointer, term: Indexed, point: Point) -> Pointer:
        """Where the first lane of a term lies, whose elements take a byte or half of one."""
        return array.of(int8) + self._at(term.index // (8 // term.dtype.bits), point, {})

    def _across(self, index: Size, vector: Variable) -> Variable | None:
        """A loop whose copies are neighbours in memory, and make a square with `vector`."""
        for loop in self.copied(variables_of(index)):
            layout = self.loops[loop]
            is_square = layout.step == layout.copies == self.loops[vector].lanes
            if is_square and not layout.is_spread and sizes.coefficient_of(index, loop) == 1:
                return loop
        return None

    def prefetch(
        self,
        array: Pointer,
        term: Indexed,
        points: Sequence[Point],
        lookups: Sequence[Lookups],
        distance: Size,
    ) -> None:
        """Ask for the cache lines that lie `distance` elements past those that `term` loads."""
        vector = self._vector(term.variables)
        if vector is None:
            return
        ahead, vector_bytes = (
            array + self.index(distance),
            self.loops[vector].lanes * term.dtype.itemsize,
        )
        for point, found in zip(points, lookups):
            if point.get(vector, 0) * vector_bytes % CACHE_LINE == 0:
                (ahead + self._at(term.index, point, found)).prefetch()

    def _load(
        self,
        array: Pointer,
        index: Size,
        vector: Variable | None,
        stride: Size | None,
        point: Point,
        lookups: Lookups,
    ) -> Value:
        lanes = 1 if vector is None else self.loops[vector].lanes

        def pointer(lane: int) -> Pointer:
            return array + self._at(index, point, lookups, vector, lane)

        if vector in self.masks:
            assert stride == 1
            return pointer(0).load_where(self.masks[vector])
        if stride == 1 or lanes == 1:
            return pointer(0).load(lanes)
        if stride == -1:
            backwards = pointer(lanes - 1).load(lanes)
            return self.code.shuffle(backwards, backwards, range(lanes)[::-1])
        if isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
            return _every_nth(self.code, pointer(0), stride, lanes)
        return self.code.join([pointer(lane).load() for lane in range(lanes)])

    def _load_packed(
        self,
        array: Pointer,
        index: Size,
        vector: Variable | None,
        stride: Size | None,
        point: Point,
        lookups: Lookups,
    ) -> Value:
        """Elements of an int4 array, as int8."""
        array, lanes = array.of(int8), 1 if vector is None else self.loops[vector].lanes
        if vector is not None and stride == 1 and (index - vector) % 2 == 0:
            return _nibbles(self.code, array + self._at(index // 2, point, lookups), lanes)
        is_even = stride is not None and is_multiple(stride, 2)
        halved = stride // 2 if stride is not None and is_even else None
        both = self._load(array, index // 2, vector, halved, point, lookups)
        halves = [
            self._at(index % 2, point, lookups, vector, lane).to(int8)
            for lane in range(1 if is_even else lanes)
        ]
        return both << 4 - 4 * self.code.join(halves) >> 4

    def _transposed(
        self,
        array: Pointer,
        index: Size,
        points: Sequence[Point],
        vector: Variable,
        across: Variable,
    ) -> list[Value]:
        """Load a square along the axis where it is contiguous, and turn it in registers."""
        lanes = self.loops[vector].lanes
        squares: dict[tuple[int, ...], list[Value]] = {}
        values = []
        for point in points:
            corner = {**point, across: 0}
            key = tuple(corner.values())
            if key not in squares:
                rows = [self._at(index, corner, {}, vector, lane) for lane in range(lanes)]
                squares[key] = transpose(self.code, [(array + row).load(lanes) for row in rows])
            values.append(squares[key][point[across]])
        return values

    def store_all(
        self, array: Pointer, index: Size, points: Sequence[Point], values: Sequence[Value]
    ) -> None:
        """Store at every point. Squares that lie the other way in memory are turned first."""
        vector = self._vector(variables_of(index))
        across = None
        if vector is not None and sizes.coefficient_of(index, vector) not in (None, 1):
            across = self._across(index, vector)
        if vector is None or across is None:
            for point, value in zip(points, values):
                self.store(array, index, point, value)
            return
        lanes = self.loops[vector].lanes
        squares: defaultdict[tuple[int, ...], list[Value]] = defaultdict(list)
        for point, value in zip(points, values):
            squares[tuple({**point, across: 0}.values())].append(self.code.splat(value, lanes))
        for corner, rows in squares.items():
            for lane, row in enumerate(transpose(self.code, rows)):
                place = self._at(index, dict(zip(points[0], corner)), {}, vector, lane)
                (array + place).store(row)

    def store(
        self,
        array: Pointer,
        index: Size,
        point: Point,
        value: Value,
        lookups: Lookups = _NO_LOOKUPS,
    ) -> None:
        vector = self._vector(variables_of(index))
        lanes = 1 if vector is None else self.loops[vector].lanes
        if vector is None or sizes.coefficient_of(index, vector) == 1:
            first, value = array + self._at(index, point, lookups), self.code.splat(value, lanes)
            if vector in self.masks:
                first.store_where(self.masks[vector], value)
            else:
                first.store(value)
            return
        assert vector not in self.masks
        for lane in range(lanes):
            (array + self._at(index, point, lookups, vector, lane)).store(
                self.code.lane(value, lane)
            )


def _shifted(index: Size, moved: Mapping[Symbol, Size]) -> Size:
    changed = {symbol: value for symbol, value in moved.items() if value is not symbol}
    return sizes.substitute(index, changed)


def _every_nth(code: Function, first: Pointer, stride: int, lanes: int) -> Value:
    """Shuffle the elements out of two vectors that overlap, and so read nothing beyond the last."""
    span = (lanes - 1) * stride + 1
    width = 1 << span.bit_length() - 1
    low, high = ((first + start).load(width) for start in (0, span - width))
    from_high = max(lanes // 2, -(-(span - width) // stride))
    picks = [k * stride + (2 * width - span) * (k >= from_high) for k in range(lanes)]
    if first.dtype is not uint8 or 2 * width != 4 * lanes:
        return code.shuffle(low, high, picks)
    # Bytes are about to be widened. Spread among zeros, they need one shuffle for both jobs.
    both = code.shuffle(low, high, range(2 * width))
    zeros = code.splat(code.constant(0, uint8), 2 * width)
    spread = code.shuffle(both, zeros, [byte for k in picks for byte in (k, *[2 * width] * 3)])
    return spread.bitcast(uint32).to(uint8)


def _nibbles(code: Function, first: Pointer, lanes: int) -> Value:
    """Give each lane the word that holds its nibble, shift that to the top, and bring it down.

    Words are as wide as the lanes are likely to become, so that widening them costs nothing.
    """
    wide = int32 if 32 * lanes <= 2 * code.module.target.vector_bits else int8
    word = dtypes.integer(min(wide.bits, 4 * lanes), signed=False)
    each = word.bits // 4
    words = first.of(word).load(lanes // each).to(wide)
    if words.lanes > 1:
        words = code.shuffle(words, words, [lane // each for lane in range(lanes)])
    top = wide.bits - 4
    shifts = code.constants([top - 4 * (lane % each) for lane in range(lanes)], wide)
    return (words << shifts >> top).to(int8)


def transpose(code: Function, rows: list[Value]) -> list[Value]:
    """Swap the off-diagonal blocks of a square down to 128 bits, then turn each of those blocks.

    That is done by interleaving, which every processor has one instruction for.
    """
    count = len(rows)
    block = min(count, 128 // rows[0].dtype.bits)
    side = count // 2
    while side >= block:
        upper = [count + k - side if k & side else k for k in range(count)]
        lower = [count + k if k & side else k + side for k in range(count)]
        for top in (row for row in range(count) if not row & side):
            pair = rows[top], rows[top + side]
            rows[top], rows[top + side] = code.shuffle(*pair, upper), code.shuffle(*pair, lower)
        side //= 2
    half = block // 2
    low = [k - k % block + k % block // 2 + k % 2 * count for k in range(count)]
    for _ in range(half.bit_length()):
        rows = [
            code.shuffle(rows[top], rows[top + half], [pick + offset for pick in low])
            for top in range(count)
            if top % block < half
            for offset in (0, half)
        ]
    return rows
