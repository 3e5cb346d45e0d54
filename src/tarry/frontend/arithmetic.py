"""Arithmetic and rounding, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tarry.core.dtypes import ALL, NUMBERS, ORDERED, REALS
from tarry.core.errors import ArgumentError, DTypeError
from tarry.frontend import importing, mapping, record
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import exact, rounded_once
from tarry.frontend.mapping import apply
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.tape import level_at_zero
from tarry.ir.term import Term, length, safe_scale


@operation(x1=ALL, x2=ALL, promotes=True)
def add(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The sum, `x1 + x2`.

    >>> ty.add(ty.asarray([1, 2]), 10).tolist()
    [11, 12]
    """
    return apply(primitives.ADD, x1, x2, out=out, action="add")


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def subtract(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The difference, `x1 - x2`.

    >>> ty.subtract(ty.asarray([1, 2]), 10).tolist()
    [-9, -8]
    """
    return apply(primitives.SUBTRACT, x1, x2, out=out, action="subtract")


@operation(x1=ALL, x2=ALL, promotes=True)
def multiply(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The product, `x1 * x2`.

    >>> ty.multiply(ty.asarray([1, 2]), 0.5).tolist()
    [0.5, 1.0]
    """
    return apply(primitives.MULTIPLY, x1, x2, out=out, action="multiply")


@operation(x1=ALL, x2=ALL, promotes=True)
def divide(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The quotient, `x1 / x2`. Integers give the default float.

    >>> ty.divide(ty.asarray([1, 2]), 4).tolist()
    [0.25, 0.5]
    """
    return apply(primitives.DIVIDE, x1, x2, out=out, action="divide")


@operation(x1=REALS, x2=REALS, promotes=True)
def floor_divide(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The quotient rounded down, `x1 // x2`. An integer divided by zero gives 0.

    >>> ty.floor_divide(ty.asarray([7, -7]), 2).tolist()
    [3, -4]
    """
    return apply(primitives.FLOOR_DIVIDE, x1, x2, out=out, action="divide")


@operation(x1=REALS, x2=REALS, promotes=True)
def remainder(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """What `floor_divide` leaves, `x1 % x2`. It has the sign of `x2`.

    >>> ty.remainder(ty.asarray([7, -7]), 3).tolist()
    [1, 2]
    """
    return apply(primitives.REMAINDER, x1, x2, out=out, action="divide")


# The general routine computes these powers by the same formulas, so the bits are the same.
_SIMPLE_POWERS: dict[float, Callable[[Term], Term]] = {
    -1: lambda x: 1 / x,
    0.5: lambda x: x.equals(-math.inf).choose(math.inf, x.sqrt() + 0),
    3: lambda x: x * x * x,
}


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def pow(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The power, `x1 ** x2`.

    >>> ty.pow(ty.asarray([2, 3]), 2).tolist()
    [4, 9]
    """
    dtype = mapping.common_dtype([x1, x2])
    exponent: Any = x2
    if dtype.is_integer and importing.is_number(exponent) and exponent < 0:
        raise ArgumentError("integers have no negative powers: convert to a float with astype")
    # A compiled function's argument is left alone: to look at it would tie the code to its value.
    if type(exponent) in (int, float):
        if exponent == 2:
            return mapping.mapped("square", lambda x: (Term(x) * Term(x)).node, [x1], [dtype], out)
        if dtype.is_float and exponent in _SIMPLE_POWERS:
            return rounded_once(_SIMPLE_POWERS[exponent], x1, out=out)
    return apply(primitives.POWER, x1, x2, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def maximum(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair. NaN wins.

    >>> ty.maximum(ty.asarray([1, 5]), 3).tolist()
    [3, 5]
    """
    return apply(primitives.MAXIMUM, x1, x2, out=out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def minimum(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The lesser of each pair. NaN wins.

    >>> ty.minimum(ty.asarray([1, 5]), 3).tolist()
    [1, 3]
    """
    return apply(primitives.MINIMUM, x1, x2, out=out)


@operation(x=NUMBERS)
def negative(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The negation, `-x`.

    >>> ty.negative(ty.asarray([1, -2])).tolist()
    [-1, 2]
    """
    return apply(primitives.NEGATE, x, out=out)


@operation(x=NUMBERS)
def positive(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """A copy, `+x`.

    >>> ty.positive(ty.asarray([1, -2])).tolist()
    [1, -2]
    """
    return exact(lambda x: x, x, out=out)


@operation(x=NUMBERS)
def abs(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The magnitude. That of a complex number is real.

    >>> ty.abs(ty.asarray([1, -2])).tolist()
    [1, 2]
    """
    if x.dtype.is_complex:
        return exact(lambda z: level_at_zero(z.__abs__()), x, out=out)
    return apply(primitives.ABS, x, out=out)


def _part(take: Callable[[Term], Term], x: Tensor, out: Tensor | None) -> Tensor:
    made = exact(take, x, out=out)
    if out is not None:
        return made
    # NumPy's is a view, so a write to it would be meant for `x`, and be lost.
    sealed = record.as_part(made)
    sealed._names = made._names
    return sealed


@operation(x=ALL)
def real(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The real part. A real tensor is its own; that of a complex one cannot be written to.

    >>> ty.real(ty.asarray([1 + 2j])).tolist()
    [1.0]
    """
    return x if out is None and not x.dtype.is_complex else _part(lambda z: z.real, x, out)


@operation(x=ALL)
def imag(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The imaginary part, which cannot be written to. That of a real number is zero.

    >>> ty.imag(ty.asarray([1 + 2j])).tolist()
    [2.0]
    """
    return _part(lambda z: z.imag, x, out)


@operation(x=ALL)
def conj(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The complex conjugate. A real number is its own.

    >>> ty.conj(ty.asarray([1 + 2j])).tolist()
    [(1-2j)]
    """
    return exact(Term.conjugate, x, out=out)


@operation(x=NUMBERS)
def square(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`x * x`.

    >>> ty.square(ty.asarray([3, -2])).tolist()
    [9, 4]
    """
    return exact(lambda x: x * x, x, out=out)


@operation(x=ALL)
def reciprocal(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`1 / x`.

    >>> ty.reciprocal(ty.asarray([2.0, -4.0])).tolist()
    [0.5, -0.25]
    """
    return exact(lambda x: 1 / x, x, out=out, floating=True)


@operation(x=NUMBERS)
def sign(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1, by the sign. NaN stays NaN. A complex number gives `x / abs(x)`, or 0.

    >>> ty.sign(ty.asarray([-3.0, 0.0, 2.0])).tolist()
    [-1.0, 0.0, 1.0]
    """

    def formula(x: Term) -> Term:
        rest = (x < 0).choose(x.like(-1), x.apply(primitives.ABS)) if x.dtype.lowest < 0 else x
        return (x > 0).choose(x.like(1), rest)

    def direction(z: Term) -> Term:
        scale = safe_scale(z.real, z.imag)
        across, up = z.real * scale, z.imag * scale
        size = length(across, up)
        return size.equals(0).choose(0, Term.complex(across / size, up / size))

    return exact(direction if x.dtype.is_complex else formula, x, out=out)


def _rounded(primitive: Primitive, x: Tensor, out: Tensor | None) -> Tensor:
    return apply(primitive, x, out=out) if x.dtype.is_float else positive(x, out=out)


@operation(x=REALS)
def floor(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number at or below.

    >>> ty.floor(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-2.0, 0.0, 2.0]
    """
    return _rounded(primitives.FLOOR, x, out)


@operation(x=REALS)
def ceil(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number at or above.

    >>> ty.ceil(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-1.0, 1.0, 3.0]
    """
    return _rounded(primitives.CEIL, x, out)


@operation(x=REALS)
def trunc(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number towards zero.

    >>> ty.trunc(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-1.0, 0.0, 2.0]
    """
    return _rounded(primitives.TRUNC, x, out)


@operation(x=NUMBERS)
def round(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number. A tie goes to the even one. Complex parts are rounded apart.

    >>> ty.round(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-2.0, 0.0, 3.0]
    """

    def by_parts(z: Term) -> Term:
        return Term.complex(z.real.apply(primitives.ROUND), z.imag.apply(primitives.ROUND))

    return exact(by_parts, x, out=out) if x.dtype.is_complex else _rounded(primitives.ROUND, x, out)


@operation(x=REALS)
def clip(
    x: Tensor,
    /,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` held between two limits, in its own dtype.

    >>> ty.clip(ty.asarray([-3, 1, 9]), 0, 5).tolist()
    [0, 1, 5]
    """
    dtype = x.dtype
    steps, operands = [], [x]
    for primitive, limit, widest in (
        (primitives.MAXIMUM, min, dtype.lowest),
        (primitives.MINIMUM, max, dtype.highest),
    ):
        if limit is None:
            continue
        bound = importing.as_operands([x, limit])[1]
        if mapping.common_dtype([bound]).is_complex:
            raise DTypeError("complex numbers have no order, so clip's limits must be real")
        if dtype.is_integer and mapping.common_dtype([bound]).is_float:
            raise DTypeError(f"clip keeps the dtype {dtype}, so its limits must be integers")
        # A dtype with no infinity may be unable to hold a limit that it could never pass.
        may_pass = math.isfinite(widest) and importing.is_number(bound)
        if may_pass and (bound <= widest if primitive is primitives.MAXIMUM else bound >= widest):
            continue
        steps.append(primitive)
        operands.append(bound)

    def clipped(node: Node, *bounds: Node) -> Node:
        for primitive, bound in zip(steps, bounds):
            node = build.elementwise(primitive, node, bound)
        return build.convert(node, dtype)

    # A limit of a wider dtype is compared before it is narrowed, or it could wrap.
    common = mapping.common_dtype(operands)
    return mapping.mapped("clip", clipped, operands, [common] * len(operands), out)
