"""What each element-wise primitive means. Callers silence NumPy's floating-point warnings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tarry.core.dtypes import DType, bool_, float16, float32, int8
from tarry.ir import primitives
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive

Array: TypeAlias = NDArray[Any]


def of_literal(literal: Literal) -> Array:
    return np.frombuffer(literal.encoded, literal.dtype.numpy).reshape(())


def apply(node: Node, operands: Sequence[Array]) -> Array:
    """The element-wise `node` on these values of its operands."""
    primitive, dtype = node.primitive, node.operands[-1].dtype
    if primitive is primitives.SELECT:
        condition, chosen, otherwise = operands
        return np.where(condition, chosen, otherwise)
    if primitive is primitives.BITCAST:
        return operands[0].view(node.dtype.numpy)
    if dtype.is_narrow_float:
        operands, dtype = [operand.astype(np.float32) for operand in operands], float32
    if dtype.is_packed:
        operands, dtype = [operand.astype(np.int8) for operand in operands], int8
    if primitive is primitives.CONVERT:
        return convert(operands[0], node.dtype)
    if primitive is primitives.POWER:
        result = _integer_power(*operands) if dtype.is_integer else _power(*operands)
    elif primitive in _APPROXIMATED:
        result = _approximate(_APPROXIMATED[primitive], *operands)
    else:
        result = np.asarray(_EXACT[primitive](*operands))
    return result.astype(node.dtype.numpy, copy=False)


def _approximate(function: Callable[..., Any], *operands: Array) -> Array:
    """In double precision, so that a single-precision result is as near as can be to the truth."""
    dtype = operands[0].dtype
    wide = np.promote_types(dtype, np.float64)
    return np.asarray(function(*(operand.astype(wide) for operand in operands)), dtype)


def convert(x: Array, dtype: DType) -> Array:
    """`x`, of one of NumPy's own dtypes, as `dtype`: rounded once, saturated if it is a float."""
    if dtype is bool_:
        return np.asarray(x != 0)
    if x.dtype.kind == "c" and not dtype.is_complex:
        x = x.real
    if dtype.is_integer and x.dtype.kind == "f":
        return _saturate(x.astype(np.float64), dtype)
    if dtype.is_narrow_float and dtype is not float16 and x.dtype != np.float32:
        # ml_dtypes goes by way of float32, and so rounds twice.
        x = _to_float32_by_odd(_to_float64_by_odd(x))
    return x.astype(dtype.numpy)


def _saturate(x: Array, dtype: DType) -> Array:
    # Zero and powers of two are exact as floats, which the highest value need not be.
    low, high = x <= float(dtype.lowest), x >= float(dtype.highest + 1)
    result = np.where(low | high | np.isnan(x), 0, x).astype(dtype.numpy)
    result[low], result[high] = dtype.lowest, dtype.highest
    return result


# Rounding to odd truncates, and sets the last bit if anything was lost. A later rounding to
# at least two bits fewer then gives what a single rounding would have.
def _to_float64_by_odd(x: Array) -> Array:
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 8:
        return x.astype(np.float64)
    magnitude = np.abs(x).astype(np.uint64)
    shortened = (magnitude >> 11 | (magnitude & 0x7FF != 0)) << 11
    result = np.where(magnitude < 1 << 53, magnitude, shortened).astype(np.float64)
    return np.where(x < 0, -result, result)


