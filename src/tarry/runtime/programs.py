"""From a graph to something that runs, and the late errors of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tarry.backends.protocol import Program
from tarry.core import options
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import int64
from tarry.core.errors import ArgumentError, EvaluationError, IndexingError
from tarry.core.metrics import counters
from tarry.core.sizes import Symbol, evaluate
from tarry.core.source import Source
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.verify import verify
from tarry.passes.index_checks import expose_index_ranges
from tarry.passes.simplify import simplify
from tarry.runtime.backends import KINDS, backend_for
from tarry.runtime.pipeline import Pipeline
from tarry.runtime.segments import needs_host

# The primitives whose operands can make them fail.
FALLIBLE = (primitives.CHECK_INDEX, primitives.HOST_CALL)


class HostError(EvaluationError, np.linalg.LinAlgError):
    """A decomposition, a solver or a transform refused its operands."""


def lower(graph: Graph, device: Device) -> Graph:
    """A graph with no index checks or host nodes, as the device's back end receives it."""
    lowered = simplify(graph)
    for rewrite in KINDS[device.kind].passes:
        lowered = rewrite(lowered)
    verify(lowered)
    return lowered


def prepare(graph: Graph, device: Device, donated: frozenset[int] = frozenset()) -> Prepared:
    """Compile `graph` under the options in force. It may overwrite the `donated` inputs."""
    verify(graph)
    backend, fuse = backend_for(device), options.current().fuse

    def compile_segment(segment: Graph, given: frozenset[int]) -> Program:
        return backend.compile(lower(segment, device), given, fuse)

    exposed = expose_index_ranges(graph)
    program: Program | Pipeline
    if needs_host(graph):
        program = Pipeline(exposed, donated, compile_segment)
    else:
        program = compile_segment(exposed, donated)
    counters.programs_built += 1
    return Prepared(graph, program)


class Prepared:
    """A compiled graph. Any number of threads may run it at once."""

    __slots__ = ("_checks", "_fallible", "_graph", "_program")

    def __init__(self, graph: Graph, program: Program | Pipeline) -> None:
        # Errors follow the graph as it was written, so no pass can change whom they reach.
        self._graph = graph
        self._program = program
        self._fallible = [node for node in graph.nodes if node.primitive in FALLIBLE]
        self._checks = [node for node in graph.nodes if node.primitive is primitives.CHECK_INDEX]

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: dict[Symbol, int],
        sources: Sequence[Source | None] | None = None,
    ) -> list[Buffer]:
        """One buffer for each output, with `error` set on those that depend on a failure.

        `sizes` gains the value of each symbol that the graph measures. `sources` gives the line of
        each `FALLIBLE` node in order, for a call that was recorded elsewhere than the graph was.
        """
        failures: dict[Node, Exception] = {}
        for buffer in inputs:
            if buffer.error is not None:
                failures = self._failed_inputs(inputs)
                # A failed buffer may have lost its memory. The other outputs are still wanted.
                inputs = [each if each.error is None else _zeros(each.nbytes) for each in inputs]
                break
        if isinstance(self._program, Pipeline):
            outputs, complaints = self._program.run(inputs, scalars, sizes)
            calls = [node for node in self._fallible if node.primitive is primitives.HOST_CALL]
            for call, complaint in zip(calls, complaints):
                if complaint is not None:
                    failures[call] = HostError(complaint, source=self._source(call, sources))
        else:
            outputs = self._program.run(inputs, scalars, sizes)
        counters.programs_run += 1
        if self._checks:
            count = len(self._graph.outputs)
            outputs, ranges = outputs[:count], outputs[count:]
            failures.update(self._failed_checks(ranges, sizes, sources))
        return self._spread(failures, outputs) if failures else outputs

    def _source(self, node: Node, sources: Sequence[Source | None] | None) -> Source | None:
        return node.source if sources is None else sources[self._fallible.index(node)]

    def _failed_inputs(self, inputs: Sequence[Buffer]) -> dict[Node, Exception]:
        return {
            node: error
            for node in self._graph.nodes
            if node.primitive is primitives.PARAMETER
            and (error := inputs[node.payload].error) is not None
        }

    def _failed_checks(
        self,
        ranges: Sequence[Buffer],
        sizes: Mapping[Symbol, int],
        sources: Sequence[Source | None] | None,
    ) -> dict[Node, Exception]:
        failures: dict[Node, Exception] = {}
        ends = [int(buffer.array((), int64)) for buffer in ranges]
        for position, check in enumerate(self._checks):
            least, greatest = ends[2 * position : 2 * position + 2]
            extent = evaluate(check.attributes[0], sizes)
            if greatest >= extent or least < -extent:
                index = greatest if greatest >= extent else least
                failures[check] = index_error(check, index, extent, self._source(check, sources))
        return failures

    def _spread(self, failures: dict[Node, Exception], outputs: Sequence[Buffer]) -> list[Buffer]:
        for node in self._graph.nodes:
            for operand in node.operands:
                # This replaces a check's own failure: indices made from a failure mean nothing.
                if operand in failures:
                    failures[node] = failures[operand]
                    break
        return [
            _failed(buffer, failures[node]) if node in failures else buffer
            for node, buffer in zip(self._graph.outputs, outputs)
        ]


def index_error(check: Node, index: int, extent: int, source: Source | None) -> Exception:
    """What a `check_index` node fails with."""
    axis = check.attributes[1]
    if isinstance(axis, str):
        return ArgumentError(axis, source=source)
    message = f"index {index} is out of bounds for axis {axis} with size {extent}"
    return IndexingError(message, source=source)


def _zeros(nbytes: int) -> Buffer:
    buffer = Buffer.allocate(nbytes)
    np.asarray(buffer).fill(0)
    return buffer


def _failed(buffer: Buffer, error: Exception) -> Buffer:
    """A buffer of its own for the error, since `buffer` may also belong to a sound value."""
    failed = Buffer.borrow(np.asarray(buffer))
    failed.error = error
    return failed
