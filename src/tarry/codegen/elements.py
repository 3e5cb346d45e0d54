"""What each element-wise primitive computes."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tarry.codegen import casts, integers
from tarry.codegen.builder import Value
from tarry.codegen.maths import (
    error_function,
    exponential,
    floats,
    inverse_trigonometric,
    logarithm,
    power,
    remainder,
    rounding,
    trigonometric,
)
from tarry.core.dtypes import DType
from tarry.ir import primitives
from tarry.ir.primitives import Primitive

Rule: TypeAlias = Callable[..., Value]


def apply(primitive: Primitive, operands: Sequence[Value], dtype: DType) -> Value:
    """Emit `primitive` of `operands`, whose result is a `dtype`."""
    last = operands[-1]
    if primitive is primitives.CONVERT:
        return casts.convert(last, dtype)
    if primitive is primitives.BITCAST:
        return last.bitcast(dtype)
    if last.dtype.is_narrow_float and primitive in _NARROW_RULES:
        return _NARROW_RULES[primitive](*operands)
    rules = _FLOAT_RULES if last.dtype.is_float else _INTEGER_RULES
    return casts.convert(rules[primitive](*map(casts.widen, operands)), dtype)


def _keeping_nan(extreme: Rule) -> Rule:
    """`Value.max` and `Value.min` already give their second operand if that is NaN."""
    return lambda x, y: x.differs(x).choose(x, extreme(x, y))


def _narrow_extreme(beats: Rule) -> Rule:
    def rule(x: Value, y: Value) -> Value:
        wide = casts.widen(x)
        return (beats(wide, casts.widen(y)) | wide.differs(wide)).choose(x, y)

    return rule


_COMMON_RULES: dict[Primitive, Rule] = {
    primitives.SELECT: Value.choose,
    primitives.NEGATE: operator.neg,
    primitives.ABS: operator.abs,
    primitives.ADD: operator.add,
    primitives.SUBTRACT: operator.sub,
    primitives.MULTIPLY: operator.mul,
    primitives.EQUAL: Value.equals,
    primitives.NOT_EQUAL: Value.differs,
    primitives.LESS: operator.lt,
    primitives.LESS_EQUAL: operator.le,
}

# A bool acts as an unsigned integer of one bit.
_INTEGER_RULES: dict[Primitive, Rule] = _COMMON_RULES | {
    primitives.FLOOR_DIVIDE: integers.floor_divide,
    primitives.REMAINDER: integers.remainder,
    primitives.POWER: integers.power,
    primitives.MAXIMUM: Value.max,
    primitives.MINIMUM: Value.min,
    primitives.NOT: operator.invert,
    primitives.AND: operator.and_,
    primitives.OR: operator.or_,
    primitives.XOR: operator.xor,
    primitives.SHIFT_LEFT: integers.shift_left,
    primitives.SHIFT_RIGHT: integers.shift_right,
}

_FLOAT_RULES: dict[Primitive, Rule] = _COMMON_RULES | {
    primitives.DIVIDE: operator.truediv,
    primitives.FLOOR_DIVIDE: remainder.floor_divide,
    primitives.REMAINDER: remainder.remainder,
    primitives.POWER: power.power,
    primitives.MAXIMUM: _keeping_nan(Value.max),
    primitives.MINIMUM: _keeping_nan(Value.min),
    primitives.FLOOR: rounding.floor,
    primitives.CEIL: rounding.ceil,
    primitives.TRUNC: rounding.trunc,
    primitives.ROUND: rounding.nearest,
    primitives.SQRT: floats.sqrt,
    primitives.EXP: exponential.exp,
    primitives.EXPM1: exponential.expm1,
    primitives.LOG: logarithm.log,
    primitives.LOG1P: logarithm.log1p,
    primitives.LOG2: logarithm.log2,
    primitives.LOG10: logarithm.log10,
    primitives.SIN: trigonometric.sin,
    primitives.COS: trigonometric.cos,
    primitives.TAN: trigonometric.tan,
    primitives.ASIN: inverse_trigonometric.asin,
    primitives.ACOS: inverse_trigonometric.acos,
    primitives.ATAN: inverse_trigonometric.atan,
    primitives.ATAN2: inverse_trigonometric.atan2,
    primitives.SINH: exponential.sinh,
    primitives.COSH: exponential.cosh,
    primitives.TANH: exponential.tanh,
    primitives.ASINH: logarithm.asinh,
    primitives.ACOSH: logarithm.acosh,
    primitives.ATANH: logarithm.atanh,
    primitives.ERF: error_function.erf,
}

# These only pick among bit patterns or change a sign, so they need no rounding.
_NARROW_RULES: dict[Primitive, Rule] = {
    primitives.SELECT: Value.choose,
    primitives.NEGATE: lambda x: (casts.pattern(x) ^ 1 << x.dtype.bits - 1).bitcast(x.dtype),
    primitives.ABS: lambda x: (casts.pattern(x) & (1 << x.dtype.bits - 1) - 1).bitcast(x.dtype),
    primitives.MAXIMUM: _narrow_extreme(operator.gt),
    primitives.MINIMUM: _narrow_extreme(operator.lt),
}
