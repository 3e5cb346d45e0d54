"""The exact remainder of floats, and the floored division that goes with it."""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths.floats import LAYOUTS, bits_of, copysign, flip_sign, high_half
from tarry.codegen.maths.rounding import floor, trunc
from tarry.core.dtypes import uint64


def remainder(x: Value, y: Value) -> Value:
    """Python's `x % y`, which has the sign of `y`. It is NaN where Python raises."""
    rest = _truncated_remainder(x, y)
    return copysign(_has_other_sign(rest, y).choose(rest + y, rest), y)


def floor_divide(x: Value, y: Value) -> Value:
    """Python's `x // y`, and `x / y` where `y` is zero or either is infinite.

    It is not `floor(x / y)`, whose quotient may round up to an integer: `1 // 0.1` is 9.
    """
    rest, quotient = _truncated_remainder(x, y), x / y
    whole = (x - rest) / y
    whole = _has_other_sign(rest, y).choose(whole - 1, whole)
    below = floor(whole)
    nearest = (whole - below > 0.5).choose(below + 1, below)
    is_limit = y.equals(0) | abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return is_limit.choose(quotient, copysign(nearest, quotient))


def _has_other_sign(rest: Value, y: Value) -> Value:
    return flip_sign(rest, y) < 0


def _truncated_remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, which has the sign of `x` and is never rounded."""
    layout = LAYOUTS[x.dtype]
    dividend, divisor = abs(x), abs(y)
    quotient = trunc(dividend / divisor)
    if x.code.has_fma:
        rest = (-quotient).multiply_add(divisor, dividend)
        is_hard = quotient >= 2.0**layout.fraction_bits
    else:
        high = high_half(divisor)
        rest = (dividend - quotient * high) - quotient * (divisor - high)
        is_hard = (quotient >= 2.0 ** (layout.fraction_bits // 2)) | (dividend > layout.largest / 2)
    # The division may have rounded up to the next integer.
    rest = (rest < 0).choose(rest + divisor, rest)
    is_small = dividend < divisor
    is_hard &= ~is_small & (dividend < math.inf) & (divisor > 0)
    (rest,) = x.code.rarely(is_hard, _long_division, [dividend, divisor], [rest])
    return is_small.choose(x, copysign(rest, x))


def _long_division(dividend: Value, divisor: Value) -> tuple[Value]:
    """The remainder of finite floats, `dividend >= divisor > 0`, worked out on their digits."""
    width = LAYOUTS[dividend.dtype].fraction_bits
    top, top_exponent = _digits_and_exponent(dividend)
    bottom, bottom_exponent = _digits_and_exponent(divisor)

    def bring_down(rest: Value, gap: Value) -> tuple[Value, Value]:
        count = gap.min(63 - width)
        return (rest << count) % bottom, gap - count

    rest, _ = dividend.code.repeat_while(
        lambda _, gap: gap > 0, bring_down, [top % bottom, top_exponent - bottom_exponent]
    )
    scale = (bottom_exponent << width).to(LAYOUTS[divisor.dtype].unsigned).bitcast(divisor.dtype)
    return (rest.to(divisor.dtype) * 2.0**-width * scale,)


def _digits_and_exponent(x: Value) -> tuple[Value, Value]:
    width, bits = LAYOUTS[x.dtype].fraction_bits, bits_of(x).to(uint64)
    exponent = (bits >> width).max(1)
    return bits - ((exponent - 1) << width), exponent
