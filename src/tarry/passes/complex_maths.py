"""Functions of a complex number, in terms of real ones.

No intermediate overflows or underflows unless the result does. Branch cuts follow the sign of
zero, and infinities and NaN give what the array API standard lists. The inverse functions and
`tanh` follow Kahan's "Branch Cuts for Complex Elementary Functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tarry.core.dtypes import DType, float64, int64
from tarry.ir import primitives
from tarry.ir.primitives import ASINH, ATAN2, COS, EXP, LOG, LOG1P, SIN, Primitive
from tarry.ir.term import Term, hypot, length, safe_scale

_LN2 = math.log(2)
# Beside a number this large, 1 is lost even in float64. Its square is still finite.
_HUGE = 2.0**60
# Just short of where exp overflows.
_STEEP = 700
# Whole exponents of up to this many bits are multiplied out, so that `1j ** 4` is exactly 1.
_EXPONENT_BITS = 6


class Pair(NamedTuple):
    real: Term
    imag: Term

    def astype(self, dtype: DType) -> Pair:
        return Pair(self.real.astype(dtype), self.imag.astype(dtype))

    def scaled(self, factor: Term | float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def like(self, real: float) -> Pair:
        return Pair(self.real.like(real), self.real.like(0))

    def equals(self, real: float) -> Term:
        return self.real.equals(real) & self.imag.equals(0)

    def swapped(self) -> Pair:
        return Pair(self.imag, self.real)


def select(condition: Term, chosen: Pair, otherwise: Pair) -> Pair:
    return Pair(*map(condition.choose, chosen, otherwise))


def multiply(z: Pair, w: Pair) -> Pair:
    return Pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _headroom(z: Pair) -> Term:
    """A power of two that moves `z` away from overflow and from the denormals."""
    large, small = (2.0**1000, 2.0**-900) if z.real.dtype is float64 else (2.0**120, 2.0**-90)
    larger = abs(z.real).apply(primitives.MAXIMUM, abs(z.imag))
    return (larger > large).choose(0.25, (larger < small).choose(larger.like(2.0**60), 1))


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, which takes the ratio of the divisor's parts and not their squares."""
    above, below = _headroom(z), _headroom(w)
    z, w = z.scaled(above), w.scaled(below)
    is_steep = abs(w.real) < abs(w.imag)
    a, b = select(is_steep, Pair(z.imag, -z.real), z)
    c, d = select(is_steep, Pair(w.imag, -w.real), w)
    ratio = d.equals(0).choose(d, d / c)
    divisor = c + d * ratio
    return Pair((a + b * ratio) / divisor, (b - a * ratio) / divisor).scaled(below / above)


def _sqrt(z: Pair) -> Pair:
    x, y = z
    scale = safe_scale(x, y)
    larger = ((abs(x) * scale + length(*z.scaled(scale))) * 0.5).sqrt() / scale.sqrt()
    smaller = larger.equals(0).choose(0, abs(y) / (larger + larger))
    real, imag = select(x < 0, Pair(smaller, larger), Pair(larger, smaller))
    return select(y.is_infinite(), Pair(abs(y), y), Pair(real, imag.with_sign_of(y)))


def _log_magnitude(z: Pair) -> Term:
    scale = safe_scale(*z)
    shift = scale.equals(1).choose(0, scale.like(600 * _LN2).with_sign_of(1 - scale))
    return length(*z.scaled(scale)).apply(LOG) + shift


def _log(z: Pair) -> Pair:
    x, y = abs(z.real), abs(z.imag)
    larger, smaller = select(x < y, Pair(y, x), Pair(x, y))
    near_one = ((larger - 1) * (larger + 1) + smaller * smaller).apply(LOG1P) * 0.5
    real = (abs(larger - 1) < 0.5).choose(near_one, _log_magnitude(z))
    return Pair(real, z.imag.apply(ATAN2, z.real))


def _log1p(z: Pair) -> Pair:
    x, y = z
    near_zero = (x * (x + 2) + y * y).apply(LOG1P) * 0.5
    is_near = (abs(x) < 0.5) & (abs(y) < 0.5)
    return Pair(is_near.choose(near_zero, _log_magnitude(Pair(x + 1, y))), y.apply(ATAN2, x + 1))


