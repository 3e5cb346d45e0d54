"""Roots, exponentials and angles. Integers and bools are taken as the default float."""

from __future__ import annotations

from tarry.core.dtypes import ALL, FLOATS, ORDERED
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import exact, rounded_once
from tarry.frontend.mapping import apply
from tarry.frontend.tensor import Tensor
from tarry.ir import primitives, term
from tarry.ir.tape import composite, level_at_zero
from tarry.ir.term import Term


@operation(x=ALL)
def sqrt(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The square root.

    >>> print(f"{ty.sqrt(ty.asarray(2.0)):.4f}")
    1.4142
    """
    return apply(primitives.SQRT, x, out=out)


@operation(x=ALL)
def exp(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """e to the power `x`.

    >>> print(f"{ty.exp(ty.asarray(1.0)):.4f}")
    2.7183
    """
    return apply(primitives.EXP, x, out=out)


@operation(x=ALL)
def expm1(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`exp(x) - 1`, accurate near zero.

    >>> print(f"{ty.expm1(ty.asarray(0.5)):.4f}")
    0.6487
    """
    return apply(primitives.EXPM1, x, out=out)


@operation(x=ALL)
def log(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm.

    >>> print(f"{ty.log(ty.asarray(2.0)):.4f}")
    0.6931
    """
    return apply(primitives.LOG, x, out=out)


@operation(x=ALL)
def log1p(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + x)`, accurate near zero.

    >>> print(f"{ty.log1p(ty.asarray(0.5)):.4f}")
    0.4055
    """
    return apply(primitives.LOG1P, x, out=out)


@operation(x=ALL)
def log2(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 2.

    >>> print(f"{ty.log2(ty.asarray(8.0)):.4f}")
    3.0000
    """
    return apply(primitives.LOG2, x, out=out)


@operation(x=ALL)
def log10(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 10.

    >>> print(f"{ty.log10(ty.asarray(100.0)):.4f}")
    2.0000
    """
    return apply(primitives.LOG10, x, out=out)


@operation(x=ALL)
def sin(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The sine of an angle in radians.

    >>> print(f"{ty.sin(ty.asarray(0.5)):.4f}")
    0.4794
    """
    return apply(primitives.SIN, x, out=out)


@operation(x=ALL)
def cos(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The cosine of an angle in radians.

    >>> print(f"{ty.cos(ty.asarray(0.5)):.4f}")
    0.8776
    """
    return apply(primitives.COS, x, out=out)


@operation(x=ALL)
def tan(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The tangent of an angle in radians.

    >>> print(f"{ty.tan(ty.asarray(0.5)):.4f}")
    0.5463
    """
    return apply(primitives.TAN, x, out=out)


@operation(x=ALL)
def asin(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse sine, in radians.

    >>> print(f"{ty.asin(ty.asarray(0.5)):.4f}")
    0.5236
    """
    return apply(primitives.ASIN, x, out=out)


@operation(x=ALL)
def acos(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse cosine, in radians.

    >>> print(f"{ty.acos(ty.asarray(0.5)):.4f}")
    1.0472
    """
    return apply(primitives.ACOS, x, out=out)


@operation(x=ALL)
def atan(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse tangent, in radians.

    >>> print(f"{ty.atan(ty.asarray(1.0)):.4f}")
    0.7854
    """
    return apply(primitives.ATAN, x, out=out)


@operation(x=ALL)
def sinh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine.

    >>> print(f"{ty.sinh(ty.asarray(0.5)):.4f}")
    0.5211
    """
    return apply(primitives.SINH, x, out=out)


@operation(x=ALL)
def cosh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine.

    >>> print(f"{ty.cosh(ty.asarray(0.5)):.4f}")
    1.1276
    """
    return apply(primitives.COSH, x, out=out)


@operation(x=ALL)
def tanh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent.

    >>> print(f"{ty.tanh(ty.asarray(0.5)):.4f}")
    0.4621
    """
    return apply(primitives.TANH, x, out=out)


@operation(x=ALL)
def asinh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine.

    >>> print(f"{ty.asinh(ty.asarray(0.5)):.4f}")
    0.4812
    """
    return apply(primitives.ASINH, x, out=out)


@operation(x=ALL)
def acosh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine.

    >>> print(f"{ty.acosh(ty.asarray(2.0)):.4f}")
    1.3170
    """
    return apply(primitives.ACOSH, x, out=out)


@operation(x=ALL)
def atanh(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent.

    >>> print(f"{ty.atanh(ty.asarray(0.5)):.4f}")
    0.5493
    """
    return apply(primitives.ATANH, x, out=out)


@operation(x=ORDERED)
def erf(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The error function.

    >>> print(f"{ty.erf(ty.asarray(0.5)):.4f}")
    0.5205
    """
    return apply(primitives.ERF, x, out=out)


@operation(x=ALL)
def rsqrt(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`1 / sqrt(x)`.

    >>> ty.rsqrt(ty.asarray([4.0, 16.0])).tolist()
    [0.5, 0.25]
    """
    return rounded_once(lambda x: 1 / x.sqrt(), x, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def atan2(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point `(x2, x1)`, in radians.

    >>> print(f"{ty.atan2(ty.asarray(1.0), -1.0):.4f}")
    2.3562
    """
    return apply(primitives.ATAN2, x1, x2, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def hypot(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, with no overflow on the way.

    >>> ty.hypot(ty.asarray([3.0]), 4.0).tolist()
    [5.0]
    """
    return rounded_once(lambda a, b: level_at_zero(term.hypot(a, b)), x1, x2, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def logaddexp(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`log(exp(x1) + exp(x2))`, with no overflow on the way.

    >>> print(f"{ty.logaddexp(ty.asarray(1000.0), 1000.0):.2f}")
    1000.69
    """

    def formula(a: Term, b: Term) -> Term:
        # Equal infinities have no difference.
        gap = a.equals(b).choose(a.like(0), -abs(a - b))
        total = a.apply(primitives.MAXIMUM, b) + gap.apply(primitives.EXP).apply(primitives.LOG1P)
        return composite("logaddexp", total, a, b)

    return rounded_once(formula, x1, x2, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def copysign(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`.

    >>> ty.copysign(ty.asarray([1.0, -2.0]), -0.0).tolist()
    [-1.0, -2.0]
    """

    def formula(a: Term, b: Term) -> Term:
        return composite("copysign", a.with_sign_of(b), a)

    return exact(formula, x1, x2, out=out, floating=True)


@operation(x1=FLOATS, x2=FLOATS, promotes=True)
def nextafter(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The float next to `x1` in the direction of `x2`.

    >>> ty.nextafter(ty.asarray([16777216.0]), 0.0).tolist()
    [16777215.0]
    """

    def formula(a: Term, b: Term) -> Term:
        bits = a.bits()
        grows = (a < b).equals(a > 0)
        least = (b.bits() & bits.dtype.lowest) | 1
        moved = a.equals(0).choose(least, grows.choose(bits + 1, bits - 1)).from_bits(a.dtype)
        moved = (a.is_nan() | b.is_nan()).choose(a + b, a.equals(b).choose(b, moved))
        return composite("nextafter", moved, a)

    return exact(formula, x1, x2, out=out)
