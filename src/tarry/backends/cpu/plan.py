"""From a kernel to the record that its code is generated from, and the numbers left out of it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tarry.backends.cpu import product_tasks, sorting, tiling
from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import Product
from tarry.backends.cpu.vectorise import Layout, Nest, vectorise
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Argument, Kernel, Load, Ranking, Table
from tarry.schedule.memory import aligned

# Instructions in a task: a few microseconds, so that handing it out costs little beside it.
TASK_WORK = 1 << 13
# The side of a task in a transposed access, so that both directions use whole pages of memory.
TRANSPOSED_BLOCK = 256


@dataclass(frozen=True)
class Plan:
    """Code is a function of this record and the target alone.

    Extents, strides and offsets are parameters, so a new size finds the same plan. The code's
    arguments are the addresses of `slots`, then the scalars, then the parameters.
    """

    kernel: Kernel
    layouts: frozenset[tuple[Variable, Layout]]
    blocks: tuple[tuple[Variable, Size], ...]
    """The outer loops that tasks divide, and the length of one task's share."""
    tables: tuple[Size, ...]
    """Where each table lies in scratch memory, in bytes."""
    lookaheads: tuple[Size | None, ...]
    """For each load, how many elements ahead of it to prefetch."""
    product: Product | None
    slots: tuple[int, ...]
    scalars: tuple[int, ...]
    parameters: tuple[Symbol, ...]


class Sized(NamedTuple):
    """A plan with the sizes of one kernel."""

    plan: Plan
    arguments: tuple[Size, ...]
    tasks: Size
    work: Size
    """Rough instructions in all the tasks together."""
    scratch: Size


@lru_cache(maxsize=1024)
def plan_kernel(kernel: Kernel, target: Target) -> Sized:
    layouts: dict[Variable, Layout]
    offsets: list[Size] = [0]
    lookaheads: list[Size | None] = []
    product = tiling.find_product(kernel, target)
    if product is not None:
        layouts, blocks, work, scratch = product_tasks.arrange(kernel, product)
    else:
        nest = vectorise(kernel, target)
        layouts, work = nest.layouts, nest.work(None)
        blocks, lookaheads = _blocks(nest), list(map(nest.lookahead, kernel.find(Load)))
        for table in kernel.find(Table):
            count = sizes.product(loop.extent for loop in table.loops)
            is_sort = isinstance(table, Ranking)
            room = sorting.room_for(count) if is_sort else count * table.dtype.itemsize
            offsets.append(offsets[-1] + aligned(room))
        scratch = offsets[-1]

    tasks = sizes.product(
        sizes.ceil_divide(loop.extent, blocks[loop])
        if loop in blocks
        else sizes.minimum(loop.extent, 1)
        for loop in kernel.loops
    )
    # Either no loop has a tail or every one does, so that sizes make two versions and no more.
    if not all(layout.is_exact or layout.step == 1 for layout in layouts.values()):
        layouts = {
            loop: layout._replace(is_exact=layout.is_unrolled) for loop, layout in layouts.items()
        }
    abstract = Abstraction(layouts, kernel)
    general = kernel.reindexed(abstract.size, abstract.loops)
    plan = Plan(
        general,
        frozenset((abstract.loop(loop), layout) for loop, layout in layouts.items()),
        tuple(
            (
                abstract.loop(loop),
                1 if product and loop not in product.axes else abstract.new(block),
            )
            for loop, block in blocks.items()
        ),
        tuple(map(abstract.size, offsets[:-1])),
        tuple(None if each is None else abstract.new(each) for each in lookaheads),
        product and product.abstracted(abstract),
        tuple(sorted({load.slot for load in kernel.find(Load)} | {s.slot for s in kernel.stores})),
        tuple(argument.slot for argument in kernel.find(Argument)),
        abstract.parameters,
    )
    return Sized(plan, tuple(abstract.arguments), tasks, work, scratch)


def _blocks(nest: Nest) -> dict[Variable, Size]:
    """Cut the shared loops into tasks of about equal work, from the inside out."""
    loops, layouts = nest.shared, nest.layouts
    if not loops:
        return {}
    blocks: dict[Variable, Size] = {}
    work = nest.work(loops[-1])
    for loop in reversed(loops):
        layout, block = layouts[loop], loop.extent
        if loop not in nest.kernel.ordered:
            steps = sizes.ceil_divide(TASK_WORK, sizes.maximum(work * layout.copies, 1))
            block = (
                TRANSPOSED_BLOCK if loop in nest.squares else sizes.maximum(steps, 1) * layout.step
            )
            blocks[loop] = block
        work = work * sizes.ceil_divide(sizes.minimum(block, loop.extent), layout.lanes)
    return dict(reversed(blocks.items()))
