"""Logarithms and the inverse hyperbolic functions."""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients
from tarry.codegen.maths.exponential import LN2
from tarry.codegen.maths.floats import (
    LAYOUTS,
    bits_of,
    copysign,
    flip_sign,
    nan_where,
    polynomial,
    sqrt,
)
from tarry.core.dtypes import float32, float64, int32

_SQRT_HALF_BITS = {float32: 0x3F3504F3, float64: 0x3FE6A09E667F3BCD}
_LOG10_2_PARTS = {
    float32: (0.301025390625, 4.605038981195214e-06),
    float64: (0.30102999566361177, 3.694239077158931e-13),
}
# Past this, x * x + 1 is x * x in either width. Its square is still finite.
_HUGE = 2.0**32


def decompose(x: Value, *, is_normal: bool = False) -> tuple[Value, Value]:
    """`e` and `m` such that `x = 2^e m`, with `m` within a factor of sqrt(2) of 1.

    Both are finite whatever `x` is, but mean nothing unless it is positive and finite.
    """
    layout = LAYOUTS[x.dtype]
    width, start = layout.fraction_bits, _SQRT_HALF_BITS[x.dtype]
    bits = bits_of(x)
    if not is_normal:
        # A denormal is normalised, and its exponent field goes below zero.
        lifted = bits_of(x * 2.0**width) - (width << width)
        bits = (x < layout.smallest_normal).choose(lifted, bits)
    if x.dtype is float32:
        shifted = bits - start
        exponent = (shifted.bitcast(int32) >> width).to(float32)
    else:
        # AVX2 can neither shift a signed int64 nor convert it, so the exponent is kept positive
        # and planted in the fraction of 2^52.
        shifted = bits + ((2048 << width) - start)
        planted = (shifted >> width) | bits_of(x.like(2.0**width))
        exponent = planted.bitcast(float64) - (2.0**width + 2048)
    return exponent, ((shifted & (1 << width) - 1) + start).bitcast(x.dtype)


def with_edges(x: Value, logarithm: Value) -> Value:
    """A logarithm of `x`, put right where `x` is zero, negative, infinite or NaN."""
    # The difference is below any logarithm, unless it is infinite or NaN.
    logarithm = logarithm.max(x - LAYOUTS[x.dtype].largest)
    return nan_where(x < 0, x.equals(0).choose(-math.inf, logarithm))


def _log_near_one(mantissa: Value) -> Value:
    """`log(1 + f) = 2 atanh(s)` for `s = f / (2 + f)`. In `2 s = f - s f`, the `f` is exact."""
    f = mantissa - 1
    s = f / (mantissa + 1)
    square = s * s
    return polynomial(square, coefficients.LOG[f.dtype]).multiply_add(square, -f).multiply_add(s, f)


def log_of_normal(x: Value) -> Value:
    """For `x` that is positive, finite and not denormal."""
    exponent, mantissa = decompose(x, is_normal=True)
    return exponent.multiply_add(LN2, _log_near_one(mantissa))


def log(x: Value) -> Value:
    """Within 1.5 ULP in float32 and 2 ULP in float64."""
    exponent, mantissa = decompose(x)
    return with_edges(x, exponent.multiply_add(LN2, _log_near_one(mantissa)))


def log2(x: Value) -> Value:
    """Within 2 ULP in float32 and 2 ULP in float64. Exact at powers of two."""
    exponent, mantissa = decompose(x)
    return with_edges(x, _log_near_one(mantissa).multiply_add(1 / LN2, exponent))


def log10(x: Value) -> Value:
    """Within 2.5 ULP in float32 and 2.5 ULP in float64. Exact at powers of ten."""
    exponent, mantissa = decompose(x)
    high, low = _LOG10_2_PARTS[x.dtype]
    rest = _log_near_one(mantissa).multiply_add(math.log10(math.e), exponent * low)
    return with_edges(x, exponent.multiply_add(high, rest))


def _log1p(x: Value, doubled: Value | None = None) -> Value:
    """`log(1 + x)`, or `log(2 (1 + x))` where `doubled` holds. Zero loses its sign."""
    total = x + 1
    exponent, mantissa = decompose(total, is_normal=True)
    if doubled is not None:
        exponent += doubled.choose(x.like(1), 0)
    lost = (x - (total - 1)) / total
    return with_edges(total, exponent.multiply_add(LN2, _log_near_one(mantissa) + lost))


def log1p(x: Value) -> Value:
    """Within 1.5 ULP in float32 and 2 ULP in float64."""
    return copysign(_log1p(x), x)


def asinh(x: Value) -> Value:
    """Within 2.5 ULP in float32 and 3 ULP in float64."""
    magnitude, square = abs(x), x * x
    is_huge = magnitude > _HUGE
    excess = magnitude + square / (1 + sqrt(x.multiply_add(x, 1)))
    return flip_sign(_log1p(is_huge.choose(magnitude - 1, excess), doubled=is_huge), x)


def acosh(x: Value) -> Value:
    """Within 3 ULP in float32 and 3 ULP in float64."""
    is_huge, above = x > _HUGE, x - 1
    excess = above + sqrt(above.multiply_add(above, above + above))
    return nan_where(x < 1, _log1p(is_huge.choose(above, excess), doubled=is_huge))


def atanh(x: Value) -> Value:
    """Within 3 ULP in float32 and 3 ULP in float64."""
    magnitude = abs(x)
    return flip_sign(_log1p((magnitude + magnitude) / (1 - magnitude)) * 0.5, x)
