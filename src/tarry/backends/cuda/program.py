"""Planned steps bound to one GPU: what is left to do on each call."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tarry.backends.cuda import driver
from tarry.backends.cuda.buffers import CudaBuffer, copy_to
from tarry.backends.cuda.commands import Script, ScriptWriter
from tarry.backends.cuda.gpu import GpuMemoryError
from tarry.backends.cuda.loader import Loader
from tarry.backends.cuda.memory import capacity_for
from tarry.backends.cuda.planning import Planned
from tarry.backends.cuda.replay import Replays
from tarry.backends.cuda.steps import VECTOR_BYTES
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import uint64
from tarry.core.metrics import counters
from tarry.core.sizes import Symbol
from tarry.ir import primitives
from tarry.ir.attributes import symbols_in
from tarry.ir.graph import Graph
from tarry.schedule.memory import Place

REMEMBERED_SIZES = 8


class _Measures(NamedTuple):
    arena: int
    offsets: list[int]
    results: Sequence[int]
    script: Script


class CudaProgram:
    """`run` returns once the work is in the stream, unless it reads another library's memory."""

    def __init__(self, graph: Graph, planned: Planned, loader: Loader) -> None:
        memory, self._gpu = planned.memory, loader.gpu
        used = dict.fromkeys(memory.places.values())
        inputs = [place for place in used if place.space == "input"]
        results = [Place("result", number) for number in range(len(memory.results))]
        temporaries = [place for place in used if place.space == "arena"]
        slots = {place: slot for slot, place in enumerate([*inputs, *results, *temporaries])}
        self._inputs = [place.number for place in inputs]
        self._overwritten = [slots[Place("input", number)] for number in memory.overwritten]
        self._outputs = [slots[memory.places[output]] for output in planned.outputs]

        scalars = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}
        codes = ["d" if t.is_float else "Q" if t is uint64 else "q" for t in scalars.values()]
        self._scalars, self._pack = list(scalars), struct.Struct("".join(codes)).pack
        self._as_bits = struct.Struct(f"{len(codes)}q").unpack

        writer = ScriptWriter(
            planned.steps,
            loader,
            {array: slots[place] for array, place in memory.places.items()},
            {position: slot for slot, position in enumerate(scalars, len(slots))},
        )
        symbols = self._symbols = list(set().union(*map(symbols_in, graph.nodes)))
        wanted = [*memory.results, *(place.offset for place in temporaries), memory.arena]
        needed = list(frozenset().union(*map(sizes.symbols_of, wanted)))
        evaluate = sizes.evaluator(wanted, needed)

        @lru_cache(REMEMBERED_SIZES)
        def measure(*values: int | None) -> _Measures:
            known = {symbol: each for symbol, each in zip(symbols, values) if each is not None}
            found = evaluate(*[known[symbol] for symbol in needed])
            *offsets, arena = _spaced(found[len(results) :])
            # Before the script, whose length grows with sizes that no GPU could hold.
            if (total := sum(found[: len(results)]) + found[-1]) > loader.gpu.facts.memory:
                raise loader.gpu.shortage(total)
            return _Measures(arena, offsets, found[: len(results)], writer.script(known))

        self._measure, self._replays = measure, Replays(self._gpu)
        with self._gpu, self._gpu.lock:
            if symbols:
                writer.load_likely_kernels()
            else:
                with suppress(GpuMemoryError):  # A run raises it again, and can name the tensor.
                    measure()

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        gpu = self._gpu
        with gpu, gpu.lock:
            arena_bytes, offsets, result_bytes, script = self._measure(
                *map(sizes.get, self._symbols)
            )
            buffers, is_shared = self._placed(inputs)
            buffers += [CudaBuffer.on(gpu, nbytes) for nbytes in result_bytes]
            frame = [buffer.pointer for buffer in buffers]
            bits = self._as_bits(self._pack(*[scalars[number] for number in self._scalars]))
            arena = gpu.allocate(arena_bytes, is_arena=True) if arena_bytes else None
            try:
                start = arena.address if arena else 0
                frame += [start + offset for offset in offsets]
                frame += bits
                # Only now, so that running out of memory loses no input.
                for slot in self._overwritten:
                    buffers[slot] = buffers[slot].hand_over()
                gpu.wait_for_foreign_work()
                if timings is None:
                    self._replays.run(script, frame)
                else:
                    timings += self._timed(script, frame)
            finally:
                if arena:
                    gpu.pool.give_back_arena(arena)
                # Its owner may change it or free it, in streams that know nothing of this one.
                if is_shared:
                    driver.wait_for_stream(gpu.stream)
        counters.kernels_run += len(script.commands)
        return [buffers[slot] for slot in self._outputs]

    def _placed(self, inputs: Sequence[Buffer]) -> tuple[list[CudaBuffer], bool]:
        """The inputs on this GPU, and whether another library can reach any of them."""
        gpu, is_shared = self._gpu, False
        buffers: list[CudaBuffer] = []
        for number in self._inputs:
            buffer = inputs[number]
            if type(buffer) is not CudaBuffer or buffer.gpu is not gpu:
                buffer = self._brought(buffer, len(buffers) in self._overwritten)
            elif buffer.is_foreign:
                is_shared = True
                # With a copy, the kernels and so the bits are the same wherever an array lies.
                if buffer.pointer % VECTOR_BYTES:
                    buffer = buffer.copy()
            buffers.append(buffer)
        return buffers, is_shared

    def _brought(self, buffer: Buffer, is_overwritten: bool) -> CudaBuffer:
        """An input that is elsewhere. A constant makes the trip once."""
        gpu = self._gpu
        if isinstance(buffer, CudaBuffer) and buffer.device is gpu.device:
            buffer.arrive()
            return buffer
        if not buffer.is_owned or is_overwritten:
            return copy_to(gpu, buffer)
        kept = buffer.derived = buffer.derived or {}
        if gpu not in kept:
            kept[gpu] = copy_to(gpu, buffer)
        copy: CudaBuffer = kept[gpu]
        return copy

    def _timed(self, script: Script, frame: Sequence[int]) -> list[tuple[int, int]]:
        """Run without a graph, and give each step's start and end by the GPU's own clock."""
        gpu, stream = self._gpu, self._gpu.stream
        with ExitStack() as events:
            driver.wait_for_stream(stream)
            start = time.perf_counter_ns()
            marks = [events.enter_context(driver.event(stream, is_timed=True))]
            for commands in script.by_step:
                for command in commands:
                    gpu.insist(command.enqueue, frame, stream)
                marks.append(events.enter_context(driver.event(stream, is_timed=True)))
            driver.wait_for_stream(stream)
            return list(pairwise(start + driver.nanoseconds_between(marks[0], m) for m in marks))


def _spaced(offsets: Sequence[int]) -> list[int]:
    """An arena's offsets, with each gap between them widened to one of the pool's capacities.

    That aligns them. And while a size creeps up they seldom move, so a graph needs few changes.
    """
    spaced = {0: 0}
    for start, end in pairwise(sorted({0, *offsets})):
        spaced[end] = spaced[start] + capacity_for(end - start)
    return [spaced[offset] for offset in offsets]
