"""The kernel that takes strips of rows through a chain of other kernels.

With strips to spare, a task takes one of them through the whole chain, in its thread's scratch
memory. With few, that would leave threads idle. Then every strip gets memory of its own, and the
threads share out the tasks of one member after another. Each call's sizes decide which it is, so a
program that was compiled for a large batch is as fast as ever on a small one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.addressing import Addressing
from tarry.backends.cpu.calls import SCRATCH, UNBOUNDED, Call
from tarry.backends.cpu.kernels import KERNEL
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.product_tasks import THREADS
from tarry.backends.cpu.target import Target
from tarry.core import sizes
from tarry.core.dtypes import int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import typical
from tarry.schedule.launch import BATCH, FIRST_ROW, Strip

# For each thread: enough that none waits long for the last one.
STRIPS_EACH = 4

_STRIP = Variable("strip", UNBOUNDED)


class ChainPlan(NamedTuple):
    """The kernel's arguments are a `_Mode`, a `_Turn` for each member, and then `parameters`."""

    members: tuple[tuple[Size, ...], ...]
    """Each one's address, its number of tasks for a strip, and its arguments."""
    parameters: tuple[Symbol, ...]


class _Mode(NamedTuple):
    strips: Size
    are_few: Size
    """One or zero."""
    common: Size
    """The address of the strips' own arrays, if they are few."""
    reserved: Size
    """The bytes of those arrays, for one strip."""


class _Turn(NamedTuple):
    """Which tasks run a member: from `first`, `each` of them for one strip after another."""

    first: Size
    each: Size


def tasks_of(strip: Strip, own: Size) -> Size:
    """The tasks that run a member, which by itself cuts a strip into `own`."""
    return _count(strip) * _each(strip, own)


def _count(strip: Strip) -> Size:
    return strip.batches * sizes.ceil_divide(strip.rows, strip.height)


def _are_few(strip: Strip) -> Size:
    return sizes.minimum(sizes.maximum(STRIPS_EACH * THREADS - _count(strip), 0), 1)


def _each(strip: Strip, own: Size) -> Size:
    return sizes.maximum(_are_few(strip) * _in_strip(own, 0, 0, THREADS), 1)


def plan_chain(
    strip: Strip, members: Sequence[Call], reserved: Size, common: Size
) -> tuple[ChainPlan, Call]:
    """The call for a chain, which lacks its own code. A strip's arrays take `reserved` bytes."""
    mode = _Mode(_count(strip), _are_few(strip), common, reserved)
    count = sizes.ceil_divide(strip.rows, strip.height)
    threads = sizes.maximum(mode.are_few * THREADS, 1)
    place = _STRIP // count, _STRIP % count * strip.height
    abstract = Abstraction({})
    general = tuple(
        tuple(
            abstract.size(_in_strip(size, *place, threads))
            for size in (call.libraries[0].addresses[KERNEL], call.tasks, *call.arguments)
        )
        for call in members
    )

    # The first strip is as tall as any.
    works = [_in_strip(call.work, 0, 0, 1) for call in members]
    each = [_each(strip, call.tasks) for call in members]
    firsts = accumulate((mode.are_few * mode.strips * tasks for tasks in each), initial=0)
    turns = [_Turn(*turn) for turn in zip(firsts, each)]
    *barriers, tasks = (turn.first + mode.strips * turn.each for turn in turns)
    scratch: Size = 0
    for call in members:
        scratch = sizes.maximum(scratch, _in_strip(call.scratch, 0, 0, threads))
    return ChainPlan(general, abstract.parameters), Call(
        tuple(library for call in members for library in call.libraries),
        tasks,
        mode.strips * sizes.total(works),
        (1 - mode.are_few) * reserved + scratch,
        (*mode, *(size for turn in turns for size in turn), *abstract.arguments),
        tuple(map(typical, works)),
        tuple(barriers),
        mode.are_few * mode.strips * reserved,
    )


@lru_cache(maxsize=4096)
def _in_strip(size: Size, batch: Size, first_row: Size, threads: Size) -> Size:
    return sizes.substitute(size, {BATCH: batch, FIRST_ROW: first_row, THREADS: threads})


def generate(plan: ChainPlan, target: Target) -> Module:
    module = Module(target)
    code = module.function(KERNEL, [int64] * 3)
    address, task, scratch = code.parameters
    count = len(_Mode._fields) + len(_Turn._fields) * len(plan.members) + len(plan.parameters)
    passed = iter([(code.pointer(address, int64) + k).load() for k in range(count)])
    strips, few, common, reserved = (next(passed) for _ in _Mode._fields)
    turns = [[next(passed) for _ in _Turn._fields] for _ in plan.members]
    addressing = Addressing(code, dict(zip(plan.parameters, passed)))
    block = code.local_array(max(map(len, plan.members)), int64)
    for member, (first, each) in zip(plan.members, turns):
        with code.when((first <= task) & (task < first + strips * each)), addressing.scope():
            strip = (task - first) / each
            addressing.bind(_STRIP, strip)
            addressing.bind(SCRATCH, (few > 0).choose(common + strip * reserved, scratch))
            kernel, tasks, *arguments = map(addressing.index, member)
            for number, argument in enumerate(arguments):
                (block + number).store(argument)
            # A strip that is shorter than the first may be cut into other tasks, and even more.
            with code.loop((task - first) % each, tasks, each) as inner:
                code.call(kernel, block.address, inner, scratch + (1 - few) * reserved)
    code.finish(task)
    return module
