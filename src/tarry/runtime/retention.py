"""What outlives an evaluation: which intermediates are kept, and which inputs die with it."""

from __future__ import annotations

from collections.abc import Sequence, Set

from tarry.core import sizes
from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Family

# Vector instructions an element, above which storing a value beats computing it again.
COSTLY = 8
# A broadcast product, such as all pairwise differences, exists to be reduced. It is not stored if
# it is this large, and this many times the size of anything that feeds it.
PRODUCT_ELEMENTS = 1 << 18
PRODUCT_GROWTH = 16
# A longer chain is an accumulator, whose history would grow for ever if it were never stored.
PRODUCT_STEPS = 16
# Movement is free in a kernel but not in a graph, so an endless chain of it must end somewhere.
LEAST_COST = 0.5

_EXPANSIONS = (primitives.BROADCAST, primitives.SLIDE)
_REARRANGEMENTS = (primitives.RESHAPE, primitives.TRANSPOSE, *_EXPANSIONS)
_VIEWS = (primitives.SLICE, *_REARRANGEMENTS)


def worth_keeping(nodes: Sequence[Node], roots: Set[Node], held: Set[Node]) -> set[Node]:
    """The intermediates to store along with `roots`. Operands precede their users in `nodes`."""
    if not any(node.operands for node in held - roots):
        return set()
    never_stored = _broadcast_products(nodes)
    never_stored.update(node for node in nodes if node.primitive in _EXPANSIONS)
    # Whoever holds one of those, or a rearrangement, holds in effect what it is made from.
    wanted = set(held)
    for node in reversed(nodes):
        is_transparent = node in never_stored or node.primitive in _REARRANGEMENTS
        if is_transparent and node in wanted and node not in roots:
            wanted.update(node.operands)

    kept: set[Node] = set()
    # For each node that is not stored: the cost of computing it again, and the bytes of the
    # largest input that would otherwise be freed.
    costs: dict[Node, float] = {}
    pinned: dict[Node, int] = {}
    for node in nodes:
        if node.primitive.family is Family.INPUT and node not in held:
            pinned[node] = _bytes(node)
        if not node.operands or node in roots:
            continue
        cost = _cost(node) + sum(costs.get(operand, 0) for operand in set(node.operands))
        pins = max(pinned.get(operand, -1) for operand in node.operands)
        frees_memory = pins >= _bytes(node) and node.primitive not in _VIEWS
        if node in wanted and node not in never_stored and (cost > COSTLY or frees_memory):
            kept.add(node)
        else:
            costs[node], pinned[node] = min(cost, COSTLY + 1), pins
    return kept


def still_reachable(nodes: Sequence[Node], outputs: Set[Node], held: Set[Node]) -> set[Node]:
    """The nodes that someone can still reach once `outputs` have let go of their history."""
    reachable = set(held)
    for node in reversed(nodes):
        if node in reachable and node not in outputs:
            reachable.update(node.operands)
    return reachable


def _elements(node: Node) -> int:
    return sizes.hint(sizes.product(node.shape))


def _bytes(node: Node) -> int:
    return int(node.dtype.nbytes(_elements(node)))


def _cost(node: Node) -> float:
    if node.primitive.family in (Family.REDUCTION, Family.ASSEMBLY, Family.SWEEP, Family.HOST):
        return COSTLY + 1
    if node.primitive.family is Family.PLACEMENT:
        return COSTLY + 1  # Where a value is can be seen, and moving it again is dear.
    return max(node.primitive.cost, LEAST_COST)


def _broadcast_products(nodes: Sequence[Node]) -> set[Node]:
    products: set[Node] = set()
    # The elements of the largest stored value that feeds each node. Generators have none.
    feeds: dict[Node, int] = {}
    steps: dict[Node, int] = {}
    for node in nodes:
        family = node.primitive.family
        if family is Family.ELEMENTWISE or node.primitive in _REARRANGEMENTS:
            feed = feeds[node] = max(feeds[operand] for operand in node.operands)
            if feed and _elements(node) >= max(PRODUCT_ELEMENTS, PRODUCT_GROWTH * feed):
                steps[node] = 1 + max(steps.get(operand, 0) for operand in node.operands)
                if steps[node] <= PRODUCT_STEPS:
                    products.add(node)
        else:
            feeds[node] = 0 if family is Family.GENERATOR else _elements(node)
    return products
