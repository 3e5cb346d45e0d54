"""Graphs as text, one node to a line."""

from __future__ import annotations

from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node

_ATTRIBUTE_NAMES = {
    primitives.IOTA: ("axis",),
    primitives.TRANSPOSE: ("order",),
    primitives.SLICE: ("starts", "steps"),
    primitives.SLIDE: ("axis",),
    primitives.GATHER: ("axes",),
    primitives.CONCAT: ("axis",),
    primitives.UPDATE_SLICE: ("starts", "steps"),
    primitives.SCATTER: ("axes", "combiner"),
    primitives.SCAN: ("axis", "combiner"),
    primitives.REDUCE: ("axes", "combiner", "result"),
    primitives.CONV: ("strides", "dilations"),
    primitives.CHECK_INDEX: ("extent", "axis"),
    primitives.HOST_CALL: ("function", "settings"),
    primitives.HOST_RESULT: ("start",),
    primitives.SHARD_INDEX: ("mesh", "along"),
    primitives.ALL_REDUCE: ("mesh", "along", "reduction"),
    primitives.ALL_GATHER: ("mesh", "along", "axis"),
    primitives.REDUCE_SCATTER: ("mesh", "along", "axis"),
}


def format_graph(graph: Graph, *, recorded: bool = False) -> str:
    """The graph as text.

    `recorded` says that its nodes are the user's own, not a capture's copies: scalars then hold
    values rather than positions, and each line ends with the place that made its node.
    """
    names = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    lines = [_format_node(node, names, recorded) for node in graph.nodes]
    if recorded:
        width = max(map(len, lines), default=0)
        lines = [
            line if node.source is None else f"{line:{width}}  # {node.source}"
            for line, node in zip(lines, graph.nodes)
        ]
    return "\n".join([*lines, "return " + ", ".join(names[node] for node in graph.outputs)])


def format_type(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"


def _format_node(node: Node, names: dict[Node, str], recorded: bool) -> str:
    arguments = [names[operand] for operand in node.operands]
    if node.primitive is primitives.SCALAR and recorded:
        arguments.append(str(node.payload))
    elif node.primitive in (primitives.SCALAR, primitives.PARAMETER):
        arguments.append(f"position={node.payload}")
    elif node.primitive in _ATTRIBUTE_NAMES:
        labels = _ATTRIBUTE_NAMES[node.primitive]
        arguments += [f"{label}={value}" for label, value in zip(labels, node.attributes)]
    else:
        # A sharding goes on to draw itself.
        arguments += [str(each).partition("\n")[0] for each in node.attributes]
    return f"{names[node]}: {format_type(node)} = {node.primitive}({', '.join(arguments)})"
