"""The integer operations whose corner cases the machine leaves undefined."""

from tarry.codegen.builder import Value
from tarry.core.dtypes import float32, float64, int32, integer


def floor_divide(x: Value, y: Value) -> Value:
    """Rounded down. Division by zero gives 0, and the lowest integer over -1 wraps."""
    quotient, rest = _divide(x, y)
    if x.dtype.is_signed:
        quotient = y.equals(-1).choose(-x, quotient - _has_other_sign(rest, y).to(x.dtype))
    return y.equals(0).choose(0, quotient)


def remainder(x: Value, y: Value) -> Value:
    """With the sign of `y`. Division by zero gives 0."""
    _, rest = _divide(x, y)
    return _has_other_sign(rest, y).choose(rest + y, rest) if x.dtype.is_signed else rest


def _has_other_sign(rest: Value, y: Value) -> Value:
    return rest.differs(0) & ((rest ^ y) < 0)


def _divide(x: Value, y: Value) -> tuple[Value, Value]:
    """The truncated quotient and its remainder. A divisor that could trap is replaced by 1."""
    could_trap = y.equals(0) | y.equals(-1) if x.dtype.is_signed else y.equals(0)
    y = could_trap.choose(1, y)
    if x.dtype.bits <= 16:
        quotient = _quotient_of(x.to(float32), y.to(float32)).to(int32).to(x.dtype)
    elif x.dtype.bits == 32:
        quotient = _quotient_of(x.to(float64), y.to(float64)).to(x.dtype)
    else:
        quotient = x / y
    return quotient, x - quotient * y


def _quotient_of(x: Value, y: Value) -> Value:
    """A float that truncates to the quotient of two whole ones, which have digits to spare.

    Vector units divide only floats, and slowly. A divisor that a loop does not change is inverted
    once, and the half keeps the product's rounding from crossing an integer.
    """
    return (x + x.code.binary("copysign", x.like(0.5), x)) * (1 / y)


def power(x: Value, y: Value) -> Value:
    """It wraps. A negative exponent gives 0, unless the base is 1 or -1."""
    # For a base of 1 or -1, a negative exponent acts like its lowest bit.
    exponent = (y < 0).choose(y & 1, y) if x.dtype.is_signed else y
    result, _, _ = x.code.repeat_while(
        lambda _result, _base, exponent: exponent.differs(0),
        _square_and_multiply,
        [x.like(1), x, _as_unsigned(exponent)],
    )
    return ((y < 0) & abs(x).differs(1)).choose(0, result) if x.dtype.is_signed else result


def _square_and_multiply(result: Value, base: Value, exponent: Value) -> tuple[Value, ...]:
    return (exponent & 1).equals(0).choose(result, result * base), base * base, exponent >> 1


def shift_left(x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, gives 0."""
    return _is_within_width(count).choose(x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, gives 0, or -1 for a negative `x`."""
    if x.dtype.is_signed:
        return x >> _as_unsigned(count).min(x.dtype.bits - 1).bitcast(x.dtype)
    return _is_within_width(count).choose(x >> count, 0)


def _is_within_width(count: Value) -> Value:
    return _as_unsigned(count) < count.dtype.bits


def _as_unsigned(x: Value) -> Value:
    return x.bitcast(integer(x.dtype.bits, signed=False))
