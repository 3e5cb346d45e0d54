"""Element-wise operations that take a few primitives, written as the formulas they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tarry.core import dtypes
from tarry.core.dtypes import DType
from tarry.frontend import mapping, record
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive


class Term:
    """A node with operators. Python numbers in a formula are built into the code."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.dtype = node.dtype

    def _node_of(self, operand: Term | float) -> Node:
        if isinstance(operand, Term):
            return operand.node
        return build.constant(operand, self.node.shape, self.dtype)

    def like(self, value: float) -> Term:
        return Term(self._node_of(value))

    def apply(self, primitive: Primitive, *others: Term | float) -> Term:
        return Term(build.elementwise(primitive, self.node, *map(self._node_of, others)))

    def choose(self, chosen: Term, otherwise: Term | float) -> Term:
        """`chosen` where this condition holds."""
        return self.apply(primitives.SELECT, chosen, Term(chosen._node_of(otherwise)))

    def bits(self) -> Term:
        """A float's bits, as a signed integer."""
        return Term(build.bitcast(self.node, dtypes.integer(self.dtype.bits, signed=True)))

    def from_bits(self, dtype: DType) -> Term:
        return Term(build.bitcast(self.node, dtype))

    def astype(self, dtype: DType) -> Term:
        return Term(build.convert(self.node, dtype))

    def equals(self, other: Term | float) -> Term:
        return self.apply(primitives.EQUAL, other)

    def is_nan(self) -> Term:
        return self.apply(primitives.NOT_EQUAL, self)

    def __add__(self, other: Term | float) -> Term:
        return self.apply(primitives.ADD, other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply(primitives.SUBTRACT, other)

    def __mul__(self, other: Term | float) -> Term:
        return self.apply(primitives.MULTIPLY, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply(primitives.DIVIDE, other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __and__(self, other: Term | float) -> Term:
        return self.apply(primitives.AND, other)

    def __or__(self, other: Term | float) -> Term:
        return self.apply(primitives.OR, other)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply(primitives.LESS, other)

    def __gt__(self, other: Term | float) -> Term:
        return Term(self._node_of(other)) < self

    def __neg__(self) -> Term:
        return self.apply(primitives.NEGATE)

    def __abs__(self) -> Term:
        return self.apply(primitives.ABS)


def exact(
    formula: Callable[..., Term], *operands: Any, out: Tensor | None, floating: bool = False
) -> Tensor:
    """A formula that is worked out in the operands' common dtype."""
    dtype = mapping.common_dtype(operands, floating)
    return mapping.mapped(
        "combine",
        lambda *nodes: formula(*map(Term, nodes)).node,
        operands,
        [dtype] * len(operands),
        out,
    )


def rounded_once(formula: Callable[..., Term], *operands: Any, out: Tensor | None) -> Tensor:
    """A formula on floats. Narrow ones are worked out in float32 and rounded at the end."""

    def widely(*terms: Term) -> Term:
        wide = [Term(record.widened(term.node)) for term in terms]
        return formula(*wide).astype(terms[0].dtype)

    return exact(widely, *operands, out=out, floating=True)
