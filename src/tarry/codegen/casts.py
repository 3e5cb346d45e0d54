"""Conversions between dtypes. Each rounds once, to the nearest with ties to even."""

from tarry.codegen.builder import Value
from tarry.codegen.maths.floats import LAYOUTS, bits_of, clamp
from tarry.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    uint16,
    uint32,
)

# float32's exponent bias less float16's, in the place of float32's exponent.
_REBIAS = (127 - 15) << 23


def convert(x: Value, dtype: DType) -> Value:
    """Integers wrap. A float saturates as an integer, and NaN gives 0. Only zero is false."""
    if x.dtype is dtype:
        return x
    x = widen(x)
    if dtype is bool_:
        return x.differs(0)
    if dtype.is_narrow_float:
        x = _to_float32_for_narrowing(x)
        return _to_bfloat16(x) if dtype is bfloat16 else _to_float16(x)
    if x.dtype.is_float and dtype.is_integer:
        return _saturate(x, dtype)
    return x.to(dtype)


def widen(x: Value) -> Value:
    """A narrow float as a float32, and anything else as it is."""
    if x.dtype is bfloat16:
        return (x.bitcast(uint16).to(uint32) << 16).bitcast(float32)
    if x.dtype is float16:
        return x.to(float32) if x.code.has_float16_conversion else _from_float16(x)
    return x


def _from_float16(x: Value) -> Value:
    bits = x.bitcast(uint16).to(int32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    denormal = (magnitude.to(float32) * 2.0**-24).bitcast(int32)
    unsigned = (magnitude >= 0x7C00).choose(normal + _REBIAS, normal)
    unsigned = (magnitude < 0x0400).choose(denormal, unsigned)
    return (unsigned | (bits & 0x8000) << 16).bitcast(float32)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to even. A carry out of a fraction rightly raises the exponent."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _to_bfloat16(x: Value) -> Value:
    return x.differs(x).choose(0x7FC0, _drop_bits(bits_of(x), 16)).to(uint16).bitcast(bfloat16)


def _to_float16(x: Value) -> Value:
    if x.code.has_float16_conversion:
        return x.to(float16)
    magnitude = abs(x).min(2.0**16)
    normal = _drop_bits(bits_of(magnitude) - _REBIAS, 13)
    # The last place of 0.5 is float16's smallest denormal, so the addition does the rounding.
    denormal = bits_of(magnitude + 0.5) - bits_of(x.like(0.5))
    unsigned = x.differs(x).choose(0x7E00, (magnitude < 2.0**-14).choose(denormal, normal))
    return (unsigned | bits_of(x) >> 16 & 0x8000).to(uint16).bitcast(float16)


def _to_float32_for_narrowing(x: Value) -> Value:
    """`x` rounded to odd: cut short, with the last bit set if anything was lost.

    Rounding to the nearest could land on a tie of the narrow type, which would then round again.
    """
    if x.dtype is float32 or x.dtype.bits <= 16:
        return x.to(float32)
    if x.dtype.is_integer and x.dtype.bits == 64:
        lost = (1 << 11) - 1
        odd = (x | (x & lost) + lost) & ~lost
        x = (abs(x.to(float64)) < 2.0**53).choose(x, odd)
    exact = x.to(float64)
    nearest = exact.to(float32)
    rounded = nearest.to(float64)
    cut = bits_of(nearest) - (abs(rounded) > abs(exact)).to(uint32)
    return (cut | rounded.differs(exact).to(uint32)).bitcast(float32)


def _saturate(x: Value, dtype: DType) -> Value:
    x = x.equals(x).choose(x, 0)
    digits = LAYOUTS[x.dtype].fraction_bits + 1
    if dtype.bits <= digits:
        within = clamp(x, dtype.lowest, dtype.highest)
        return within.to(int32 if dtype.bits < 32 else dtype).to(dtype)
    # The highest integer is not a float, so it cannot be reached by clamping.
    beyond = dtype.highest + 1.0
    within = clamp(x, dtype.lowest, beyond * (1 - 2.0**-digits))
    return (x >= beyond).choose(dtype.highest, within.to(dtype))
