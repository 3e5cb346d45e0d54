"""Payne and Hanek's reduction, for angles too large for a few parts of pi.

A float is an integer times a power of two. Of the digits of 1 / pi, the early ones only add whole
turns to the product and the late ones are too small to matter, so a window of 192 bits is enough.
"""

import math

from tarry.codegen.builder import Value
from tarry.codegen.maths.coefficients import INVERSE_PI_WORDS
from tarry.codegen.maths.floats import (
    LAYOUTS,
    bits_of,
    flip_sign,
    high_half,
    nan_where,
    sum_with_error,
)
from tarry.core.dtypes import float32, float64, int64, uint64

_PI_HIGH, _PI_LOW = 3.1415926218032837, 3.178650954705639e-08
_LEADING_ZEROS = 128


def reduce(x: Value, step: Value, offset: Value) -> tuple[Value, Value]:
    """For `x = (n - offset) * step * pi + r`: `r`, and an integer whose lowest bit is `n`'s.

    `|x|` is at least 1, `step` is 1 or 1/2, and `offset` is 0, or 1/2 for a positive `x`.
    """
    bits = bits_of(abs(x).to(float64))
    integer = bits & (1 << 52) - 1 | 1 << 52
    exponent = (bits >> 52) - (bits_of(step) >> 52) - 52
    start = exponent + (_LEADING_ZEROS - 1)
    multiply = _short if x.dtype is float32 else _long
    turns, r = multiply(integer, start, offset.differs(0).to(uint64) << 62)
    r = nan_where(abs(x).equals(math.inf), flip_sign((r * step).to(x.dtype), x))
    return r, ((turns + (1 << 62)) >> 63).to(LAYOUTS[x.dtype].unsigned)


def _long(integer: Value, start: Value, offset: Value) -> tuple[Value, Value]:
    """The product modulo 2 with 63 bits after the point, and pi times its signed fraction."""
    first, second, third = _window(start, 3)
    partial = integer * second
    low = partial + _multiply_high(integer, third)
    high = integer * first + _multiply_high(integer, second) + (low < partial).to(uint64) + offset
    return high, _times_pi((high << 1 | low >> 63).bitcast(int64), low << 1)


def _short(integer: Value, start: Value, offset: Value) -> tuple[Value, Value]:
    """`_long` in half the code, for a float32: it has 24 digits, and at most 30 bits cancel."""
    digits, (first, second) = integer >> 29, _window(start + 29, 2)
    high = digits * first + (digits * (second >> 32) >> 32) + offset
    return high, (high << 1).bitcast(int64).to(float64) * (math.pi * 2.0**-64)


def _window(start: Value, count: int) -> list[Value]:
    """`count` words of the table, beginning at bit `start`."""
    index, shift = start >> 6, start & 63
    words = [start.code.look_up(INVERSE_PI_WORDS, uint64, index + k) for k in range(count + 1)]
    return [words[k] << shift | words[k + 1] >> 1 >> (63 - shift) for k in range(count)]


def _multiply_high(left: Value, right: Value) -> Value:
    mask = (1 << 32) - 1
    left_high, left_low, right_high, right_low = left >> 32, left & mask, right >> 32, right & mask
    middle = left_high * right_low + (left_low * right_low >> 32)
    crossed = left_low * right_high + (middle & mask)
    return left_high * right_high + (middle >> 32) + (crossed >> 32)


def _times_pi(high: Value, low: Value) -> Value:
    """Pi times a signed fraction of 128 bits, of which up to 62 may be leading zeros."""
    first = (high >> 22).to(float64) * 2.0**-42
    second = ((high & (1 << 22) - 1) << 21 | (low >> 43).bitcast(int64)).to(float64) * 2.0**-85
    third = (low & (1 << 43) - 1).bitcast(int64).to(float64) * 2.0**-128
    total, error = sum_with_error(first, second)
    head = high_half(total)
    tail = (total - head) + (error + third)
    return head * _PI_HIGH + (head * _PI_LOW + tail * math.pi)
