"""Convolutions, and the products that cuBLASLt does not take, on tiles in shared memory.

A convolution is a product whose rows are positions and whose depth is a window, read in place.
Each thread keeps a small tile of sums in registers, and fetches the factors' next slices while
the block works on the present ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from tarry.backends.cuda.contractions import Contraction, contraction_of, loads_in, points
from tarry.backends.cuda.designs import Design, DesignedStep
from tarry.backends.cuda.steps import Step, Target
from tarry.backends.cuda.strategy import ceil_divide, ceil_power
from tarry.backends.cuda.writer import Registers, Shared, Writer
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Variable
from tarry.schedule.indexing import flatten_loops, trips, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Result, Store, Term
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import distance, magnitude, plan_loops

# A block is a square of threads, and a slice of the depth is as long as its side.
SIDE = 16
THREADS = SIDE * SIDE
# Neighbouring rows or columns that one thread takes: a 16-byte load of shared memory.
RUN = 4
# About one for each multiprocessor of an H100.
ENOUGH_BLOCKS = 128
# The depth that a block takes, at the least, when several share one sum.
SHORTEST_SHARE = 1024


class _Pieces(NamedTuple):
    before: Kernel | None
    design: Tiled
    after: Kernel | None
    temporaries: tuple[tuple[Size, DType], ...]


def claim(launch: Launch, target: Target) -> list[Launch | Step] | None:
    pieces = _pieces(launch.kernel, len(launch.arrays))
    if pieces is None:
        return None
    before, design, after, temporaries = pieces
    last = launch._replace(arrays=(*launch.arrays, *(Array(*each) for each in temporaries)))
    early = last._replace(base=None)
    return [
        *([early._replace(kernel=before)] if before else []),
        DesignedStep((early if after else last)._replace(kernel=design.kernel), design, target),
        *([last._replace(kernel=after)] if after else []),
    ]


@lru_cache(maxsize=1024)
def _pieces(kernel: Kernel, free_slot: int) -> _Pieces | None:
    found = contraction_of(kernel)
    if found is None or not found.fold.is_matrix_product:
        return None
    kernel = plan_loops(kernel)
    found = contraction_of(kernel)
    if found is None or not (found.rows and found.columns):
        return None
    if found.fold.variables != set(kernel.loops):
        return None
    temporaries: list[tuple[Size, DType]] = []

    def temporary(dtype: DType, loops: Loops) -> Load:
        temporaries.append((points(loops), dtype))
        return Load(dtype, (), flatten_loops(loops), (), free_slot + len(temporaries) - 1)

    before = after = None
    weight, depth = found.right, found.fold.loops
    steps = (distance(loads_in(weight), loops[-1]) for loops in (depth, found.columns))
    if found.fold.is_convolution and min(steps) > 1 and trips(found.rows) >= trips(found.columns):
        # Every block reads the weights, so it pays to put neighbours side by side first.
        loops = (*found.batch, *found.columns, *depth)
        copy = temporary(weight.dtype, loops)
        before = Kernel(loops, (Store(copy.slot, copy.index, weight),))
        kernel = kernel.with_terms(lambda old, term: copy if old is weight else term)
    design = _tiled(kernel, ())
    blocks = trips(design.found.batch) * math.prod(design.typical_tiles(design.tile))
    if 2 * blocks <= ENOUGH_BLOCKS and trips(depth) >= 2 * SHORTEST_SHARE:
        count = sizes.minimum(
            points(depth) // SHORTEST_SHARE + 1, 2 * ENOUGH_BLOCKS // max(blocks, 1)
        )
        fold, share = design.found.fold, variable("share", count)
        partial = temporary(fold.dtype, (share, *kernel.loops))
        total = Fold(fold.dtype, (partial,), (share,), fold.combiner)
        after = kernel.with_terms(lambda old, term: total if old is fold else term)
        store = Store(partial.slot, partial.index, Result(fold.dtype, (fold,), 0))
        design = _tiled(Kernel((share, *kernel.loops), (store,)), (share,))
    return _Pieces(before, design, after, tuple(temporaries))


def _tiled(kernel: Kernel, shares: Loops) -> Tiled:
    found = contraction_of(kernel)
    assert found is not None

    def step(loop: Variable) -> int:
        stride = sizes.coefficient_of(kernel.stores[0].index, loop)
        return 1 << 62 if stride is None else magnitude(stride)

    # Neighbouring threads store neighbouring columns.
    is_turned = step(found.rows[-1]) < step(found.columns[-1])
    return Tiled(kernel, found.transposed if is_turned else found, shares)


@dataclass(frozen=True, eq=False)
class Tiled(Design):
    found: Contraction
    shares: Loops
    """Any loop over the blocks that take turns at the slices of one sum."""
    threads = THREADS

    @cached_property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of one thread. Eight by eight sums take half its registers."""
        found, most = self.found, 8 if self.found.fold.dtype.bits <= 32 else 4
        rows, columns = (
            min(most, ceil_power(ceil_divide(trips(loops), SIDE)))
            for loops in (found.rows, found.columns)
        )
        others = trips((*self.shares, *found.batch))
        while max(rows, columns) > RUN:
            if others * math.prod(self.typical_tiles((rows, columns))) >= 2 * ENOUGH_BLOCKS:
                break
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        return rows, columns

    def typical_tiles(self, tile: tuple[int, int]) -> list[int]:
        sides = self.found.rows, self.found.columns
        return [ceil_divide(trips(loops), SIDE * each) for loops, each in zip(sides, tile)]

    @cached_property
    def grid(self) -> tuple[Size, ...]:
        sides = zip((self.found.rows, self.found.columns), self.tile)
        tiles = (sizes.ceil_divide(points(loops), SIDE * each) for loops, each in sides)
        return points(self.shares), points(self.found.batch), *tiles

    @property
    def blocks(self) -> Size:
        return sizes.product(self.grid)

    def write(self, writer: Writer, in_vectors: bool) -> None:
        found, dtype = self.found, self.found.fold.dtype
        share, batch, *corner = writer.block_digits(*self.grid)
        writer.place(self.shares, share)
        writer.place(found.batch, batch)
        places = writer.thread / SIDE, writer.thread % SIDE
        left, right = factors = [
            _Factor(writer, found.fold.loops, *each)
            for each in zip(
                (found.left, found.right), (found.rows, found.columns), self.tile, corner, places
            )
        ]
        sums = Registers(writer.code, dtype, *self.tile)
        depth, stride = writer.count(found.fold.loops), writer.count(self.shares) * SIDE

        def fetch(start: Value) -> None:
            with writer.when(start < depth):
                for factor in factors:
                    factor.fetch(start)

        fetch(share * SIDE)
        with writer.stepping(share * SIDE, depth, stride) as start:
            for factor in factors:
                factor.publish()
            writer.barrier()
            fetch(start + stride)
            with writer.unrolled(SIDE) as step:
                down, across = left.own(step), right.own(step)
                with writer.unrolled(left.count) as row, writer.unrolled(right.count) as column:
                    sums[row, column] = down[row,].multiply_add(across[column,], sums[row, column])
            writer.barrier()
        self._finish(writer, sums, left, right)

    def _finish(self, writer: Writer, sums: Registers, left: _Factor, right: _Factor) -> None:
        """Pass the sums through shared memory, one row of each thread's at a time.

        Stores are then contiguous, and the epilogue is compiled once and not for every sum.
        """
        found, slab, width = self.found, right.shared, right.width
        with writer.unrolled(left.count, 1) as turn:
            with writer.unrolled(right.count) as column:
                # Picked by selects: a branch would be turned into an index, and spill the sums.
                chosen = sums[0, column]
                for number in range(1, left.count):
                    chosen = turn.equals(number).choose(sums[number, column], chosen)
                slab[left.place * width + right.position(right.place, column)] = chosen
            writer.barrier()
            with writer.stepping(writer.thread, SIDE * width, THREADS) as at:
                row = left.first + writer.wide(left.position(at / width, turn))
                column = right.first + writer.wide(at % width)
                rows, columns = writer.count(found.rows), writer.count(found.columns)
                with writer.when((row < rows) & (column < columns)):
                    writer.place(found.rows, row)
                    writer.place(found.columns, column)
                    writer.bind(found.fold, [[slab[at]]])
                    writer.store(self.kernel.stores)
            writer.barrier()


