"""Comparisons, tests of floats, logic, bits and `where`."""

from __future__ import annotations

import functools
import math
from typing import Any

from tarry.core.dtypes import ALL, INTEGERS, ORDERED, bool_, float8_e4m3fn, float64
from tarry.frontend import importing, mapping
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import BITS, operation
from tarry.frontend.formulas import exact
from tarry.frontend.mapping import apply
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.term import Term


def _compare(
    primitive: Primitive, x1: Any, x2: Any, out: Tensor | None, swap: bool = False
) -> Tensor:
    # That dtype would turn a number beyond its range into NaN.
    if getattr(x1 if isinstance(x1, Tensor) else x2, "dtype", None) is not float8_e4m3fn:
        made = mapping.quick(primitive, x2, x1) if swap else mapping.quick(primitive, x1, x2)
        if made is not None:
            return mapping.deliver(made, out)
    operands = [x1, x2]
    dtype = mapping.common_dtype(operands)
    is_bounded = dtype.is_integer or dtype is float8_e4m3fn
    if is_bounded and isinstance(x1, Tensor) != isinstance(x2, Tensor):
        # A number that the dtype cannot hold is beyond every element, as an infinity is.
        place = int(isinstance(x1, Tensor))
        if operands[place] < dtype.lowest or operands[place] > dtype.highest:
            operands[place], dtype = math.inf if operands[place] > 0 else -math.inf, float64

    def compare(left: Node, right: Node) -> Node:
        return build.elementwise(primitive, *((right, left) if swap else (left, right)))

    return mapping.mapped("compare", compare, operands, [dtype, dtype], out)


