"""The native code that runs a program's kernels, and the workers that share their tasks.

A program is a table. After the length of its longest argument list come the launches, each as its
kernel's address, its numbers of arguments and of barriers, and for each argument two frame slots
and a constant, which add up to it. The first arguments are the driver's: the total work, the
scratch bytes of one thread, each task that has to wait for all before it, and the number of tasks.

Each thread is dealt a lot of neighbouring tasks, and claims them by counting down its ticket. That
keeps its streams through memory long, and its ticket in its own cache: a line can take 200 ns to
reach another core. Then it claims from the other lots. The caller does so too and waits only for
tasks that were claimed, so a worker that is asleep or descheduled delays nothing.
"""

from __future__ import annotations

from enum import IntEnum

from tarry.backends.cpu.llvm import Function, Module, Pointer
from tarry.backends.cpu.target import Target
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64

RUN, WORKER = "run", "worker"
FINISHED = 0

# Pauses before a worker sleeps: over half a millisecond, which bridges Python between calls.
SPINS = 1 << 15
# Work that is worth the system call that wakes a worker.
WAKING_WORK = 1 << 16
_THREADS_SHIFT = 48
_PREFETCHED_ARGUMENTS = 32


class Shared(IntEnum):
    """The pool's int64 fields. Those that different threads write are 128 bytes apart."""

    DONE = 16
    """The tasks of this launch that workers have finished."""
    IS_BUSY = 32
    ACQUIRE = 48
    """The address of CPython's `PyThread_acquire_lock_timed`, which needs no GIL."""
    RELEASE = 49
    HELD_LOCK = 50
    """A lock that is never released: waiting for it is a portable sleep."""
    WORKERS = 64
    """Where the threads' records begin. The caller is number 0, and has only a lot."""


class Worker(IntEnum):
    POOL = 0
    NUMBER = 1
    LOCK = 2
    IS_ASLEEP = 3
    LOT = 16
    SIZE = 32


class Lot(IntEnum):
    """One thread's part of a launch, with all that is needed to run it, in one cache line."""

    TICKET = 0
    """The number of threads that may take part, above the number of unclaimed tasks."""
    END = 1
    KERNEL = 2
    ARGUMENTS = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5


class Frame(IntEnum):
    """The slots that every frame starts with."""

    ZERO = 0
    ARENA = 1
    THREADS = 2
    SCRATCH_OFFSET = 3


def generate(target: Target) -> Module:
    module = Module(target)
    claim = _claim(module)
    _worker(module, _work(module, claim))
    _run(module, _share(module, claim))
    return module


def _run_tasks(kernel: Value, arguments: Value, first: Value, last: Value, scratch: Value) -> None:
    code = kernel.code
    assert isinstance(code, Function)
    with code.loop(first, last) as task:
        code.call(kernel, arguments, task, scratch)


def _lot(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * Worker.SIZE + (Shared.WORKERS + Worker.LOT))


def _claim(module: Module) -> Function:
    """`claim(lot, number)`: run a lot's tasks until none is left. Returns how many it ran."""
    code = module.function("claim", [int64] * 2)
    address, number = code.parameters
    lot = code.pointer(address, int64)
    done = [code.constant(0, int64)]
    with code.repeat(done) as again:
        ticket = (lot + Lot.TICKET).atomic_load()
        left, threads = ticket & (1 << _THREADS_SHIFT) - 1, ticket >> _THREADS_SHIFT
        is_open = (left > 0) & (number < threads)
        with code.when(is_open, done):
            # The arguments travel from the caller's cache while the ticket does.
            likely = code.pointer((lot + Lot.ARGUMENTS).atomic_load(), int64)
            for word in range(0, _PREFETCHED_ARGUMENTS, 8):
                (likely + word).prefetch()
            # Small shares last leave something for a thread that finishes early.
            share = (left >> 1).max(1)
            with code.when((lot + Lot.TICKET).replace_if(ticket, ticket - share), done):
                # The launch cannot end before these tasks do, so its fields are now safe to read.
                end, kernel, arguments, scratch, stride = (
                    (lot + field).load() for field in range(Lot.END, Lot.SCRATCH_STRIDE + 1)
                )
                first = end - left
                _run_tasks(kernel, arguments, first, first + share, scratch + number * stride)
                done[0] += share
        again.append(is_open)
    code.finish(done[0])
    return code


