"""A schedule bound to machine code: what is left to do on each call."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tarry.backends.cpu.driver import Frame
from tarry.backends.cpu.jit import Library
from tarry.backends.cpu.plan import Sized
from tarry.backends.cpu.pool import MOST_THREADS, Pool
from tarry.backends.cpu.tiling import THREADS
from tarry.core import options, sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType, uint64
from tarry.core.errors import EvaluationError
from tarry.core.metrics import counters
from tarry.core.pool import pool as memory_pool
from tarry.core.sizes import Size, Symbol
from tarry.schedule.memory import Place
from tarry.schedule.scheduler import Schedule


class Loaded(NamedTuple):
    """A planned kernel's code, and any routine that it is passed."""

    sized: Sized
    addresses: tuple[int, ...]
    libraries: tuple[Library, ...]


class CpuProgram:
    """The frame of a call holds the arena, then sizes, inputs, results and scalars."""

    def __init__(
        self,
        schedule: Schedule,
        kernels: Sequence[Loaded],
        scalars: Mapping[int, DType],
        pool: Pool,
    ) -> None:
        memory = schedule.memory
        self._pool, self._launches = pool, len(kernels)
        self._libraries = {library for kernel in kernels for library in kernel.libraries}
        self._overwritten = tuple(memory.overwritten)
        self._outputs = [memory.places[output] for output in schedule.outputs]
        self._inputs = sorted(
            {each.number for each in memory.places.values() if each.space == "input"}
        )
        self._scalars = list(scalars)
        self._is_parallel = any(kernel.sized.tasks != 1 for kernel in kernels)

        scratch: Size = 0
        for each, tasks in {(k.sized.scratch, k.sized.tasks): None for k in kernels}:
            scratch = sizes.maximum(scratch, each * sizes.minimum(tasks, THREADS))
        wanted = [
            *(place.offset for place in memory.places.values()),
            *(size for k in kernels for size in (*k.sized.header, *k.sized.arguments)),
        ]
        varying = list({size: None for size in wanted if not isinstance(size, int)})
        framed = [THREADS, memory.arena, *varying]
        allocated = [memory.arena + scratch, *memory.results]
        symbols = frozenset().union(*map(sizes.symbols_of, framed + allocated)) - {THREADS}
        self._symbols = list(symbols)
        evaluate = sizes.evaluator(allocated + framed, [THREADS, *self._symbols])

        @lru_cache(maxsize=8)
        def measure(*values: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
            found = evaluate(*values)
            return found[0], found[1 : len(allocated)], found[len(allocated) :]

        self._measure = measure

        keys = [
            *(("size", size) for size in varying),
            *(("input", number) for number in self._inputs),
            *(("result", number) for number in range(len(memory.results))),
            *(("scalar", number) for number in scalars),
        ]
        slots: dict[object, int] = {key: slot for slot, key in enumerate(keys, len(Frame))}
        slots["arena", 0] = Frame.ARENA
        self._table = _table(schedule, kernels, slots)
        codes = ("d" if t.is_float else "Q" if t is uint64 else "q" for t in scalars.values())
        self._pack = struct.Struct(f"{len(Frame) + len(keys) - len(scalars)}q{''.join(codes)}").pack

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        threads = min(options.current().threads, MOST_THREADS) if self._is_parallel else 1
        if threads > self._pool.threads:
            self._pool.grow(threads)
        arena_bytes, result_bytes, framed = self._measure(
            threads, *[sizes[s] for s in self._symbols]
        )
        results = [Buffer.allocate(nbytes) for nbytes in result_bytes]
        arena = memory_pool.take(arena_bytes) if arena_bytes else None
        frame = self._pack(
            0,
            arena.address if arena else 0,
            *framed,
            *[inputs[number].address for number in self._inputs],
            *[result.address for result in results],
            *[scalars[number] for number in self._scalars],
        )
        if self._overwritten:
            inputs = list(inputs)
            lost = _lost()
            for number in self._overwritten:
                inputs[number] = inputs[number].surrender(lost)
        if self._launches and timings is None:
            self._pool.run(self._table, frame)
        elif self._launches and timings is not None:
            self._pool.run_timed(self._table, frame, timings)
        if arena:
            memory_pool.give_back(arena)
        counters.kernels_run += self._launches
        return [(inputs if space == "input" else results)[k] for space, k, _ in self._outputs]


@lru_cache(maxsize=1)
def _lost() -> Exception:
    message = "this value was lost: an interruption stopped the update that was reusing its memory"
    return EvaluationError(message, source=None)


def _table(schedule: Schedule, kernels: Sequence[Loaded], slots: Mapping[object, int]) -> bytes:
    """The launches in the form that `driver` describes."""

    def of_size(size: Size, base: int = Frame.ZERO) -> tuple[int, int, int]:
        return (base, Frame.ZERO, size) if isinstance(size, int) else (base, slots["size", size], 0)

    def of_place(place: Place) -> tuple[int, int, int]:
        return of_size(place.offset, slots[place.space, place.number])

    table = array("q", [0])
    for launch, (sized, (kernel, *routines), _) in zip(schedule.launches, kernels):
        arguments = [
            *map(of_size, sized.header),
            *(of_place(schedule.memory.places[launch.arrays[slot]]) for slot in sized.plan.slots),
            *(of_size(0, slots["scalar", launch.scalars[slot]]) for slot in sized.plan.scalars),
            *map(of_size, (*sized.arguments, *routines)),
        ]
        table[0] = max(table[0], len(arguments))
        table.extend([kernel, len(arguments), *(word for each in arguments for word in each)])
    table.append(0)
    return table.tobytes()
