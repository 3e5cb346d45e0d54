"""Element-wise primitives in `jax.lax`, with Tarry's meaning wherever XLA's differs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from tarry.core.dtypes import DType, bool_, float32, int4, int8
from tarry.ir import build, primitives
from tarry.ir.graph import Graph
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.term import Term
from tarry.passes import complex_maths

Array: TypeAlias = Any
"""A value that jax is tracing."""


def held_as(dtype: DType) -> np.dtype[Any]:
    """An int4 takes a byte on a device: few of XLA's operations and collectives have its own."""
    return (int8 if dtype.is_packed else dtype).numpy


def of_literal(literal: Literal) -> Array:
    element = np.frombuffer(literal.encoded, literal.dtype.numpy).reshape(())
    return element.astype(held_as(literal.dtype))


def widened(x: Array, dtype: DType) -> Array:
    return lax.convert_element_type(x, np.float32) if dtype.is_narrow_float else x


def narrowed(x: Array, dtype: DType) -> Array:
    """The result of arithmetic on `widened` values, rounded or wrapped to their dtype."""
    return x << 4 >> 4 if dtype.is_packed else lax.convert_element_type(x, dtype.numpy)


class Elements:
    """Computes element-wise nodes.

    XLA rewrites `x / y` as `x * (1 / y)`, `log(exp(x))` as `x`, and more of that kind. A barrier
    around a value stops that. On the CPU it is gone before fusion and costs nothing. Elsewhere it
    would end a kernel, so there is none.
    """

    def __init__(self, has_free_barriers: bool) -> None:
        self._hide: Callable[[Array], Array] = (
            lax.optimization_barrier if has_free_barriers else lambda x: x
        )

    def apply(self, node: Node, operands: Sequence[Array]) -> Array:
        primitive, dtype = node.primitive, node.operands[-1].dtype
        if primitive is primitives.SELECT:
            return lax.select(*operands)
        if primitive is primitives.BITCAST:
            return lax.bitcast_convert_type(operands[0], held_as(node.dtype))
        if primitive is primitives.CONVERT:
            return convert(operands[0], dtype, node.dtype)
        if dtype.is_complex and primitive not in _ALSO_COMPLEX:
            graph = _complex_formula(primitive, dtype)
            return self.run(graph, operands)[0]
        operands = [widened(each, dtype) for each in operands]
        if dtype.is_float and primitive in _REASSOCIATED:
            operands = [
                self._hide(value) if operand.primitive is primitives.CONSTANT else value
                for operand, value in zip(node.operands, operands)
            ]
        if primitive is primitives.DIVIDE:
            operands[1] = self._hide(operands[1])
        rule = None if dtype.is_inexact else _ON_INTEGERS.get(primitive)
        result = (rule or _RULES[primitive])(*operands)
        if primitive is primitives.MULTIPLY and dtype.is_float and not dtype.is_narrow_float:
            return _rounded(result)
        return narrowed(self._hide(result) if primitive in _CANCELLED else result, node.dtype)

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        """An element-wise graph of 0-d values, on arguments of any one shape."""
        values: dict[Node, Array] = {}
        for node in graph.nodes:
            if node.primitive is primitives.PARAMETER:
                values[node] = arguments[node.payload]
            elif node.primitive is primitives.CONSTANT:
                values[node] = lax.broadcast(of_literal(node.attributes[0]), arguments[0].shape)
            else:
                values[node] = self.apply(node, [values[each] for each in node.operands])
        return [values[output] for output in graph.outputs]


def _rounded(product: Array) -> Array:
    """The same value, which XLA's code generator can no longer fuse into a multiply-add.

    Fused, `x * scale - max(x * scale)` is not 0 at the maximum, and a softmax can overflow.
    """
    return lax.select(product == product, product, lax.full_like(product, math.nan))


@functools.cache
def _complex_formula(primitive: Primitive, dtype: DType) -> Graph:
    """The formula that the CPU uses, which has the standard's branch cuts and special values."""
    operands = [Term(build.parameter(k, (), dtype)) for k in range(primitive.arity or 0)]
    pairs = [
        complex_maths.Pair(Term(build.real(z.node)), Term(build.imag(z.node))) for z in operands
    ]
    real, imag = complex_maths.RULES[primitive](*pairs)
    return Graph.of([build.complex_(real.node, imag.node)])


