"""A graph with host calls or measures in it, run as a series of programs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tarry.backends.protocol import Program
from tarry.core.buffer import Buffer
from tarry.core.sizes import Symbol
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.runtime import host
from tarry.runtime.segments import Segment, cut


class Step(NamedTuple):
    work: Graph | Node
    """A segment for the back end, or a node for the host."""
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    last_reads: tuple[Node, ...]
    donated: frozenset[int]


def steps_of(graph: Graph, donated: frozenset[int]) -> list[Step]:
    def backwards() -> Iterator[Step]:
        needed = set(graph.outputs)
        for part in reversed(cut(graph)):
            work: Graph | Node
            if isinstance(part, Segment):
                work, inputs, outputs = part.graph(), tuple(part.inputs), tuple(part.outputs)
            else:
                work, inputs, outputs = part, part.operands, (part,)
            last_reads = dict.fromkeys(node for node in inputs if node not in needed)
            needed.update(inputs)
            given = frozenset(
                position
                for position, node in enumerate(inputs)
                if node in last_reads
                and (node.primitive is not primitives.PARAMETER or node.payload in donated)
            )
            yield Step(work, inputs, outputs, tuple(last_reads), given)

    return list(backwards())[::-1]


class Pipeline:
    """Any number of threads may run it at once."""

    def __init__(
        self,
        graph: Graph,
        donated: frozenset[int],
        compile_segment: Callable[[Graph, frozenset[int]], Program],
    ) -> None:
        self._outputs, self._donated = graph.outputs, donated
        self._parameters = [node for node in graph.nodes if node.primitive is primitives.PARAMETER]
        self._steps: list[tuple[Step, Program | Node]] = [
            (step, compile_segment(work, step.donated) if isinstance(work, Graph) else work)
            for step in steps_of(graph, donated)
            for work in [step.work]
        ]

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: dict[Symbol, int],
        timings: list[tuple[int, int]] | None,
    ) -> tuple[list[Buffer], list[str | None]]:
        """The outputs, and why each host call failed, if it did. `sizes` gains what is measured."""
        values = {node: inputs[node.payload] for node in self._parameters}
        lent = [each for position, each in enumerate(inputs) if position not in self._donated]
        complaints = []
        for step, work in self._steps:
            operands = [values[node] for node in step.inputs]
            for node in step.last_reads:
                del values[node]
            if not isinstance(work, Node):
                # A program's results may share memory with each other or with its inputs.
                for position in step.donated:
                    others = [*lent, *values.values(), *operands]
                    operands[position] = _exclusive(operands[position], others)
                values.update(zip(step.outputs, work.run(operands, scalars, sizes, timings)))
            elif work.primitive is primitives.HOST_CALL:
                start = time.perf_counter_ns()
                values[work], complaint = host.call(work, operands, sizes)
                complaints.append(complaint)
                if timings is not None:
                    timings.append((start, time.perf_counter_ns()))
            elif work.primitive is primitives.HOST_RESULT:
                values[work] = host.result(work, operands[0], sizes)
            else:
                sizes[work.attributes[0]] = host.measured(work, operands[0])
                values[work] = operands[0]
        return [values[node] for node in self._outputs], complaints


def _exclusive(buffer: Buffer, in_use: list[Buffer]) -> Buffer:
    """`buffer` if it is ours to overwrite and comes just once in `in_use`, and otherwise a copy."""
    return buffer if buffer.is_owned and in_use.count(buffer) == 1 else buffer.copy()
