"""Reductions, scans and scatters, with any combiner."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from tarry.backends.xla.elements import Array, Elements, narrowed, of_literal, widened
from tarry.core.dtypes import DType, bool_
from tarry.ir.combiners import Combiner, folding
from tarry.ir.primitives import ADD, MAXIMUM, MINIMUM, MULTIPLY, Primitive

Fold = Callable[..., Array]

_REDUCE: dict[Primitive, Fold] = {
    ADD: lax.reduce_sum,
    MULTIPLY: lax.reduce_prod,
    MAXIMUM: lax.reduce_max,
    MINIMUM: lax.reduce_min,
}
_SCAN: dict[Primitive, Fold] = {
    ADD: lax.cumsum,
    MULTIPLY: lax.cumprod,
    MAXIMUM: lax.cummax,
    MINIMUM: lax.cummin,
}
_SCATTER: dict[Primitive, Fold] = {
    ADD: lax.scatter_add,
    MULTIPLY: lax.scatter_mul,
    MAXIMUM: lax.scatter_max,
    MINIMUM: lax.scatter_min,
}


def _built_in(combiner: Combiner) -> Primitive | None:
    """The primitive that a combiner folds with, if every collective can do the same."""
    (primitive, *others), dtype = [n.primitive for n in combiner.graph.outputs], _dtype(combiner)
    if others or primitive not in _REDUCE or (dtype.is_complex and primitive is not ADD):
        return None
    return primitive if combiner == folding(primitive, dtype) else None


def _dtype(combiner: Combiner) -> DType:
    return combiner.identities[0].dtype


def folded(fold: Fold, primitive: Primitive, dtype: DType, *operands: Array) -> Array:
    """`fold(*operands)`, for a fold with `primitive`, in a form that XLA gets right.

    The CPU's all-reduce loses NaN in a maximum, so floats are compared as integers instead.
    """
    operands = tuple(widened(each, dtype) for each in operands)
    if dtype is bool_:
        return fold(*[each.astype(np.uint8) for each in operands]) != 0
    if not dtype.is_float or primitive not in (MAXIMUM, MINIMUM):
        return narrowed(fold(*operands), dtype)
    floats = operands[0].dtype
    limits = np.iinfo(f"i{floats.itemsize}")

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    # Each end of the integers is the place of a NaN.
    winner = limits.max if primitive is MAXIMUM else limits.min
    keys = [
        jnp.where(x != x, winner, flipped(lax.bitcast_convert_type(x, limits.dtype)))
        for x in operands
    ]
    return narrowed(lax.bitcast_convert_type(flipped(fold(*keys)), floats), dtype)


def reduce(
    elements: Elements, operands: Sequence[Array], axes: tuple[int, ...], combiner: Combiner
) -> list[Array]:
    identities = [of_literal(each) for each in combiner.identities]
    if any(operands[0].shape[axis] == 0 for axis in axes):
        shape = [extent for axis, extent in enumerate(operands[0].shape) if axis not in axes]
        return [lax.broadcast(each, shape) for each in identities]
    if primitive := _built_in(combiner):
        fold = _REDUCE[primitive]
        return [folded(lambda x: fold(x, axes), primitive, _dtype(combiner), *operands)]
    if len(operands) == 1 and all(type(operands[0].shape[axis]) is int for axis in axes):
        return [_by_halves(elements, operands[0], axes, combiner)]
    results = lax.reduce(
        list(operands), identities, lambda a, b: elements.run(combiner.graph, [*a, *b]), axes
    )
    return list(results)


def _by_halves(elements: Elements, x: Array, axes: tuple[int, ...], combiner: Combiner) -> Array:
    """With one accumulator the partitioner would ask for an all-reduce that no platform has."""
    rest = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    x = jnp.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[k] for k in axes), *rest)
    x = jnp.concatenate([lax.broadcast(of_literal(combiner.identities[0]), (1, *rest)), x])
    while (half := x.shape[0] // 2) > 0:
        (combined,) = elements.run(combiner.graph, [x[:half], x[half : 2 * half]])
        x = jnp.concatenate([combined, x[2 * half :]])
    return x[0]


def scan(elements: Elements, x: Array, axis: int, combiner: Combiner) -> Array:
    if primitive := _built_in(combiner):
        return folded(lambda x: _SCAN[primitive](x, axis), primitive, _dtype(combiner), x)

    def step(total: Array, row: Array) -> tuple[Array, Array]:
        (total,) = elements.run(combiner.graph, [total, row])
        return total, total

    rows = jnp.moveaxis(x, axis, 0)
    start = lax.broadcast(of_literal(combiner.identities[0]), rows.shape[1:])
    return jnp.moveaxis(lax.scan(step, start, rows)[1], 0, axis)


def clamped(table: Array, indices: Sequence[Array], axes: Sequence[int]) -> Array:
    """The indices of a gather or a scatter in bounds, side by side along a last axis."""
    ends = [jnp.asarray(table.shape[axis] - 1, np.int64) for axis in axes]
    return jnp.stack([jnp.clip(index, 0, end) for index, end in zip(indices, ends)], axis=-1)


def look_up(table: Array, places: Array, axes: Sequence[int]) -> Array:
    """A gather at `clamped` indices."""
    rank = places.ndim - 1
    others = tuple(range(rank, rank + table.ndim - len(axes)))
    numbers = lax.GatherDimensionNumbers(others, tuple(sorted(axes)), tuple(axes))
    window = [1 if axis in axes else extent for axis, extent in enumerate(table.shape)]
    return lax.gather(table, places, numbers, window, mode="promise_in_bounds")


def _put(scatter: Fold, base: Array, places: Array, values: Array, axes: Sequence[int]) -> Array:
    """A scatter that leaves out whatever has an index past the end."""
    others = tuple(range(places.ndim - 1, values.ndim))
    numbers = lax.ScatterDimensionNumbers(others, tuple(sorted(axes)), tuple(axes))
    # The partitioner pads uneven indices with an int32, and aborts the process if they are wider.
    extents = [base.shape[axis] for axis in axes]
    if all(type(extent) is int for extent in extents) and sum(extents) < 1 << 31:
        places = places.astype(np.int32)
    return scatter(base, places, values, numbers, mode="drop")


def scatter(
    elements: Elements,
    base: Array,
    values: Array,
    indices: Sequence[Array],
    axes: tuple[int, ...],
    combiner: Combiner | None,
    dtype: DType,
    devices: int,
) -> Array:
    if 0 in values.shape:
        return base
    places = clamped(base, indices, axes)
    if devices > 1 and (combiner is None or _built_in(combiner)):
        places, values = _evenly(base, places, values, axes, devices)
    if combiner is None:
        return _put(lax.scatter, base, _without_overwritten(base, places, axes), values, axes)
    if primitive := _built_in(combiner):
        fold = _SCATTER[primitive]
        return folded(lambda a, b: _put(fold, a, places, b, axes), primitive, dtype, base, values)

    def step(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        place, value = entry
        (combined,) = elements.run(combiner.graph, [look_up(total, place, axes), value])
        return _put(lax.scatter, total, place, combined, axes), None

    count = math.prod(places.shape[:-1])
    entries = (
        places.reshape(count, len(axes)),
        values.reshape(count, *values.shape[places.ndim - 1 :]),
    )
    return lax.scan(step, base, entries)[0]


def _evenly(
    base: Array, places: Array, values: Array, axes: tuple[int, ...], devices: int
) -> tuple[Array, Array]:
    """One row of entries that any split divides, filled up with places past the end.

    The partitioner's own padding of a scatter can land on the first element.
    """
    if all(extent % devices == 0 for extent in places.shape[:-1]):
        return places, values
    count, rest = math.prod(places.shape[:-1]), values.shape[places.ndim - 1 :]
    spare, end = (0, -count % devices), sum(base.shape[axis] for axis in axes)
    return (
        jnp.pad(places.reshape(count, len(axes)), [spare, (0, 0)], constant_values=end),
        jnp.pad(values.reshape(count, *rest), [spare] + [(0, 0)] * len(rest)),
    )


def _without_overwritten(base: Array, places: Array, axes: tuple[int, ...]) -> Array:
    """The places, with all but the last use of each put past the end. XLA lets any use win."""
    count = math.prod(places.shape[:-1])
    if count == 1:
        return places
    turns = lax.iota(np.int64, count).reshape(places.shape[:-1])
    every = range(len(axes))
    latest = jnp.zeros([base.shape[axis] for axis in axes], np.int64)
    latest = _put(lax.scatter_max, latest, places, turns, every)
    ends = jnp.stack([jnp.asarray(extent - 1, np.int64) for extent in latest.shape])
    is_last = look_up(latest, jnp.minimum(places, ends), every) == turns
    return jnp.where(is_last[..., None], places, jnp.asarray(sum(latest.shape), np.int64))
