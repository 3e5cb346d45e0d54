"""Checking a graph from a file at the sizes of each call.

Kernels do not check their addresses. A trace's guards keep them in bounds, but a file could say
anything. The verifier is exact where sizes are ints, so it is run on each distinct node that has
symbols, with their values put in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

from tarry.core.sizes import Expression, Symbol
from tarry.ir import build, primitives
from tarry.ir.attributes import map_expressions, symbols_in
from tarry.ir.file_form import INTEGER_BITS, require
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.ir.verify import verify

# With 16 bytes an element, offsets then fit in a signed 64-bit integer.
MAX_ELEMENTS = 1 << 58
# Sets of sizes that have passed, and are not checked again.
REMEMBERED = 4096


class Audit:
    """Raises `MalformedGraphError`: at once if ints alone break a rule, and otherwise at a call."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        distinct = {
            (
                node.primitive,
                node.attributes,
                *((each.shape, each.dtype) for each in (node, *node.operands)),
            ): node
            for node in nodes
            if not _needs_no_check(node)
        }
        self._nodes: list[tuple[Node, set[Symbol]]] = []
        for node in distinct.values():
            if symbols := symbols_in(node).union(*map(symbols_in, map(_stand_in, node.operands))):
                self._nodes.append((node, symbols))
            else:
                _check(node, {})
        self._passes = functools.lru_cache(REMEMBERED)(self._check_all)

    def __call__(self, values: Mapping[Symbol, int]) -> None:
        """Check the nodes whose symbols all have values by now."""
        if self._nodes:
            self._passes(tuple(values.items()))

    def _check_all(self, items: tuple[tuple[Symbol, int], ...]) -> None:
        values = dict(items)
        for node, symbols in self._nodes:
            if symbols <= values.keys():
                _check(node, values)


def _needs_no_check(node: Node) -> bool:
    if node.primitive.family is Family.ELEMENTWISE:
        return all(operand.shape == node.shape for operand in node.operands)
    return node.primitive is primitives.MEASURE


def _stand_in(node: Node) -> Node:
    return build.parameter(0, node.shape, node.dtype)


def _check(node: Node, values: Mapping[Symbol, int]) -> None:
    def value_of(size: Expression) -> int:
        value = size.evaluate(values)
        require(abs(value) <= 1 << INTEGER_BITS, f"{size} is beyond the limit of 2^62")
        return value

    evaluated = functools.partial(map_expressions, change=value_of)
    operands = tuple([build.parameter(0, evaluated(x.shape), x.dtype) for x in node.operands])
    shape, attributes = evaluated(node.shape), evaluated(node.attributes)
    count = math.prod(max(extent, 1) for extent in shape)
    require(count <= MAX_ELEMENTS, f"the shape {shape} is beyond the limit of 2^58 elements")
    concrete = Node(node.primitive, operands, attributes, shape, node.dtype, node.payload)
    verify(Graph((*operands, concrete), ()))
    if node.primitive is primitives.BROADCAST:
        # Code stretches only an axis that is the int 1, not a symbol that happens to be.
        triples = zip(node.operands[0].shape[::-1], operands[0].shape[::-1], shape[::-1])
        require(all(a == 1 or b == c for a, b, c in triples), "a broadcast stretches a symbol")
