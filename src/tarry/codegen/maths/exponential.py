"""Exponentials and the hyperbolic functions."""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients
from tarry.codegen.maths.floats import (
    LAYOUTS,
    at_most,
    by_width,
    clamp,
    flip_sign,
    polynomial,
    power_of_two,
)
from tarry.core.dtypes import float32, float64

LN2 = math.log(2)
LN2_PARTS = {
    float32: (0.693145751953125, 1.4286068203094173e-06),
    float64: (0.6931471803691238, 1.9082149292705877e-10),
}
"""The first part is short enough that its product with any exponent is exact."""


def _reduce(x: Value, multiple: int, offset: int = 0) -> tuple[Value, Value]:
    """For `x = n * multiple * log(2) + r`: `2 ** (n + offset)` and `r`."""
    layout = LAYOUTS[x.dtype]
    rounder = layout.rounder + layout.bias + offset
    biased = x.multiply_add(1 / (multiple * LN2), rounder)
    n = biased - rounder
    high, low = LN2_PARTS[x.dtype]
    return power_of_two(biased), n.multiply_add(
        -multiple * low, n.multiply_add(-multiple * high, x)
    )


def _exp_factors(x: Value) -> tuple[Value, Value]:
    """Two floats whose product is `exp(x)`. The second is a power of two.

    Results span more exponents than one float can hold. Taking off multiples of log(4) lets the
    same scale be applied twice, which costs less than making two.
    """
    scale, r = _reduce(x, 2)
    series = polynomial(r, coefficients.EXP[x.dtype]).multiply_add(r, 1)
    return series.multiply_add(r * scale, scale), scale


def exp(x: Value) -> Value:
    """Within 2 ULP in float32 and 2.5 ULP in float64."""
    # At the lower limit the scale is exactly zero. Reaching zero by underflow takes a slow path in
    # the processor, and a masked softmax is full of -inf.
    scaled, scale = _exp_factors(clamp(x, by_width(x, -176, -1418), by_width(x, 110, 750)))
    return scaled * scale


def expm1(x: Value) -> Value:
    """Within 2 ULP in float32 and 2.5 ULP in float64."""
    # Half the scale, since the whole of it overflows just before the result does.
    half, r = _reduce(clamp(x, -40, by_width(x, 89, 710)), 1, offset=-1)
    series = polynomial(r, coefficients.EXPM1[x.dtype]).multiply_add(r * r, r)
    halved = series.multiply_add(half, half - 0.5)
    # Halving loses a denormal's last bit, and the sum loses the sign of zero.
    return (abs(x) < 2.0**-60).choose(x, halved + halved)


def _half_exp(magnitude: Value) -> Value:
    scaled, scale = _exp_factors(at_most(magnitude, by_width(magnitude, 110, 750)))
    return scaled * (scale * 0.5)


def sinh(x: Value) -> Value:
    """Within 3.5 ULP in float32 and 4 ULP in float64."""
    magnitude, square = abs(x), x * x
    near = polynomial(square, coefficients.SINH[x.dtype]).multiply_add(
        square * magnitude, magnitude
    )
    half = _half_exp(magnitude)
    return flip_sign((magnitude < 1).choose(near, half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    """Within 2.5 ULP in float32 and 2.5 ULP in float64."""
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    """Within 3 ULP in float32 and 3.5 ULP in float64.

    With `|x| = n log(2) / 2 + r` and `g = r coth(r)`, `exp(2 |x|) = 2^n (g + r) / (g - r)`. So one
    division serves both that quotient and tanh's own, and `g` needs very few terms.
    """
    layout = LAYOUTS[x.dtype]
    magnitude = at_most(abs(x), by_width(x, 10, 20))
    rounder = layout.rounder + layout.bias - 1
    biased = magnitude.multiply_add(2 / LN2, rounder)
    # One part of log(2) is enough: tanh flattens faster than the error grows.
    r = (biased - rounder).multiply_add(-LN2 / 2, magnitude)
    g = polynomial(r * r, (1, *coefficients.COTH[x.dtype]))
    growth, total = power_of_two(biased) - 0.5, g + r
    return flip_sign(growth.multiply_add(total, r) / growth.multiply_add(total, g), x)
