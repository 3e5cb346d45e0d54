"""Derivatives of element-wise primitives and composites.

Each is a function for each operand. It takes the cotangent `g`, the result `y` and the operands,
and gives `g` times the partial derivative.

A complex value's cotangent is that of its real part plus `1j` times that of its imaginary part.
For a holomorphic function, `g` is therefore multiplied by the conjugate of the derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import TypeAlias

from tarry.ir import primitives, tape
from tarry.ir.primitives import COS, COSH, ERF, EXP, LOG, POWER, SIN, SINH, TANH
from tarry.ir.term import Term, hypot
from tarry.transforms.gradients.cotangents import Cotangent, Masked, Total
from tarry.transforms.gradients.step import Cotangents, Rule, Step
from tarry.transforms.gradients.terms import differs

Partial: TypeAlias = Callable[..., Term | Masked]


def _rule(*partials: Partial | None, is_holomorphic: bool = False) -> Rule:
    def rule(step: Step, total: Total) -> Cotangents:
        (g, mask), values = total.masked(), [step.result, *step.operands]
        if is_holomorphic and g.dtype.is_complex:
            values = [each.conjugate() for each in values]
        found: list[Cotangent | None] = []
        for partial, is_needed in zip(partials, step.needs):
            share = partial(g, *values) if partial and is_needed else None
            found.append(
                Masked(share, mask) if isinstance(share, Term) else share and share.within(mask)
            )
        return found

    return rule


def _holomorphic(*partials: Partial) -> Rule:
    """On a branch cut the sign of a zero picks the side, and conjugation keeps to that side."""
    return _rule(*partials, is_holomorphic=True)


def _convert(g: Term, y: Term, x: Term) -> Term:
    return (g if x.dtype.is_complex else g.real).astype(x.dtype)


def _signed(g: Term, is_negative: Term, x: Term) -> Masked:
    """`g` or its negative, but zero at the kink where `x` is, and NaN where `x` is."""
    return Masked(x.is_nan().choose(x, is_negative.choose(-g, g)), differs(x, 0))


def _share(g: Term, loses: Term, a: Term, b: Term) -> Masked:
    """What an operand of a maximum or minimum gets. A tie is split."""
    return Masked(a.equals(b).choose(g * 0.5, g), ~loses)


def _by_base(g: Term, y: Term, base: Term, exponent: Term) -> Masked:
    slope = exponent * base.apply(POWER, exponent - 1)
    return Masked(g * slope, differs(base, 0) | differs(exponent, 0))


def _by_exponent(g: Term, y: Term, base: Term, exponent: Term) -> Masked:
    return Masked(g * y * base.apply(LOG), differs(base, 0) | (exponent.real < 0))


def _over_squared_length(g: Term, top: Term, a: Term, b: Term) -> Masked:
    length = hypot(a, b)
    return Masked(g * (top / length) / length, differs(length, 0))


def _root_of_one_less_square(x: Term) -> Term:
    return ((1 - x) * (x + 1)).sqrt()


def _asinh(g: Term, y: Term, x: Term) -> Term:
    return g / ((x * x + 1).sqrt() if x.dtype.is_complex else hypot(x, x.like(1)))


def _sigmoid(x: Term) -> Term:
    return tape.composite("sigmoid", 1 / ((-x).apply(EXP) + 1), x)


def _log_sum_share(g: Term, a: Term, b: Term) -> Term:
    # Equal infinities have no difference. Equal numbers keep theirs, for the second derivative.
    return g * _sigmoid((a.equals(b) & a.is_infinite()).choose(0, a - b))


def _silu(g: Term, y: Term, x: Term) -> Term:
    share = _sigmoid(x)
    return g * share * (x * (1 - share) + 1)


# These two take the curve at -x. At x it would be the forward pass's own value, which would then
# be kept in memory until now, and it is cheaper to compute again.
def _gelu(g: Term, y: Term, x: Term) -> Term:
    below = (1 - (x * -math.sqrt(0.5)).apply(ERF)) * 0.5
    return g * (below + x * (x * x * -0.5).apply(EXP) * (1 / math.sqrt(2 * math.pi)))


def _gelu_tanh(g: Term, y: Term, x: Term) -> Term:
    scale, square = math.sqrt(2 / math.pi), x * x
    curve = (x * (square * (-0.044715 * scale) - scale)).apply(TANH)
    slope = square * (3 * 0.044715 * scale) + scale
    return g * (1 - curve) * (x * slope * (curve + 1) + 1) * 0.5


def _same(g: Term, *_: Term) -> Term:
    return g


PRIMITIVES: dict[Hashable, Rule] = {
    primitives.CONVERT: _rule(_convert),
    primitives.SELECT: _rule(
        None,
        lambda g, y, condition, a, b: Masked(g, condition),
        lambda g, y, condition, a, b: Masked(g, ~condition),
    ),
    primitives.NEGATE: _rule(lambda g, y, x: -g),
    primitives.ABS: _rule(lambda g, y, x: _signed(g, x < 0, x)),
    primitives.ADD: _rule(_same, _same),
    primitives.SUBTRACT: _rule(_same, lambda g, y, a, b: -g),
    primitives.MULTIPLY: _holomorphic(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    primitives.DIVIDE: _holomorphic(lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
    primitives.REMAINDER: _rule(
        _same, lambda g, y, a, b: -(g * a.apply(primitives.FLOOR_DIVIDE, b))
    ),
    primitives.POWER: _holomorphic(_by_base, _by_exponent),
    primitives.MAXIMUM: _rule(
        lambda g, y, a, b: _share(g, a < b, a, b), lambda g, y, a, b: _share(g, b < a, a, b)
    ),
    primitives.MINIMUM: _rule(
        lambda g, y, a, b: _share(g, b < a, a, b), lambda g, y, a, b: _share(g, a < b, a, b)
    ),
    **dict.fromkeys(
        (
            primitives.FLOOR,
            primitives.CEIL,
            primitives.TRUNC,
            primitives.ROUND,
            primitives.FLOOR_DIVIDE,
        ),
        lambda step, total: (),
    ),
    primitives.SQRT: _holomorphic(lambda g, y, x: g / (y + y)),
    primitives.EXP: _holomorphic(lambda g, y, x: g * y),
    primitives.EXPM1: _holomorphic(lambda g, y, x: g * x.apply(EXP)),
    primitives.LOG: _holomorphic(lambda g, y, x: g / x),
    primitives.LOG1P: _holomorphic(lambda g, y, x: g / (x + 1)),
    primitives.LOG2: _holomorphic(lambda g, y, x: g / (x * math.log(2))),
    primitives.LOG10: _holomorphic(lambda g, y, x: g / (x * math.log(10))),
    primitives.SIN: _holomorphic(lambda g, y, x: g * x.apply(COS)),
    primitives.COS: _holomorphic(lambda g, y, x: -(g * x.apply(SIN))),
    primitives.TAN: _holomorphic(lambda g, y, x: g * (y * y + 1)),
    primitives.ASIN: _holomorphic(lambda g, y, x: g / _root_of_one_less_square(x)),
    primitives.ACOS: _holomorphic(lambda g, y, x: -(g / _root_of_one_less_square(x))),
    primitives.ATAN: _holomorphic(lambda g, y, x: g / (x * x + 1)),
    primitives.ATAN2: _rule(
        lambda g, y, a, b: _over_squared_length(g, b, a, b),
        lambda g, y, a, b: _over_squared_length(g, -a, a, b),
    ),
    primitives.SINH: _holomorphic(lambda g, y, x: g * x.apply(COSH)),
    primitives.COSH: _holomorphic(lambda g, y, x: g * x.apply(SINH)),
    primitives.TANH: _holomorphic(lambda g, y, x: g * (1 - y * y)),
    primitives.ASINH: _holomorphic(_asinh),
    primitives.ACOSH: _holomorphic(lambda g, y, x: g / ((x - 1).sqrt() * (x + 1).sqrt())),
    primitives.ATANH: _holomorphic(lambda g, y, x: g / ((1 - x) * (x + 1))),
    primitives.ERF: _rule(lambda g, y, x: g * (-(x * x)).apply(EXP) * (2 / math.sqrt(math.pi))),
    primitives.REAL: _rule(lambda g, y, z: Term.complex(g, g.like(0))),
    primitives.IMAG: _rule(lambda g, y, z: Term.complex(g.like(0), g)),
    primitives.COMPLEX: _rule(lambda g, y, a, b: g.real, lambda g, y, a, b: g.imag),
}

COMPOSITES: dict[Hashable, Rule] = {
    # By the result, which the next layer keeps anyway, so the operand is never stored.
    "relu": _rule(lambda g, y, x: Masked(g, differs(y, 0))),
    "sigmoid": _rule(lambda g, y, x: g * y * (1 - y)),
    "silu": _rule(_silu),
    "gelu": _rule(_gelu),
    "gelu_tanh": _rule(_gelu_tanh),
    "norm": _rule(lambda g, y, x: Masked(g, differs(y, 0))),
    "logaddexp": _rule(
        lambda g, y, a, b: _log_sum_share(g, a, b), lambda g, y, a, b: _log_sum_share(g, b, a)
    ),
    "copysign": _rule(lambda g, y, x: _signed(g, differs(y, x), x)),
    "nextafter": _rule(_same),
    "unknown": _rule(lambda g, y, x: g * math.nan),
}
