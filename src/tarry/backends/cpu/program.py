"""A schedule bound to machine code: what is left to do on each call."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from tarry.backends.cpu.calls import Call, Slots
from tarry.backends.cpu.driver import Frame
from tarry.backends.cpu.kernels import KERNEL
from tarry.backends.cpu.pool import MOST_THREADS, Pool
from tarry.backends.cpu.product_tasks import THREADS
from tarry.core import options, sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType, uint64
from tarry.core.errors import EvaluationError
from tarry.core.metrics import counters
from tarry.core.pool import pool as memory_pool
from tarry.core.sizes import Size, Symbol
from tarry.schedule.memory import Place
from tarry.schedule.scheduler import Schedule

# The bytes of the arena, those of each result, and the sizes that the frame holds.
_Measures = tuple[int, tuple[int, ...], tuple[int, ...]]


class CpuProgram:
    """The frame of a call holds the arena, then sizes, inputs, results and scalars."""

    def __init__(
        self,
        schedule: Schedule,
        calls: Sequence[Call],
        slots: Slots,
        scalars: Mapping[int, DType],
        pool: Pool,
    ) -> None:
        memory = schedule.memory
        self._pool, self._launches = pool, len(schedule.launches)
        self._libraries = {library for call in calls for library in call.libraries}
        self._shares = [call.shares for call in calls]
        self._overwritten = tuple(memory.overwritten)
        outputs = [memory.places[output] for output in schedule.outputs]
        are_results = outputs == [Place("result", number) for number in range(len(memory.results))]
        self._outputs = None if are_results else [(x.space == "input", x.number) for x in outputs]
        inputs = [number for space, number in slots.symbols if space == "input"]
        self._inputs, self._scalars = inputs, list(scalars)
        self._is_parallel = any(call.tasks != 1 for call in calls)

        scratch: Size = 0
        for each, tasks in {(call.scratch, call.tasks): None for call in calls}:
            scratch = sizes.maximum(scratch, each * sizes.minimum(tasks, THREADS))
        common: Size = 0
        for each in {call.common: None for call in calls}:
            common = sizes.maximum(common, each)
        supplied = [
            *(slots("input", number) for number in inputs),
            *(slots("result", number) for number in range(len(memory.results))),
            *(slots("scalar", number) for number in scalars),
        ]
        self._table, varying = _table(calls, slots("arena"), supplied)
        framed = [THREADS, memory.arena + common, *varying]
        allocated = [memory.arena + common + scratch, *memory.results]
        symbols = list(frozenset().union(*map(sizes.symbols_of, framed + allocated)) - {THREADS})
        self._symbols = symbols
        evaluate = sizes.evaluator(allocated + framed, [THREADS, *symbols])

        @lru_cache(maxsize=8)
        def measure(*values: int) -> _Measures:
            found = evaluate(*values)
            return found[0], found[1 : len(allocated)], found[len(allocated) :]

        self._measure = measure
        self._measured = None if symbols or self._is_parallel else measure(1)

        codes = "".join(
            "d" if t.is_float else "Q" if t is uint64 else "q" for t in scalars.values()
        )
        words = len(Frame) + len(varying) + len(supplied) - len(scalars)
        self._pack = struct.Struct(f"{words}q{codes}").pack

    def _measure_for(self, sizes: Mapping[Symbol, int]) -> _Measures:
        threads = 1
        if self._is_parallel:
            threads = options.current().threads
            if threads > self._pool.threads:
                threads = min(threads, MOST_THREADS)
                self._pool.grow(threads)
        if not self._symbols:
            return self._measure(threads)
        return self._measure(threads, *[sizes[symbol] for symbol in self._symbols])

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        arena_bytes, result_bytes, framed = self._measured or self._measure_for(sizes)
        arena = memory_pool.take(arena_bytes) if arena_bytes else None
        # Plain loops, since starting a `map` costs more than a few items do, above all when a
        # kernel has just emptied the caches.
        words: list[float] = [0, arena.address if arena else 0, *framed]
        for number in self._inputs:
            words.append(inputs[number].address)
        results = []
        for nbytes in result_bytes:
            results.append(buffer := Buffer.allocate(nbytes))
            words.append(buffer.address)
        for number in self._scalars:
            words.append(scalars[number])
        frame = self._pack(*words)
        if self._overwritten:
            inputs = list(inputs)
            lost = _lost()
            for number in self._overwritten:
                inputs[number] = inputs[number].surrender(lost)
        if self._launches and timings is None:
            self._pool.run(self._table, frame)
        elif self._launches and timings is not None:
            for span, shares in zip(self._pool.run_timed(self._table, frame), self._shares):
                timings += _divided(span, shares)
        if arena:
            memory_pool.give_back(arena)
        counters.kernels_run += self._launches
        if self._outputs is None:
            return results
        return [(inputs if is_input else results)[k] for is_input, k in self._outputs]


@lru_cache(maxsize=1)
def _lost() -> Exception:
    message = "this value was lost: an interruption stopped the update that was reusing its memory"
    return EvaluationError(message, source=None)


def _table(
    calls: Sequence[Call], arena: Symbol, supplied: Sequence[Symbol]
) -> tuple[bytes, list[Size]]:
    """The calls in the form that `driver` describes, and the sizes that the frame must hold."""
    bases = {arena, *supplied}

    def split(argument: Size) -> tuple[Size, Size]:
        base = next(iter(bases & sizes.symbols_of(argument)), 0)
        return base, argument - base

    lists = [
        list(map(split, (call.work, call.scratch, *call.barriers, call.tasks, *call.arguments)))
        for call in calls
    ]
    varying: list[Size] = list(
        {rest: None for each in lists for _, rest in each if not isinstance(rest, int)}
    )
    slots: dict[Size, int] = {0: Frame.ZERO, arena: Frame.ARENA}
    slots |= {size: slot for slot, size in enumerate([*varying, *supplied], len(Frame))}

    table = array("q", [max(map(len, lists), default=0)])
    for call, arguments in zip(calls, lists):
        table.extend([call.libraries[0].addresses[KERNEL], len(arguments), len(call.barriers)])
        for base, rest in arguments:
            table.append(slots[base])
            table.extend((Frame.ZERO, rest) if isinstance(rest, int) else (slots[rest], 0))
    table.append(0)
    return table.tobytes(), varying


def _divided(span: tuple[int, int], shares: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The launches of a strip are interleaved, so each is given its likely share of the time."""
    (start, end), whole = span, sum(shares) or 1
    return pairwise(start + (end - start) * done // whole for done in accumulate(shares, initial=0))
