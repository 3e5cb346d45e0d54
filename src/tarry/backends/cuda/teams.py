"""Kernels in which a team of threads shares each fold: rows, columns and whole arrays.

A team combines its results in a tree whose shape depends on sizes alone. Nothing is atomic, so
every run gives the same bits.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tarry.backends.cuda import warps
from tarry.backends.cuda.binding import Grid
from tarry.backends.cuda.cpp import Cell
from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.steps import WARP
from tarry.backends.cuda.strategy import (
    IN_FLIGHT,
    SMALL,
    THREADS,
    Layout,
    Strategy,
    block_counters,
    built_in,
    ceil_divide,
    ceil_power,
    extent_of,
    floor_power,
    most_elements,
    open_copies,
    short_loops,
    streamed_bytes,
    substituted,
    unroll,
    unrolled_loops,
    vectors_along,
    volume,
)
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.estimates import SHORT_AXIS
from tarry.schedule.indexing import trips, typical, variable
from tarry.schedule.kernel import (
    Fold,
    Kernel,
    Load,
    Loops,
    Scan,
    Term,
    in_order,
)
from tarry.schedule.loops import magnitude

# Threads that fill a large GPU.
ENOUGH_THREADS = 1 << 17
# Neighbouring float32 that fill a 32-byte sector, the least that memory delivers.
SECTOR = 8
# Bytes of each array that a thread holds of a row: 16 registers, of the 64 that it can count on.
HELD_BYTES = 64
# Vectors that a thread has in flight as it loops along a row or down a column.
COPIES = 4
MANY_READERS = 1024
SHARED_BYTES = 32 * 1024
# Elements that one thread adds up, before rounding errors grow enough to matter.
LONGEST_SERIAL = 4096


def across(fold: Fold) -> Variable | None:
    """The outer loop for threads to lie along, unless the loops of the fold suit them better."""
    loads = [
        term
        for term in in_order(fold.operands)
        if isinstance(term, Load) and not term.variables.isdisjoint(fold.loops)
    ]
    load = max(loads, key=volume, default=None)
    if load is None:
        return None

    def distance(loop: Variable) -> tuple[int, str]:
        stride = load.stride(loop)
        return 1 << 40 if stride is None else magnitude(stride), loop.name

    wide = [loop for loop in fold.variables if typical(loop.extent) >= SECTOR]
    nearest = min(load.variables.intersection(wide), key=distance, default=None)
    own = min(load.variables.intersection(fold.loops), key=distance)
    if nearest is not None and distance(nearest)[0] < distance(own)[0]:
        return nearest
    # Along a loop that moves none of the loads a warp reads one address, which is a single access.
    still = [loop for loop in wide if not any(loop in each.variables for each in loads)]
    many = [loop for loop in still if typical(loop.extent) >= MANY_READERS]
    return max(many, key=lambda loop: loop.name, default=None)


def is_shared(fold: Fold, kernel: Kernel) -> bool:
    """Whether a fold is worth a team. Otherwise each thread that needs it runs it alone."""
    if isinstance(fold, Scan) or kernel.ordered or not fold.variables <= set(kernel.loops):
        return False
    length = trips(fold.loops)
    if length <= SHORT_AXIS:
        return False
    if length > LONGEST_SERIAL or fold.variables != set(kernel.loops):
        return True
    if across(fold) is None and typical(fold.loops[-1].extent) >= 2 * SECTOR:
        return True
    rows = trips(fold.variables)
    if length >= WARP:
        return len(fold.loops) == 1 or rows < ENOUGH_THREADS
    return length > SECTOR and rows * length <= SMALL


def accumulator_bytes(folds: Sequence[Fold]) -> int:
    return sum(operand.dtype.itemsize for fold in folds for operand in fold.operands)


class _Teams(Strategy):
    """A team for each point of `rows`. It runs the folds, and then shares the other loops."""

    def __init__(self, kernel: Kernel, folds: Sequence[Fold], rows: Loops) -> None:
        short = tuple(loop for loop in short_loops(kernel) if loop in rows)
        self.rows = self.independent = tuple(loop for loop in rows if loop not in short)
        self.kernel, self.folds = _with_common_loops(kernel, folds, rows)
        self.trailing = self.kernel.loops[len(rows) :]
        nests = [*(fold.loops for fold in self.folds), *[self.trailing] * bool(self.trailing)]
        self.nests = list(dict.fromkeys(nests))
        self.is_reused = len(self.nests) < len(nests)
        self.unrolled = (*short, *unrolled_loops(self.kernel, self.folds))
        self.lengths = list(map(extent_of, self.nests))
        self.teams = extent_of(self.rows) * sizes.minimum(extent_of(self.trailing), 1)

    def _room(self, wanted: int) -> int:
        """The elements that a thread takes at once. Each fold inside another needs registers."""
        is_nested = any(
            fold not in self.folds and fold.variables - set(self.rows)
            for fold in self.kernel.find(Fold)
        )
        return most_elements(self.kernel, self.unrolled, COPIES if is_nested else wanted)

    def _run(
        self, emitter: Emitter, layout: Layout, is_present: Value, member: Value, team: Value
    ) -> None:
        """All that follows the opening of `rows`. `layout` is that of the other nests."""

        @contextmanager
        def shared(loops: Loops) -> Iterator[None]:
            if layout.is_held or not loops:
                yield
                return
            count = emitter.count(loops, layout.lanes)
            with emitter.stepping(member, count, team * layout.copies) as first:
                open_copies(emitter, loops, first, team, layout)
                yield

        unroll(emitter, self.kernel, self.unrolled)
        for nest in self.nests if layout.is_held else ():
            open_copies(emitter, nest, member, team, layout, is_sure=False)
        for fold in self.folds:
            emitter.compute(fold.operands)
            cells = emitter.accumulators(fold)
            with shared(fold.loops):
                emitter.accumulate(fold, cells)
            emitter.bind(fold, self._combined(emitter, fold, cells))
        if not self.trailing and self._may_overwrite_what_folds_read():
            emitter.code.line("__syncthreads();")
        is_busy = member < emitter.count(self.trailing, layout.lanes)
        with emitter.block(f"if ({is_present.name} && {is_busy.name})"):
            emitter.compute([store.value for store in self.kernel.stores])
            with shared(self.trailing):
                emitter.store(self.kernel.stores)

    @abstractmethod
    def _combined(self, emitter: Emitter, fold: Fold, cells: list[list[Cell]]) -> list[list[Value]]:
        """The whole team's result at each point of the fold, in every member."""

    def _may_overwrite_what_folds_read(self) -> bool:
        stored = {store.index for store in self.kernel.stores}
        return any(isinstance(term, Load) and term.index in stored for term in in_order(self.folds))