def _times(a: Term, b: Term) -> Term:
    """The product, in which a zero outweighs an infinity or a NaN."""
    signs = a.bits() ^ b.bits()
    return (a.equals(0) | b.equals(0)).choose((signs & int64.lowest).from_bits(float64), a * b)


def _direction(z: Pair) -> Pair:
    """`exp(1j * z.imag)`. At an infinite distance, a result stays infinite whatever the angle."""
    x, y = z
    return Pair((x.is_infinite() & ~y.is_finite()).choose(1, y.apply(COS)), y.apply(SIN))


def _exp(z: Pair) -> Pair:
    x, y = z
    # In two factors, since a small sine or cosine can bring a huge exponential back in range.
    first = (x > _STEEP).choose(x * 0.5, x).apply(EXP)
    second = (x > _STEEP).choose(first, 1)
    cosine, sine = _direction(z)
    zero = x.like(0).with_sign_of(y.is_finite().choose(sine, y))
    imag = (y.equals(0) | x.equals(-math.inf)).choose(zero, first * sine * second)
    return Pair(first * cosine * second, imag)


def _expm1(z: Pair) -> Pair:
    x, y = z
    real, imag = _exp(z)
    half_sine = (y * 0.5).apply(SIN)
    near = x.apply(primitives.EXPM1) * y.apply(COS) - half_sine * half_sine * 2
    # Adding zero turns -0.0 into the 0.0 that the standard asks for.
    return Pair((abs(x) < 1).choose(near + 0, real - 1), imag)


def _hyperbolic(x: Term) -> tuple[Term, Term, Term]:
    """The hyperbolic sine and cosine, less a common factor that keeps them finite; and that."""
    is_steep = abs(x) > _STEEP
    x = is_steep.choose(x * 0.5, x)
    cosh = x.apply(primitives.COSH)
    return x.apply(primitives.SINH), cosh, is_steep.choose(cosh + cosh, 1)


def _sinh(z: Pair) -> Pair:
    (sinh, cosh, rest), (cosine, sine) = _hyperbolic(z.real), _direction(z)
    return Pair(_times(sinh, cosine) * rest, _times(_times(cosh, sine), rest))


def _cosh(z: Pair) -> Pair:
    (sinh, cosh, rest), (cosine, sine) = _hyperbolic(z.real), _direction(z)
    return Pair(cosh * cosine * rest, _times(_times(sinh, sine), rest))


def _tanh(z: Pair) -> Pair:
    x, y = z
    tangent, sinh = y.apply(primitives.TAN), x.apply(primitives.SINH)
    secant_squared = tangent * tangent + 1
    divisor = secant_squared * sinh * sinh + 1
    near = Pair(secant_squared * (sinh * sinh + 1).sqrt() * sinh / divisor, tangent / divisor)
    fading = tangent / secant_squared * 4 * (abs(x) * -2).apply(EXP)
    far = Pair(x.like(1).with_sign_of(x), x.is_infinite().choose(x.like(0).with_sign_of(y), fading))
    real, imag = select(x.is_infinite() | ((abs(x) > 20) & y.is_finite()), far, near)
    return Pair(x.equals(0).choose(x, real), y.equals(0).choose(y, imag))


def _is_huge(z: Pair) -> Term:
    return (abs(z.real) > _HUGE) | (abs(z.imag) > _HUGE)


def _roots_about_one(z: Pair) -> tuple[Pair, Pair, Term]:
    """`sqrt(1 - z)`, `sqrt(1 + z)`, and the imaginary part of `asin(z)`."""
    x, y = z
    below, above = _sqrt(Pair(1 - x, -y)), _sqrt(Pair(x + 1, y))
    near = (below.real * above.imag - below.imag * above.real).apply(ASINH)
    return below, above, _is_huge(z).choose((_log_magnitude(z) + _LN2).with_sign_of(y), near)


def _asin(z: Pair) -> Pair:
    x, y = z
    below, above, imag = _roots_about_one(z)
    run = _is_huge(z).choose(abs(y), below.real * above.real - below.imag * above.imag)
    return Pair(x.equals(0).choose(x, x.apply(ATAN2, run)), imag)


def _acos(z: Pair) -> Pair:
    x, y = z
    below, above, imag = _roots_about_one(z)
    is_huge = _is_huge(z)
    angle = is_huge.choose(abs(y), below.real).apply(ATAN2, is_huge.choose(x, above.real))
    return Pair(x.equals(0).choose(math.pi / 2, is_huge.choose(angle, angle + angle)), -imag)


