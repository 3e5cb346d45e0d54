"""Cutting long reductions into blocks: one kernel folds each block, and the next folds those.

Threads share the blocks, columns are read a cache's worth at a time, and no accumulator grows
large. Blocks are cut by size alone, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Size
from tarry.schedule import estimates
from tarry.schedule.indexing import flatten_loops, trips, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Result, Stage, Store, Term, in_order
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import distance, magnitude, plan_loops

# Elements in a block: enough that its one result costs nothing beside them.
BLOCK_ELEMENTS = 1 << 14
# Rows in a block of columns. Each is a stream for the hardware prefetcher to follow.
FEWEST_ROWS = 16
# Terms in a block of a matrix product.
PRODUCT_DEPTH = 1024


class _Cut(NamedTuple):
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
    while (cut := _cut_one(kernel, len(arrays), len(launch.arrays))) is not None:
        arrays += tuple(Array(cut.partials, operand.dtype) for operand in cut.fold.operands)
        launches.append(launch._replace(kernel=cut.partial, arrays=arrays, base=None))
        kernel = cut.final
    return [*launches, launch._replace(kernel=kernel, arrays=arrays)]


@lru_cache(maxsize=1024)
def _cut_one(kernel: Kernel, free_slot: int, first_partial: int) -> _Cut | None:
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
        if length is not None:
            return _cut(kernel, fold, loads, length, free_slot)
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
    # The width of the widest array that the fold walks down while an outer loop walks along it.
    width = max(
        (
            magnitude(stride)
            for load in loads
            if (stride := load.stride(fold.loops[-1])) is not None
            and any(load.stride(loop) in (1, -1) for loop in fold.variables)
        ),
        default=0,
    )
    if width > 1 and (is_open_ended or points * width > 2 * BLOCK_ELEMENTS):
        length = max(FEWEST_ROWS, 2 * BLOCK_ELEMENTS // width)
        return length if may_grow and (is_open_ended or points >= 2 * length) else None
    length = max(1, BLOCK_ELEMENTS // nested)
    if points > estimates.LONGEST_FOLD or (is_open_ended and rows < estimates.ENOUGH_ROWS):
        return length
    is_balanced = estimates.is_balanced(rows, rows * points * nested)
    return length if may_grow and not is_balanced and points >= 2 * length else None


def _cut(kernel: Kernel, fold: Fold, loads: list[Load], length: int, free_slot: int) -> _Cut:
    # Cut the outermost loop that a block does not hold whole. Those outside it count blocks too.
    position = len(fold.loops) - 1
    while position > 0 and trips(fold.loops[position:]) < length:
        position -= 1
    loop, inner = fold.loops[position], fold.loops[position + 1 :]
    step = 1 << round(math.log2(max(1, length / trips(inner))))
    block = variable(f"{loop.name}b", sizes.ceil_divide(loop.extent, step))
    within = variable(f"{loop.name}w", sizes.minimum(step, loop.extent - block * step))
    blocks = (*fold.loops[:position], block)

    # Walk through memory in order: the blocks go where the loop that they replace would.
    outer = [each for each in kernel.loops if each in fold.variables]
    largest = sorted(loads, key=lambda load: -trips(load.variables))[:1]
    before = [each for each in outer if distance(largest, each) >= distance(largest, loop)]
    before = [] if fold.is_matrix_product else before
    loops = (*before, *blocks, *(each for each in outer if each not in before))
    index = flatten_loops(loops)

    slots = {free_slot + k: operand.dtype for k, operand in enumerate(fold.operands)}
    stores = tuple(
        Store(slot, index, Result(dtype, (fold,), slot - free_slot))
        for slot, dtype in slots.items()
    )
    partial = Kernel(loops, stores).with_loops(
        fold.loops, (within, *inner), {loop: block * step + within}
    )
    partials = tuple(Load(dtype, (), index, (), slot) for slot, dtype in slots.items())

    def refold(original: Term, term: Term) -> Term:
        return Fold(fold.dtype, partials, blocks, fold.combiner) if original is fold else term

    count = sizes.product(each.extent for each in loops)
    return _Cut(partial, kernel.with_terms(refold), count, fold)