class Rows(_Teams):
    """A team lies along `threadIdx.x`: a part of a warp, or several warps."""

    def __init__(self, kernel: Kernel, folds: Sequence[Fold], rows: Loops) -> None:
        super().__init__(kernel, folds, rows)
        along = {loop for nest in self.nests for loop in nest}
        loads = [load for load in self.kernel.find(Load) if load.variables & along]
        widest = max([4, *(load.dtype.itemsize for load in loads)])
        self.elements = self._room(HELD_BYTES // widest)
        self.lanes, misfit = vectors_along(self.kernel, self.nests, self.elements)
        if self.is_reused:
            # With 1024 threads each has 64 registers, too few to hold several arrays.
            self.most_threads = 1024 if len(loads) <= 1 else 512
        # Several arrays are held in smaller parts if the row allows, which leaves room for more
        # threads. With one, larger parts cost few registers and spread the cost of combining.
        enough = IN_FLIGHT // (streamed_bytes(self.kernel, self.unrolled) or IN_FLIGHT)
        fewer = max(ceil_power(enough), self.elements // 2, self.lanes)
        self.fewer = self.elements if len(loads) <= 1 else min(self.elements, fewer)
        self.measures = self.teams, misfit, *self.lengths

    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        rows, misfit, *lengths = measures
        length, lanes = max(lengths), 1 if misfit else self.lanes
        if rows * length <= SMALL and length <= 4 * self.most_threads:
            layout = Layout()
        elif self.is_reused and min(lengths) and length <= self.elements * self.most_threads:
            held = self.fewer if length <= self.fewer * self.most_threads else self.elements
            layout = Layout(lanes, held // lanes, is_held=True)
        else:
            layout = Layout(lanes, min(self.elements // lanes, COPIES if lanes > 1 else 2 * COPIES))
        wanted = ceil_divide(length, layout.lanes * layout.copies)
        team = ceil_power(wanted) if wanted <= WARP else ceil_divide(wanted, WARP) * WARP
        team = min(team, self.most_threads)
        height = max(THREADS // 2 // team, 1)
        return layout, Grid(ceil_divide(rows, height), team, height)

    def emit(self, emitter: Emitter, layout: Layout) -> None:
        row = built_in(emitter, "blockIdx.x * blockDim.y + threadIdx.y")
        count = emitter.count(self.rows)
        # A team past the last row repeats it, since every thread must reach the barriers.
        emitter.open_flat(self.rows, [row.min(count - 1)])
        member, team = (built_in(emitter, name) for name in ("threadIdx.x", "blockDim.x"))
        self._run(emitter, layout, row < count, member, team)

    def _combined(self, emitter: Emitter, fold: Fold, cells: list[list[Cell]]) -> list[list[Value]]:
        return [warps.combine_along_x(emitter, fold.combiner, own) for own in cells]


class Columns(_Teams):
    """A team lies along `threadIdx.y`, so that a warp reads neighbouring columns."""

    def __init__(self, kernel: Kernel, folds: Sequence[Fold], rows: Loops) -> None:
        super().__init__(kernel, folds, rows)
        room = SHARED_BYTES // (accumulator_bytes(folds) * trips(short_loops(kernel)))
        self.most_threads = min(THREADS, floor_power(room))
        self.elements = self._room(COPIES * SECTOR)
        most = min(self.elements, floor_power(room // self.most_threads))
        self.lanes, misfit = vectors_along(self.kernel, [self.rows], most)
        self.measures = self.teams, misfit, *self.lengths

    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        columns, misfit, *lengths = measures
        length, lanes = max(lengths), 1 if misfit else self.lanes
        if columns * length <= SMALL:
            layout = Layout()
        else:
            layout = Layout(lanes, min(self.elements // lanes, COPIES if lanes > 1 else 2 * COPIES))
        count = columns // layout.lanes
        wanted = max(ceil_divide(ENOUGH_THREADS, max(count, 1)), length // LONGEST_SERIAL)
        useful = ceil_divide(length, layout.copies)
        team = min(ceil_power(min(wanted, useful)), self.most_threads // SECTOR)
        width = self.most_threads // team
        return layout, Grid(ceil_divide(count, width), width, team)

    def emit(self, emitter: Emitter, layout: Layout) -> None:
        column = built_in(emitter, "blockIdx.x * blockDim.x + threadIdx.x")
        count = emitter.count(self.rows, layout.lanes)
        emitter.open_flat(self.rows, [column.min(count - 1)], lanes=layout.lanes)
        member, team = (built_in(emitter, name) for name in ("threadIdx.y", "blockDim.y"))
        self._run(emitter, layout._replace(lanes=1), column < count, member, team)

    def _combined(self, emitter: Emitter, fold: Fold, cells: list[list[Cell]]) -> list[list[Value]]:
        return warps.combine_along_y(emitter, fold.combiner, cells, self.most_threads)


def teams_for(kernel: Kernel) -> Strategy | None:
    folds = [fold for fold in kernel.find(Fold) if is_shared(fold, kernel)]
    if not folds:
        return None
    leader = max(folds, key=lambda fold: trips((*fold.variables, *fold.loops)))
    if not block_counters(kernel) <= leader.variables:
        # It is a short fold within the blocks of a long one, and those are to be spread out.
        return None
    folds = [fold for fold in folds if fold.variables <= leader.variables]
    if accumulator_bytes(folds) * trips(short_loops(kernel)) * WARP > SHARED_BYTES:
        return None
    rows = tuple(loop for loop in kernel.loops if loop in leader.variables)
    if (nearest := across(leader)) is None:
        return Rows(kernel, folds, rows)
    return Columns(kernel, folds, (*(loop for loop in rows if loop is not nearest), nearest))


def _with_common_loops(
    kernel: Kernel, folds: Sequence[Fold], rows: Loops
) -> tuple[Kernel, list[Fold]]:
    """Give the same variables to those of `folds`, and the loops after `rows`, that are as long.

    Equal terms are one object, so what several stages load or compute is then found only once.
    """
    common: dict[tuple[Size, ...], Loops] = {}

    def renamed(loops: Loops) -> dict[Symbol, Variable]:
        extents = tuple(loop.extent for loop in loops)
        new = tuple(variable(f"j{len(common)}_{k}", extent) for k, extent in enumerate(extents))
        return dict(zip(loops, common.setdefault(extents, new)))

    shared: dict[Fold, None] = {}

    def share(original: Term, term: Term) -> Term:
        if original not in folds:
            return term
        assert isinstance(term, Fold)
        names = renamed(term.loops)
        operands = tuple(substituted(term.operands, names))
        shared[made := replace(term, operands=operands, loops=tuple(names.values()))] = None
        return made

    kernel = kernel.with_terms(share)
    names = renamed(tuple(loop for loop in kernel.loops if loop not in rows))
    values = substituted([store.value for store in kernel.stores], names)
    stores = (
        replace(store, index=sizes.substitute(store.index, names), value=value)
        for store, value in zip(kernel.stores, values)
    )
    return Kernel((*rows, *names.values()), tuple(stores)), list(shared)