def _acosh(z: Pair) -> Pair:
    real, imag = _acos(z)
    return Pair(abs(imag), real.with_sign_of(z.imag))


def _atanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    near = Pair(
        (x * 4 / (gap * gap + y * y)).apply(LOG1P) * 0.25,
        (y + y).apply(ATAN2, gap * (x + 1) - y * y) * 0.5,
    )
    # Far out, it is 1 / z and a quarter turn.
    half = hypot(x * 0.5, y * 0.5)
    is_lost = y.is_nan() | (x.is_nan() & y.is_finite())
    far = Pair(
        half.is_infinite().choose(0, x * 0.25 / half / half),
        is_lost.choose(y.like(math.nan), y.like(math.pi / 2).with_sign_of(y)),
    )
    real, imag = select(_is_huge(z), far, near)
    # Beside the pole, the square of `y` may underflow.
    is_polar = gap.equals(0) & (abs(y) < 1 / _HUGE)
    real = is_polar.choose((_LN2 - abs(y).apply(LOG)) * 0.5, real)
    return Pair(x.equals(0).choose(x, real).with_sign_of(z.real), imag)


def _power(z: Pair, w: Pair) -> Pair:
    logarithm = _log(z)
    exponent = Pair(
        _times(w.real, logarithm.real) - _times(w.imag, logarithm.imag),
        _times(w.real, logarithm.imag) + _times(w.imag, logarithm.real),
    )
    count = abs(w.real).astype(int64)
    whole, square = z.like(1), z
    for bit in range(_EXPONENT_BITS):
        whole = select((count & 1 << bit).equals(0), whole, multiply(whole, square))
        square = multiply(square, square)
    is_whole = w.imag.equals(0) & count.astype(float64).equals(abs(w.real))
    is_whole &= (count < 1 << _EXPONENT_BITS) & whole.real.is_finite() & whole.imag.is_finite()
    whole = select(w.real < 0, divide(z.like(1), whole), whole)
    return select(z.equals(0) & (w.real > 0), z.like(0), select(is_whole, whole, _exp(exponent)))


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """`function(1j * z) / 1j`, for an odd function that commutes with conjugation."""
    return lambda z: function(z.swapped()).swapped()


def _in_float64(function: Callable[..., Pair]) -> Callable[..., Pair]:
    return lambda *pairs: function(*(z.astype(float64) for z in pairs)).astype(pairs[0].real.dtype)


def power(z: Pair, w: Pair) -> Pair:
    """A square has the bits of `z * z`, which is how the frontend writes a literal one."""
    return select(w.equals(2), multiply(z, z), _in_float64(_power)(z, w))


RULES: dict[Primitive, Callable[..., Pair]] = {
    primitives.SELECT: select,
    primitives.NEGATE: lambda z: Pair(-z.real, -z.imag),
    primitives.ADD: lambda z, w: Pair(z.real + w.real, z.imag + w.imag),
    primitives.SUBTRACT: lambda z, w: Pair(z.real - w.real, z.imag - w.imag),
    primitives.MULTIPLY: multiply,
    primitives.DIVIDE: divide,
    primitives.POWER: power,
    primitives.SQRT: _sqrt,
    primitives.EXP: _in_float64(_exp),
    primitives.EXPM1: _in_float64(_expm1),
    primitives.LOG: _in_float64(_log),
    primitives.LOG1P: _in_float64(_log1p),
    primitives.LOG2: _in_float64(lambda z: _log(z).scaled(math.log2(math.e))),
    primitives.LOG10: _in_float64(lambda z: _log(z).scaled(math.log10(math.e))),
    primitives.SIN: _in_float64(_turned(_sinh)),
    primitives.COS: _in_float64(lambda z: _cosh(Pair(-z.imag, z.real))),
    primitives.TAN: _in_float64(_turned(_tanh)),
    primitives.ASIN: _in_float64(_asin),
    primitives.ACOS: _in_float64(_acos),
    primitives.ATAN: _in_float64(_turned(_atanh)),
    primitives.SINH: _in_float64(_sinh),
    primitives.COSH: _in_float64(_cosh),
    primitives.TANH: _in_float64(_tanh),
    primitives.ASINH: _in_float64(_turned(_asin)),
    primitives.ACOSH: _in_float64(_acosh),
    primitives.ATANH: _in_float64(_atanh),
}
