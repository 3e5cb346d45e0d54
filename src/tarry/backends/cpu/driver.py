"""The native code that runs a program's kernels, and the workers that share their tasks.

A program is a table. After the length of its longest argument list come the launches, each as its
kernel's address, its number of arguments, and for each argument two frame slots and a constant,
which add up to it. The first three arguments are the number of tasks, their total work, and the
scratch bytes of one thread.

Threads claim tasks by counting down one ticket. The caller claims them too and waits only for
tasks that were claimed, so a worker that is asleep or descheduled delays nothing.
"""

from __future__ import annotations

from enum import IntEnum

from tarry.backends.cpu.llvm import Function, Module
from tarry.backends.cpu.target import Target
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64

RUN, WORKER = "run", "worker"
FINISHED = 0

# Pauses before a worker sleeps: a few hundred microseconds, which bridges Python between calls.
SPINS = 1 << 14
# Work that is worth the system call that wakes a worker.
WAKING_WORK = 1 << 16
_THREADS_SHIFT = 48


class Shared(IntEnum):
    """The pool's int64 fields. Those that different threads write are 128 bytes apart."""

    TICKET = 0
    """The number of threads that may take part, above the number of unclaimed tasks."""
    KERNEL = 1
    ARGUMENTS = 2
    TASKS = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5
    DONE = 16
    IS_BUSY = 32
    ACQUIRE = 48
    """The address of CPython's `PyThread_acquire_lock_timed`, which needs no GIL."""
    RELEASE = 49
    HELD_LOCK = 50
    """A lock that is never released: waiting for it is a portable sleep."""
    WORKERS = 64
    """Where the workers' records begin, from number 1: the caller is number 0."""


class Worker(IntEnum):
    POOL = 0
    NUMBER = 1
    LOCK = 2
    IS_ASLEEP = 3
    SIZE = 16


class Frame(IntEnum):
    """The slots that every frame starts with."""

    ZERO = 0
    ARENA = 1
    THREADS = 2
    SCRATCH_OFFSET = 3


def generate(target: Target) -> Module:
    module = Module(target)
    work = _work(module)
    _worker(module, work)
    _run(module, _share(module, work))
    return module


def _run_tasks(kernel: Value, arguments: Value, first: Value, last: Value, scratch: Value) -> None:
    code = kernel.code
    assert isinstance(code, Function)
    with code.loop(first, last) as task:
        code.call(kernel, arguments, task, scratch)


def _work(module: Module) -> Function:
    """`work(pool, number)`: run tasks until none is left. Returns whether there were any."""
    code = module.function("work", [int64] * 2)
    address, number = code.parameters
    pool = code.pointer(address, int64)
    found = [code.constant(0, int64)]
    with code.repeat(found) as again:
        ticket = (pool + Shared.TICKET).atomic_load()
        left, threads = ticket & (1 << _THREADS_SHIFT) - 1, ticket >> _THREADS_SHIFT
        is_open = (left > 0) & (number < threads)
        with code.when(is_open, found):
            found[0] = code.constant(1, int64)
            # Large shares first keep memory streams long; small ones last even out the finish.
            share = (left / (2 * threads)).max(1)
            with code.when((pool + Shared.TICKET).replace_if(ticket, ticket - share)):
                # The launch cannot end before these tasks do, so its fields are now safe to read.
                kernel, arguments, tasks, scratch, stride = (
                    (pool + field).load()
                    for field in range(Shared.KERNEL, Shared.SCRATCH_STRIDE + 1)
                )
                first = tasks - left
                _run_tasks(kernel, arguments, first, first + share, scratch + number * stride)
                (pool + Shared.DONE).atomic_add(share)
        again.append(is_open)
    code.finish(found[0])
    return code


