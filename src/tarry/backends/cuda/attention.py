"""Attention for one query or a few, in one pass over the keys and the values.

Blocks take turns at tiles of keys, each with a running softmax, and all the query heads of a group
share what is loaded. A second kernel then weighs the blocks' partial results together.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tarry.backends.cuda.attention_shares import joined
from tarry.backends.cuda.contractions import among, loads_in, points, products_of
from tarry.backends.cuda.designs import Design, DesignedStep, remainders_of
from tarry.backends.cuda.softmax_chain import Attention
from tarry.backends.cuda.steps import VECTOR_BYTES, WARP, Step, Target
from tarry.backends.cuda.strategy import ceil_divide, ceil_power
from tarry.backends.cuda.writer import Registers, Shared, Writer
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Size, Variable
from tarry.ir import primitives
from tarry.schedule.indexing import flatten_loops, trips, variable
from tarry.schedule.kernel import Indexed, Kernel, Load, Loops, Result, Store, Term
from tarry.schedule.launch import Array

# A tile has one key for each thread.
THREADS = 128
WARPS = THREADS // WARP
# Queries for each head of keys. With more, the products are better off on cuBLASLt.
MOST_QUERIES = 16
WIDEST_HEAD = 256
# Registers of a thread for its share of the queries, and as many again for that of the results.
REGISTERS = 64
# Vectors that a thread asks for before it waits.
IN_FLIGHT = 8
# Several for each multiprocessor of an H100, so that some load while others are at a barrier.
ENOUGH_BLOCKS = 512
# Blocks for one head of keys. One thread adds up a result from all of them.
MOST_SHARES = 64


class _Side(NamedTuple):
    """The keys or the values, and the loop along one of them."""

    term: Term
    loop: Variable
    width: int

    @property
    def lanes(self) -> int:
        """Of the widest vector that the loads allow. Eight halves are as many as registers do."""
        along = [load for load in loads_in(self.term) if load.stride(self.loop) == 1]
        widest = max((load.dtype.itemsize for load in along), default=VECTOR_BYTES)
        return math.gcd(VECTOR_BYTES // max(widest, 2), self.width)


def claim(found: Attention, target: Target) -> list[Step] | None:
    launch, fold, (key,) = found.launch, found.fold, found.fold.loops
    loops, (depth,) = launch.kernel.loops, found.dot.loops
    query, keys = sorted(products_of(found.dot)[0], key=lambda factor: key in factor.variables)
    weights = found.score.variables | found.shift.variables | found.divisor.variables
    features = among(loops, found.value.variables - weights)
    if len(features) != 1 or key in query.variables or key not in keys.variables:
        return None
    batch = among(loops, (keys.variables | found.value.variables) & weights)
    queries = among(loops, weights - set(batch))
    sides = [
        _Side(term, loop, loop.extent)
        for term, loop in ((keys, depth), (found.value, *features))
        if isinstance(loop.extent, int) and loop.extent <= WIDEST_HEAD
    ]
    if len(sides) < 2 or trips(among(loops, weights - found.value.variables)) > MOST_QUERIES:
        return None

    wanted = sizes.ceil_divide(ENOUGH_BLOCKS, sizes.maximum(points(batch), 1))
    most = sizes.minimum(wanted, MOST_SHARES)
    share = variable("share", sizes.minimum(sizes.ceil_divide(key.extent, THREADS), most))
    rows = (*batch, *queries, share)
    nests = [(*rows, *features), rows, rows]
    slots = range(len(launch.arrays), len(launch.arrays) + len(nests))
    arrays = (*launch.arrays, *(Array(points(nest), fold.dtype) for nest in nests))
    partials = [Load(fold.dtype, (), flatten_loops(n), (), slot) for n, slot in zip(nests, slots)]
    stores = tuple(
        Store(partial.slot, partial.index, Result(fold.dtype, (each,), 0))
        for partial, each in zip(partials, (fold, found.peak, found.total))
    )
    design = OneQuery(
        Kernel(nests[0], stores), found, query, sides[0], sides[1], batch, queries, share
    )
    return [
        DesignedStep(launch._replace(kernel=each.kernel, arrays=arrays), each, target)
        for each in (design, joined(found, share, features[0], partials))
    ]


@dataclass(frozen=True, eq=False)
class OneQuery(Design):
    """Its stores are a share's weighted sums, its peak, and the total of its weights."""

    found: Attention
    query: Term
    keys: _Side
    values: _Side
    batch: Loops
    queries: Loops
    share: Variable
    threads = THREADS

    @cached_property
    def height(self) -> int:
        """The queries of one block."""
        sides = self.keys, self.values
        each = max(max(side.lanes, ceil_power(side.width) // WARP) for side in sides)
        most = min(8, REGISTERS * 32 // (each * self.found.fold.dtype.bits))
        tiles = max(1, ceil_divide(trips(self.queries), most))
        return max(1, ceil_divide(trips(self.queries), tiles))

    @cached_property
    def grid(self) -> tuple[Size, ...]:
        tiles = sizes.ceil_divide(points(self.queries), self.height)
        return points(self.batch), self.share.extent, tiles

    @cached_property
    def blocks(self) -> Size:
        return sizes.product(self.grid)

    @cached_property
    def remainders(self) -> Sequence[Size]:
        sides = self.keys, self.values
        return [x for s in sides for x in remainders_of(loads_in(s.term), s.loop, s.lanes)]

    def write(self, writer: Writer, in_vectors: bool) -> None:
        _Code(self, writer, in_vectors).write()


class _Teams:
    """How the threads share a tile of keys or of values: a team of lanes takes one at a time."""

    def __init__(self, writer: Writer, side: _Side, in_vectors: bool) -> None:
        self.writer, self.side = writer, side
        self.lanes = side.lanes if in_vectors else 1
        self.vectors = side.width // self.lanes
        self.size = min(WARP, ceil_power(self.vectors))
        self.rounds = ceil_divide(self.vectors, self.size)
        self.at_once = min(self.size, max(1, IN_FLIGHT // ceil_power(self.rounds)))
        self.lane = writer.thread % self.size

    def vector(self, turn: Value) -> Value:
        return turn * self.size + self.lane

    def member(self, group: Value, number: Value) -> Value:
        """The position in the tile of a key that this team takes."""
        step = group * self.at_once + number
        return step * (THREADS // self.size) + self.writer.thread / self.size

    def load(self, key: Variable, start: Value, group: Value) -> Registers:
        writer, term = self.writer, self.side.term
        held = Registers(writer.code, term.dtype, self.at_once, self.rounds, self.lanes)
        with writer.unrolled(self.at_once) as number, writer.unrolled(self.rounds) as turn:
            writer.place_within((key,), start + writer.wide(self.member(group, number)))
            writer.place_within((self.side.loop,), writer.wide(self.vector(turn)), self.lanes)
            for lane, value in enumerate(writer.lanes_of(term, self.lanes)):
                held[number, turn, lane] = value
        return held


class _Code:
    def __init__(self, design: OneQuery, writer: Writer, in_vectors: bool) -> None:
        self.design, self.found, self.writer, self.code = design, design.found, writer, writer.code
        self.dtype, (self.key,) = self.found.fold.dtype, self.found.fold.loops
        self.height = design.height
        batch, self.share, tile = writer.block_digits(*design.grid)
        writer.place(design.batch, batch)
        writer.place((design.share,), self.share)
        self.first_query = tile * self.height
        self.keys, self.values = (
            _Teams(writer, s, in_vectors) for s in (design.keys, design.values)
        )
        self.queries, self.sums = (
            Registers(self.code, self.dtype, self.height, teams.rounds, teams.lanes)
            for teams in (self.keys, self.values)
        )
        # Each warp keeps the running softmax of every fourth query.
        self.warp, self.turns = writer.thread / WARP, ceil_divide(self.height, WARPS)
        self.peaks, self.totals = (Registers(self.code, self.dtype, self.turns) for _ in range(2))
        self.weights = Shared(self.code, self.dtype, self.height, THREADS)
        self.rescales = Shared(self.code, self.dtype, self.height)
        self.lowest = self.code.constant(-math.inf, self.dtype)

    def write(self) -> None:
        writer = self.writer
        self.load_queries()
        with writer.unrolled(self.turns) as turn:
            self.peaks[turn,] = self.lowest
        count, stride = writer.count((self.key,)), writer.count((self.design.share,)) * THREADS
        with writer.stepping(self.share * THREADS, count, stride) as start:
            self.multiply_keys(start)
            writer.barrier()
            with writer.unrolled(self.turns) as turn:
                row = turn * WARPS + self.warp
                with writer.when(row < self.height):
                    self.weigh(start, count, turn, row)
            writer.barrier()
            self.add_values(start, count)
            writer.barrier()
        self.store_sums()
        self.store_softmax()

    def place_query(self, row: Value) -> None:
        self.writer.place_within(self.design.queries, self.first_query + self.writer.wide(row))

    def load_queries(self) -> None:
        writer, teams = self.writer, self.keys
        with writer.unrolled(self.height) as row, writer.unrolled(teams.rounds) as turn:
            self.place_query(row)
            with writer.unrolled(teams.lanes) as lane:
                feature = teams.vector(turn) * teams.lanes + lane
                writer.place_within((teams.side.loop,), writer.wide(feature))
                self.queries[row, turn, lane] = writer.value(self.design.query)

    def multiply_keys(self, start: Value) -> None:
        writer, teams = self.writer, self.keys
        with writer.unrolled(teams.size // teams.at_once, 1) as group:
            held = teams.load(self.key, start, group)
            with writer.unrolled(teams.at_once) as number, writer.unrolled(self.height) as row:
                total = self.code.cell(self.code.constant(0, self.dtype))
                with writer.unrolled(teams.rounds) as turn, writer.unrolled(teams.lanes) as lane:
                    query, key = self.queries[row, turn, lane], held[number, turn, lane]
                    with writer.when(teams.vector(turn) < teams.vectors):
                        total.set(query.multiply_add(key, total.get()))
                dot = writer.across(total.get(), operator.add, 1, teams.size)
                with writer.when(teams.lane.equals(0)):
                    self.weights[row * THREADS + teams.member(group, number)] = dot

    def weigh(self, start: Value, count: Value, turn: Value, row: Value) -> None:
        """Turn one query's products into weights, and bring its peak and total up to date."""
        writer, lane = self.writer, self.writer.thread % WARP
        self.place_query(row)
        scores = Registers(self.code, self.dtype, WARPS)
        with writer.unrolled(WARPS) as part:
            key = start + writer.wide(part * WARP + lane)
            writer.place_within((self.key,), key)
            writer.bind(self.found.dot, [[self.weights[row * THREADS + part * WARP + lane]]])
            scores[part,] = (key < count).choose(writer.value(self.found.score), self.lowest)
        peak = before = self.peaks[turn,]
        for number in range(WARPS):
            peak = self.maximum(peak, scores[number,])
        self.peaks[turn,] = peak = writer.across(peak, self.maximum, 1, WARP)
        # While every key so far is masked the weights are zero, and not the NaN of inf - inf.
        shift = peak.equals(self.lowest).choose(0, peak)
        rescale, total = self.exp(before - shift), peak.like(0)
        for number in range(WARPS):
            weight = self.exp(scores[number,] - shift)
            self.weights[row * THREADS + number * WARP + lane] = weight
            total += weight
        total = writer.across(total, operator.add, 1, WARP)
        self.totals[turn,] = self.totals[turn,].multiply_add(rescale, total)
        with writer.when(lane.equals(0)):
            self.rescales[row] = rescale

    def maximum(self, left: Value, right: Value) -> Value:
        return self.code.apply(primitives.MAXIMUM, [left, right], self.dtype)

    def exp(self, x: Value) -> Value:
        return self.code.apply(primitives.EXP, [x], self.dtype)

    def add_values(self, start: Value, count: Value) -> None:
        writer, teams, sums = self.writer, self.values, self.sums
        with writer.unrolled(self.height) as row:
            rescale = self.rescales[row]
            with writer.unrolled(teams.rounds) as turn, writer.unrolled(teams.lanes) as lane:
                sums[row, turn, lane] *= rescale
        with writer.unrolled(teams.size // teams.at_once, 1) as group:
            held = teams.load(self.key, start, group)
            with writer.unrolled(teams.at_once) as number:
                member = teams.member(group, number)
                is_inside = start + writer.wide(member) < count
                with writer.when(is_inside), writer.unrolled(self.height) as row:
                    weight = self.weights[row * THREADS + member]
                    with (
                        writer.unrolled(teams.rounds) as turn,
                        writer.unrolled(teams.lanes) as lane,
                    ):
                        at = row, turn, lane
                        sums[at] = held[number, turn, lane].multiply_add(weight, sums[at])

    def store_sums(self) -> None:
        """Add up the teams' sums: those of a warp by shuffles, and the warps' in shared memory."""
        writer, teams, width = self.writer, self.values, self.design.values.width
        area = self.height * width
        shared = Shared(self.code, self.dtype, WARPS, area)
        with writer.unrolled(self.height) as row:
            start = self.warp * area + row * width
            with writer.unrolled(teams.rounds) as turn, writer.unrolled(teams.lanes) as lane:
                total = writer.across(self.sums[row, turn, lane], operator.add, teams.size, WARP)
                feature = teams.vector(turn) * teams.lanes + lane
                with writer.when((writer.thread % WARP < teams.size) & (feature < width)):
                    shared[start + feature] = total
        writer.barrier()
        with writer.stepping(writer.thread, area, THREADS) as at:
            first, *others = (shared[at + warp * area] for warp in range(WARPS))
            writer.place((teams.side.loop,), writer.wide(at % width))
            self.store(0, at / width, sum(others, first))

    def store_softmax(self) -> None:
        writer = self.writer
        with writer.unrolled(self.turns) as turn:
            row = turn * WARPS + self.warp
            with writer.when((row < self.height) & (writer.thread % WARP).equals(0)):
                self.store(1, row, self.peaks[turn,])
                self.store(2, row, self.totals[turn,])

    def store(self, number: int, row: Value, value: Value) -> None:
        writer, store, queries = self.writer, self.design.kernel.stores[number], self.design.queries
        with writer.when(self.first_query + writer.wide(row) < writer.count(queries)):
            self.place_query(row)
            place = Indexed(self.dtype, (), store.index, ())
            writer.write(store.slot, place, writer.points(place), [value])
