"""A few rows times a matrix of weights, at the speed of the memory that holds the weights.

A team of lanes walks along a few rows of weights, 16 bytes to a lane, and decodes them in
registers. The other factor is computed once for the block, a stretch at a time, in shared memory.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from tarry.backends.cuda import accesses
from tarry.backends.cuda.contractions import Contraction, loads_in, only_fold, points, products_of
from tarry.backends.cuda.decoding import decoded, steady_parts, unscaled, widened_codes
from tarry.backends.cuda.designs import Design, DesignedStep, remainders_of
from tarry.backends.cuda.steps import VECTOR_BYTES, WARP, Step, Target
from tarry.backends.cuda.strategy import ceil_divide, ceil_power, floor_power
from tarry.backends.cuda.writer import Registers, Shared, Writer
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import uint32
from tarry.core.sizes import Size, Variable
from tarry.schedule.indexing import trips
from tarry.schedule.kernel import Kernel, Load, Term, in_order
from tarry.schedule.launch import Launch
from tarry.schedule.loops import plan_loops

THREADS = 128
# Rows that share one pass over the weights.
TILE_ROWS = 8
# Beyond these, cuBLASLt is faster: for weights that it takes as they are, and for those that would
# first have to be decoded into memory.
MOST_ROWS, MOST_ROWS_OF_CODES = 4, 24
FEWEST_COLUMNS, SHORTEST_DEPTH = 8, 16
# A longer sum with few results has to be shared between blocks, as any reduction is.
LONGEST_LONE_DEPTH, ENOUGH_COLUMNS = 1 << 14, 512
# Vectors that a thread asks for before it waits. An H100 needs about 2 MB in flight.
IN_FLIGHT = 8
# Teams that give each of an H100's 132 multiprocessors two blocks.
ENOUGH_TEAMS = 1024
# Of the staged factor: small enough for several blocks to share a multiprocessor.
SHARED_BYTES = 20 << 10


class _Part(NamedTuple):
    """One of the fold's sums."""

    activation: Term
    weight: Term
    bulk: Load
    """What the weight is mostly made from. It is contiguous along the depth."""


def claim(launch: Launch, target: Target) -> list[Launch | Step] | None:
    design = _design(launch.kernel)
    if design is None:
        return None
    return [DesignedStep(launch._replace(kernel=design.kernel), design, target)]


@lru_cache(maxsize=1024)
def _design(kernel: Kernel) -> Gemv | None:
    fold = only_fold(kernel)
    if fold is None or not products_of(fold) or fold.is_convolution or not fold.dtype.is_float:
        return None
    kernel = _with_whole_depth(kernel)
    fold = only_fold(kernel)
    assert fold is not None
    if len(fold.loops) != 1 or fold.variables != set(kernel.loops):
        return None
    parts, roles = [], []
    for factors in products_of(fold):
        found = Contraction.of(kernel.loops, fold, *factors)
        found = found.transposed if trips(found.rows) > trips(found.columns) else found
        along = [load for load in loads_in(found.right) if load.stride(fold.loops[0]) == 1]
        bulk = max(along, key=lambda load: trips(load.variables), default=None)
        if bulk is None or bulk.variables.isdisjoint(found.columns):
            return None
        parts.append(_Part(found.left, found.right, bulk))
        roles.append(found)
    shapes = {(role.rows, role.columns, part.bulk.dtype.bits) for role, part in zip(roles, parts)}
    if len(shapes) > 1:
        return None
    design = Gemv(kernel, roles[0], tuple(parts))
    return design if design.is_worthwhile else None


def _with_whole_depth(kernel: Kernel) -> Kernel:
    """Its loops are planned, unless that would cut the depth at each block of codes."""
    planned = plan_loops(kernel)
    fold = only_fold(planned)
    return planned if fold is not None and len(fold.loops) == 1 else kernel


