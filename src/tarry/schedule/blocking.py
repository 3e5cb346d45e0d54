"""Cutting long reductions into blocks: one kernel folds each block, and the next folds those.

Threads share the blocks, columns are read a cache's worth at a time, and no accumulator grows
large. Blocks are cut by size alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.dtypes import bool_, int64
from tarry.core.sizes import Size, Variable
from tarry.ir import combiners, primitives
from tarry.ir.literal import Literal
from tarry.schedule import estimates
from tarry.schedule.indexing import flatten_loops, trips, typical, variable
from tarry.schedule.kernel import (
    Apply,
    Constant,
    Fold,
    Kernel,
    Load,
    Loops,
    Position,
    Result,
    Scattered,
    Stage,
    Store,
    Term,
    in_order,
)
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import distance, magnitude, plan_loops

# Elements in a block: enough that its one result costs nothing beside them.
BLOCK_ELEMENTS = 1 << 14
# Rows in a block of columns. Each is a stream for the hardware prefetcher to follow.
FEWEST_ROWS = 16
# Streams that a core reads at once. Its prefetcher keeps too few lines of just one in flight.
STREAMS = 4
# The shortest rows that are added to a row of sums in memory, and the fewest in a block of them.
WIDE_ROW, FEWEST_WIDE_ROWS = 256, 64
# Terms in a block of a matrix product.
PRODUCT_DEPTH = 1024


class Cut(NamedTuple):
    partial: Kernel
    final: Kernel
    partials: Size
    fold: Fold


def cut_reductions(launch: Launch) -> list[Launch]:
    """`launch` with its loops planned, after any launches that take over blocks of its folds."""
    if launch.part is not None:
        return [launch._replace(kernel=plan_loops(launch.kernel))]
    launches = []
    kernel, arrays = plan_loops(launch.kernel), launch.arrays
    while (found := _cut_one(kernel, len(arrays), len(launch.arrays))) is not None:
        arrays += tuple(Array(found.partials, operand.dtype) for operand in found.fold.operands)
        launches.append(launch._replace(kernel=found.partial, arrays=arrays, base=None))
        kernel = found.final
    return [*launches, launch._replace(kernel=kernel, arrays=arrays)]


@lru_cache(maxsize=1024)
def _cut_one(kernel: Kernel, free_slot: int, first_partial: int) -> Cut | None:
    for fold in kernel.find(Fold):
        if kernel.ordered or not fold.variables <= set(kernel.loops):
            continue
        body = in_order(fold.operands)
        stages = [term for term in body if isinstance(term, Stage)]
        # A stage that does not depend on the fold's loops would be redone for every block.
        if not fold.loops or any(stage.variables <= fold.variables for stage in stages):
            continue
        loads = [term for term in body if isinstance(term, Load)]
        is_of_partials = any(load.slot >= first_partial for load in loads)
        nested = max((trips(stage.loops) for stage in stages), default=1)
        length = _block_length(fold, loads, nested, may_grow=not is_of_partials)
        if length is None:
            continue
        if _adds_wide_rows(kernel, fold, loads) and (steps := _steps(fold.loops[0].extent, length)):
            return _cut_in_streams(kernel, fold, loads, steps, free_slot)
        return cut(kernel, fold, length, free_slot)
    return None


def _block_length(fold: Fold, loads: list[Load], nested: int, may_grow: bool) -> int | None:
    """How many of the fold's points make a block, or None to leave it whole."""
    points, rows = trips(fold.loops), trips(fold.variables)
    bound = sizes.bounds(sizes.product(loop.extent for loop in fold.loops))[1]
    is_open_ended = may_grow and bound > estimates.LONGEST_FOLD
    if fold.is_matrix_product:
        # A small result has too few tiles to share out, however deep the product is.
        is_deep = points >= 4 * PRODUCT_DEPTH and rows <= estimates.SERIAL_WORK
        return PRODUCT_DEPTH if is_deep else None
    width = _width(fold, loads)
    if width > 1 and (is_open_ended or points * width > 2 * BLOCK_ELEMENTS):
        length = max(FEWEST_ROWS, 2 * BLOCK_ELEMENTS // width)
        return length if may_grow and (is_open_ended or points >= 2 * length) else None
    length = max(1, BLOCK_ELEMENTS // nested)
    if points > estimates.LONGEST_FOLD or (is_open_ended and rows < estimates.ENOUGH_ROWS):
        return length
    is_balanced = estimates.is_balanced(rows, rows * points * nested)
    return length if may_grow and not is_balanced and points >= 2 * length else None


def _width(fold: Fold, loads: list[Load]) -> int:
    """Of the widest array that the fold walks down while an outer loop walks along it."""
    return max(
        (
            magnitude(stride)
            for load in loads
            if (stride := load.stride(fold.loops[-1])) is not None
            and any(load.stride(loop) in (1, -1) for loop in fold.variables)
        ),
        default=0,
    )


def _adds_wide_rows(kernel: Kernel, fold: Fold, loads: list[Load]) -> bool:
    if fold.is_matrix_product or len(fold.loops) > 1 or not fold.dtype.is_float:
        return False
    # The sums are read afresh at each step only because a long loop along the row lies inside it.
    _, along = _around(kernel, fold, loads, fold.loops[0])
    return (
        all(
            part == combiners.folding(primitives.ADD, fold.dtype)
            for part in fold.combiner.parts or [fold.combiner]
        )
        and not any(isinstance(term, Stage) for term in in_order(fold.operands))
        and any(typical(loop.extent) >= WIDE_ROW for loop in along)
        and _width(fold, loads) >= WIDE_ROW
    )


def _steps(rows: Size, length: int) -> int | None:
    """The steps in a block of at most about `length` rows, if such blocks divide `rows` evenly."""
    most = max(length, FEWEST_WIDE_ROWS) // STREAMS
    counts = range(most, FEWEST_ROWS // STREAMS, -1)
    return next((n for n in counts if sizes.exact_quotient(rows, n * STREAMS) is not None), None)


def _cut_in_streams(
    kernel: Kernel, fold: Fold, loads: list[Load], steps: int, free_slot: int
) -> Cut:
    """Each step of a block adds a few whole rows, which lie far apart, to the block's sums.

    Walking down columns with the sums in registers would make a short stream of every row.
    """
    (loop,) = fold.loops
    gap = loop.extent // STREAMS
    block = variable(f"{loop.name}b", gap // steps)
    step = variable(f"{loop.name}w", steps)
    stream = variable(f"{loop.name}s", STREAMS)
    before, after = _around(kernel, fold, loads, loop)
    loops, index = (*before, block, step, *after), flatten_loops((*before, block, *after))
    zero = Constant(int64, (), Literal.of(0, int64))
    is_first = Apply(bool_, (Position(int64, (), step, ()), zero), primitives.EQUAL)

    def store(number: int, identity: Literal) -> Store:
        dtype, slot = identity.dtype, free_slot + number
        choices = Constant(dtype, (), identity), Load(dtype, (), index, (), slot)
        so_far = Apply(dtype, (is_first, *choices), primitives.SELECT)
        total = Apply(dtype, (so_far, Result(dtype, (fold,), number)), primitives.ADD)
        # Steps store to the same places, which makes them run in order.
        return Store(slot, index, Scattered(dtype, (total,), index, (), None))

    partial = Kernel(loops, tuple(starmap(store, enumerate(fold.combiner.identities))))
    partial = partial.with_loops((loop,), (stream,), {loop: stream * gap + block * steps + step})
    return _with_rest(partial, kernel, fold, (block,), (*before, block, *after))


def cut(kernel: Kernel, fold: Fold, length: int, free_slot: int) -> Cut:
    """Cut `fold` into blocks of about `length` points, whose results go in the next free slots."""
    loads = [term for term in in_order(fold.operands) if isinstance(term, Load)]
    # Cut the outermost loop that a block does not hold whole. Those outside it count blocks too.
    position = len(fold.loops) - 1
    while position > 0 and trips(fold.loops[position:]) < length:
        position -= 1
    loop, inner = fold.loops[position], fold.loops[position + 1 :]
    step = 1 << round(math.log2(max(1, length / trips(inner))))
    block = variable(f"{loop.name}b", sizes.ceil_divide(loop.extent, step))
    within = variable(f"{loop.name}w", sizes.minimum(step, loop.extent - block * step))
    blocks = (*fold.loops[:position], block)

    before, after = _around(kernel, fold, loads, loop)
    loops = (*before, *blocks, *after)
    index = flatten_loops(loops)

    slots = {free_slot + k: operand.dtype for k, operand in enumerate(fold.operands)}
    stores = tuple(
        Store(slot, index, Result(dtype, (fold,), slot - free_slot))
        for slot, dtype in slots.items()
    )
    partial = Kernel(loops, stores).with_loops(
        fold.loops, (within, *inner), {loop: block * step + within}
    )
    return _with_rest(partial, kernel, fold, blocks, loops)


def _around(kernel: Kernel, fold: Fold, loads: list[Load], loop: Variable) -> tuple[Loops, Loops]:
    """The outer loops that go outside and inside the blocks of `loop`, to read memory in order."""
    outer = [each for each in kernel.loops if each in fold.variables]
    largest = sorted(loads, key=lambda load: -trips(load.variables))[:1]
    before = [each for each in outer if distance(largest, each) >= distance(largest, loop)]
    before = [] if fold.is_matrix_product else before
    return tuple(before), tuple(each for each in outer if each not in before)


def _with_rest(partial: Kernel, kernel: Kernel, fold: Fold, blocks: Loops, loops: Loops) -> Cut:
    """Have `kernel` fold the results that `partial` leaves at each point of `loops`."""
    partials = tuple(
        Load(store.value.dtype, (), store.index, (), store.slot) for store in partial.stores
    )

    def refold(original: Term, term: Term) -> Term:
        return Fold(fold.dtype, partials, blocks, fold.combiner) if original is fold else term

    count = sizes.product(each.extent for each in loops)
    return Cut(partial, kernel.with_terms(refold), count, fold)
