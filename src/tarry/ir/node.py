"""The node: one application of a primitive."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape
from tarry.ir.primitives import DATA, Primitive

if TYPE_CHECKING:
    from tarry.core.source import Source

serials = itertools.count()


@functools.lru_cache(1 << 13)
def _label(*parts: Hashable) -> Hashable:
    # Unlike a tuple, a frozenset remembers its hash. The cache makes equal ones identical too.
    return frozenset([parts])


class Node:
    """A value. It never changes, though once computed it forgets how it was defined.

    `attributes` are hashable and are part of a graph's key. `payload` is not: it is the Buffer
    of a `data` node, the number of a `scalar` node, or the position of either among a graph's
    inputs. `frontend/recipes.py` fills the slots without `__init__`, and must agree with it.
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
        self.serial = next(serials)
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

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        node = Node(self.primitive, operands, self.attributes, self.shape, self.dtype, self.payload)
        node.source = self.source
        return node

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype}{list(self.shape)}>"
