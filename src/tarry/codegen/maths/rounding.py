"""Rounding to a whole number. Without an instruction for it, LLVM would call the C library."""

from tarry.codegen.builder import Value
from tarry.codegen.maths.floats import LAYOUTS, copysign


def nearest(x: Value) -> Value:
    """Ties go to even."""
    if x.code.has_rounding:
        return x.code.unary("round", x)
    # From here up floats have no fraction, so the addition rounds it away.
    whole, magnitude = 2.0 ** LAYOUTS[x.dtype].fraction_bits, abs(x)
    return (magnitude < whole).choose(copysign((magnitude + whole) - whole, x), x)


def floor(x: Value) -> Value:
    if x.code.has_rounding:
        return x.code.unary("floor", x)
    rounded = nearest(x)
    return (rounded > x).choose(rounded - 1, rounded)


def ceil(x: Value) -> Value:
    return x.code.unary("ceil", x) if x.code.has_rounding else -floor(-x)


def trunc(x: Value) -> Value:
    return x.code.unary("trunc", x) if x.code.has_rounding else copysign(floor(abs(x)), x)
