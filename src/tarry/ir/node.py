"""The node: one application of a primitive."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape
from tarry.ir.primitives import DATA, Primitive

if TYPE_CHECKING:
    from tarry.core.source import Source

_serials = itertools.count()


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
        self.operands = (*operands,)
        self.attributes = attributes
        self.shape = shape
        self.dtype = dtype
        self.payload = payload
        self.source: Source | None = None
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

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        node = Node(self.primitive, operands, self.attributes, self.shape, self.dtype, self.payload)
        node.source = self.source
        return node

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype}{list(self.shape)}>"
