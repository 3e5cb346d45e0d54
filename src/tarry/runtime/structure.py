"""A graph's structure, and apart from it the numbers that may differ when it recurs."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from tarry.core.sizes import Size
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive

Attributes: TypeAlias = tuple[Any, ...]
Change: TypeAlias = Callable[[Size], Any]


def _first(attributes: Attributes, change: Change) -> Attributes:
    return change(attributes[0]), *attributes[1:]


def _starts(attributes: Attributes, change: Change) -> Attributes:
    return tuple(map(change, attributes[0])), attributes[1]


def _host_call(attributes: Attributes, change: Change) -> Attributes:
    def setting(keyword: str, value: Any) -> Any:
        if value is None or keyword not in ("n", "s"):
            return value
        return change(value) if keyword == "n" else tuple(map(change, value))

    name, settings, results = attributes
    return (
        name,
        tuple((keyword, setting(keyword, value)) for keyword, value in settings),
        tuple((tuple(map(change, shape)), dtype) for shape, dtype in results),
    )


# How to change each size among the attributes of the primitives that have some.
_RULES: dict[Primitive, Callable[[Attributes, Change], Attributes]] = {
    primitives.SIZE: _first,
    primitives.CHECK_INDEX: _first,
    primitives.HOST_RESULT: _first,
    primitives.SLICE: _starts,
    primitives.UPDATE_SLICE: _starts,
    primitives.HOST_CALL: _host_call,
}


class Structure:
    """Graphs with equal keys differ only in their `numbers`: every extent, then every offset."""

    __slots__ = ("extents", "key", "numbers")

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        extents: list[Any] = []
        offsets: list[Any] = []
        positions: dict[Node, int] = {}
        key: list[Hashable] = []
        for node in nodes:
            primitive, attributes, shape = node.primitive, node.attributes, node.shape
            if primitive in _RULES:
                attributes = _RULES[primitive](attributes, offsets.append)
            elif primitive is primitives.BROADCAST:
                # Only the int 1 can be stretched, so which axes are is part of the structure.
                pairs = zip(reversed(node.operands[0].shape), reversed(shape))
                attributes = tuple([before != after for before, after in pairs])
            extents += shape
            operands = map(positions.__getitem__, node.operands)
            positions[node] = len(key)
            key.append((primitive, attributes, len(shape), node.dtype, *operands))
        self.key: tuple[Hashable, ...] = (*key, *[positions[node] for node in outputs])
        self.numbers: tuple[int, ...] = (*extents, *offsets)
        self.extents = len(extents)


def with_numbers(graph: Graph, numbers: Sequence[Size]) -> Graph:
    """A graph of the same structure with other numbers."""
    extents = iter(numbers)
    offsets = iter(numbers[sum(len(node.shape) for node in graph.nodes) :])
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copy = copies[node] = node.with_operands(tuple(copies[each] for each in node.operands))
        copy.shape = tuple(next(extents) for _ in node.shape)
        if node.primitive in _RULES:
            copy.attributes = _RULES[node.primitive](node.attributes, lambda _: next(offsets))
    return Graph(tuple(copies.values()), tuple(copies[node] for node in graph.outputs))


def work_of(nodes: Sequence[Node], outputs: Sequence[Node]) -> int:
    """The points in the largest loop nest that these nodes, which have no symbols, need."""
    shapes = [node.shape for node in outputs if node.primitive.family is not Family.ASSEMBLY]
    for node in nodes:
        if node.primitive is primitives.DOT:
            shapes.append(node.shape + node.operands[0].shape[-1:])
        elif node.primitive is primitives.CONV:
            weight = node.operands[1].shape
            shapes.append(node.shape + weight[:-3] + weight[-2:-1])
        elif node.primitive is primitives.REDUCE:
            shapes.append(node.operands[0].shape)
        elif node.primitive in (primitives.UPDATE_SLICE, primitives.SCATTER):
            shapes.append(node.operands[1].shape)
        elif node.primitive.family in (Family.ELEMENTWISE, Family.SWEEP, Family.ASSEMBLY):
            shapes.append(node.shape)
    return max(map(_volume, shapes), default=0)


def _volume(shape: Any) -> int:
    volume: int = math.prod(shape)
    return volume