def convert(x: Array, source: DType, target: DType) -> Array:
    """Rounded once. A float that an integer cannot hold saturates, and NaN gives 0."""
    x = widened(x, source)
    if target is bool_:
        return lax.ne(x, lax.full_like(x, 0))
    if source.is_complex and not target.is_complex:
        x = lax.real(x)
    if target.is_integer and source.is_inexact:
        return _saturated(x, target)
    if target.is_narrow_float and source.real.bits >= 32 and source.real is not float32:
        x = _to_float32_by_odd(_to_float64_by_odd(x))
    elif target.is_narrow_float:
        x = lax.convert_element_type(x, np.float32)
    return narrowed(lax.convert_element_type(x, np.int8) if target is int4 else x, target)


def _saturated(x: Array, dtype: DType) -> Array:
    # Zero and powers of two are exact as floats, which the highest value need not be.
    low, high = x <= float(dtype.lowest), x >= float(dtype.highest + 1)
    held = held_as(dtype)
    inside = lax.convert_element_type(jnp.where(low | high | (x != x), 0, x), held)
    return jnp.where(
        low, held.type(dtype.lowest), jnp.where(high, held.type(dtype.highest), inside)
    )


# Rounding to odd truncates, and sets the last bit if anything was lost. A later rounding to at
# least two bits fewer then gives what a single rounding would have.
def _to_float64_by_odd(x: Array) -> Array:
    if x.dtype.kind == "f" or x.dtype.itemsize < 8:
        return x.astype(np.float64)
    magnitude = jnp.abs(x).astype(np.uint64)
    shortened = (magnitude >> 11 | (magnitude & 0x7FF != 0).astype(np.uint64)) << 11
    result = jnp.where(magnitude < 1 << 53, magnitude, shortened).astype(np.float64)
    return jnp.where(x < 0, -result, result)


def _to_float32_by_odd(x: Array) -> Array:
    nearest = x.astype(np.float32)
    back = nearest.astype(np.float64)
    bits = lax.bitcast_convert_type(nearest, np.uint32)
    truncated = bits - (jnp.abs(back) > jnp.abs(x)).astype(np.uint32)
    return lax.bitcast_convert_type(truncated | (back != x).astype(np.uint32), np.float32)


def _divide_integers(x: Array, y: Array) -> tuple[Array, Array]:
    """Python's quotient and remainder, which are both 0 for a divisor of 0."""
    is_signed = x.dtype.kind == "i"
    # The least integer over -1 overflows, to a value that XLA leaves open.
    is_special = (y == 0) | (y == -1) if is_signed else y == 0
    divisor = jnp.where(is_special, 1, y)
    quotient, remainder = lax.div(x, divisor), lax.rem(x, divisor)
    if is_signed:
        is_short = (remainder != 0) & ((remainder < 0) != (divisor < 0))
        quotient = quotient - is_short.astype(x.dtype)
        remainder = jnp.where(is_short, remainder + divisor, remainder)
    return jnp.where(is_special, x * y, quotient), remainder


def _remainder(x: Array, y: Array) -> Array:
    rest = lax.rem(x, y)
    return jnp.where(
        rest == 0, jnp.copysign(rest, y), jnp.where(_is_short(rest, y), rest + y, rest)
    )


def _is_short(rest: Array, y: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (y < 0))


def _floor_divide(x: Array, y: Array) -> Array:
    rest, ratio = lax.rem(x, y), x / y
    # This is a whole number but for rounding, which the floor of the ratio is not near one.
    nearly = (x - rest) / y - _is_short(rest, y).astype(x.dtype)
    floor = lax.floor(nearly)
    whole = jnp.where(nearly - floor > 0.5, floor + 1, floor)
    whole = jnp.where(nearly == 0, jnp.copysign(nearly, ratio), whole)
    return jnp.where((y == 0) | jnp.isinf(x) | jnp.isinf(y), ratio, whole)


