"""Who holds a node or a buffer, learnt from reference counts. No other module reads them.

Any reference that is not accounted for here counts as a holder. So a debugger or a stray variable
can cost a copy, but never an answer.
"""

from __future__ import annotations

import operator
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

from tarry.core.buffer import Buffer
from tarry.ir.node import Node
from tarry.ir.primitives import DATA


def _counts(objects: Sequence[object]) -> list[int]:
    # No Python frame sees the objects, so neither the version of the bytecode nor a tracer
    # changes what this adds to their counts.
    return list(map(sys.getrefcount, objects))


# The count of an object that only the list being measured refers to.
(_LISTED,) = _counts([object()])


def held(nodes: list[Node], unheld_counts: Iterable[int]) -> tuple[bool, ...]:
    """Whether anything outside a graph refers to each of its nodes.

    `nodes` lists each once, and must be the caller's only reference to them.
    """
    return tuple(map(operator.ne, map(sys.getrefcount, nodes), unheld_counts))


def unheld_counts(nodes: Sequence[Node]) -> list[int]:
    """The count of each node of a graph if only that graph refers to it."""
    edges = Counter(operand for node in nodes for operand in node.operands)
    return [_LISTED + edges[node] for node in nodes]


def owns_buffer(node: Node) -> bool:
    """Whether `node` is data whose memory is ours, is sound, and has no other holder."""
    if node.primitive is not DATA:
        return False
    buffers: list[Buffer] = [node.payload]
    return _counts(buffers) == [_LISTED + 1] and buffers[0].is_owned and buffers[0].error is None


def is_sole_holder(node: Node) -> bool:
    """Whether `node` is data that may be overwritten once its one holder lets go of it.

    Pass it straight from that holder, as in `is_sole_holder(storage.node)`: a variable that
    names it is a second holder.
    """
    # One reference is the holder's, and one is this function's argument.
    return _counts([node]) == [_LISTED + 2] and owns_buffer(node)


class Holder(Protocol):
    node: Node


_node_of = operator.attrgetter("node")
_payload_of = operator.attrgetter("payload")


def sole_holders(holders: Sequence[Holder]) -> list[bool]:
    """`is_sole_holder(holder.node)` for each of `holders`, at a fraction of the cost."""
    nodes: list[Node] = list(map(_node_of, holders))
    node_counts = _counts(nodes)
    buffers: list[Buffer] = list(map(_payload_of, nodes))
    buffer_counts, alone = _counts(buffers), _LISTED + 1
    if node_counts == buffer_counts == [alone] * len(nodes):
        return [
            node.primitive is DATA and node.payload.is_owned and node.payload.error is None
            for node in nodes
        ]
    return [
        node_count == buffer_count == alone
        and node.primitive is DATA
        and buffer.is_owned
        and buffer.error is None
        for node, buffer, node_count, buffer_count in zip(
            nodes, buffers, node_counts, buffer_counts
        )
    ]
