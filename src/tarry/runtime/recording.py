"""The pending graph behind some nodes, and what to keep and overwrite in evaluating it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tarry.ir.graph import Capture, Graph, in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER
from tarry.runtime import holders, retention

_INPUTS = (DATA, PARAMETER)


class Recording:
    """The graph behind some nodes, and a census of who else refers to it."""

    __slots__ = ("capture", "census", "nodes")

    def __init__(self, roots: Sequence[Node]) -> None:
        nodes = in_order(roots)
        self.census = holders.Census(nodes)
        self.capture = Capture(nodes, roots)
        # Equal keys put corresponding nodes at equal positions in this list.
        self.nodes = self.capture.inputs + [node for node in nodes if node.primitive not in _INPUTS]


class Plan(NamedTuple):
    """What to do with a graph whose nodes are held in one particular way."""

    outputs: tuple[int, ...]
    """Positions among a recording's nodes: the roots, then the intermediates to keep."""
    dying: tuple[int, ...]
    """The inputs whose nodes nothing can reach afterwards."""

    @staticmethod
    def of(recording: Recording, is_held: Sequence[bool]) -> Plan:
        nodes, roots = recording.nodes, recording.capture.outputs
        held = set(itertools.compress(nodes, is_held))
        kept = retention.worth_keeping(nodes, set(roots), held)
        reachable = retention.still_reachable(nodes, kept.union(roots), held)
        positions = {node: position for position, node in enumerate(nodes)}
        return Plan(
            (*(positions[root] for root in roots), *sorted(positions[node] for node in kept)),
            tuple(positions[node] for node in recording.capture.inputs if node not in reachable),
        )

    def donated(self, recording: Recording) -> frozenset[int]:
        nodes = recording.nodes
        return frozenset([each for each in self.dying if holders.owns_buffer(nodes[each])])

    def graph(self, recording: Recording) -> Graph:
        outputs = [recording.nodes[position] for position in self.outputs]
        return Capture(recording.capture.nodes, outputs).graph()
