"""Reductions: operations that fold some axes away."""

from __future__ import annotations

import builtins
import math
from typing import Any

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, ORDERED, DType, Kind, bool_, float64, int64, uint64
from tarry.core.errors import DTypeError, ShapeError
from tarry.frontend import arguments, broadcasting, importing, mapping, naming, record, views
from tarry.frontend.arguments import Axes, Axis
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.tape import composite, level_at_zero


def _divided(total: Term, count: Term) -> Term:
    divisor = count.astype(total.dtype.real)
    if total.dtype.is_complex:
        # Part by part, or an infinity in one would make the other NaN.
        return Term.complex(total.real / divisor, total.imag / divisor)
    return total / divisor


class Rows:
    """A tensor in its memory order, seen as rows that run along some of its axes."""

    def __init__(self, x: Tensor, axis: Axes) -> None:
        self._x = x
        self._chosen = arguments.axes(axis, x)
        self._order = broadcasting.order_of([x], x.ndim)
        self._places = self._order or range(x.ndim)
        self.axes = tuple(k for k, each in enumerate(self._places) if each in self._chosen)
        self.shape = broadcasting.reordered(x._shape, self._order)

    def values(self, dtype: DType | None = None) -> Term:
        node = broadcasting.read_in(self._x, self._x._shape, self._order)
        return Term(record.convert(node, dtype or node.dtype))

    def matching(self, other: Tensor) -> Node:
        """Another tensor, broadcast to this one and laid out like it."""
        return broadcasting.read_in(other, self._x._shape, self._order)

    def wide(self, dtype: DType | None = None) -> Term:
        """The values in the dtype that they are accumulated in."""
        return Term(record.widened(self.values(dtype).node))

    def fold(self, primitive: Primitive, values: Term) -> Term:
        """One value for each row."""
        if not self.axes:
            return values
        combiner = combiners.folding(primitive, values.dtype)
        return Term(build.reduce([values.node], self.axes, combiner)[0])

    def spread(self, folded: Term) -> Term:
        """Each row's one value, repeated along the row."""
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        return Term(build.broadcast(build.reshape(folded.node, kept), self.shape))

    def across(self, primitive: Primitive, values: Term) -> Term:
        return self.spread(self.fold(primitive, values))

    def length(self, like: Term) -> Term:
        """How long a row is, as int64 in the shape of `like`."""
        length = sizes.product(self.shape[axis] for axis in self.axes)
        return Term(build.size(length, like.node.shape))

    def mean(self, values: Term) -> Term:
        total = self.fold(primitives.ADD, values)
        return _divided(total, self.length(total))

    def require_elements(self, name: str) -> None:
        for axis in self._chosen:
            if guards.equal(self._x._shape[axis], 0):
                raise ShapeError(
                    f"{name} needs an element, but axis {axis} of shape "
                    f"{static(self._x._shape)} is empty",
                    origins=record.origins(("the tensor", self._x)),
                )

    def whole(self, values: Term) -> Tensor:
        """A result with a value for each element."""
        made = broadcasting.restored(record.result(values.node, self._x.device), self._order)
        made._names = self._x._names
        return made

    def result(self, folded: Term, keepdims: bool, out: Tensor | None) -> Tensor:
        """A result with a value for each row."""
        kept = [axis for axis in self._places if axis not in self._chosen]
        if self._order is None and keepdims:
            shape = [size if axis in kept else 1 for axis, size in enumerate(self.shape)]
            folded = Term(build.reshape(folded.node, tuple(shape)))
        made = record.result(folded.node, self._x.device)
        if self._order is not None:
            shown = range(self._x.ndim) if keepdims else sorted(kept)
            axes = [kept.index(axis) if axis in kept else None for axis in shown]
            made = record.viewed(made, views.rearranging(made._shape, axes))
        if names := self._x._names:
            made._names = naming.packed(names if keepdims else (names[k] for k in sorted(kept)))
        if (
            isinstance(out, Tensor)
            and 0 not in out._shape
            and not (
                out.ndim == made.ndim and builtins.all(map(guards.equal, out._shape, made._shape))
            )
        ):
            raise ShapeError(
                f"the result has shape {static(made._shape)}, and out has {static(out._shape)}",
                origins=record.origins(("the target", out)),
            )
        return mapping.deliver(made, out)


def _accumulated(primitive: Primitive, rows: Rows, own: DType, dtype: DType | None) -> Term:
    if dtype is not None:
        dtype = arguments.dtype(dtype)
    else:
        dtype = own if own.is_inexact else uint64 if own.kind is Kind.UNSIGNED else int64
    if dtype is bool_:
        primitive = primitives.MAXIMUM if primitive is primitives.ADD else primitives.MINIMUM
    return rows.fold(primitive, rows.wide(dtype)).astype(dtype)


