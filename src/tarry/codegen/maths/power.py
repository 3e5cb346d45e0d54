"""A float raised to a float.

In `exp(y log(x))` the product can reach several hundred, and its absolute error becomes the
result's relative error. So the logarithm needs about ten more bits than the result has.
"""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients
from tarry.codegen.maths.exponential import LN2, LN2_PARTS, exp
from tarry.codegen.maths.floats import (
    LAYOUTS,
    clamp,
    flip_sign,
    nan_where,
    polynomial,
    power_of_two,
    product_with_error,
    sqrt,
    sum_with_error,
)
from tarry.codegen.maths.logarithm import decompose, log_of_normal, with_edges
from tarry.codegen.maths.rounding import trunc
from tarry.core.dtypes import float32, float64

_TWO_THIRDS_LOW = 2.0**-53 / 3


def power(x: Value, y: Value) -> Value:
    """Within 1.5 ULP in float32 and 1.5 ULP in float64. A result that a float holds is exact."""
    base = abs(x)
    magnitude = _single(base, y) if x.dtype is float32 else _double(base, y)
    # The frontend writes these powers out when it sees them, and must get the same bits.
    square = base * base
    for exponent, simple in ((-1, 1 / base), (0.5, sqrt(base)), (2, square), (3, square * base)):
        magnitude = y.equals(exponent).choose(simple, magnitude)
    # These are 1 even when the other operand is infinite or NaN.
    magnitude = (base.equals(1) | y.equals(0)).choose(1, magnitude)
    half = y * 0.5
    is_fraction = trunc(y).differs(y)
    is_odd = trunc(half).differs(half) & ~is_fraction
    signed = flip_sign(magnitude, is_odd.choose(x, 0))
    return nan_where(is_fraction & (x < 0) & (x > -math.inf), signed)


def _single(base: Value, y: Value) -> Value:
    wide = base.to(float64)
    return exp(with_edges(wide, log_of_normal(wide)) * y.to(float64)).to(float32)


def _double(base: Value, y: Value) -> Value:
    high, low = _log_pair(base)
    product, error = product_with_error(with_edges(base, high), y)
    # Out of range, the result is zero or infinite and the correction may be NaN.
    correction = (abs(product) < 750).choose(low.multiply_add(y, error), 0)
    return _exp_of_pair(clamp(product, -750, 750), correction)


def _log_pair(x: Value) -> tuple[Value, Value]:
    """Two floats whose sum is `log(x)` to about 64 bits."""
    exponent, mantissa = decompose(x)
    f = mantissa - 1

    # s = f / (2 + f)
    divisor, divisor_low = sum_with_error(x.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    product, error = product_with_error(s, divisor)
    s_low = (((f - product) - error) - s * divisor_low) * inverse

    # 2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2), whose slope in s is 2 / (1 - s^2).
    square, square_low = product_with_error(s, s)
    cube, cube_low = product_with_error(square, s)
    factor, factor_low = sum_with_error(
        x.like(2 / 3), square * polynomial(square, coefficients.LOG_TAIL[float64])
    )
    curve, curve_low = product_with_error(cube, factor)
    curve_low = square_low.multiply_add(s, cube_low).multiply_add(factor, curve_low)
    curve_low = (factor_low + _TWO_THIRDS_LOW).multiply_add(cube, curve_low)
    curve_low = polynomial(square, (2, 2, 2)).multiply_add(s_low, curve_low)

    ln2_high, ln2_low = LN2_PARTS[float64]
    total, first_error = sum_with_error(exponent * ln2_high, s + s)
    total, second_error = sum_with_error(total, curve)
    rest = exponent.multiply_add(ln2_low, first_error + second_error + curve_low)
    return sum_with_error(total, rest)


def _exp_of_pair(high: Value, low: Value) -> Value:
    """`exp(high + low)`, with little error besides the last rounding."""
    layout = LAYOUTS[float64]
    rounder = layout.rounder + layout.bias
    n = high.multiply_add(1 / LN2, rounder) - rounder
    ln2_high, ln2_low = LN2_PARTS[float64]
    r, r_low = sum_with_error(n.multiply_add(-ln2_high, high), n.multiply_add(-ln2_low, low))
    head, error = sum_with_error(r.like(1), r)
    series = polynomial(r, coefficients.EXPM1[float64])
    reduced = head + series.multiply_add(r * r, r_low.multiply_add(head, error))
    # In two steps, as 2^n may be out of range when the result is not.
    first = n.multiply_add(0.5, rounder)
    second = (n - (first - rounder)) + rounder
    return reduced * power_of_two(first) * power_of_two(second)
