"""What the driver calls, with every argument written as a size.

Addresses and scalars are symbols like any other, whose values a run supplies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.addressing import Addressing
from tarry.backends.cpu.jit import Library
from tarry.backends.cpu.kernels import KERNEL
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import THREADS
from tarry.core import sizes
from tarry.core.dtypes import int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import typical
from tarry.schedule.launch import BATCH, FIRST_ROW, Strip

_UNBOUNDED = Symbol("unbounded")
TASK, SCRATCH = Variable("task", _UNBOUNDED), Variable("scratch", _UNBOUNDED)


class Slots:
    """The symbols for the words that a run puts in its frame."""

    def __init__(self) -> None:
        self.symbols: dict[tuple[str, int], Symbol] = {}

    def __call__(self, space: str, number: int = 0) -> Symbol:
        if space == "scratch":
            return SCRATCH
        if (space, number) not in self.symbols:
            self.symbols[space, number] = Symbol(f"{space}{number}")
        return self.symbols[space, number]


class Call(NamedTuple):
    libraries: tuple[Library, ...]
    """The code that must stay loaded. The first one's kernel is called."""
    tasks: Size
    work: Size
    """Rough instructions in all the tasks together."""
    scratch: Size
    """The bytes that each thread needs."""
    arguments: tuple[Size, ...]
    shares: tuple[int, ...] = (1,)
    """How the work is likely to divide among the launches that the call makes."""


class StripPlan(NamedTuple):
    """The record for the kernel that takes one strip through a chain of other kernels."""

    members: tuple[tuple[Size, ...], ...]
    """Each one's address, number of tasks, scratch memory and arguments."""
    parameters: tuple[Symbol, ...]


def plan_strip(strip: Strip, members: Sequence[Call], reserved: Size) -> tuple[StripPlan, Call]:
    """The call for a chain, which lacks its own code. Its arrays take `reserved` scratch bytes."""
    count = sizes.ceil_divide(strip.rows, strip.height)
    in_task: dict[Symbol, Size] = {
        BATCH: TASK // count,
        FIRST_ROW: TASK % count * strip.height,
        THREADS: 1,
    }
    abstract = Abstraction({})
    lists = [
        (call.libraries[0].addresses[KERNEL], call.tasks, SCRATCH + reserved, *call.arguments)
        for call in members
    ]
    general = tuple(
        tuple(abstract.size(sizes.substitute(size, in_task)) for size in each) for each in lists
    )

    # The first strip is as tall as any.
    first: dict[Symbol, Size] = {BATCH: 0, FIRST_ROW: 0, THREADS: 1}
    works = [sizes.substitute(call.work, first) for call in members]
    scratch: Size = 0
    for call in members:
        scratch = sizes.maximum(scratch, sizes.substitute(call.scratch, first))
    tasks = strip.batches * count
    libraries = tuple(library for call in members for library in call.libraries)
    return StripPlan(general, abstract.parameters), Call(
        libraries,
        tasks,
        tasks * sizes.total(works),
        reserved + scratch,
        tuple(abstract.arguments),
        tuple(map(typical, works)),
    )


def generate_strip(plan: StripPlan, target: Target) -> Module:
    module = Module(target)
    code = module.function(KERNEL, [int64] * 3)
    address, task, scratch = code.parameters
    passed = code.pointer(address, int64)
    known = {parameter: (passed + k).load() for k, parameter in enumerate(plan.parameters)}
    addressing = Addressing(code, {**known, TASK: task, SCRATCH: scratch})
    block = code.local_array(max(map(len, plan.members)), int64)
    for member in plan.members:
        kernel, tasks, own_scratch, *arguments = map(addressing.index, member)
        for number, argument in enumerate(arguments):
            (block + number).store(argument)
        with code.loop(0, tasks) as inner:
            code.call(kernel, block.address, inner, own_scratch)
    code.finish(task)
    return module
