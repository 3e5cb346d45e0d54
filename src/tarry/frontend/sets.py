"""Distinct values, membership and histograms."""

from __future__ import annotations

from typing import NamedTuple

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, INTEGERS, ORDERED, bool_, int64
from tarry.core.errors import ArgumentError, ShapeError
from tarry.frontend import arguments, importing, lines, record, selection, sorting
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _at(vector: Node, positions: Node) -> Node:
    return lines.looked_up(vector, positions, 0)


def _ranking(values: Term) -> Node:
    if not values.dtype.is_complex:
        return build.argsort(sorting.keys_of(values.node))
    # The sort is stable, so the less significant part goes first.
    order = _ranking(values.imag)
    return _at(order, _ranking(Term(_at(values.real.node, order))))


class _Runs:
    """A tensor's elements in order, cut into runs of equal ones."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        flat = selection.flattened(record.read(x))
        self._order = _ranking(Term(flat))
        self._sorted = _at(flat, self._order)
        place = Term(build.iota(flat.shape, 0))
        before = Term(_at(self._sorted, (place - 1).node))
        opens = place.equals(0) | before.apply(primitives.NOT_EQUAL, Term(self._sorted))
        self._opens = self._made(opens.node)
        self._starts = record.read(selection.positions_of(self._opens))

    def _made(self, node: Node) -> Tensor:
        return record.result(node, self._x.device)

    def values(self) -> Tensor:
        return self._made(_at(self._sorted, self._starts))

    def indices(self) -> Tensor:
        return self._made(_at(self._order, self._starts))

    def inverse_indices(self) -> Tensor:
        runs = Term(selection.running_total(record.read(self._opens, int64))) - 1
        placed = build.scatter(runs.like(0).node, runs.node, [self._order], (0,))
        return self._made(build.reshape(placed, self._x._shape))

    def counts(self) -> Tensor:
        edges = lines.joined([self._starts, build.size(self._order.shape[0], (1,))], 0)
        ends = lines.part(edges, 0, 1, self._starts.shape[0])
        return self._made((Term(ends) - Term(self._starts)).node)


@operation(x=ALL)
def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, in ascending order. Each NaN is distinct.

    >>> ty.unique_values(ty.asarray([[3, 1], [3, 2]])).tolist()
    [1, 2, 3]
    """
    return _Runs(x).values()


@operation(x=ALL)
def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs.

    >>> ty.unique_counts(ty.asarray([3, 1, 3])).counts.tolist()
    [1, 2]
    """
    runs = _Runs(x)
    return UniqueCountsResult(runs.values(), runs.counts())


@operation(x=ALL)
def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """`unique_values`, and the place among them of each element of `x`.

    >>> ty.unique_inverse(ty.asarray([3, 1, 3])).inverse_indices.tolist()
    [1, 0, 1]
    """
    runs = _Runs(x)
    return UniqueInverseResult(runs.values(), runs.inverse_indices())


@operation(x=ALL)
def unique_all(x: Tensor, /) -> UniqueAllResult:
    """`unique_values`, where each first occurs in the flattened `x`, the inverse and the counts.

    >>> [part.tolist() for part in ty.unique_all(ty.asarray([3, 1, 3]))]
    [[1, 3], [1, 0], [1, 0, 1], [1, 2]]
    """
    runs = _Runs(x)
    return UniqueAllResult(runs.values(), runs.indices(), runs.inverse_indices(), runs.counts())


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or with `invert`, none.

    >>> ty.isin(ty.asarray([1, 2, 3]), ty.asarray([3, 1])).tolist()
    [True, False, True]
    """
    values, members = sorting.in_common(x1, x2)
    table = sorting.keys_of(selection.flattened(members))
    table = _at(table, build.argsort(table))
    _, is_member = sorting.search(table, sorting.keys_of(values), past_equals=False)
    if values.dtype.is_float:
        is_member &= Term(values).equals(Term(values))
    found = is_member.apply(primitives.NOT) if invert else is_member
    return record.result(found.node, record.device_of([x1, x2]))


@operation(x=(bool_, *INTEGERS))
def bincount(x: Tensor, /, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its weights.

    There are at least `minlength` bins. Float weights keep their dtype, and others give int64.

    >>> ty.bincount(ty.asarray([3, 1, 3])).tolist()
    [0, 1, 0, 2]
    """
    weights = None if weights is None else importing.as_tensor(weights, x.device)
    device, least = record.device_of([x, weights]), arguments.size(minlength, "minlength")
    if x.ndim != 1:
        raise ShapeError(
            f"bincount takes a vector, not shape {static(x._shape)}: flatten it first",
            origins=record.origins(("the tensor", x)),
        )
    if weights is not None and not (
        weights.ndim == 1 and guards.equal(weights._shape[0], x._shape[0])
    ):
        raise ShapeError(
            f"the weights have shape {static(weights._shape)}, and the vector {static(x._shape)}",
            origins=record.origins(("the vector", x), ("the weights", weights)),
        )
    if not (guards.at_most(0, least) and sizes.hint(least) <= arguments.MAX_ELEMENTS):
        raise ArgumentError(f"minlength cannot be {sizes.hint(least)}")
    complaint = "bincount cannot count a value that is negative, or too large for any memory"
    most = arguments.MAX_ELEMENTS - 1
    bins = record.result(
        selection.counts_within(record.read(x, int64), most, complaint, device), device
    )
    needed = Term(selection.folded(primitives.MAXIMUM, record.read(bins))) + 1
    count = needed.apply(primitives.MAXIMUM, Term(build.size(least, ())))
    length, measure = selection.size_from(count.node, selection.UNBOUNDED, bins)

    dtype = weights.dtype if weights is not None and weights.dtype.is_inexact else int64
    if weights is None:
        addends = build.constant(1, x._shape, int64)
    else:
        addends = fit(record.widened(record.read(weights, dtype)), x._shape)
    zeros = build.convert(selection.zeros_after(measure, (length,)), addends.dtype)
    adding = combiners.folding(primitives.ADD, addends.dtype)
    totals = build.scatter(zeros, addends, [record.read(bins)], (0,), adding)
    return record.result(build.convert(totals, dtype), device)
