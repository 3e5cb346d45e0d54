"""Graphs: nodes cut loose from their data, so that one program serves many calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER, SCALAR

_serial = operator.attrgetter("serial")


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` depend on, themselves included, in the order they were made."""
    seen = set(roots)
    found = list(seen)
    for node in found:  # It grows as it is walked.
        for operand in node.operands:
            if operand not in seen:
                seen.add(operand)
                found.append(operand)
    found.sort(key=_serial)
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function of its inputs, its scalars and the symbols in its sizes.

    The payload of a `parameter` or `scalar` node is its position among the inputs or scalars.
    """

    nodes: tuple[Node, ...]
    """Operands come before their users."""
    outputs: tuple[Node, ...]

    @staticmethod
    def of(outputs: Iterable[Node]) -> Graph:
        outputs = tuple(outputs)
        return Graph(tuple(in_order(outputs)), outputs)

    def rewrite(self, rule: Callable[[Node], Node]) -> Graph:
        """A graph with each node, given its rewritten operands, replaced by `rule(node)`."""
        rewritten: dict[Node, Node] = {}
        for node in self.nodes:
            operands = tuple(rewritten[operand] for operand in node.operands)
            rewritten[node] = rule(node.with_operands(operands))
        return Graph.of(rewritten[output] for output in self.outputs)


class Capture:
    """Recorded nodes, taken apart into a key and the inputs and scalars that it leaves out.

    Two captures have equal keys exactly when one graph computes both.
    """

    __slots__ = ("computed", "inputs", "key", "nodes", "outputs", "scalars")

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        """`nodes` is `in_order(outputs)`."""
        self.nodes, self.outputs = nodes, outputs
        self.inputs: list[Node] = []
        self.scalars: list[Node] = []
        self.computed: list[Node] = []
        """Every node but the inputs."""
        # The key is flat, since every evaluation builds, hashes and compares one. A node is known
        # by where its entry starts. An input's entry stands in for its first use.
        positions: dict[Node, int] = {}
        key: list[Hashable] = []

        # Inputs are numbered as they are first used: the order they were made in is an accident.
        def place_input(node: Node) -> None:
            positions[node] = len(key)
            key.extend((node.shape, node.dtype))
            self.inputs.append(node)

        for node in nodes:
            primitive = node.primitive
            if primitive is DATA or primitive is PARAMETER:
                continue
            if primitive is SCALAR:
                self.scalars.append(node)
            self.computed.append(node)
            positions[node] = len(key)
            key += (primitive, node.attributes, node.shape, node.dtype)
            for operand in node.operands:
                if operand in positions:
                    key.append(positions[operand])
                else:
                    place_input(operand)
            key.append(None)
        for node in outputs:
            if node in positions:
                key.append(positions[node])
            else:
                place_input(node)
        self.key: Hashable = tuple(key)

    def graph(self) -> Graph:
        copies: dict[Node, Node] = {}
        for position, node in enumerate(self.inputs):
            copies[node] = Node(PARAMETER, (), (), node.shape, node.dtype, position)
        positions = {node: position for position, node in enumerate(self.scalars)}
        for node in self.nodes:
            if node not in copies:
                copies[node] = node.with_operands(tuple(copies[each] for each in node.operands))
                copies[node].payload = positions.get(node)
        return Graph(tuple(copies.values()), tuple(copies[node] for node in self.outputs))
