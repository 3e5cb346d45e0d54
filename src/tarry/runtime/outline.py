"""The kernels that a graph runs as, with the lines of the user's code that each comes from."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tarry.backends.facts import KernelFacts, Traffic
from tarry.core import sizes
from tarry.core.device import Device
from tarry.core.sizes import Size, Symbol
from tarry.core.source import Source
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.passes.index_checks import expose_index_ranges
from tarry.runtime.backends import backend_for, lower
from tarry.runtime.pipeline import Step, steps_of
from tarry.runtime.segments import needs_host


class Job(NamedTuple):
    """All that a program is built from."""

    graph: Graph
    device: Device
    donated: frozenset[int]
    fuse: bool

    def with_sources(self, sources: Sequence[Source | None] | None = None) -> Job:
        """The job with other lines for its nodes. A node that has none takes its first user's."""
        copies: dict[Node, Node] = {}
        for position, node in enumerate(self.graph.nodes):
            copy = copies[node] = node.with_operands(tuple(copies[each] for each in node.operands))
            if sources is not None:
                copy.source = sources[position]
        unplaced = {copy for copy in copies.values() if copy.source is None}
        for copy in reversed(copies.values()):
            for operand in unplaced.intersection(copy.operands):
                operand.source = copy.source or operand.source
        outputs = tuple(copies[node] for node in self.graph.outputs)
        return self._replace(graph=Graph(tuple(copies.values()), outputs))

    def steps(self, graph: Graph) -> list[Step]:
        """What runs, in order, as the back end receives it. `graph` has its checks exposed."""
        if needs_host(graph):
            steps = steps_of(graph, self.donated)
        else:
            found = {n.payload: n for n in graph.nodes if n.primitive is primitives.PARAMETER}
            # No program looks at the place of an input that it does not use.
            inputs = tuple(found.get(k, graph.nodes[0]) for k in range(max(found, default=-1) + 1))
            steps = [Step(graph, inputs, graph.outputs, (), self.donated)]
        return [
            step._replace(work=lower(step.work, self.device))
            if isinstance(step.work, Graph)
            else step
            for step in steps
        ]


class Outline(NamedTuple):
    """An array that is an input, an output or passed between programs is known by its node."""

    kernels: list[KernelFacts]
    outputs: list[Hashable]
    temporaries: Size


def outline(job: Job) -> Outline:
    backend = backend_for(job.device)
    kernels: list[KernelFacts] = []
    temporaries: Size = 0
    names: dict[Hashable, Hashable] = {}
    calls: dict[Node, int] = {}

    def named(uses: tuple[Traffic, ...]) -> tuple[Traffic, ...]:
        return tuple(use._replace(array=names.get(use.array, use.array)) for use in uses)

    graph = expose_index_ranges(job.graph)
    for step in job.steps(graph):
        if isinstance(step.work, Graph):
            facts = backend.describe(step.work, step.donated, job.fuse)
            for position, array in facts.inputs:
                names[array] = names.get(step.inputs[position], step.inputs[position])
            for node, array in zip(step.outputs, facts.outputs):
                names[node] = names.setdefault(array, node)
            found = list(facts.kernels)
            temporaries = sizes.maximum(temporaries, facts.temporaries)
        elif step.work.primitive is primitives.HOST_CALL:
            calls[step.work] = len(kernels)
            reads = tuple(map(_whole, step.inputs))
            found = [KernelFacts((step.work,), step.work.attributes[:1], reads, ())]
        elif (place := calls.get(step.inputs[0])) is not None:
            call, found = kernels[place], []
            kernels[place] = call._replace(writes=(*call.writes, _whole(step.work)))
        else:
            names[step.work], found = names.get(step.inputs[0], step.inputs[0]), []
        kernels += [k._replace(reads=named(k.reads), writes=named(k.writes)) for k in found]
    outputs = graph.outputs[: len(job.graph.outputs)]
    return Outline(kernels, [names.get(node, node) for node in outputs], temporaries)


def _whole(node: Node) -> Traffic:
    count = sizes.product(node.shape)
    return Traffic(node, node.dtype, count, count)


def instruction(source: Source | None) -> Hashable:
    """A key for `source`. Code objects compare equal even if they are from different files."""
    return source and (id(source.code), source.offset)


def sources_of(kernel: KernelFacts) -> list[Source]:
    """One for each line, in order."""
    sources = {instruction(node.source): node.source for node in kernel.nodes if node.source}
    found = {(each.file, each.line): each for each in sources.values()}
    return [found[place] for place in sorted(found)]


def value_of(size: Size, symbols: Mapping[Symbol, int]) -> int:
    """`size`, taking a symbol that has no value at its typical one."""
    values = {symbol: symbols.get(symbol, symbol.hint) for symbol in sizes.symbols_of(size)}
    return sizes.evaluate(size, values)


def bytes_moved(kernel: KernelFacts, symbols: Mapping[Symbol, int]) -> int:
    uses = [use for use in (*kernel.reads, *kernel.writes) if not use.is_cached]
    return sum(use.dtype.nbytes(value_of(use.touched, symbols)) for use in uses)
