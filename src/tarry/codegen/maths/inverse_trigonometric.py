"""The angle that has a given sine, cosine or tangent."""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients
from tarry.codegen.maths.floats import LAYOUTS, at_most, flip_sign, polynomial, sqrt


def _arcsine(magnitude: Value) -> tuple[Value, Value]:
    """Whether `magnitude` is over 1/2, and half its arccosine if so or its arcsine if not."""
    is_steep = magnitude > 0.5
    folded = magnitude.multiply_add(-0.5, 0.5)
    square = (magnitude * magnitude).min(folded)
    sine = is_steep.choose(sqrt(folded), magnitude)
    series = polynomial(square, coefficients.ASIN[magnitude.dtype])
    return is_steep, series.multiply_add(sine * square, sine)


def asin(x: Value) -> Value:
    """Within 2.5 ULP in float32 and 3 ULP in float64."""
    is_steep, angle = _arcsine(abs(x))
    return flip_sign(is_steep.choose(angle.multiply_add(-2, math.pi / 2), angle), x)


def acos(x: Value) -> Value:
    """Within 1.5 ULP in float32 and 1.5 ULP in float64."""
    is_steep, angle = _arcsine(abs(x))
    signed = flip_sign(angle, x)
    steep = signed.multiply_add(2, (x < 0).choose(x.like(math.pi), 0))
    return is_steep.choose(steep, math.pi / 2 - signed)


def _arctangent(ratio: Value, is_steep: Value) -> Value:
    """For a ratio in [0, 1], its arctangent, or that of its inverse where `is_steep` holds."""
    square = ratio * ratio
    angle = polynomial(square, coefficients.ATAN[ratio.dtype]).multiply_add(ratio * square, ratio)
    # Rounding carries the diagonal past pi / 4, and programs rely on `4 * atan(1)`.
    angle = at_most(angle, math.pi / 4)
    return is_steep.choose(math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    """Within 3 ULP in float32 and 4 ULP in float64."""
    magnitude = abs(x)
    return flip_sign(_arctangent(magnitude.min(1 / magnitude), magnitude > 1), x)


def atan2(y: Value, x: Value) -> Value:
    """Within 3 ULP in float32 and 4 ULP in float64."""
    rise, run = abs(y), abs(x)
    # A NaN on either side reaches the quotient, as `min` and `max` give their second operand.
    ratio = rise.min(run) / run.max(rise)
    # Two zeros lie along the axis, and two infinities on the diagonal.
    ratio = rise.equals(run).choose((run > 0).choose(x.like(1), 0), ratio)
    angle = _arctangent(ratio, rise > run)
    is_behind = x.bitcast(LAYOUTS[x.dtype].signed) < 0
    return flip_sign(is_behind.choose(math.pi - angle, angle), y)