@dataclass(frozen=True, eq=False)
class Gemv(Design):
    found: Contraction
    parts: tuple[_Part, ...]
    threads = THREADS

    @property
    def depth(self) -> Variable:
        return self.found.fold.loops[0]

    @property
    def is_worthwhile(self) -> bool:
        found, (activation, weight, bulk) = self.found, self.parts[0]
        rows, columns, depth = trips(found.rows), trips(found.columns), trips([self.depth])
        is_like = any(load.dtype is bulk.dtype for load in loads_in(activation))
        is_plain = weight is bulk or (bulk.dtype.bits == 16 and is_like)
        return (
            rows <= (MOST_ROWS if is_plain else MOST_ROWS_OF_CODES)
            and columns >= FEWEST_COLUMNS
            and depth >= SHORTEST_DEPTH
            and (depth <= LONGEST_LONE_DEPTH or columns * trips(found.batch) >= ENOUGH_COLUMNS)
            and self._staged_bytes(self.lanes) <= SHARED_BYTES
        )

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES * 8 // self.parts[0].bulk.dtype.bits

    @cached_property
    def team(self) -> int:
        """Lanes along one row of weights."""
        return min(WARP, max(4, ceil_power(trips([self.depth]) // self.lanes)))

    @cached_property
    def activations(self) -> list[Term]:
        return list({part.activation: None for part in self.parts})

    @cached_property
    def tile_rows(self) -> int:
        room = SHARED_BYTES // self._staged_bytes(self.lanes)
        most = max(1, min(room, TILE_ROWS, 2 * TILE_ROWS // len(self.parts)))
        tiles = ceil_divide(trips(self.found.rows), most)
        return ceil_divide(trips(self.found.rows), tiles)

    @cached_property
    def team_columns(self) -> int:
        """Rows of weights that one team takes. Each shares the loads from shared memory."""
        spare = trips((*self.found.batch, *self.found.columns)) // ENOUGH_TEAMS
        most = min(spare, 4 // len(self.parts), 16 // (self.tile_rows * len(self.parts)))
        return floor_power(most)

    def pitch(self, lanes: int) -> int:
        """Staged elements from one lane's to the next's. The gap keeps them in different banks."""
        vector = VECTOR_BYTES // self.found.fold.dtype.itemsize
        return lanes + vector * (lanes > vector)

    def _staged_bytes(self, lanes: int) -> int:
        """For one row and one vector of each lane."""
        elements = len(self.activations) * self.team * self.pitch(lanes)
        return elements * self.found.fold.dtype.itemsize

    def rounds(self, lanes: int) -> int:
        """Vectors of one row of weights that a lane takes between barriers."""
        needed = ceil_divide(trips([self.depth]), lanes * self.team)
        room = SHARED_BYTES // (self._staged_bytes(lanes) * self.tile_rows)
        most = min(IN_FLIGHT // (self.team_columns * len(self.parts)), room, needed)
        return floor_power(most)

    @cached_property
    def grid(self) -> tuple[Size, Size, Size]:
        """Tiles of rows come last, so that they find each other's weights in cache."""
        found, columns = self.found, THREADS // self.team * self.team_columns
        return (
            points(found.batch),
            sizes.ceil_divide(points(found.columns), columns),
            sizes.ceil_divide(points(found.rows), self.tile_rows),
        )

    @property
    def blocks(self) -> Size:
        return sizes.product(self.grid)

    @cached_property
    def remainders(self) -> Sequence[Size]:
        return remainders_of((part.bulk for part in self.parts), self.depth, self.lanes)

    def write(self, writer: Writer, in_vectors: bool) -> None:
        _Code(self, writer, self.lanes if in_vectors else 1).write()


class _Held(NamedTuple):
    """What a lane has loaded for one part, by round and column."""

    words: Registers | None
    steady: dict[Term, Registers]
    """The terms that are the same for a whole vector."""


class _Code:
    def __init__(self, design: Gemv, writer: Writer, lanes: int) -> None:
        self.design, self.found, self.writer, self.lanes = design, design.found, writer, lanes
        self.code, self.dtype = writer.code, self.found.fold.dtype
        self.rounds = design.rounds(lanes)
        batch, column_tile, row_tile = writer.block_digits(*design.grid)
        writer.place(self.found.batch, batch)
        team = column_tile * (THREADS // design.team) + writer.wide(writer.thread / design.team)
        self.first_column, self.first_row = team * design.team_columns, row_tile * design.tile_rows
        self.lane = writer.thread % design.team
        self.row_pitch = self.rounds * design.team * design.pitch(lanes)
        self.staged = {
            term: Shared(self.code, self.dtype, design.tile_rows, self.row_pitch)
            for term in design.activations
        }
        self.shape = design.team_columns, design.tile_rows
        self.sums = [Registers(self.code, self.dtype, *self.shape) for _ in design.parts]

    def write(self) -> None:
        writer, design = self.writer, self.design
        vectors = writer.count((design.depth,), self.lanes)
        with writer.stepping(vectors.like(0), vectors, self.rounds * design.team) as start:
            # The weights are on their way while the activations are staged.
            held = [self.load(part, start, vectors) for part in design.parts]
            writer.barrier()
            self.stage(start * self.lanes)
            writer.barrier()
            with writer.unrolled(self.rounds) as turn:
                vector = turn * design.team + self.lane
                with writer.when(start + writer.wide(vector) < vectors):
                    for each in zip(design.parts, held, self.sums):
                        self.accumulate(*each, turn, start, vector)
        self.finish()

    def load(self, part: _Part, start: Value, vectors: Value) -> _Held:
        writer, design, bulk = self.writer, self.design, part.bulk
        shape = self.rounds, design.team_columns
        words = Registers(self.code, uint32, *shape, 4) if self.lanes > 1 else None
        steady = steady_parts(part.weight, design.depth, self.lanes)
        held = _Held(words, {term: Registers(self.code, term.dtype, *shape) for term in steady})
        with writer.unrolled(self.rounds) as turn, writer.unrolled(design.team_columns) as column:
            vector = (start + writer.wide(turn * design.team + self.lane)).min(vectors - 1)
            writer.place_within(self.found.columns, self.first_column + writer.wide(column))
            writer.place((design.depth,), vector * self.lanes)
            for term, registers in held.steady.items():
                registers[turn, column] = writer.value(term)
            if words is not None:
                writer.compute(bulk.operands)
                pointer, index = writer.address(bulk.slot, bulk, *writer.points(bulk))
                offset = index >> 1 if bulk.dtype.is_packed else index
                first = f"(uint32*)({pointer} + {offset.name})"
                loaded = accesses.load_vector(self.code, first, index.like(0), uint32, 4)
                for number, word in enumerate(loaded):
                    words[turn, column, number] = word
        return held

    def stage(self, start: Value) -> None:
        writer, design, depth = self.writer, self.design, (self.design.depth,)
        length = self.rounds * design.team * self.lanes
        with writer.unrolled(design.tile_rows, 1) as row:
            writer.place_within(self.found.rows, self.first_row + writer.wide(row))
            with writer.unrolled(ceil_divide(length, THREADS), 8) as turn:
                at = turn * THREADS + writer.thread
                writer.place_within(depth, start + writer.wide(at))
                values = [writer.value(term) for term in self.staged]
                place = at / self.lanes * design.pitch(self.lanes) + at % self.lanes
                with writer.when(at < length) if length % THREADS else writer.scope():
                    for staged, value in zip(self.staged.values(), values):
                        staged[row * self.row_pitch + place] = value

    def accumulate(
        self, part: _Part, held: _Held, sums: Registers, turn: Value, start: Value, vector: Value
    ) -> None:
        """Take in one vector for each column, in runs that fill a load from shared memory."""
        writer, design = self.writer, self.design
        weight, scale = unscaled(part.weight, held.steady)
        totals = sums if scale is None else Registers(self.code, self.dtype, *self.shape)
        run = min(self.lanes, max(4, 32 // part.bulk.dtype.bits))
        with writer.unrolled(self.lanes // run) as piece:
            weights = Registers(self.code, self.dtype, design.team_columns, run)
            with writer.unrolled(design.team_columns) as column:
                writer.place_within(self.found.columns, self.first_column + writer.wide(column))
                first = (start + writer.wide(vector)) * self.lanes + writer.wide(piece * run)
                for element in range(run):
                    with writer.scope():
                        writer.place((design.depth,), first + element)
                        self.recall(part, held, (turn, column), piece, run, element)
                        weights[column, element] = writer.value(weight)
            with writer.unrolled(design.tile_rows) as row:
                place = row * self.row_pitch + vector * design.pitch(self.lanes) + piece * run
                activations = self.staged[part.activation].run(place, run)
                with writer.unrolled(design.team_columns) as column:
                    total = totals[column, row]
                    for element, activation in enumerate(activations):
                        total = weights[column, element].multiply_add(activation, total)
                    totals[column, row] = total
        if scale is not None:
            with writer.unrolled(self.shape[0]) as column, writer.unrolled(self.shape[1]) as row:
                factor = held.steady[scale][turn, column]
                sums[column, row] = totals[column, row].multiply_add(factor, sums[column, row])

    def recall(
        self,
        part: _Part,
        held: _Held,
        at: tuple[Value, Value],
        piece: Value,
        run: int,
        element: int,
    ) -> None:
        """Give the terms that were loaded ahead their values for one element."""
        writer, bulk = self.writer, part.bulk
        for term, registers in held.steady.items():
            writer.bind(term, [[registers[at]]])
        if held.words is None:
            return
        number, shift = divmod(element * bulk.dtype.bits, 32)
        position = piece * (run * bulk.dtype.bits // 32) + number
        word = held.words[*at, position]
        for term in in_order([part.weight]):
            if widened_codes(term) is bulk:
                writer.bind(term, [[decoded(word, shift, bulk.dtype.bits)]])
                return
        if bulk.dtype.bits == 64:
            high = held.words[*at, position + 1].to(accesses.stored_as(bulk.dtype))
            word = high << 32 | word.to(high.dtype)
        writer.bind(bulk, [[accesses.from_bits(word >> shift if shift else word, bulk.dtype)]])

    def finish(self) -> None:
        """Add up each team's sums. Then each lane takes a result through the epilogue."""
        writer, found, (columns, rows) = self.writer, self.found, self.shape
        with writer.unrolled(columns) as column, writer.unrolled(rows) as row:
            for sums in self.sums:
                total = writer.across(sums[column, row], operator.add, 1, self.design.team)
                sums[column, row] = total
        with writer.stepping(self.lane, columns * rows, self.design.team) as own:
            chosen = [self.code.cell(self.code.constant(0, self.dtype)) for _ in self.sums]
            with writer.unrolled(columns) as column, writer.unrolled(rows) as row:
                for cell, sums in zip(chosen, self.sums):
                    is_own = own.equals(row * columns + column)
                    cell.set(is_own.choose(sums[column, row], cell.get()))
            row = self.first_row + writer.wide(own / columns)
            column = self.first_column + writer.wide(own % columns)
            is_inside = (row < writer.count(found.rows)) & (column < writer.count(found.columns))
            with writer.when(is_inside):
                writer.place(found.rows, row)
                writer.place(found.columns, column)
                writer.bind(found.fold, [[cell.get() for cell in chosen]])
                writer.store(self.design.kernel.stores)
