"""Reductions that give two results from one pass over the data."""

from __future__ import annotations

from functools import cache

from tarry.core import guards
from tarry.core.dtypes import ORDERED, DType
from tarry.frontend import mapping, reductions, storage
from tarry.frontend.arguments import Axes, Axis
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.reductions import Rows
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive


def _pair(rows: Rows, first: Term, second: Term, keepdims: bool) -> tuple[Tensor, Tensor]:
    with storage.together():
        return rows.result(first, keepdims, None), rows.result(second, keepdims, None)


@cache
def _moments(dtype: DType) -> Combiner:
    """Chan's rule for merging two counts, means and sums of squared deviations; and a plain sum."""

    def combine(*both: Node) -> list[Node]:
        count, mean, squares, total, other_count, other_mean, other_squares, other_total = map(
            Term, both
        )
        joint = count + other_count
        gap = other_mean - mean
        move = gap * (other_count / joint.apply(primitives.MAXIMUM, 1))
        merged = (
            joint,
            mean + move,
            squares + other_squares + move * count * gap,
            total + other_total,
        )
        return [each.node for each in merged]

    return Combiner.of("moments", [Literal.of(0, dtype)] * 4, combine)


@operation(x=ORDERED)
def var_mean(
    x: Tensor, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`, computed together from one read of the data.

    >>> [each.item() for each in ty.var_mean(ty.asarray([1.0, 5.0]))]
    [4.0, 3.0]
    """
    rows, dtype = Rows(x, axis), mapping.common_dtype([x], floating=True)
    values = rows.wide(dtype)
    if not rows.axes:
        squares, total = values - values, values
    elif any(guards.equal(rows.shape[along], 0) for along in rows.axes):
        squares = total = rows.fold(primitives.ADD, values)
    else:
        # Measured from each row's first element, the running mean keeps its digits far from zero.
        rank = len(rows.shape)
        first = tuple([1 if k in rows.axes else size for k, size in enumerate(rows.shape)])
        origin = build.slice_(values.node, (0,) * rank, (1,) * rank, first)
        shifted = values - Term(build.broadcast(origin, rows.shape))
        operands = [each.node for each in (values.like(1), shifted, values.like(0), values)]
        folded = build.reduce(operands, rows.axes, _moments(values.dtype))
        _, drift, squares, total = map(Term, folded)
        squares = squares + (drift - drift)  # NaN if a row holds an infinity, as in `var`.
    variance = reductions.per_freedom(rows, squares, correction)
    mean = total / rows.length(total).astype(total.dtype)
    return _pair(rows, variance.astype(dtype), mean.astype(dtype), keepdims)


def _with_index(
    name: str, extreme: Primitive, x: Tensor, axis: Axis | None, keepdims: bool
) -> tuple[Tensor, Tensor]:
    rows, value, position = reductions.located(name, extreme, x, axis)
    return _pair(rows, value.astype(x.dtype), position, keepdims)


@operation(x=ORDERED)
def max_with_index(
    x: Tensor, /, axis: Axis | None = None, *, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """`max` and `argmax`, computed together from one read of the data.

    >>> [each.item() for each in ty.max_with_index(ty.asarray([3, 7, 7]))]
    [7, 1]
    """
    return _with_index("max_with_index", primitives.MAXIMUM, x, axis, keepdims)


@operation(x=ORDERED)
def min_with_index(
    x: Tensor, /, axis: Axis | None = None, *, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """`min` and `argmin`, computed together from one read of the data.

    >>> [each.item() for each in ty.min_with_index(ty.asarray([3, 1, 1]))]
    [1, 1]
    """
    return _with_index("min_with_index", primitives.MINIMUM, x, axis, keepdims)
