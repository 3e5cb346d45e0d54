"""Turns index checks into ordinary outputs, so that no kernel needs a way to fail."""

from __future__ import annotations

from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node


def expose_index_ranges(graph: Graph) -> Graph:
    """A graph without `check_index` nodes, and with two more 0-d outputs for each that it had.

    They are its least and its greatest index, and follow the graph's own outputs in the order of
    the checks. Where there are no indices they are the identities, which pass any check.
    """
    if not any(node.primitive is primitives.CHECK_INDEX for node in graph.nodes):
        return graph
    ranges: list[Node] = []

    def remove_check(node: Node) -> Node:
        if node.primitive is not primitives.CHECK_INDEX:
            return node
        (indices,) = node.operands
        for extreme in (primitives.MINIMUM, primitives.MAXIMUM):
            if all(extent == 1 for extent in indices.shape):
                ranges.append(build.reshape(indices, ()))
            else:
                axes = tuple(range(len(indices.shape)))
                ranges.extend(build.reduce([indices], axes, combiners.folding(extreme, node.dtype)))
            if ranges[-1] is not indices:
                ranges[-1].source = node.source
        return indices

    outputs = graph.rewrite(remove_check).outputs
    return Graph.of([*outputs, *ranges])