@operation(x1=ALL, x2=ALL, promotes=True)
def equal(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 == x2`.

    >>> ty.equal(ty.asarray([1, 2, 3]), 2).tolist()
    [False, True, False]
    """
    return _compare(primitives.EQUAL, x1, x2, out)


@operation(x1=ALL, x2=ALL, promotes=True)
def not_equal(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 != x2`.

    >>> ty.not_equal(ty.asarray([1, 2, 3]), 2).tolist()
    [True, False, True]
    """
    return _compare(primitives.NOT_EQUAL, x1, x2, out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def less(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 < x2`.

    >>> ty.less(ty.asarray([1, 2, 3]), 2).tolist()
    [True, False, False]
    """
    return _compare(primitives.LESS, x1, x2, out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def less_equal(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 <= x2`.

    >>> ty.less_equal(ty.asarray([1, 2, 3]), 2).tolist()
    [True, True, False]
    """
    return _compare(primitives.LESS_EQUAL, x1, x2, out)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def greater(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 > x2`.

    >>> ty.greater(ty.asarray([1, 2, 3]), 2).tolist()
    [False, False, True]
    """
    return _compare(primitives.LESS, x1, x2, out, swap=True)


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def greater_equal(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 >= x2`.

    >>> ty.greater_equal(ty.asarray([1, 2, 3]), 2).tolist()
    [False, True, True]
    """
    return _compare(primitives.LESS_EQUAL, x1, x2, out, swap=True)


@operation(x=ALL)
def isnan(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is NaN.

    >>> ty.isnan(ty.asarray([1.0, ty.nan])).tolist()
    [False, True]
    """
    return exact(Term.is_nan, x, out=out)


@operation(x=ALL)
def isinf(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is an infinity.

    >>> ty.isinf(ty.asarray([1.0, -ty.inf])).tolist()
    [False, True]
    """
    return exact(Term.is_infinite, x, out=out)


@operation(x=ALL)
def isfinite(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is neither an infinity nor NaN.

    >>> ty.isfinite(ty.asarray([1.0, ty.inf, ty.nan])).tolist()
    [True, False, False]
    """
    return exact(Term.is_finite, x, out=out)


@operation(x=ORDERED)
def signbit(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """Whether the sign bit is set.

    >>> ty.signbit(ty.asarray([0.0, -0.0, -1.0])).tolist()
    [False, True, True]
    """
    return exact(lambda x: (x.bits() if x.dtype.is_float else x) < 0, x, out=out)


def _logical(primitive: Primitive, operands: list[Any], out: Tensor | None) -> Tensor:
    compute = functools.partial(build.elementwise, primitive)
    return mapping.mapped("combine", compute, operands, [bool_] * len(operands), out)


@operation(x1=ALL, x2=ALL, promotes=True)
def logical_and(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """Whether both are true, or not zero.

    >>> ty.logical_and(ty.asarray([True, False]), True).tolist()
    [True, False]
    """
    return _logical(primitives.AND, [x1, x2], out)


@operation(x1=ALL, x2=ALL, promotes=True)
def logical_or(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """Whether either is true, or not zero.

    >>> ty.logical_or(ty.asarray([True, False]), True).tolist()
    [True, True]
    """
    return _logical(primitives.OR, [x1, x2], out)


@operation(x1=ALL, x2=ALL, promotes=True)
def logical_xor(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """Whether just one is true, or not zero.

    >>> ty.logical_xor(ty.asarray([True, False]), True).tolist()
    [False, True]
    """
    return _logical(primitives.XOR, [x1, x2], out)


@operation(x=ALL)
def logical_not(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is false, or zero.

    >>> ty.logical_not(ty.asarray([True, False])).tolist()
    [False, True]
    """
    return _logical(primitives.NOT, [x], out)


@operation(x1=BITS, x2=BITS, promotes=True)
def bitwise_and(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 & x2`.

    >>> ty.bitwise_and(ty.asarray([5, 6]), 3).tolist()
    [1, 2]
    """
    return apply(primitives.AND, x1, x2, out=out, action="combine")


@operation(x1=BITS, x2=BITS, promotes=True)
def bitwise_or(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 | x2`.

    >>> ty.bitwise_or(ty.asarray([4, 6]), 3).tolist()
    [7, 7]
    """
    return apply(primitives.OR, x1, x2, out=out, action="combine")


@operation(x1=BITS, x2=BITS, promotes=True)
def bitwise_xor(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 ^ x2`.

    >>> ty.bitwise_xor(ty.asarray([5, 6]), 3).tolist()
    [6, 5]
    """
    return apply(primitives.XOR, x1, x2, out=out, action="combine")


@operation(x=BITS)
def bitwise_invert(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`~x`.

    >>> ty.bitwise_invert(ty.asarray([0, 5])).tolist()
    [-1, -6]
    """
    return apply(primitives.NOT, x, out=out)


@operation(x1=INTEGERS, x2=INTEGERS, promotes=True)
def bitwise_left_shift(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 << x2`. A shift by the width or more gives 0.

    >>> ty.bitwise_left_shift(ty.asarray([1, 3]), 2).tolist()
    [4, 12]
    """
    return apply(primitives.SHIFT_LEFT, x1, x2, out=out, action="shift")


@operation(x1=INTEGERS, x2=INTEGERS, promotes=True)
def bitwise_right_shift(x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1 >> x2`. A shift by the width or more leaves only the sign.

    >>> ty.bitwise_right_shift(ty.asarray([8, -8]), 2).tolist()
    [2, -2]
    """
    return apply(primitives.SHIFT_RIGHT, x1, x2, out=out, action="shift")


@operation(condition=ALL)
def where(condition: Tensor, x1: Operand, x2: Operand, /, *, out: Tensor | None = None) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere.

    >>> ty.where(ty.asarray([True, False]), 1.0, ty.asarray([5.0, 6.0])).tolist()
    [1.0, 6.0]
    """
    operands = importing.as_operands([condition, x1, x2])
    dtype = mapping.common_dtype(operands[1:])
    select = functools.partial(build.elementwise, primitives.SELECT)
    return mapping.mapped("choose among", select, operands, [bool_, dtype, dtype], out)