def _integer_power(base: Array, exponent: Array) -> Array:
    def square(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, factor, rest = state
        return jnp.where(rest & 1 != 0, power * factor, power), factor * factor, rest >> 1

    # The reciprocal of an integer truncates to zero, except that 1 and -1 are their own.
    is_negative = exponent < 0
    start = (jnp.ones_like(base), base, jnp.where(is_negative, exponent & 1, exponent))
    power, _, _ = lax.fori_loop(0, 8 * base.dtype.itemsize, square, start)
    return jnp.where(is_negative & (jnp.abs(base) != 1), 0, power)


def _power(x: Array, y: Array) -> Array:
    """A few powers are defined by simpler formulas, which the frontend may write in their place."""
    root = jnp.where((x == -math.inf) | (x == 0), jnp.abs(x), lax.sqrt(x))
    result = lax.pow(x, y)
    for exponent, simple in ((-1, 1 / x), (0.5, root), (2, x * x), (3, x * x * x)):
        result = jnp.where(y == exponent, simple, result)
    return result


def _logarithm(base: int) -> Callable[[Array], Array]:
    """Exact at the powers of its base, which a quotient of two logarithms is not."""

    def logarithm(x: Array) -> Array:
        near = lax.log(x) * (1 / math.log(base))
        whole = lax.round(near)
        return jnp.where(lax.pow(jnp.full_like(x, base), whole) == x, whole, near)

    return logarithm


def _maximum(a: Array, b: Array) -> Array:
    # Of 0.0 and -0.0 it is the second, as on every other back end.
    return lax.select((a > b) | (a != a), a, b)


def _minimum(a: Array, b: Array) -> Array:
    return lax.select((a < b) | (a != a), a, b)


def _shift_right(x: Array, count: Array) -> Array:
    shift = lax.shift_right_arithmetic if x.dtype.kind == "i" else lax.shift_right_logical
    return shift(x, count)


_ALSO_COMPLEX = {
    primitives.NEGATE,
    primitives.ADD,
    primitives.SUBTRACT,
    primitives.EQUAL,
    primitives.NOT_EQUAL,
    primitives.REAL,
    primitives.IMAG,
}
# XLA would fold the constants of these together, and drop an added zero.
_REASSOCIATED = {primitives.ADD, primitives.SUBTRACT, primitives.MULTIPLY}
# XLA would cancel these against what is next done to them.
_CANCELLED = {primitives.DIVIDE, primitives.EXP, primitives.POWER, primitives.SQRT}

_ON_INTEGERS: dict[Primitive, Callable[..., Array]] = {
    primitives.FLOOR_DIVIDE: lambda x, y: _divide_integers(x, y)[0],
    primitives.REMAINDER: lambda x, y: _divide_integers(x, y)[1],
    primitives.POWER: _integer_power,
    primitives.MAXIMUM: lax.max,
    primitives.MINIMUM: lax.min,
}

_RULES: dict[Primitive, Callable[..., Array]] = {
    primitives.NEGATE: lax.neg,
    primitives.ABS: jnp.abs,
    primitives.ADD: lax.add,
    primitives.SUBTRACT: lax.sub,
    primitives.MULTIPLY: lax.mul,
    primitives.DIVIDE: lax.div,
    primitives.FLOOR_DIVIDE: _floor_divide,
    primitives.REMAINDER: _remainder,
    primitives.POWER: _power,
    primitives.MAXIMUM: _maximum,
    primitives.MINIMUM: _minimum,
    primitives.NOT: lax.bitwise_not,
    primitives.AND: lax.bitwise_and,
    primitives.OR: lax.bitwise_or,
    primitives.XOR: lax.bitwise_xor,
    # XLA takes a count as unsigned, and a wide shift gives 0 or the sign, as Tarry's does.
    primitives.SHIFT_LEFT: lax.shift_left,
    primitives.SHIFT_RIGHT: _shift_right,
    primitives.EQUAL: lax.eq,
    primitives.NOT_EQUAL: lax.ne,
    primitives.LESS: lax.lt,
    primitives.LESS_EQUAL: lax.le,
    primitives.FLOOR: lax.floor,
    primitives.CEIL: lax.ceil,
    primitives.TRUNC: lambda x: lax.select(x < 0, lax.ceil(x), lax.floor(x)),
    primitives.ROUND: lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    primitives.SQRT: lax.sqrt,
    primitives.EXP: lax.exp,
    primitives.EXPM1: lax.expm1,
    primitives.LOG: lax.log,
    primitives.LOG1P: lax.log1p,
    primitives.LOG2: _logarithm(2),
    primitives.LOG10: _logarithm(10),
    primitives.SIN: lax.sin,
    primitives.COS: lax.cos,
    primitives.TAN: lax.tan,
    primitives.ASIN: lax.asin,
    primitives.ACOS: lax.acos,
    primitives.ATAN: lax.atan,
    primitives.ATAN2: lax.atan2,
    primitives.SINH: lax.sinh,
    primitives.COSH: lax.cosh,
    primitives.TANH: lax.tanh,
    primitives.ASINH: lax.asinh,
    primitives.ACOSH: lax.acosh,
    primitives.ATANH: lax.atanh,
    primitives.ERF: lax.erf,
    primitives.REAL: lax.real,
    primitives.IMAG: lax.imag,
    primitives.COMPLEX: lax.complex,
}