class _Factor:
    """One factor's way from memory, through registers and shared memory, to the threads."""

    def __init__(
        self,
        writer: Writer,
        depth: Loops,
        term: Term,
        loops: Loops,
        count: int,
        tile: Value,
        place: Value,
    ) -> None:
        self.writer, self.depth, self.term, self.loops = writer, depth, term, loops
        self.count, self.place, self.run, self.width = count, place, min(count, RUN), SIDE * count
        self.first = tile * self.width
        # The gap spreads stores down a column over the banks, and keeps runs aligned.
        self.pitch = self.width + RUN
        self.shared = Shared(writer.code, term.dtype, SIDE, self.pitch)
        self.fetched = Registers(writer.code, term.dtype, count)
        loads = loads_in(term)
        self.is_along_depth = distance(loads, depth[-1]) <= distance(loads, loops[-1])

    def _share(self, turn: Value) -> tuple[Value, Value]:
        """The step of the depth and the position that this thread fetches, following memory."""
        thread = self.writer.thread
        if self.is_along_depth:
            return thread % SIDE, turn * SIDE + thread / SIDE
        return turn * (THREADS // self.width) + thread / self.width, thread % self.width

    def fetch(self, start: Value) -> None:
        writer = self.writer
        with writer.unrolled(self.count) as turn:
            step, position = map(writer.wide, self._share(turn))
            writer.place_within(self.loops, self.first + position)
            writer.place_within(self.depth, start + step)
            # Both factors are zero past the end, so that no infinity is multiplied by zero.
            is_inside = start + step < writer.count(self.depth)
            self.fetched[turn,] = is_inside.choose(writer.value(self.term), 0)

    def publish(self) -> None:
        with self.writer.unrolled(self.count) as turn:
            step, position = self._share(turn)
            self.shared[step * self.pitch + position] = self.fetched[turn,]

    def position(self, place: Value, number: Value) -> Value:
        """In the block's tile, of one of the rows or columns of the thread at `place`."""
        return number / self.run * (SIDE * self.run) + place * self.run + number % self.run

    def own(self, step: Value) -> Registers:
        found = Registers(self.writer.code, self.term.dtype, self.count)
        for first in range(0, self.count, self.run):
            start = step * self.pitch + first * SIDE + self.place * self.run
            for number, value in enumerate(self.shared.run(start, self.run), first):
                found[number,] = value
        return found