def _worker(module: Module, work: Function) -> None:
    """`worker(record)`: the life of a worker thread."""
    code = module.function(WORKER, [int64])
    record = code.pointer(code.parameters[0], int64)
    address, number = (record + Worker.POOL).load(), (record + Worker.NUMBER).load()
    idle = [code.constant(0, int64)]
    with code.repeat(idle) as again:
        idle[0] = (code.call(work, address, number) > 0).choose(0, idle[0] + 1)
        code.pause()
        with code.when(idle[0] > SPINS, idle):
            (record + Worker.IS_ASLEEP).atomic_exchange(1)
            acquire = (code.pointer(address, int64) + Shared.ACQUIRE).load()
            code.call(acquire, (record + Worker.LOCK).load(), -1, 0)
            idle[0] = code.constant(0, int64)
        again.append(idle[0] >= 0)
    code.finish()


def _share(module: Module, work: Function) -> Function:
    """`share(pool, threads, tasks, work)`: offer the launch in the pool and see it done."""
    code = module.function("share", [int64] * 4)
    address, threads, tasks, total_work = code.parameters
    pool = code.pointer(address, int64)
    (pool + Shared.DONE).store(0)
    (pool + Shared.TICKET).atomic_exchange(threads << _THREADS_SHIFT | tasks)
    with code.when(total_work > WAKING_WORK), code.loop(1, threads) as number:
        record = pool + (number * Worker.SIZE + Shared.WORKERS)
        is_asleep = record + Worker.IS_ASLEEP
        with code.when(is_asleep.atomic_load() > 0), code.when(is_asleep.atomic_exchange(0) > 0):
            code.call((pool + Shared.RELEASE).load(), (record + Worker.LOCK).load())
    code.call(work, address, 0)

    waited = [code.constant(0, int64)]
    with code.repeat(waited) as again:
        code.pause()
        waited[0] += 1
        # A worker that is this slow may be waiting for the very core that we spin on.
        with code.when(waited[0] > 4 * SPINS):
            code.call((pool + Shared.ACQUIRE).load(), (pool + Shared.HELD_LOCK).load(), 20, 0)
        again.append((pool + Shared.DONE).atomic_load() < tasks)
    code.finish(tasks)
    return code


def _run(module: Module, share: Function) -> None:
    """`run(pool, table, frame, position, budget)`: run launches until their work reaches `budget`.

    Returns the position to go on from, or FINISHED.
    """
    code = module.function(RUN, [int64] * 5)
    pool, table, frame = (code.pointer(address, int64) for address in code.parameters[:3])
    arguments = code.local_array(table.load(), int64)
    scratch = (frame + Frame.ARENA).load() + (frame + Frame.SCRATCH_OFFSET).load()

    state = [code.parameters[3], code.constant(0, int64)]
    with code.repeat(state) as again:
        position, spent = state
        launch = table + position
        kernel, count = launch.load(), (launch + 1).load()
        with code.loop(0, count) as number:
            first, second, constant = ((launch + (3 * number + k)).load() for k in (2, 3, 4))
            (arguments + number).store((frame + first).load() + (frame + second).load() + constant)
        tasks, work, stride = ((arguments + number).load() for number in range(3))
        threads, own = (frame + Frame.THREADS).load().min(tasks), (arguments + 3).address

        # When another thread has the pool, this one does its own work rather than wait.
        alone = [tasks]
        with (
            code.when(threads > 1, alone),
            code.when((pool + Shared.IS_BUSY).replace_if(0, 1), alone),
        ):
            for field, value in enumerate((kernel, own, tasks, scratch, stride), Shared.KERNEL):
                (pool + field).store(value)
            code.call(share, pool.address, threads, tasks, work)
            (pool + Shared.IS_BUSY).atomic_exchange(0)
            alone[0] = code.constant(0, int64)
        _run_tasks(kernel, own, code.constant(0, int64), alone[0], scratch)

        position += 2 + 3 * count
        has_more = (table + position).load().differs(0)
        state[:] = has_more.choose(position, FINISHED), spent + work
        again.append(has_more & (state[1] < code.parameters[4]))
    code.finish(state[0])
