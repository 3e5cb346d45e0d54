"""Folding with any combiner: reductions, scans and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tarry.backends.reference import elements
from tarry.backends.reference.elements import Array
from tarry.ir import primitives
from tarry.ir.combiners import Combiner, folding
from tarry.ir.node import Node


def reduce(columns: Sequence[Array], combiner: Combiner) -> list[Array]:
    """Fold away the first axis of each accumulator's operand."""
    columns = _after_identities(columns, combiner)
    # Folding neighbours in pairs keeps the rounding error logarithmic in the length.
    while (paired := len(columns[0]) // 2 * 2) > 0:
        left, right = ([column[first:paired:2] for column in columns] for first in (0, 1))
        columns = [
            np.concatenate([folded, column[paired:]])
            for folded, column in zip(_combine(combiner, left, right), columns)
        ]
    return [column[0, ...] for column in columns]


def scan(column: Array, combiner: Combiner) -> Array:
    """The running fold along the first axis, strictly in order."""
    (result,) = _after_identities([column], combiner)
    if ufunc := _as_ufunc(combiner):
        return ufunc.accumulate(result, 0, result.dtype)[1:]
    for end in range(1, len(result)):
        (result[end],) = _combine(combiner, [result[end - 1, ...]], [result[end, ...]])
    return result[1:]


def scatter(target: Array, places: Array, values: Array, combiner: Combiner | None) -> Array:
    """Put or fold each value into its place in `target`, in order. All three are flat."""
    if combiner is None:
        places, last = np.unique(places[::-1], return_index=True)
        target[places] = values[::-1][last]
    elif ufunc := _as_ufunc(combiner):
        ufunc.at(target, places, values)
    else:
        # Each round takes the first value that is left for each place.
        while places.size:
            distinct, first = np.unique(places, return_index=True)
            (target[distinct],) = _combine(combiner, [target[distinct]], [values[first]])
            places, values = np.delete(places, first), np.delete(values, first)
    return target


def _after_identities(columns: Sequence[Array], combiner: Combiner) -> list[Array]:
    return [
        np.concatenate([np.broadcast_to(elements.of_literal(first), (1, *rest.shape[1:])), rest])
        for first, rest in zip(combiner.identities, columns)
    ]


def _combine(combiner: Combiner, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    def compute(node: Node, operands: list[Array]) -> Array:
        if node.primitive is primitives.CONSTANT:
            return np.broadcast_to(elements.of_literal(node.attributes[0]), left[0].shape)
        return elements.apply(node, operands)

    return combiner.apply(left, right, compute)


def _as_ufunc(combiner: Combiner) -> np.ufunc | None:
    """NumPy's own loop for a plain sum or product, which goes in order and spares Python's."""
    dtype = combiner.identities[0].dtype
    for primitive, ufunc in ((primitives.ADD, np.add), (primitives.MULTIPLY, np.multiply)):
        if not dtype.is_narrow_float and combiner == folding(primitive, dtype):
            return ufunc
    return None