def _to_float32_by_odd(x: Array) -> Array:
    nearest = x.astype(np.float32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(truncated | (nearest != x)).view(np.float32)


def _integer_power(*operands: Array) -> Array:
    base, exponent = operands
    # The reciprocal of an integer truncates to zero, except that 1 and -1 are their own.
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _power(*operands: Array) -> Array:
    """A few powers are defined by simpler formulas, which the frontend may write in their place."""
    x, y = operands
    # `np.power` turns a repeated exponent of 0.5 into a square root, which differs at -inf.
    general = _approximate(np.float_power, x, y)
    if x.dtype.kind == "c":
        return np.where(y == 2, x * x, general)
    simple = {-1: 1 / x, 0.5: np.where(x == -np.inf, -x, np.sqrt(x) + 0), 2: x * x, 3: x * x * x}
    return np.select([y == exponent for exponent in simple], list(simple.values()), general)


def _floor_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return np.asarray(x // y)
    # The standard takes the limit at an infinity, where NumPy follows Python.
    return np.where(np.isinf(x) | np.isinf(y), x / y, x // y)


def _complex(real: Array, imag: Array) -> Array:
    # `real + 1j * imag` would turn an infinite part into NaN.
    return np.stack([real, imag], axis=-1).view(np.promote_types(real.dtype, np.complex64))[..., 0]


def _expm1(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.expm1(x))
    # NumPy's complex formula has no care for overflow, infinities or the sign of zero.
    whole = np.exp(x)
    return _complex(np.where(abs(x.real) < 1, np.expm1(x).real + 0, whole.real - 1), whole.imag)


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.log1p(x))
    # NumPy adds 1 to a complex number first, and so loses a small one.
    whole, near = np.log1p(x), np.log1p(x.real * (x.real + 2) + x.imag**2) / 2
    return _complex(np.where(abs(x) < 0.5, near, whole.real), whole.imag)


def _maximum(a: Array, b: Array) -> Array:
    # NumPy leaves the choice between 0.0 and -0.0 to the processor. Here it is the second.
    return np.where((a > b) | (a != a), a, b)


def _minimum(a: Array, b: Array) -> Array:
    return np.where((a < b) | (a != a), a, b)


def _is_wide(count: Array) -> Array:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


def _shift_left(x: Array, count: Array) -> Array:
    return np.where(_is_wide(count), 0, x << count)


def _shift_right(x: Array, count: Array) -> Array:
    return np.where(_is_wide(count), -np.asarray(x < 0, x.dtype), x >> count)


_EXACT: dict[Primitive, Callable[..., Any]] = {
    primitives.NEGATE: np.negative,
    primitives.ABS: np.abs,
    primitives.REAL: np.real,
    primitives.IMAG: np.imag,
    primitives.COMPLEX: _complex,
    primitives.ADD: np.add,
    primitives.SUBTRACT: np.subtract,
    primitives.MULTIPLY: np.multiply,
    primitives.DIVIDE: np.divide,
    # These two follow Python's signs. On integers, both give 0 for a divisor of 0.
    primitives.FLOOR_DIVIDE: _floor_divide,
    primitives.REMAINDER: np.remainder,
    primitives.MAXIMUM: _maximum,
    primitives.MINIMUM: _minimum,
    primitives.NOT: np.invert,
    primitives.AND: np.bitwise_and,
    primitives.OR: np.bitwise_or,
    primitives.XOR: np.bitwise_xor,
    primitives.SHIFT_LEFT: _shift_left,
    primitives.SHIFT_RIGHT: _shift_right,
    primitives.EQUAL: np.equal,
    primitives.NOT_EQUAL: np.not_equal,
    primitives.LESS: np.less,
    primitives.LESS_EQUAL: np.less_equal,
    primitives.FLOOR: np.floor,
    primitives.CEIL: np.ceil,
    primitives.TRUNC: np.trunc,
    primitives.ROUND: np.rint,
    primitives.SQRT: np.sqrt,
}

_APPROXIMATED: dict[Primitive, Callable[..., Any]] = {
    primitives.EXP: np.exp,
    primitives.EXPM1: _expm1,
    primitives.LOG: np.log,
    primitives.LOG1P: _log1p,
    primitives.LOG2: np.log2,
    primitives.LOG10: np.log10,
    primitives.SIN: np.sin,
    primitives.COS: np.cos,
    primitives.TAN: np.tan,
    primitives.ASIN: np.arcsin,
    primitives.ACOS: np.arccos,
    primitives.ATAN: np.arctan,
    primitives.ATAN2: np.arctan2,
    primitives.SINH: np.sinh,
    primitives.COSH: np.cosh,
    primitives.TANH: np.tanh,
    primitives.ASINH: np.arcsinh,
    primitives.ACOSH: np.arccosh,
    primitives.ATANH: np.arctanh,
    primitives.ERF: np.frompyfunc(math.erf, 1, 1),
}
