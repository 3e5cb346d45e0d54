"""Sine, cosine and tangent."""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients, huge_angles
from tarry.codegen.maths.floats import LAYOUTS, bits_of, by_width, clamp, polynomial
from tarry.core.dtypes import float32, float64

# Pi as sums. Every part is positive, so that taking zero times each off -0.0 leaves -0.0.
_PI_PARTS = {
    float32: (3.141592502593994, 1.5099578831723193e-07, 1.0780605906948477e-14),
    float64: (3.141592653589793, 1.224646799147353e-16, 2.165713347843828e-32),
}
# Without fused multiply-add, a part's product must be exact: these leave room for 20 bits.
_PI_SHORT_PARTS = (
    3.1415926534682512,
    1.2154201012607932e-10,
    4.044532497422333e-21,
    1.69568553207378e-31,
)


def _reduce(x: Value, step: float, offset: float) -> tuple[Value, Value]:
    """For `x = (n - offset) * step * pi + r`: `r`, and an integer whose lowest bit is `n`'s."""
    original = x
    parts: tuple[float, ...]
    if x.code.has_fma:
        parts, limit = _PI_PARTS[x.dtype], by_width(x, 2**18, 2**32)
    else:
        x, parts, limit = x.to(float64), _PI_SHORT_PARTS, 2**20
    rounder, inverse = LAYOUTS[x.dtype].rounder, 1 / (step * math.pi)
    if offset:
        biased = x.multiply_add(inverse, offset) + rounder
        n = (biased - rounder) - offset
    else:
        biased = x.multiply_add(inverse, rounder)
        n = biased - rounder
    r = x
    for part in parts:
        r = n.multiply_add(-step * part, r)
    r, parity = x.code.rarely(
        abs(original) > limit,
        huge_angles.reduce,
        [original, x.code.constant(step, float64), x.code.constant(offset, float64)],
        [r.to(original.dtype), bits_of(biased).to(LAYOUTS[original.dtype].unsigned)],
    )
    return r, parity


def _negate_if_odd(x: Value, parity: Value) -> Value:
    return (bits_of(x) ^ (parity << x.dtype.bits - 1)).bitcast(x.dtype)


def _sine(r: Value, parity: Value) -> Value:
    """Angles are reduced by pi and not pi / 2, so one polynomial serves every quadrant."""
    sine = _negate_if_odd(r, parity) * polynomial(r * r, (1, *coefficients.SIN[r.dtype]))
    # Rounding can carry a peak past 1, and asin or sqrt(1 - s * s) would then give NaN.
    return clamp(sine, -1, 1)


def sin(x: Value) -> Value:
    """Within 3 ULP in float32 and 3.5 ULP in float64."""
    return _sine(*_reduce(x, step=1, offset=0))


def cos(x: Value) -> Value:
    """Within 3 ULP in float32 and 3.5 ULP in float64."""
    return _sine(*_reduce(abs(x), step=1, offset=0.5))


def tan(x: Value) -> Value:
    """Within 3.5 ULP in float32 and 4 ULP in float64."""
    r, parity = _reduce(x, step=0.5, offset=0)
    r_cot_r = polynomial(r * r, (1, *coefficients.COT[x.dtype]))
    is_even = (parity & 1).equals(0)
    return is_even.choose(r, -r_cot_r) / is_even.choose(r_cot_r, r)
