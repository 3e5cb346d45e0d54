"""Graphs: nodes cut loose from their data, so that one program serves many calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER, SCALAR

_INPUTS = (DATA, PARAMETER)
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


def survey(roots: Sequence[Node]) -> tuple[list[Node], list[Hashable]]:
    """Every node that the distinct `roots` depend on, as they are met, and a key to their graph.

    Two keys are equal exactly when one graph computes both, given its inputs and scalars. The nodes
    then correspond by position.
    """
    nodes = [*roots]
    places = {}
    count = 0
    for node in nodes:
        places[node] = count
        count += 1
    key: list[Hashable] = [count]
    for node in nodes:  # It grows as it is walked.
        key.append(node.label or node.labelled())
        for operand in node.operands:
            if operand in places:
                key.append(places[operand])
            else:
                key.append(None)
                places[operand] = count
                count += 1
                nodes.append(operand)
    return nodes, key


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
    """Recorded nodes, sorted into the inputs, the scalars and all that is computed."""

    __slots__ = ("computed", "inputs", "nodes", "outputs", "scalars")

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        """`nodes` has all that `outputs` depend on, operands before their users."""
        self.nodes, self.outputs = nodes, outputs
        self.computed = [node for node in nodes if node.primitive not in _INPUTS]
        """Every node but the inputs."""
        self.scalars = [node for node in self.computed if node.primitive is SCALAR]
        # Inputs are numbered as they are first used: the order they were made in is an accident.
        used = [operand for node in self.computed for operand in node.operands]
        self.inputs = [
            node for node in dict.fromkeys([*used, *outputs]) if node.primitive in _INPUTS
        ]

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
