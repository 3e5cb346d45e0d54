"""Arithmetic and rounding, element by element."""

from __future__ import annotations

from typing import Any

from tarry.core.dtypes import ALL, NUMBERS
from tarry.core.errors import ArgumentError, DTypeError
from tarry.frontend import importing, mapping
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term, exact
from tarry.frontend.mapping import apply
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive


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


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def floor_divide(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The quotient rounded down, `x1 // x2`. An integer divided by zero gives 0.

    >>> ty.floor_divide(ty.asarray([7, -7]), 2).tolist()
    [3, -4]
    """
    return apply(primitives.FLOOR_DIVIDE, x1, x2, out=out, action="divide")


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def remainder(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """What `floor_divide` leaves, `x1 % x2`. It has the sign of `x2`.

    >>> ty.remainder(ty.asarray([7, -7]), 3).tolist()
    [1, 2]
    """
    return apply(primitives.REMAINDER, x1, x2, out=out, action="divide")


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def pow(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The power, `x1 ** x2`.

    >>> ty.pow(ty.asarray([2, 3]), 2).tolist()
    [4, 9]
    """
    dtype = mapping.common_dtype([x1, x2])
    exponent: Any = x2
    if importing.is_number(exponent):
        if dtype.is_integer and exponent < 0:
            raise ArgumentError("integers have no negative powers: convert to a float with astype")
        # The one product that is rounded once, and so is the correctly rounded power.
        if exponent == 2:
            return mapping.mapped("square", lambda x: (Term(x) * Term(x)).node, [x1], [dtype], out)
    return apply(primitives.POWER, x1, x2, out=out)


@operation(x1=ALL, x2=ALL, promotes=True)
def maximum(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair. NaN wins.

    >>> ty.maximum(ty.asarray([1, 5]), 3).tolist()
    [3, 5]
    """
    return apply(primitives.MAXIMUM, x1, x2, out=out)


@operation(x1=ALL, x2=ALL, promotes=True)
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
    """The magnitude.

    >>> ty.abs(ty.asarray([1, -2])).tolist()
    [1, 2]
    """
    return apply(primitives.ABS, x, out=out)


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
    """-1, 0 or 1, by the sign. NaN stays NaN.

    >>> ty.sign(ty.asarray([-3.0, 0.0, 2.0])).tolist()
    [-1.0, 0.0, 1.0]
    """

    def formula(x: Term) -> Term:
        rest = (x < 0).choose(x.like(-1), x.apply(primitives.ABS)) if x.dtype.lowest < 0 else x
        return (x > 0).choose(x.like(1), rest)

    return exact(formula, x, out=out)


def _rounded(primitive: Primitive, x: Tensor, out: Tensor | None) -> Tensor:
    return apply(primitive, x, out=out) if x.dtype.is_float else positive(x, out=out)


@operation(x=NUMBERS)
def floor(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number at or below.

    >>> ty.floor(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-2.0, 0.0, 2.0]
    """
    return _rounded(primitives.FLOOR, x, out)


@operation(x=NUMBERS)
def ceil(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number at or above.

    >>> ty.ceil(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-1.0, 1.0, 3.0]
    """
    return _rounded(primitives.CEIL, x, out)


@operation(x=NUMBERS)
def trunc(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number towards zero.

    >>> ty.trunc(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-1.0, 0.0, 2.0]
    """
    return _rounded(primitives.TRUNC, x, out)


@operation(x=NUMBERS)
def round(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """The nearest whole number. A tie goes to the even one.

    >>> ty.round(ty.asarray([-1.5, 0.5, 2.75])).tolist()
    [-2.0, 0.0, 3.0]
    """
    return _rounded(primitives.ROUND, x, out)


@operation(x=NUMBERS)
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
        if dtype.is_integer and mapping.common_dtype([bound]).is_float:
            raise DTypeError(f"clip keeps the dtype {dtype}, so its limits must be integers")
        is_whole = dtype.is_integer and importing.is_number(bound)
        if is_whole and (bound <= widest if primitive is primitives.MAXIMUM else bound >= widest):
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
