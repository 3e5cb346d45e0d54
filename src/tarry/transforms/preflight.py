"""The index checks that a compiled call makes before it overwrites anything.

A training step with one bad label must raise, and leave the weights as they were. But its labels
have passed through a `where` or two by the time that they index, so the host cannot check them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from tarry.core.sizes import Symbol
from tarry.ir.attributes import symbols_in
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import CHECK_INDEX, RESHAPE, Family

_CHEAP = (Family.INPUT, Family.GENERATOR, Family.ELEMENTWISE, Family.MOVEMENT, Family.CHECK)


def preflight(
    graph: Graph, written: Sequence[Node], checked: Collection[Node], measured: Set[Symbol]
) -> Graph | None:
    """The checks, other than those `checked`, whose indices come cheaply from integer inputs.

    A call that only writes parts of its inputs, as in appending to a cache, is spared the time.
    """
    if all(map(_is_partial, written)):
        return None
    cheap: set[Node] = set()
    checks = []
    for node in graph.nodes:
        if (
            node.primitive.family in _CHEAP
            and not node.dtype.is_inexact
            and cheap.issuperset(node.operands)
            and measured.isdisjoint(symbols_in(node))
        ):
            cheap.add(node)
            if node.primitive is CHECK_INDEX and node not in checked:
                checks.append(node)
    return Graph.of(checks) if checks else None


def _is_partial(value: Node) -> bool:
    while value.primitive is RESHAPE:
        (value,) = value.operands
    return value.primitive.family is Family.ASSEMBLY
