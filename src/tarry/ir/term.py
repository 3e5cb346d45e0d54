"""Nodes with operators, so that a formula reads as one."""

from __future__ import annotations

import math

from tarry.core import dtypes
from tarry.core.dtypes import DType, float64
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

    def like(self, value: Term | float) -> Term:
        return Term(self._node_of(value))

    def apply(self, primitive: Primitive, *others: Term | float) -> Term:
        return Term(build.elementwise(primitive, self.node, *map(self._node_of, others)))

    def choose(self, chosen: Term | float, otherwise: Term | float) -> Term:
        """`chosen` where this condition holds. At least one of the two choices is a term."""
        typed = chosen if isinstance(chosen, Term) else otherwise
        assert isinstance(typed, Term)
        return self.apply(primitives.SELECT, typed.like(chosen), typed.like(otherwise))

    def bits(self) -> Term:
        """A float's bits, as a signed integer."""
        return Term(build.bitcast(self.node, dtypes.integer(self.dtype.bits, signed=True)))

    def from_bits(self, dtype: DType) -> Term:
        return Term(build.bitcast(self.node, dtype))

    def astype(self, dtype: DType) -> Term:
        return Term(build.convert(self.node, dtype))

    @staticmethod
    def complex(real: Term, imag: Term) -> Term:
        return Term(build.complex_(real.node, imag.node))

    @property
    def real(self) -> Term:
        return Term(build.real(self.node)) if self.dtype.is_complex else self

    @property
    def imag(self) -> Term:
        return Term(build.imag(self.node)) if self.dtype.is_complex else self.like(0)

    def conjugate(self) -> Term:
        return Term.complex(self.real, -self.imag) if self.dtype.is_complex else self

    def equals(self, other: Term | float) -> Term:
        return self.apply(primitives.EQUAL, other)

    def is_nan(self) -> Term:
        return self.apply(primitives.NOT_EQUAL, self)

    def is_infinite(self) -> Term:
        if self.dtype.is_complex:
            return self.real.is_infinite() | self.imag.is_infinite()
        if math.isinf(self.dtype.highest):
            return abs(self).equals(math.inf)
        # Never true, but written in terms of the value so that an error in computing it is kept.
        return self < self

    def is_finite(self) -> Term:
        if self.dtype.is_complex:
            return self.real.is_finite() & self.imag.is_finite()
        return abs(self) < math.inf if math.isinf(self.dtype.highest) else self.equals(self)

    def with_sign_of(self, other: Term) -> Term:
        bits = self.bits()
        signed = (bits & bits.dtype.highest) | (other.bits() & bits.dtype.lowest)
        return signed.from_bits(self.dtype)

    def sqrt(self) -> Term:
        return self.apply(primitives.SQRT)

    def __add__(self, other: Term | float) -> Term:
        return self.apply(primitives.ADD, other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply(primitives.SUBTRACT, other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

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

    def __xor__(self, other: Term | float) -> Term:
        return self.apply(primitives.XOR, other)

    def __lshift__(self, other: Term | float) -> Term:
        return self.apply(primitives.SHIFT_LEFT, other)

    def __rshift__(self, other: Term | float) -> Term:
        return self.apply(primitives.SHIFT_RIGHT, other)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply(primitives.LESS, other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __neg__(self) -> Term:
        return self.apply(primitives.NEGATE)

    def __invert__(self) -> Term:
        return self.apply(primitives.NOT)

    def __abs__(self) -> Term:
        return hypot(self.real, self.imag) if self.dtype.is_complex else self.apply(primitives.ABS)


def safe_scale(x: Term, y: Term) -> Term:
    """An even power of two that brings the square of the larger well within a float's range."""
    far, edge = (2.0**600, 2.0**500) if x.dtype is float64 else (2.0**90, 2.0**50)
    larger = abs(x).apply(primitives.MAXIMUM, abs(y))
    return (larger > edge).choose(1 / far, (larger < 1 / edge).choose(x.like(far), 1))


def length(x: Term, y: Term) -> Term:
    """`hypot` of operands that have been scaled. An infinity outweighs a NaN."""
    return (x.is_infinite() | y.is_infinite()).choose(math.inf, (x * x + y * y).sqrt())


def hypot(x: Term, y: Term) -> Term:
    scale = safe_scale(x, y)
    return length(x * scale, y * scale) / scale
