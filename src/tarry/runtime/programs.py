"""From a graph to something that runs."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from tarry.backends.protocol import Program
from tarry.core import options
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import int64
from tarry.core.metrics import counters, metrics
from tarry.core.sizes import Symbol, evaluate
from tarry.core.source import Source
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.verify import verify
from tarry.passes.index_checks import expose_index_ranges
from tarry.runtime import build_log, collector, log, placement, profiling
from tarry.runtime.backends import backend_for, lower
from tarry.runtime.failures import HostError, allocation_error, index_error, spread
from tarry.runtime.outline import Job
from tarry.runtime.pipeline import Pipeline
from tarry.runtime.segments import needs_host


def prepare(
    graph: Graph, device: Device, donated: frozenset[int] = frozenset(), cause: str | None = None
) -> Prepared:
    """Compile `graph` under the options in force. It may overwrite the `donated` inputs.

    `cause` is for the log.
    """
    # Not as a decorator, whose frame would pass for the user's in errors and the log.
    with collector.paused():
        verify(graph)
        device = placement.device_for(graph, device)
        job, backend = Job(graph, device, donated, options.current().fuse), backend_for(device)
        before, start = metrics(), time.perf_counter()

        def compile_segment(segment: Graph, given: frozenset[int]) -> Program:
            return backend.compile(lower(segment, device), given, job.fuse)

        exposed = expose_index_ranges(graph)
        program: Program | Pipeline
        if needs_host(graph):
            program = Pipeline(exposed, donated, compile_segment)
        else:
            program = compile_segment(exposed, donated)
        counters.programs_built += 1
        if log.is_enabled():
            build_log.note_program(job, cause, metrics() - before, time.perf_counter() - start)
        return Prepared(job, program)


class Prepared:
    """A compiled graph. Any number of threads may run it at once."""

    __slots__ = ("_calls", "_checks", "_program", "job")

    def __init__(self, job: Job, program: Program | Pipeline) -> None:
        # Errors follow the graph as it was written, so no pass can change whom they reach.
        self.job, self._program = job, program
        self._checks, self._calls = (
            [position for position, node in enumerate(job.graph.nodes) if node.primitive is wanted]
            for wanted in (primitives.CHECK_INDEX, primitives.HOST_CALL)
        )

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: dict[Symbol, int],
        recorded: Sequence[Node] | None = None,
    ) -> list[Buffer]:
        """One buffer for each output, with `error` set on those that depend on a failure.

        `sizes` gains the value of each symbol that the graph measures. `recorded` has this call's
        own node for each of the graph's, if the graph was recorded at other lines.
        """
        failures: dict[Node, Exception] = {}
        timings: list[tuple[int, int]] | None = [] if profiling.active() else None
        try:
            for buffer in inputs:
                if buffer.error is not None:
                    failures = self._failed_inputs(inputs)
                    # A failed buffer may have lost its memory. The other outputs are still wanted.
                    inputs = [each if each.error is None else _zeros(each) for each in inputs]
                    break
            if isinstance(self._program, Pipeline):
                outputs, complaints = self._program.run(inputs, scalars, sizes, timings)
                failures.update(self._failed_calls(complaints, recorded))
            else:
                outputs = self._program.run(inputs, scalars, sizes, timings)
        except MemoryError as error:
            job = self.job.with_sources(_sources(recorded))
            raise allocation_error(job, sizes, error) from None
        counters.programs_run += 1
        if timings:
            profiling.note(self.job, _sources(recorded), sizes, timings)
        if self._checks:
            count = len(self.job.graph.outputs)
            outputs, ranges = outputs[:count], outputs[count:]
            failures.update(self._failed_checks(ranges, sizes, recorded))
        return spread(self.job.graph, failures, outputs) if failures else outputs

    def last_text(self, stage: str) -> str | None:
        """The code of the latest run, from a back end whose code depends on what it is given."""
        is_told = hasattr(self._program, "last_text") and stage in ("stablehlo", "hlo")
        return cast(Any, self._program).last_text(stage) if is_told else None

    def _failed_inputs(self, inputs: Sequence[Buffer]) -> dict[Node, Exception]:
        return {
            node: error
            for node in self.job.graph.nodes
            if node.primitive is primitives.PARAMETER
            and (error := inputs[node.payload].error) is not None
        }

    def _failed_calls(
        self, complaints: Sequence[str | None], recorded: Sequence[Node] | None
    ) -> dict[Node, Exception]:
        nodes = self.job.graph.nodes
        return {
            nodes[position]: HostError(complaint, source=(recorded or nodes)[position].source)
            for position, complaint in zip(self._calls, complaints)
            if complaint is not None
        }

    def _failed_checks(
        self, ranges: Sequence[Buffer], sizes: Mapping[Symbol, int], recorded: Sequence[Node] | None
    ) -> dict[Node, Exception]:
        nodes = self.job.graph.nodes
        failures: dict[Node, Exception] = {}
        if self.job.device.kind == "xla":
            ends = placement.index_ends(ranges)
        else:
            ends = [buffer.number(int64) for buffer in ranges]
        for position, least, greatest in zip(self._checks, ends[::2], ends[1::2]):
            check = nodes[position]
            extent = evaluate(check.attributes[0], sizes)
            if greatest >= extent or least < -extent:
                index = greatest if greatest >= extent else least
                source = (recorded or nodes)[position].source
                failures[check] = index_error(check, index, extent, source)
        return failures


def _sources(nodes: Sequence[Node] | None) -> tuple[Source | None, ...] | None:
    return None if nodes is None else tuple([node.source for node in nodes])


def _zeros(like: Buffer) -> Buffer:
    buffer = Buffer.allocate(like.nbytes)
    np.asarray(buffer).fill(0)
    return buffer
