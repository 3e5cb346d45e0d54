"""The pending graph behind some nodes, and what to keep and overwrite in evaluating it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tarry.ir.graph import Capture, Graph
from tarry.ir.node import Node
from tarry.runtime import holders, retention


class Recording:
    """The graph behind some nodes."""

    __slots__ = ("capture", "nodes")

    def __init__(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        """Operands precede their users in `nodes`."""
        self.capture = Capture(nodes, roots)
        self.nodes = self.capture.inputs + self.capture.computed


@dataclass(slots=True)
class Plan:
    """What to do with a graph whose nodes are held in one particular way."""

    outputs: tuple[int, ...]
    """Positions among a recording's nodes: the roots, then the intermediates to keep."""
    dying: tuple[int, ...]
    """The inputs whose nodes nothing can reach afterwards."""

    @staticmethod
    def of(recording: Recording, held: set[Node]) -> Plan:
        nodes, roots = recording.nodes, recording.capture.outputs
        kept = retention.worth_keeping(nodes, set(roots), held)
        reachable = retention.still_reachable(nodes, kept.union(roots), held)
        positions = {node: position for position, node in enumerate(nodes)}
        return Plan(
            (*(positions[root] for root in roots), *sorted(positions[node] for node in kept)),
            tuple(positions[node] for node in recording.capture.inputs if node not in reachable),
        )

    def donated(self, nodes: Sequence[Node]) -> frozenset[int]:
        return frozenset([each for each in self.dying if holders.owns_buffer(nodes[each])])

    def graph(self, recording: Recording) -> Graph:
        outputs = [recording.nodes[position] for position in self.outputs]
        return Capture(recording.capture.nodes, outputs).graph()
