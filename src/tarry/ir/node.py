"""The node: one application of a primitive."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape
from tarry.ir.primitives import DATA, Primitive

if TYPE_CHECKING:
    from tarry.core.source import Source

Step: TypeAlias = tuple[
    Hashable, Primitive, tuple[int, ...], tuple[Any, ...], Shape, DType, Any, bool
]
"""How to make a node again. It is a plain tuple because those unpack fastest."""

_serials = itertools.count()
_new = object.__new__


@functools.lru_cache(1 << 13)
def _label(*parts: Hashable) -> Hashable:
    # Unlike a tuple, a frozenset remembers its hash. The cache makes equal ones identical too.
    return frozenset([parts])


class Node:
    """A value. It never changes, though once computed it forgets how it was defined.

    `attributes` are hashable and are part of a graph's key. `payload` is not: it is the Buffer
    of a `data` node, the number of a `scalar` node, or the position of either among a graph's
    inputs.
    """

    __slots__ = (
        "attributes",
        "depth",
        "dtype",
        "label",
        "operands",
        "payload",
        "primitive",
        "serial",
        "shape",
        "source",
    )

    def __init__(
        self,
        primitive: Primitive,
        operands: tuple[Node, ...],
        attributes: tuple[Any, ...],
        shape: Shape,
        dtype: DType,
        payload: Any = None,
    ) -> None:
        self.primitive = primitive
        # A tuple of its own, because evaluation counts references to learn who holds a node.
        self.operands = (*operands,) if operands else ()
        self.attributes = attributes
        self.shape = shape
        self.dtype = dtype
        self.payload = payload
        self.source: Source | None = None
        self.label: Hashable = None
        # Operands are made before their users, so sorting by serial gives the program's order.
        self.serial = next(_serials)
        depth = 0
        for operand in operands:
            if operand.depth >= depth:
                depth = operand.depth + 1
        self.depth: int = depth

    def settle(self, buffer: Buffer) -> None:
        """Become a `data` node that holds the computed value, and let go of the history."""
        self.payload = buffer
        self.primitive = DATA
        self.operands = self.attributes = ()
        self.depth = 0
        self.label = None

    def labelled(self) -> Hashable:
        """All that a graph's key says of this node alone. It is kept in `label`."""
        self.label = _label(
            self.primitive, len(self.operands), self.attributes, self.shape, self.dtype
        )
        return self.label

    def as_step(self, places: Mapping[Node, int]) -> Step:
        """This node for `rebuild`, given where its operands will be."""
        return (
            self.labelled(),
            self.primitive,
            tuple([places[operand] for operand in self.operands]),
            self.attributes,
            self.shape,
            self.dtype,
            self.payload,
            self.source is not None,
        )

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        node = Node(self.primitive, operands, self.attributes, self.shape, self.dtype, self.payload)
        node.source = self.source
        return node

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype}{list(self.shape)}>"


def rebuild(steps: Iterable[Step], nodes: list[Node], source: Source | None) -> list[Node]:
    """`nodes`, extended by one for each step. It does what `Node` does, in half the time."""
    for label, primitive, places, attributes, shape, dtype, payload, is_located in steps:
        node = _new(Node)
        node.label = label
        node.primitive = primitive
        node.attributes = attributes
        node.shape = shape
        node.dtype = dtype
        node.payload = payload
        node.source = source if is_located else None
        node.serial = next(_serials)
        if not places:
            node.operands, node.depth = (), 0
        elif len(places) == 1:
            first = nodes[places[0]]
            node.operands, node.depth = (first,), first.depth + 1
        elif len(places) == 2:
            node.operands = first, second = nodes[places[0]], nodes[places[1]]
            node.depth = (first.depth if first.depth > second.depth else second.depth) + 1
        else:
            node.operands = tuple([nodes[place] for place in places])
            node.depth = max([operand.depth for operand in node.operands]) + 1
        nodes.append(node)
    return nodes
