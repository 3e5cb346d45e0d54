"""From a launch of the schedule to launches that each have enough work for a GPU's threads.

The schedule counts on a few cores with large caches. Here a table is computed again where it is
read, a stage that too few threads would share gets a launch of its own, and a long fold or scan is
cut into blocks. All of that depends on sizes alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tarry.backends.cuda import scans
from tarry.backends.cuda.contractions import digits, points
from tarry.backends.cuda.steps import WARP, Target
from tarry.backends.cuda.strategy import floor_power, substituted
from tarry.backends.cuda.teams import ENOUGH_THREADS, across, is_shared
from tarry.core import sizes
from tarry.core.dtypes import bool_, int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir import primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.schedule import blocking, estimates
from tarry.schedule.indexing import SMALLEST_TYPICAL, flatten_loops, trips, variable
from tarry.schedule.kernel import (
    Apply,
    Constant,
    Fold,
    Indexed,
    Kernel,
    Load,
    Loops,
    Position,
    Ranking,
    Read,
    Result,
    Scan,
    Stage,
    Store,
    Table,
    Term,
    in_order,
)
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import magnitude, plan_loops


class _Supply(NamedTuple):
    """When rows are too few for their length, and how they are then cut."""

    enough_rows: int
    longest: int
    shortest_block: int
    most_blocks: int


# A row has a block of threads, and 256 blocks give each multiprocessor of a large GPU two.
ROWS = _Supply(256, 1 << 14, 1 << 12, 1 << 11)
COLUMNS = _Supply(1 << 14, 512, 64, ENOUGH_THREADS)
# A line of a scan has one warp at most.
LINES = _Supply(1 << 11, 1 << 11, 1 << 9, 1 << 12)
ADJACENT_LINES = _Supply(1 << 16, 128, 32, 2 * ENOUGH_THREADS)
# A fold within a fold gets a launch if it is this long, and its results are no more than these.
LONG_NESTED, MOST_NESTED = 128, 1 << 20


class Division(NamedTuple):
    """Kernels to run in order, and the counts and dtypes of the arrays that they add."""

    kernels: tuple[Kernel, ...]
    added: tuple[Array, ...] = ()


def divide(launch: Launch, target: Target) -> list[Launch]:
    kernels, added = _divided(launch.kernel, len(launch.arrays), target.index_limit)
    arrays = (*launch.arrays, *(Array(each.count, each.dtype) for each in added))
    *earlier, last = (launch._replace(kernel=kernel, arrays=arrays) for kernel in kernels)
    return [*(each._replace(base=None) for each in earlier), last]


@lru_cache(maxsize=1024)
def _divided(kernel: Kernel, slots: int, limit: int) -> Division:
    divider = _Divider(slots, limit)
    done: list[Kernel] = []
    pending = [kernel]
    while pending:
        kernel = pending.pop()
        if (parts := divider.step(kernel)) is None:
            done.append(kernel)
        else:
            pending += reversed(parts)
    return Division(tuple(done), tuple(divider.added))


class _Divider:
    def __init__(self, slots: int, limit: int) -> None:
        self.slots, self.limit = slots, limit
        self.added: list[Array] = []
        self.planned: set[Kernel] = set()
        self.blocked: set[Loops] = set()
        """The loops that run within one block, and are never cut again."""
        self.of_partials: set[Loops] = set()

    def step(self, kernel: Kernel) -> list[Kernel] | None:
        """Kernels that do the work of `kernel` and are nearer to being ready, unless it is."""
        if tables := kernel.find(Table):
            assert not kernel.find(Ranking), "a sort has kernels of its own"
            is_inlined = _is_worth_repeating(tables[0], kernel)
            return [_inlined(kernel, tables[0])] if is_inlined else self.extract(kernel, tables[0])
        folds = kernel.find(Fold)
        if any(fold.loops in self.blocked for fold in folds):
            return None
        if kernel not in self.planned:
            self.planned.add(kernel := plan_loops(kernel))
            return [kernel]
        if folds and isinstance(folds[-1], Scan):
            return self.cut_scan(kernel, folds[-1])
        for fold in folds:
            if not fold.variables <= set(kernel.loops):
                if trips(fold.loops) >= LONG_NESTED and trips(fold.variables) <= MOST_NESTED:
                    return self.extract(kernel, fold)
                continue
            supply = ROWS if across(fold) is None else COLUMNS
            lengths = [self.fitting_block(fold), self.balanced_block(fold, supply)]
            if any(lengths) and self.may_cut(fold):
                return self.cut(kernel, fold, min(filter(None, lengths)))
            if is_shared(fold, kernel) and _is_too_coarse(fold, kernel, supply):
                return self.extract(kernel, fold)
        return None

    def new_slots(self, count: Size, values: Sequence[Term]) -> range:
        first = self.slots + len(self.added)
        self.added += [Array(count, value.dtype) for value in values]
        return range(first, first + len(values))

    def extract(self, kernel: Kernel, stage: Stage) -> list[Kernel]:
        """Compute a table or a fold ahead, at every point of the loops that it depends on."""
        nests = [kernel.loops, *(each.loops for each in reversed(kernel.find(Stage)))]
        outer = tuple({loop: None for nest in nests for loop in nest if loop in stage.variables})
        if isinstance(stage, Table):
            loops, values = (*outer, *stage.loops), list(stage.operands)
        else:
            loops = outer
            values = [Result(each.dtype, (stage,), k) for k, each in enumerate(stage.operands)]
        slots = self.new_slots(points(loops), values)
        stores = (Store(slot, flatten_loops(loops), each) for slot, each in zip(slots, values))

        def rule(original: Term, term: Term) -> Term:
            if original.operands[:1] != (stage,):
                return term
            if isinstance(term, Read):
                index = flatten_loops(outer) * points(stage.loops) + term.index
                return Load(term.dtype, term.operands[1:], index, term.lookups, slots[0])
            assert isinstance(term, Result)
            return Load(term.dtype, (), flatten_loops(outer), (), slots[term.accumulator])

        return [Kernel(loops, tuple(stores)), kernel.with_terms(rule)]

    def may_cut(self, fold: Fold) -> bool:
        if fold.loops in self.of_partials and not isinstance(points(fold.loops), int):
            # However often a symbolic length is divided, it is never taken to be less than this.
            return trips(fold.loops) > SMALLEST_TYPICAL
        # Every block would repeat a stage that does not depend on the fold's loops.
        return bool(fold.loops) and not any(
            stage.variables <= fold.variables and trips(stage.loops) > WARP
            for stage in _stages_in(fold)
        )

    def fitting_block(self, fold: Fold) -> int | None:
        """The points in a block, if only blocks can be split into launches with 32-bit indices."""
        loads = [term for term in in_order(fold.operands) if isinstance(term, Load)]
        length = trips(fold.loops)
        reach = max([length, *(_span(load, fold.loops) for load in loads)])
        block = floor_power(length * self.limit // max(4 * reach, 1))
        return block if reach > self.limit // 2 and block > 1 else None

    def balanced_block(self, fold: Fold, supply: _Supply) -> int | None:
        """The points in a block, if whole rows would leave the GPU idle, or round badly."""
        length, rows = trips(fold.loops), trips(fold.variables)
        nested = max((trips(stage.loops) for stage in _stages_in(fold)), default=1)
        block = max(supply.shortest_block // nested, length * rows // supply.most_blocks, WARP)
        block = min(block, 16 * supply.longest)
        is_open_ended = (
            fold.loops not in self.of_partials
            and sizes.bounds(points(fold.loops))[1] > estimates.LONGEST_FOLD
            and sizes.bounds(points(tuple(fold.variables)))[1] < estimates.SHORT_AXIS
        )
        is_starved = rows < supply.enough_rows and length * nested > supply.longest
        is_needed = is_starved or length > 256 * supply.longest
        return block if is_open_ended or (is_needed and length > 2 * block) else None

    def cut(self, kernel: Kernel, fold: Fold, length: int) -> list[Kernel]:
        partial, final, count, _ = blocking.cut(kernel, fold, length, self.slots + len(self.added))
        self.new_slots(count, fold.operands)
        self.blocked.add(partial.find(Fold)[-1].loops)
        self.planned.add(final := plan_loops(final))
        self.of_partials |= {f.loops for f in final.find(Fold) if self.reads_partials(f)}
        return [partial, final]

    def reads_partials(self, fold: Fold) -> bool:
        return all(isinstance(each, Load) and each.slot >= self.slots for each in fold.operands)

    def cut_scan(self, kernel: Kernel, scan: Scan) -> list[Kernel] | None:
        """Fold each block, scan those totals, and scan each block from the total before it."""
        (store,), (operand,) = kernel.stores, scan.operands
        if not scan.loops:
            alone = Result(scan.dtype, (Fold(scan.dtype, (operand,), (), scan.combiner),), 0)
            return [Kernel(kernel.loops, (replace(store, value=alone),))]
        (loop,), supply = scan.loops, ADJACENT_LINES if scans.is_serial(kernel) else LINES
        length, lines = trips(scan.loops), trips(kernel.loops)
        if lines >= supply.enough_rows or length <= supply.longest or self.reads_partials(scan):
            return None
        step = floor_power(max(supply.shortest_block, length * lines // supply.most_blocks))
        block = variable(f"{loop.name}b", sizes.ceil_divide(loop.extent, step))
        within = variable(f"{loop.name}w", sizes.minimum(step, loop.extent - block * step))
        # Blocks go where the scanned axis lies in memory.
        place = Indexed(scan.dtype, (), store.index, ())
        own = _span(place, scan.loops) // length
        after = tuple(each for each in kernel.loops if _span(place, (each,)) <= own)
        others = tuple(each for each in kernel.loops if each not in after)
        loops = (*others, block, *after)
        index, count = flatten_loops(loops), points(loops)
        totals, running = self.new_slots(count, [scan, scan])

        def at(index: Size, slot: int) -> Term:
            return Load(scan.dtype, (), index, (), slot)

        moved: dict[Symbol, Size] = {loop: block * step + within}
        (value,) = substituted([operand], moved)
        fold = Fold(scan.dtype, (value,), (within,), scan.combiner)
        first = Kernel(loops, (Store(totals, index, Result(scan.dtype, (fold,), 0)),))
        of_totals = Scan(scan.dtype, (at(index, totals),), (block,), scan.combiner)
        second = Kernel(kernel.loops, (Store(running, index, of_totals),))
        previous = at(sizes.substitute(index, {block: sizes.maximum(block - 1, 0)}), running)
        identity = Constant(scan.dtype, (), scan.combiner.identities[0])
        carried = _select(_is_zero(block), identity, previous)
        value = _select(_is_zero(within), _combined(scan.combiner, carried, value), value)
        rest = Scan(scan.dtype, (value,), (within,), scan.combiner)
        third = Kernel(loops, (Store(store.slot, sizes.substitute(store.index, moved), rest),))
        self.blocked.add((within,))
        return [first, second, third]


def _span(place: Indexed, loops: Loops) -> int:
    """Roughly how far `loops` move an index."""
    strides = ((place.stride(loop), trips([loop])) for loop in loops)
    return sum(count * (1 if stride is None else magnitude(stride)) for stride, count in strides)


def _is_too_coarse(fold: Fold, kernel: Kernel, supply: _Supply) -> bool:
    """Whether a team for each result of `fold` would leave the rest of the kernel few threads."""
    shared = [each for each in kernel.find(Fold) if is_shared(each, kernel)]
    if any(not other.variables <= fold.variables for other in shared):
        return True
    rest = trips(loop for loop in kernel.loops if loop not in fold.variables)
    return trips(fold.variables) < supply.enough_rows and rest > supply.longest


def _stages_in(stage: Stage) -> list[Stage]:
    return [term for term in in_order(stage.operands) if isinstance(term, Stage)]


def _reads_of(table: Table, kernel: Kernel) -> list[Read]:
    return [read for read in kernel.find(Read) if read.operands[0] is table]


def _is_worth_repeating(table: Table, kernel: Kernel) -> bool:
    """Whether each read can compute its own element. In a row kernel they then share registers."""
    size = trips((*table.variables, *table.loops))
    return all(stage.variables.isdisjoint(table.loops) for stage in _stages_in(table)) and all(
        not read.lookups and _evaluations(read, kernel) <= size for read in _reads_of(table, kernel)
    )


def _evaluations(read: Read, kernel: Kernel) -> int:
    """How often threads compute a term: each of a team's threads does it for itself."""
    folds = [fold for fold in kernel.find(Fold) if not read.variables.isdisjoint(fold.loops)]
    around: set[Variable] = set(read.variables).union(*(fold.variables for fold in folds))
    return trips(around if folds else kernel.loops)


def _inlined(kernel: Kernel, table: Table) -> Kernel:
    def rule(original: Term, term: Term) -> Term:
        if not isinstance(original, Read) or original.operands[0] is not table:
            return term
        return substituted(table.operands, digits(original.index, table.loops))[0]

    return kernel.with_terms(rule)


def _is_zero(loop: Variable) -> Term:
    zero = Constant(int64, (), Literal.of(0, int64))
    return Apply(bool_, (Position(int64, (), loop, ()), zero), primitives.EQUAL)


def _select(condition: Term, if_true: Term, if_false: Term) -> Term:
    return Apply(if_true.dtype, (condition, if_true, if_false), primitives.SELECT)


def _combined(combiner: Combiner, left: Term, right: Term) -> Term:
    def compute(node: Node, operands: list[Term]) -> Term:
        if node.primitive is primitives.CONSTANT:
            return Constant(node.dtype, (), node.attributes[0])
        return Apply(node.dtype, tuple(operands), node.primitive)

    return combiner.apply([left], [right], compute)[0]
