"""Generating the code of terms and their loops.

A loop may run several copies of its body side by side, so a term has one value for each
combination of the copies that it depends on, and work that copies have in common is done once.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from tarry.backends.cpu import sorting
from tarry.backends.cpu.addressing import Addressing, Lookups, Point
from tarry.backends.cpu.code_products import RUN, SUMS, CodeProduct, code_product
from tarry.backends.cpu.llvm import Function, Pointer
from tarry.backends.cpu.parts import Part, parts_of
from tarry.backends.cpu.vectorise import Layout, can_mask
from tarry.codegen import elements
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import bool_, float32, int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir import primitives
from tarry.ir.combiners import Combiner
from tarry.ir.node import Node
from tarry.schedule.indexing import flatten_loops, variables_of
from tarry.schedule.kernel import (
    Apply,
    Argument,
    Constant,
    Fold,
    Indexed,
    Load,
    Position,
    Ranking,
    Read,
    Result,
    Scan,
    Scattered,
    Store,
    Table,
    Term,
    in_order,
)


class Range(NamedTuple):
    """The part of a loop to run, and how. In vectors, it starts at an even point.

    The range of a fold's loop starts at a multiple of its lanes.
    """

    loop: Variable
    start: Value
    stop: Value
    layout: Layout


class Copies(NamedTuple):
    """A term's values, by the copy of each of `loops`. A fold has several at each point."""

    loops: tuple[Variable, ...]
    values: dict[tuple[int, ...], Sequence[Value]]

    def at(self, point: Point) -> Sequence[Value]:
        return self.values[tuple(point[loop] for loop in self.loops)]


def _left_over(count: Value, step: int) -> Value:
    return count & step - 1 if step.bit_count() == 1 else count % step