@operation(x=ALL)
def sum(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The sum. Bools and integers are added in 64 bits, and narrow floats in float32.

    >>> ty.sum(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [3, 7]
    """
    rows = Rows(x, axis)
    return rows.result(_accumulated(primitives.ADD, rows, x.dtype, dtype), keepdims, out)


@operation(x=ALL)
def prod(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The product, in the same dtype as `sum` would use.

    >>> ty.prod(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [2, 12]
    """
    rows = Rows(x, axis)
    return rows.result(_accumulated(primitives.MULTIPLY, rows, x.dtype, dtype), keepdims, out)


@operation(x=ORDERED)
def max(
    x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The greatest element. NaN wins.

    >>> ty.max(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [2, 4]
    """
    rows = Rows(x, axis)
    rows.require_elements("max")
    return rows.result(rows.fold(primitives.MAXIMUM, rows.wide()).astype(x.dtype), keepdims, out)


@operation(x=ORDERED)
def min(
    x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """The least element. NaN wins.

    >>> ty.min(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [1, 3]
    """
    rows = Rows(x, axis)
    rows.require_elements("min")
    return rows.result(rows.fold(primitives.MINIMUM, rows.wide()).astype(x.dtype), keepdims, out)


@operation(x=ALL)
def any(
    x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Whether some element is true, or not zero.

    >>> ty.any(ty.asarray([[0, 2], [4, 3]]), axis=1).tolist()
    [True, True]
    """
    rows = Rows(x, axis)
    return rows.result(rows.fold(primitives.MAXIMUM, rows.values(bool_)), keepdims, out)


@operation(x=ALL)
def all(
    x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Whether every element is true, or not zero.

    >>> ty.all(ty.asarray([[0, 2], [4, 3]]), axis=1).tolist()
    [False, True]
    """
    rows = Rows(x, axis)
    return rows.result(rows.fold(primitives.MINIMUM, rows.values(bool_)), keepdims, out)


@operation(x=ALL)
def mean(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The average. That of integers is the default float, and that of nothing is NaN.

    >>> ty.mean(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [1.5, 3.5]
    """
    dtype = mapping.common_dtype([x], floating=True) if dtype is None else arguments.dtype(dtype)
    if not dtype.is_inexact:
        raise DTypeError(f"a mean is a float, so its dtype cannot be {dtype}")
    rows = Rows(x, axis)
    return rows.result(rows.mean(rows.wide(dtype)).astype(dtype), keepdims, out)


def per_freedom(rows: Rows, total: Term, correction: Any) -> Term:
    """A sum of squared deviations, divided by `n - correction`."""
    correction = importing.weak(correction)
    if not isinstance(correction, (int, float)):
        raise DTypeError(f"correction must be a real number, not {type(correction).__name__}")
    lost = Term(record.number(correction, total.node.shape, float64))
    freedom = (rows.length(total).astype(float64) - lost).apply(primitives.MAXIMUM, 0)
    return total / freedom.astype(total.dtype)


def _variance(rows: Rows, dtype: DType, correction: Any) -> Term:
    # Two passes: the mean of squares less the squared mean cancels to nothing far from zero.
    values = rows.wide(dtype)
    deviations = values - rows.spread(rows.mean(values))
    parts = (deviations.real, deviations.imag) if dtype.is_complex else (deviations,)
    squares = [part * part for part in parts]
    return per_freedom(
        rows, rows.fold(primitives.ADD, builtins.sum(squares[1:], squares[0])), correction
    )


@operation(x=ALL)
def var(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The variance: the squared deviations, summed and divided by `n - correction`.

    >>> ty.var(ty.asarray([1.0, 3.0]), correction=1).tolist()
    2.0
    """
    rows, dtype = Rows(x, axis), mapping.common_dtype([x], floating=True)
    return rows.result(_variance(rows, dtype, correction).astype(dtype.real), keepdims, out)


@operation(x=ALL)
def std(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The standard deviation: the square root of `var`.

    >>> ty.std(ty.asarray([1.0, 5.0])).tolist()
    2.0
    """
    rows, dtype = Rows(x, axis), mapping.common_dtype([x], floating=True)
    deviation = level_at_zero(_variance(rows, dtype, correction).sqrt())
    return rows.result(deviation.astype(dtype.real), keepdims, out)


def located(name: str, extreme: Primitive, x: Tensor, axis: Axis | None) -> tuple[Rows, Term, Term]:
    """The rows, and each one's greatest or least element and its position."""
    rows = Rows(x, None if axis is None else arguments.axis(axis, x))
    rows.require_elements(name)
    if axis is None:
        # Positions count in row-major order, whatever the order in memory.
        values, along = build.reshape(record.read(x), (sizes.product(x._shape),)), 0
    else:
        values, along = rows.values().node, rows.axes[0]
    values = record.widened(values)
    combiner = combiners.locating(extreme, values.dtype)
    value, position = build.reduce([values, build.iota(values.shape, along)], (along,), combiner)
    return rows, Term(value), Term(position)


@operation(x=ORDERED)
def argmax(
    x: Tensor, /, axis: Axis | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Where the first greatest element or the first NaN is. With no axis, in the flattened tensor.

    >>> ty.argmax(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [1, 0]
    """
    rows, _, position = located("argmax", primitives.MAXIMUM, x, axis)
    return rows.result(position, keepdims, out)


@operation(x=ORDERED)
def argmin(
    x: Tensor, /, axis: Axis | None = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Where the first least element or the first NaN is. With no axis, in the flattened tensor.

    >>> ty.argmin(ty.asarray([[1, 2], [4, 3]]), axis=1).tolist()
    [0, 1]
    """
    rows, _, position = located("argmin", primitives.MINIMUM, x, axis)
    return rows.result(position, keepdims, out)


@operation(x=ORDERED)
def logsumexp(
    x: Tensor, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """`log(sum(exp(x)))`, without overflow. That of nothing is minus infinity.

    >>> ty.logsumexp(ty.asarray([1000.0, -ty.inf])).tolist()
    1000.0
    """
    rows, dtype = Rows(x, axis), mapping.common_dtype([x], floating=True)
    values = rows.wide(dtype)
    peak = rows.fold(primitives.MAXIMUM, values)
    # An infinite peak is not taken off, since that would leave NaN.
    shift = (abs(peak) < math.inf).choose(peak, 0)
    total = rows.fold(primitives.ADD, (values - rows.spread(shift)).apply(primitives.EXP))
    total = composite("logsumexp", total.apply(primitives.LOG) + shift, values, axes=rows.axes)
    return rows.result(total.astype(dtype), keepdims, out)
