"""What the routines share: the layout of a float, polynomials and error-free arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

from tarry.codegen.builder import Operand, Value
from tarry.core.dtypes import DType, float32, float64, int32, int64, uint32, uint64


@dataclass(frozen=True)
class Layout:
    fraction_bits: int
    bias: int
    signed: DType
    unsigned: DType

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to an integer, which lands in the low bits of the sum.

        It stands in for conversions, which AVX2 lacks at 64 bits.
        """
        return 1.5 * 2.0**self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        return 2.0**self.bias * (2 - 2.0**-self.fraction_bits)


LAYOUTS = {float32: Layout(23, 127, int32, uint32), float64: Layout(52, 1023, int64, uint64)}


def by_width(x: Value, single: float, double: float) -> float:
    return single if x.dtype is float32 else double


def bits_of(x: Value) -> Value:
    return x.bitcast(LAYOUTS[x.dtype].unsigned)


def sqrt(x: Value) -> Value:
    return x.code.unary("sqrt", x)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return sign.code.binary("copysign", sign.like(magnitude), sign)


def flip_sign(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign` has its sign bit set. It is cheaper than `copysign`."""
    return (bits_of(x) ^ (bits_of(sign) & 1 << (x.dtype.bits - 1))).bitcast(x.dtype)


def at_most(x: Value, limit: float) -> Value:
    """NaN passes through."""
    return x.like(limit).min(x)


def at_least(x: Value, limit: float) -> Value:
    """NaN passes through."""
    return x.like(limit).max(x)


def clamp(x: Value, low: float, high: float) -> Value:
    return at_most(at_least(x, low), high)


def nan_where(condition: Value, x: Value) -> Value:
    """A comparison's mask is itself a NaN, so this is an `or` and not a blend."""
    return condition.choose(-1, bits_of(x)).bitcast(x.dtype)


def power_of_two(biased: Value) -> Value:
    """The float whose exponent field is the low bits of `biased`, a sum with `Layout.rounder`."""
    return (bits_of(biased) << LAYOUTS[biased.dtype].fraction_bits).bitcast(biased.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients come lowest power first.

    Horner's rule takes the fewest instructions, but each waits for the last. So a long polynomial
    runs as two chains, for the price of a square. The constant term still comes last, where the
    rounding of the chains hardly shows.
    """
    if len(coefficients) < 10:
        return _horner(x, coefficients)
    square = x * x
    odd, even = _horner(square, coefficients[1::2]), _horner(square, coefficients[2::2])
    return even.multiply_add(x, odd).multiply_add(x, coefficients[0])


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def high_half(x: Value) -> Value:
    """`x` cut to half its digits, so that the product of two such values is exact."""
    dropped = LAYOUTS[x.dtype].fraction_bits // 2 + 1
    return (bits_of(x) & -(1 << dropped)).bitcast(x.dtype)


def sum_with_error(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def product_with_error(left: Value, right: Value) -> tuple[Value, Value]:
    """The rounded product, and what rounding lost."""
    product = left * right
    if left.code.has_fma:
        return product, left.multiply_add(right, -product)
    left_high, right_high = high_half(left), high_half(right)
    left_low, right_low = left - left_high, right - right_high
    error = (left_high * right_high - product) + left_high * right_low + left_low * right_high
    return product, error + left_low * right_low
