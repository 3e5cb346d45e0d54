"""Conversions between dtypes. Each rounds once, to the nearest with ties to even."""

from typing import NamedTuple

from tarry.codegen.builder import Value
from tarry.codegen.maths.floats import LAYOUTS, bits_of
from tarry.core import dtypes
from tarry.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    uint32,
)


class _Format(NamedTuple):
    """A float with fewer exponent bits than float32."""

    fraction_bits: int
    bias: int
    nan: int
    beyond: float
    """What the first bit pattern past the finite numbers would stand for, if it were one."""

    @property
    def rebias(self) -> int:
        """float32's exponent bias less this one's, in the place of float32's exponent."""
        return (127 - self.bias) << 23

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    float16: _Format(10, 15, 0x7E00, 2.0**16),
    dtypes.float8_e5m2: _Format(2, 15, 0x7E, 2.0**16),
    # It has no infinity, so what overflows becomes NaN.
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7F, 480.0),
}


def pattern(x: Value) -> Value:
    """A narrow float's bits."""
    return x.bitcast(dtypes.integer(x.dtype.bits, signed=False))


def _from_pattern(bits: Value, dtype: DType) -> Value:
    return bits.to(dtypes.integer(dtype.bits, signed=False)).bitcast(dtype)


def convert(x: Value, dtype: DType) -> Value:
    """Integers wrap. A float saturates as an integer, and NaN gives 0. Only zero is false."""
    if x.dtype is dtype:
        return x
    x = widen(x)
    if dtype is bool_:
        return x.differs(0)
    if dtype.is_narrow_float:
        x = _to_float32_for_narrowing(x)
        return _to_bfloat16(x) if dtype is bfloat16 else _narrow(x, dtype)
    if x.dtype.is_float and dtype.is_integer:
        return _saturate(x, dtype)
    return x.to(dtype)


def widen(x: Value) -> Value:
    """A narrow float as a float32, and anything else as it is."""
    if x.dtype is bfloat16 or (x.dtype is float16 and x.code.has_float16_conversion):
        return x.to(float32)
    if not x.dtype.is_narrow_float:
        return x
    if x.code.has_float16_conversion:
        return _through_float16(x)
    layout, sign = _FORMATS[x.dtype], 1 << x.dtype.bits - 1
    bits = pattern(x).to(int32)
    magnitude = bits & sign - 1
    normal = (magnitude << 23 - layout.fraction_bits) + layout.rebias
    denormal = (magnitude.to(float32) * layout.smallest).bitcast(int32)
    unsigned = (normal.bitcast(float32) < layout.beyond).choose(normal, normal | 0xFF << 23)
    unsigned = (magnitude < 1 << layout.fraction_bits).choose(denormal, unsigned)
    return (unsigned | (bits & sign) << 32 - x.dtype.bits).bitcast(float32)


def _through_float16(x: Value) -> Value:
    """Widen an 8-bit float by putting its bits where float16 has them. Denormals stay denormals."""
    bits = x.bitcast(int8).to(int16)
    if x.dtype is dtypes.float8_e5m2:
        return (bits << 8).bitcast(float16).to(float32)
    # The exponent's top bit is now a copy of the sign. It has to be set for NaN alone, and that is
    # the one pattern from which adding one carries so far.
    bits = bits << 7
    return (bits ^ (bits + (1 << 7)) & 1 << 14).bitcast(float16).to(float32) * 2.0**8


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to even. A carry out of a fraction rightly raises the exponent."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _to_bfloat16(x: Value) -> Value:
    return _from_pattern(x.differs(x).choose(0x7FC0, _drop_bits(bits_of(x), 16)), bfloat16)


def _narrow(x: Value, dtype: DType) -> Value:
    if dtype is float16 and x.code.has_float16_conversion:
        return x.to(float16)
    layout = _FORMATS[dtype]
    magnitude = abs(x).min(layout.beyond)
    normal = _drop_bits(bits_of(magnitude) - layout.rebias, 23 - layout.fraction_bits)
    # The last place of this number is the smallest denormal, so the addition does the rounding.
    rounder = x.like(layout.smallest * 2**23)
    denormal = bits_of(magnitude + rounder) - bits_of(rounder)
    unsigned = (magnitude < 2.0 ** (1 - layout.bias)).choose(denormal, normal)
    sign = bits_of(x) >> 32 - dtype.bits & 1 << dtype.bits - 1
    return _from_pattern(x.differs(x).choose(layout.nan, unsigned) | sign, dtype)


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
    # `max` gives its second operand for a NaN, which is the 0 that an unsigned dtype wants.
    x = (x.equals(x).choose(x, 0) if dtype.is_signed else x).max(dtype.lowest)
    digits = LAYOUTS[x.dtype].fraction_bits + 1
    if dtype.bits <= digits:
        return x.min(dtype.highest).to(int32 if dtype.bits < 32 else dtype).to(dtype)
    # The highest integer is not a float, so it cannot be reached by clamping.
    beyond = dtype.highest + 1.0
    within = x.min(beyond * (1 - 2.0**-digits))
    return (x >= beyond).choose(dtype.highest, within.to(dtype))
