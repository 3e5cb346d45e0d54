"""Cuts a graph at the nodes that the host runs, into segments that a back end can compile."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from tarry.ir import build, primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family


@dataclass(eq=False)
class Segment:
    """Some of a graph's nodes, which run as one program."""

    members: set[Node] = field(default_factory=set)
    inputs: dict[Node, None] = field(default_factory=dict)
    outputs: dict[Node, None] = field(default_factory=dict)

    def graph(self) -> Graph:
        """Its parameters are in the order of `inputs`. Scalars keep their positions."""
        copies = {
            node: build.parameter(position, node.shape, node.dtype)
            for position, node in enumerate(self.inputs)
        }
        for node in sorted(self.members, key=operator.attrgetter("serial")):
            copies[node] = node.with_operands(tuple(copies[each] for each in node.operands))
        return Graph.of(copies[node] for node in self.outputs)


def needs_host(graph: Graph) -> bool:
    return any(node.primitive.family is Family.HOST for node in graph.nodes)


def cut(graph: Graph) -> list[Segment | Node]:
    """The segments and the host's nodes, in the order to run them.

    A node runs as late as it can, so that it fuses with as many of its users as it can.
    """
    steps: list[Segment | Node] = []
    owners: dict[Node, Segment] = {}

    def compute(wanted: Sequence[Node]) -> None:
        segment = Segment()
        for node in wanted:
            if not _is_given(node):
                owners.get(node, segment).outputs[node] = None
        pending = list(segment.outputs)
        while pending:
            node = pending.pop()
            if node in segment.members:
                continue
            if _is_given(node):
                segment.inputs[node] = None
            elif node in owners:
                segment.inputs[node] = owners[node].outputs[node] = None
            else:
                segment.members.add(node)
                pending += node.operands
        owners.update((node, segment) for node in segment.members if not _is_free(node))
        if segment.outputs:
            steps.append(segment)

    for node in graph.nodes:
        if node.primitive.family is Family.HOST:
            compute(node.operands)
            steps.append(node)
    compute(graph.outputs)
    return steps


def _is_given(node: Node) -> bool:
    return node.primitive.family in (Family.INPUT, Family.HOST)


def _is_free(node: Node) -> bool:
    """Whether a later segment does better to repeat the node than to have it stored."""
    is_view = node.primitive.family is Family.MOVEMENT and node.primitive is not primitives.GATHER
    return is_view or node.primitive.family is Family.GENERATOR
