"""A model as it has been read. Nothing here refers to the parsed file, which can then be freed."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tarry as ty
from tarry.onnx.values import Known


class Reference(NamedTuple):
    """An attribute in a function's body that stands for one of the call's."""

    name: str


class Port(NamedTuple):
    """What a graph declares of an input or an output."""

    name: str
    kind: str
    """"tensor", "sequence", or another of ONNX's kinds of value."""
    code: int
    """The element type, or 0 if none is given."""
    shape: tuple[int | str | None, ...] | None
    """A number, a name or nothing for each axis. None if the rank is not given."""
    is_optional: bool = False


@dataclass(slots=True)
class Node:
    domain: str
    operator: str
    overload: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int

    @property
    def title(self) -> str:
        return f"{self.domain}.{self.operator}" if self.domain else self.operator

    def __str__(self) -> str:
        if self.name:
            return f"{self.title} node {self.name!r}"
        return f"the {self.title} node that makes {next(filter(None, self.outputs), '')!r}"

    def subgraphs(self) -> Iterator[Graph]:
        return (each for each in self.attributes.values() if isinstance(each, Graph))

    def reads(self) -> set[str]:
        return set(self.inputs).union(*(each.free for each in self.subgraphs())) - {""}


class Graph:
    """The nodes that the outputs need, in an order in which they can run."""

    def __init__(
        self,
        inputs: list[Port],
        outputs: list[Port],
        constants: dict[str, Known],
        nodes: list[Node],
    ) -> None:
        self.inputs, self.outputs, self.constants = inputs, outputs, constants
        given = {port.name for port in inputs} | constants.keys()
        results = {port.name for port in outputs} - {""}
        self.nodes = _in_order(nodes, given, results)
        made = {name for node in self.nodes for name in node.outputs}
        last_readers = {name: k for k, node in enumerate(self.nodes) for name in node.reads()}
        self.free: set[str] = (last_readers.keys() | results) - given - made
        """What it reads of the graphs around it."""
        self.released: list[list[str]] = [[] for _ in self.nodes]
        """For each node, the values that no later one needs."""
        for name in (last_readers.keys() & made) - results:
            self.released[last_readers[name]].append(name)


class Function(NamedTuple):
    body: Graph
    attributes: dict[str, Any]
    """Each with its default, or None."""


Functions = dict[tuple[str, str, str], Function]
"""By domain, name and overload."""


def _in_order(nodes: list[Node], given: set[str], results: set[str]) -> list[Node]:
    """The file's own order is kept where it is valid. Some exporters do not sort their nodes."""
    makers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ty.ModelError(f"{name!r} is defined twice, the second time by {node}")
            makers[name] = place
    waiting: dict[int, set[int]] = {}
    readers: list[list[int]] = [[] for _ in nodes]
    pending = [makers[name] for name in results if name in makers]
    while pending:
        if (place := pending.pop()) not in waiting:
            waiting[place] = {makers[name] for name in nodes[place].reads() if name in makers}
            for maker in waiting[place]:
                readers[maker].append(place)
            pending += waiting[place]
    ready = sorted(place for place, needed in waiting.items() if not needed)
    ordered = []
    while ready:
        place = heapq.heappop(ready)
        ordered.append(nodes[place])
        del waiting[place]
        for reader in readers[place]:
            waiting[reader].remove(place)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if waiting:
        raise ty.ModelError(f"the graph has a cycle, which {nodes[min(waiting)]} depends on")
    return ordered
