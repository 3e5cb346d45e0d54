"""The error function."""

from tarry.codegen.builder import Value
from tarry.codegen.maths import coefficients
from tarry.codegen.maths.exponential import exp
from tarry.codegen.maths.floats import at_most, flip_sign, polynomial
from tarry.core.dtypes import float32, float64


def erf(x: Value) -> Value:
    """Within 3.5 ULP in float32 and 2 ULP in float64."""
    return flip_sign(_single(abs(x)) if x.dtype is float32 else _double(abs(x)), x)


def _single(magnitude: Value) -> Value:
    """One formula for the whole range, with no division and no exponential.

    The eighth root of erfc is gentle enough for a short polynomial. The root is squared three
    times in the form `u = k (1 - erfc^(1/k))`, which does not cancel near zero, cannot pass 1 at
    the end, and is erf itself once `k` is 1.
    """
    magnitude = at_most(magnitude, 4)
    u = polynomial(magnitude, coefficients.ERF_ROOT[float32]).multiply_add(magnitude, magnitude)
    for k in (8, 4, 2):
        u = (u * u).multiply_add(-1 / (2 * k), u)
    return u


def _double(magnitude: Value) -> Value:
    series = polynomial(magnitude * magnitude, coefficients.ERF_NEAR[float64])
    far = 1 - exp(polynomial(at_most(magnitude, 6) - 1, coefficients.ERF_FAR[float64]))
    return (magnitude < 1).choose(series.multiply_add(magnitude, magnitude), far)