class Emitter:
    def __init__(
        self,
        code: Function,
        layouts: Mapping[Variable, Layout],
        symbols: Mapping[Symbol, Value],
        scalars: Mapping[int, Value],
        arrays: Mapping[int | Table, Pointer],
    ) -> None:
        self.code, self.layouts, self.scalars = code, layouts, scalars
        self.arrays = dict(arrays)
        self.addressing = Addressing(code, symbols)
        self.lookaheads: dict[Term, Size] = {}
        self._computed: dict[Term, Copies] = {}
        # An unrolled loop is open from the start, so its copies are hoisted like any other term.
        for loop, layout in layouts.items():
            if layout.is_unrolled:
                self.addressing.open(loop, None, layout)

    def whole(self, loop: Variable) -> Range:
        stop = self.addressing.index(loop.extent)
        return Range(loop, self.code.constant(0, int64), stop, self.layouts[loop])

    def nest(
        self, ranges: Sequence[Range], stores: Sequence[Store], table: Table | None = None
    ) -> None:
        """Run `stores` over `ranges`: into their slots, or else into `table`."""
        needed = [
            term
            for store in stores
            for term in (
                store.value.operands
                if isinstance(store.value, (Scan, Scattered))
                else [store.value]
            )
        ]
        masked = self._maskable(ranges, [store.value for store in stores], stores)
        for _ in self._loops(ranges, needed, [], masked):
            for store in stores:
                array = self.arrays[store.slot if table is None else table].of(store.value.dtype)
                self._store(array, store.index, store.value)

    def anywhere(self, ranges: Sequence[Range], condition: Term) -> Value:
        """Whether `condition` holds at any point of `ranges`, whose layouts have no copies."""
        found = [self.code.constant(False, bool_)]
        for _ in self._loops(ranges, [condition], found):
            found[0] |= self.code.any_lane(self._at(condition, {}))
        return found[0]

    def _store(self, array: Pointer, index: Size, term: Term) -> None:
        addressing = self.addressing
        open_loops = variables_of(index).intersection(addressing.loops)
        points = list(addressing.points_of(addressing.copied(open_loops)))
        if isinstance(term, Scan):
            self._fold(
                term, points, lambda point, value: addressing.store(array, index, point, value)
            )
        elif isinstance(term, Scattered):
            for point in points:
                lookups, value = self._lookups(term, point), self._at(term.operands[0], point)
                if term.combiner is not None:
                    old = addressing.load(array, term, [point], [lookups])
                    (value,) = self._combine(term.combiner, old, [value])
                addressing.store(array, term.index, point, value, lookups)
        else:
            addressing.store_all(array, index, points, [self._at(term, each) for each in points])

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget at the end what was computed inside, where the code may not have run."""
        computed = dict(self._computed)
        with self.addressing.scope():
            yield
        self._computed = computed

    def _maskable(
        self, ranges: Sequence[Range], roots: Sequence[Term], stores: Sequence[Store] = ()
    ) -> Variable | None:
        """The loop with lanes, if it has a tail that can be masked."""
        for loop, _, _, layout in ranges:
            has_tail = layout.lanes > 1 and not layout.is_exact
            if has_tail and can_mask(loop, in_order(roots), stores, self.code.module.target):
                return loop
        return None

    def _loops(
        self,
        ranges: Sequence[Range],
        needed: Sequence[Term],
        carry: list[Value],
        masked: Variable | None = None,
    ) -> Iterator[None]:
        """Stop inside each version of the loops' body, with `needed` computed."""
        self._compute_ready(needed)
        if not ranges:
            yield
            return
        (loop, start, stop, layout), *inner = ranges
        # Tails run the same operations on fewer lanes, so an element's bits are the same in both.
        tails = [] if layout.is_exact else [Layout(layout.lanes), Layout()]
        if loop is masked:
            tails = [Layout(layout.lanes, is_exact=False)]
        versions = list(dict.fromkeys([layout._replace(is_exact=True), *tails]))
        for version in versions:
            end = stop
            if version != versions[-1]:
                end -= _left_over(stop - start, version.step)
            span: tuple[Value, Value, int] = start, end, version.step
            if version.is_spread:
                # The loop runs through the first copy's part. What is left over is at the end.
                shift = version.copies.bit_length() - 1
                span = start >> shift, end >> shift, 1
                self.addressing.spread(loop, self.addressing.index(loop.extent) >> shift)
            with self.code.loop(*span, carry) as index, self.scope():
                self.addressing.open(loop, index, version)
                if not version.is_exact:
                    self.addressing.mask(loop, stop - index)
                yield from self._loops(inner, needed, carry, masked)
            start = end

    def _compute_ready(self, needed: Sequence[Term]) -> None:
        """Compute every term under `needed` whose loops are all open."""
        for term in in_order(needed):
            if term not in self._computed and term.variables <= self.addressing.loops.keys():
                loops = self.addressing.copied(term.variables)
                points = list(self.addressing.points_of(loops))
                keys = (tuple(point.values()) for point in points)
                self._computed[term] = Copies(loops, dict(zip(keys, self._compute(term, points))))

    def _at(self, term: Term, point: Point) -> Value:
        return self._computed[term].at(point)[0]

    def _compute(self, term: Term, points: list[Point]) -> Sequence[Sequence[Value]]:
        if isinstance(term, Fold):
            has_blocks = any(self.layouts[loop].is_block for loop in term.loops)
            return (self._fold_blocks if has_blocks else self._fold)(term, points)
        if isinstance(term, Table):
            store = Store(0, flatten_loops(term.loops), term.operands[0])
            ranges = list(map(self.whole, term.loops))
            self.nest(ranges, [store], term)
            if isinstance(term, Ranking):
                count = self.addressing.index(sizes.product(loop.extent for loop in term.loops))
                sorting.rank(self.code, self.arrays[term].of(store.value.dtype), count)
            return [()]
        if isinstance(term, Indexed):
            return [(value,) for value in self._indexed(term, points)]
        return [(self._element(term, point),) for point in points]

    def _element(self, term: Term, point: Point) -> Value:
        if isinstance(term, Apply):
            operands = [self._at(operand, point) for operand in term.operands]
            with self.code.hoisting():
                return elements.apply(term.primitive, operands, term.dtype)
        if isinstance(term, Result):
            return self._computed[term.operands[0]].at(point)[term.accumulator]
        if isinstance(term, Argument):
            return self.scalars[term.slot].bitcast(term.dtype)
        assert isinstance(term, Constant)
        return self.code.constant(term.literal.value, term.dtype)

    def _lookups(self, term: Indexed, point: Point) -> Lookups:
        return {lookup: self._at(index, point) for lookup, index in term.looked_up}

    def _indexed(self, term: Indexed, points: list[Point]) -> list[Value]:
        found = [self._lookups(term, point) for point in points]
        if isinstance(term, Position):
            return [self.addressing.position(term, *each) for each in zip(points, found)]
        if isinstance(term, Read):
            assert isinstance(term.operands[0], Table)
            array = self.arrays[term.operands[0]]
        else:
            assert isinstance(term, Load)
            array = self.arrays[term.slot]
        array = array.of(term.dtype)
        if term in self.lookaheads:
            self.addressing.prefetch(array, term, points, found, self.lookaheads[term])
        return self.addressing.load(array, term, points, found)

    def _fold(
        self,
        fold: Fold,
        points: list[Point],
        each_step: Callable[[Point, Value], None] | None = None,
    ) -> list[Sequence[Value]]:
        code, addressing = self.code, self.addressing
        ranges = [self.whole(loop) for loop in fold.loops if not self.layouts[loop].is_unrolled]
        own = next((loop for loop in fold.loops if self.layouts[loop].lanes > 1), None)
        parts = parts_of(fold, own)
        # Each point has a bank of accumulators for each copy of the fold's own vector loop, unless
        # the copies are added up first, and one more if its tail is scalar.
        joined = masked = None
        if own is None:
            banks = [max((addressing.loops[loop].lanes for loop in fold.variables), default=1)]
        else:
            layout = self.layouts[own]
            if layout.is_unrolled or any(
                p.trip_scales or self._codes(p, own, layout) for p in parts
            ):
                joined = own
            else:
                masked = self._maskable(ranges, fold.operands)
            banks = [layout.lanes] * (layout.copies if joined is None else 1)
            banks += [1] * (not layout.is_exact and masked is None)
        identities = [code.constant(each.value, each.dtype) for each in fold.combiner.identities]
        carry = [code.splat(each, lanes) for _ in points for lanes in banks for each in identities]

        def accumulators(point: int, bank: int) -> slice:
            first = (point * len(banks) + bank) * len(identities)
            return slice(first, first + len(identities))

        # Terms that no version of the loop uses are dropped by LLVM.
        needed = [t for part in parts for t in (*part.terms, *part.trip_scales, *part.final_scales)]
        for _ in self._loops(ranges, needed, carry, masked):
            is_tail = own is not None and addressing.loops[own].lanes == 1
            separate = addressing.copied(loop for loop in fold.loops if loop is not joined)
            for copy, (number, point) in itertools.product(
                addressing.points_of(separate), enumerate(points)
            ):
                bank = 0 if own is None else len(banks) - 1 if is_tail else copy.get(own, 0)
                held = accumulators(number, bank)
                totals = self._accumulate(parts, carry[held], {**point, **copy}, joined)
                if own in addressing.masks:
                    totals = list(map(addressing.masks[own].choose, totals, carry[held]))
                carry[held] = totals
                if each_step is not None:
                    each_step(point, carry[held][0])

        results: list[Sequence[Value]] = []
        for number, point in enumerate(points):
            found = [carry[accumulators(number, bank)] for bank in range(len(banks))]
            totals = found[0] if own is None else self._total(fold, found)
            results.append(self._scaled(parts, totals, point))
        return results

    def _fold_blocks(self, fold: Fold, points: list[Point]) -> list[Sequence[Value]]:
        """A fold whose last loop is a block of codes. Each lane has a block and its scale."""
        code, (*outer, within) = self.code, fold.loops
        parts = parts_of(fold, within)
        carry = [code.splat(code.constant(0, float32), SUMS) for _ in points for _ in parts]
        scales = [scale for part in parts for scale in (*part.trip_scales, *part.final_scales)]
        for _ in self._loops(list(map(self.whole, outer)), scales, carry):
            for number, (point, part) in enumerate(itertools.product(points, parts)):
                codes = code_product(part, within, code.module.target)
                assert codes is not None
                is_tail = self.addressing.loops[outer[-1]].lanes == 1
                sums = (codes.sums if is_tail else codes.paired_sums)(partial(self._byte, point))
                scale = self._product(part.trip_scales, point)
                if scale.lanes > 1:
                    scale = code.shuffle(scale, scale, [2 * lane // SUMS for lane in range(SUMS)])
                carry[number] = sums.to(float32).multiply_add(scale, carry[number])
        found = iter(carry)
        return [
            self._scaled(parts, self._total(fold, [[next(found) for _ in parts]]), point)
            for point in points
        ]

    def _scaled(self, parts: Sequence[Part], totals: Sequence[Value], point: Point) -> list[Value]:
        scales = [part.final_scales for part in parts for _ in part.combiner.identities]
        # Added to zero as the products would have been, so a negative scale gives no -0.
        return [
            total.multiply_add(self._product(each, point), 0) if each else total
            for total, each in zip(totals, scales)
        ]

    def _byte(self, point: Point, load: Load) -> Pointer:
        return self.addressing.byte(self.arrays[load.slot], load, point)

    def _accumulate(
        self, parts: Sequence[Part], totals: list[Value], point: Point, joined: Variable | None
    ) -> list[Value]:
        """Take in the terms at `point`, and at every copy of the `joined` loop."""
        copies = self.addressing.copied([] if joined is None else [joined])
        run = [{**point, **copy} for copy in self.addressing.points_of(copies)]
        updated: list[Value] = []
        for part in parts:
            own = totals[len(updated) : len(updated) + len(part.combiner.identities)]
            if joined is not None and (trip := self._trip_sum(part, joined, run)) is not None:
                own = [trip.multiply_add(self._product(part.trip_scales, point), own[0])]
            else:
                for values in ([self._at(term, each) for term in part.terms] for each in run):
                    own = (
                        [self.code.multiply_add(values[0], values[1], own[0])]
                        if part.is_fused
                        else self._combine(part.combiner, own, values)
                    )
            updated += own
        return updated

    def _product(self, scales: Sequence[Term], point: Point) -> Value:
        values = [self._at(scale, point) for scale in scales]
        return reduce(operator.mul, values) if values else self.code.constant(1, float32)

    def _codes(self, part: Part, loop: Variable, layout: Layout) -> CodeProduct | None:
        fits = layout.lanes >= SUMS and layout.step % RUN == 0
        return code_product(part, loop, self.code.module.target) if fits else None

    def _trip_sum(self, part: Part, loop: Variable, run: Sequence[Point]) -> Value | None:
        """The sum of the products in one trip of `loop`, if they are to be added up first."""
        layout = self.addressing.loops[loop]
        if (codes := self._codes(part, loop, layout)) is not None:
            steps = (codes.sums(partial(self._byte, each)) for each in run[:: RUN // layout.lanes])
            sums = reduce(operator.add, steps).to(float32)
            zeros = self.code.splat(sums.like(0), SUMS)
            return self.code.shuffle(sums, zeros, range(layout.lanes))
        if not part.trip_scales:
            return None
        (left, right), *rest = ([self._at(term, point) for term in part.terms] for point in run)
        total = left * right
        for left, right in rest:
            total = left.multiply_add(right, total)
        return total

    def _total(self, fold: Fold, banks: list[list[Value]]) -> list[Value]:
        """Combine banks pairwise, then the lanes of the result, then the scalar tail."""
        tail = banks.pop() if banks[-1][0].lanes == 1 else None
        while len(banks) > 1:
            banks = [self._combine(fold.combiner, *pair) for pair in zip(banks[::2], banks[1::2])]
        (total,) = banks
        while half := total[0].lanes // 2:
            low, high = (
                [self.code.shuffle(each, each, range(start, start + half)) for each in total]
                for start in (0, half)
            )
            total = self._combine(fold.combiner, low, high)
        return total if tail is None else self._combine(fold.combiner, total, tail)

    def _combine(
        self, combiner: Combiner, left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        def compute(node: Node, operands: list[Value]) -> Value:
            if node.primitive is primitives.CONSTANT:
                return self.code.constant(node.attributes[0].value, node.dtype)
            return elements.apply(node.primitive, operands, node.dtype)

        combined = combiner.apply(left, right, compute)
        return [self.code.splat(new, old.lanes) for new, old in zip(combined, left)]
