"""From a kernel to the record that its code is generated from, and the numbers left out of it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from tarry.backends.cpu import sorting, tiling
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import Product
from tarry.backends.cpu.vectorise import LONGEST_SHUFFLED_STRIDE, Layout, Nest, vectorise
from tarry.core import sizes
from tarry.core.sizes import Operation, Size, Symbol, Variable
from tarry.schedule.indexing import symbols_that_vary, typical, variable
from tarry.schedule.kernel import Argument, Kernel, Load, Loops, Ranking, Table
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

    @property
    def header(self) -> tuple[Size, Size, Size]:
        """What the driver is told of a launch."""
        return self.tasks, self.work, self.scratch


@lru_cache(maxsize=1024)
def plan_kernel(kernel: Kernel, target: Target) -> Sized:
    layouts: dict[Variable, Layout]
    offsets: list[Size] = [0]
    lookaheads: list[Size | None] = []
    product = tiling.find_product(kernel, target)
    if product is not None:
        layouts, blocks, work, scratch = tiling.arrange(kernel, product)
    else:
        nest = vectorise(kernel, target)
        layouts, work = nest.layouts, nest.work(None)
        blocks, lookaheads = _blocks(nest), list(map(nest.lookahead, kernel.find(Load)))
        for table in kernel.find(Table):
            count = sizes.product(loop.extent for loop in table.loops)
            each = sorting.BYTES_EACH if isinstance(table, Ranking) else table.dtype.itemsize
            offsets.append(offsets[-1] + aligned(count * each))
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
    abstract = _Abstraction(layouts)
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
        product and abstract.product(product),
        tuple(sorted({load.slot for load in kernel.find(Load)} | {s.slot for s in kernel.stores})),
        tuple(argument.slot for argument in kernel.find(Argument)),
        tuple(map(_parameter, range(len(abstract.arguments)))),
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


@cache
def _parameter(number: int) -> Symbol:
    return Symbol(f"p{number}", -math.inf, math.inf)


class _Abstraction:
    """Replaces the numbers in a kernel by parameters, except where code gains from knowing them."""

    def __init__(self, layouts: dict[Variable, Layout]) -> None:
        self.arguments: list[Size] = []
        self._layouts = layouts
        self._done: dict[Size, Size] = {}
        self._loops: dict[Variable, Variable] = {}

    def new(self, value: Size) -> Symbol:
        self.arguments.append(value)
        return _parameter(len(self.arguments) - 1)

    def loop(self, loop: Variable) -> Variable:
        if loop not in self._loops:
            is_unrolled = self._layouts[loop].is_unrolled
            extent = typical(loop.extent) if is_unrolled else self.size(loop.extent)
            self._loops[loop] = variable(f"v{len(self._loops)}", extent)
        return self._loops[loop]

    def loops(self, loops: Loops) -> Loops:
        return tuple(map(self.loop, loops))

    def product(self, product: Product) -> Product:
        axes, tile, stride, depth = product
        return Product(
            self.loops(axes), tile, None if stride is None else self.new(stride), self.new(depth)
        )

    def size(self, size: Size) -> Size:
        if not symbols_that_vary(size):
            return 0 if size == 0 else self.new(size)
        if size not in self._done:
            # Group the terms by their varying part: what multiplies that part is its stride.
            strides: defaultdict[sizes.Monomial, Size] = defaultdict(int)
            for atoms, coefficient in sizes.terms_of(size):
                fixed = [atom for atom in atoms if not symbols_that_vary(atom)]
                strides[tuple(filter(symbols_that_vary, atoms))] += sizes.product(
                    [coefficient, *fixed]
                )
            addends = []
            for atoms in sorted(strides, key=repr):
                stride = strides[atoms]
                is_short = isinstance(stride, int) and abs(stride) <= LONGEST_SHUFFLED_STRIDE
                stride = stride if atoms and is_short else self.new(stride)
                addends.append(sizes.product([stride, *map(self._atom, atoms)]))
            self._done[size] = sizes.total(addends)
        return self._done[size]

    def _atom(self, atom: sizes.Atom) -> Size:
        if isinstance(atom, Operation):
            return sizes.OPERATIONS[atom.name](self.size(atom.left), self.size(atom.right))
        return self.loop(atom) if isinstance(atom, Variable) else atom