def _work(module: Module, claim: Function) -> Function:
    """`work(pool, number)`: run a worker's lot, then the rest. Returns how many were its own."""
    code = module.function("work", [int64] * 2)
    address, number = code.parameters
    pool = code.pointer(address, int64)
    own = _lot(pool, number)
    found = code.call(claim, own.address, number)
    with code.when(found > 0):
        threads = (own + Lot.TICKET).atomic_load() >> _THREADS_SHIFT
        (pool + Shared.DONE).atomic_add(found)
        with code.loop(1, threads) as step:
            taken = code.call(claim, _lot(pool, (number + step) % threads).address, number)
            with code.when(taken > 0):
                (pool + Shared.DONE).atomic_add(taken)
    code.finish(found)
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


def _share(module: Module, claim: Function) -> Function:
    """`share(pool, threads, start, tasks, work, *launch)`: deal out tasks and see them done."""
    code = module.function("share", [int64] * 9)
    address, threads, start, tasks, total_work, *launch = code.parameters
    pool = code.pointer(address, int64)
    (pool + Shared.DONE).store(0)
    with code.loop(0, threads) as number:
        # Rounded up, since the caller starts first.
        first, end = ((tasks * each + threads - 1) / threads for each in (number, number + 1))
        lot = _lot(pool, number)
        for field, value in enumerate((start + end, *launch), Lot.END):
            (lot + field).publish(value)
        (lot + Lot.TICKET).publish(threads << _THREADS_SHIFT | end - first)
    with code.when(total_work > WAKING_WORK), code.loop(1, threads) as number:
        record = pool + (number * Worker.SIZE + Shared.WORKERS)
        is_asleep = record + Worker.IS_ASLEEP
        with code.when(is_asleep.atomic_load() > 0), code.when(is_asleep.atomic_exchange(0) > 0):
            code.call((pool + Shared.RELEASE).load(), (record + Worker.LOCK).load())
    left = [tasks]
    with code.loop(0, threads, 1, left) as number:
        left[0] -= code.call(claim, _lot(pool, number).address, 0)

    waited = [code.constant(0, int64)]
    with code.repeat(waited) as again:
        code.pause()
        waited[0] += 1
        # A worker that is this slow may be waiting for the very core that we spin on.
        with code.when(waited[0] > 2 * SPINS):
            code.call((pool + Shared.ACQUIRE).load(), (pool + Shared.HELD_LOCK).load(), 20, 0)
        again.append((pool + Shared.DONE).atomic_load() < left[0])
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
        kernel, count, barriers = ((launch + k).load() for k in range(3))
        with code.loop(0, count) as number:
            first, second, constant = ((launch + (3 * number + k)).load() for k in (3, 4, 5))
            (arguments + number).store((frame + first).load() + (frame + second).load() + constant)
        work, stride = arguments.load(), (arguments + 1).load()
        own = (arguments + (barriers + 3)).address

        done = [code.constant(0, int64)]
        with code.loop(0, barriers + 1, 1, done) as phase:
            start, stop = done[0], (arguments + (phase + 2)).load()
            threads = (frame + Frame.THREADS).load().min(stop - start)
            # When another thread has the pool, this one does its own work rather than wait.
            with (
                code.when(threads > 1, done),
                code.when((pool + Shared.IS_BUSY).replace_if(0, 1), done),
            ):
                dealt = threads, start, stop - start, work
                code.call(share, pool.address, *dealt, kernel, own, scratch, stride)
                (pool + Shared.IS_BUSY).atomic_exchange(0)
                done[0] = stop
            _run_tasks(kernel, own, done[0], stop, scratch)
            done[0] = stop

        position += 3 + 3 * count
        has_more = (table + position).load().differs(0)
        state[:] = has_more.choose(position, FINISHED), spent + work
        again.append(has_more & (state[1] < code.parameters[4]))
    code.finish(state[0])
