"""One node of a graph as `jax.lax` operations, on values that are whole or are one shard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tarry.backends.xla import folds
from tarry.backends.xla.elements import (
    Array,
    Elements,
    convert,
    held_as,
    narrowed,
    of_literal,
)
from tarry.core.dtypes import float64
from tarry.core.sizes import Shape, Size
from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive

# A window up to this long is made of slices, which fuse, and a longer one by a gather.
SLICED_WINDOW = 16

_COLLECTIVES: dict[str, tuple[Primitive, Callable[..., Array]]] = {
    "sum": (primitives.ADD, lax.psum),
    "max": (primitives.MAXIMUM, lax.pmax),
    "min": (primitives.MINIMUM, lax.pmin),
}


class Operations:
    """Computes nodes for one trace by jax."""

    def __init__(
        self,
        platform: str,
        size: Callable[[Size], Any],
        scalars: Mapping[int, Array],
        devices: int = 1,
    ) -> None:
        """`size` gives an int or one of jax's symbolic sizes. For an offset it may give an array.

        `scalars` has each by its position, a narrow float still as a float64.
        """
        self.elements = Elements(has_free_barriers=platform == "cpu")
        self.size, self.scalars, self.devices = size, scalars, devices
        self.reductions: dict[tuple[Any, ...], tuple[Sequence[Array], list[Array]]] = {}

    def shape(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(map(self.size, shape))

    def compute(self, node: Node, operands: Sequence[Array]) -> Array:
        shape = self.shape(node.shape)
        if 0 in shape:
            return jnp.zeros(shape, held_as(node.dtype))
        if node.primitive.family is Family.ELEMENTWISE:
            return self.elements.apply(node, operands)
        result = RULES[node.primitive](self, node, *operands)
        return lax.broadcast(result, shape) if node.primitive in _FILLS else result


def _scalar(call: Operations, node: Node) -> Array:
    value = call.scalars[node.payload]
    return convert(value, float64, node.dtype) if node.dtype.is_narrow_float else value


def _ascending(call: Operations, node: Node, shape: Shape) -> tuple[list[Any], list[Any], Any]:
    """A region from its lowest corner: the starts, the spans, and the axes that it runs down."""
    starts, spans = [], []
    for start, step, count in zip(*node.attributes, call.shape(shape)):
        starts.append(call.size(start) + min(step, 0) * (count - 1))
        spans.append(abs(step) * (count - 1) + 1)
    return starts, spans, [axis for axis, step in enumerate(node.attributes[1]) if step < 0]


def _offsets(starts: Sequence[Any]) -> list[Array]:
    return [jnp.asarray(start, np.int64) for start in starts]


def _cut(x: Array, starts: Sequence[Any], spans: Sequence[Any]) -> Array:
    # The partitioner can leave a sharded axis in place only where the offset is a constant.
    fixed = [type(start) is int for start in starts]
    lows = [start if is_fixed else 0 for start, is_fixed in zip(starts, fixed)]
    ends = [
        low + span if is_fixed else extent
        for low, span, extent, is_fixed in zip(lows, spans, x.shape, fixed)
    ]
    x = lax.slice(x, lows, ends)
    if all(fixed):
        return x
    moving = [0 if is_fixed else start for start, is_fixed in zip(starts, fixed)]
    return lax.dynamic_slice(x, _offsets(moving), spans, allow_negative_indices=False)


def _slice(call: Operations, node: Node, x: Array) -> Array:
    starts, spans, backwards = _ascending(call, node, node.shape)
    strides = [abs(step) for step in node.attributes[1]]
    return lax.rev(lax.slice(_cut(x, starts, spans), [0] * x.ndim, spans, strides), backwards)


def _update_slice(call: Operations, node: Node, base: Array, value: Array) -> Array:
    if 0 in value.shape:
        return base
    starts, spans, backwards = _ascending(call, node, node.operands[1].shape)
    value = lax.rev(value, backwards)
    gaps = [(0, 0, abs(step) - 1) for step in node.attributes[1]]
    if any(gap for _, _, gap in gaps):
        is_written = lax.pad(jnp.ones(value.shape, bool), False, gaps)
        spread = lax.pad(value, np.zeros((), value.dtype), gaps)
        value = lax.select(is_written, spread, _cut(base, starts, spans))
    return lax.dynamic_update_slice(base, value, _offsets(starts), allow_negative_indices=False)


def _slide(call: Operations, node: Node, x: Array) -> Array:
    (axis,), shape = node.attributes, call.shape(node.shape)
    count, window = shape[axis], shape[-1]
    if type(window) is int and window <= SLICED_WINDOW:
        parts = [lax.slice_in_dim(x, start, start + count, axis=axis) for start in range(window)]
        return jnp.stack(parts, axis=-1)
    places = lax.iota(np.int64, count)[:, None] + lax.iota(np.int64, window)
    return jnp.moveaxis(folds.look_up(x, places[..., None], [axis]), (0, 1), (axis, -1))


def _gather(call: Operations, node: Node, table: Array, *indices: Array) -> Array:
    (axes,) = node.attributes
    return folds.look_up(table, folds.clamped(table, indices, axes), axes)


def _scatter(call: Operations, node: Node, base: Array, values: Array, *indices: Array) -> Array:
    axes, combiner = node.attributes
    return folds.scatter(
        call.elements, base, values, indices, axes, combiner, node.dtype, call.devices
    )


def _reduce(call: Operations, node: Node, *operands: Array) -> Array:
    axes, combiner, result = node.attributes
    # Each result is a node of its own. The operands are kept so that their ids stay theirs.
    key = (axes, combiner, *map(id, operands))
    if key not in call.reductions:
        call.reductions[key] = operands, folds.reduce(call.elements, operands, axes, combiner)
    return call.reductions[key][1][result]


def _dot(call: Operations, node: Node, left: Array, right: Array) -> Array:
    batch = tuple(range(left.ndim - 2))
    numbers = (((left.ndim - 1,), (right.ndim - 2,)), (batch, batch))
    product = lax.dot_general(left, right, numbers, precision=lax.Precision.HIGHEST)
    return narrowed(product, node.dtype)


def _conv(call: Operations, node: Node, x: Array, weight: Array) -> Array:
    shape = call.shape(node.shape)
    if 0 in weight.shape:
        return jnp.zeros(shape, x.dtype)
    *window, groups, channels, features = weight.shape
    (strides, dilations), rank = node.attributes, len(window)
    image = (0, rank + 1, *range(1, rank + 1))
    result = lax.conv_general_dilated(
        x.reshape(*x.shape[:-2], groups * channels),
        jnp.swapaxes(weight, -3, -2).reshape(*window, channels, groups * features),
        strides,
        "VALID",
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image),
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )
    return narrowed(result.reshape(shape), node.dtype)


def _argsort(call: Operations, node: Node, keys: Array) -> Array:
    positions = lax.broadcasted_iota(np.int64, keys.shape, keys.ndim - 1)
    return lax.sort((keys, positions), is_stable=True, num_keys=1)[1]


def _all_reduce(call: Operations, node: Node, x: Array) -> Array:
    _, names, reduction = node.attributes
    primitive, collective = _COLLECTIVES[reduction]
    return folds.folded(functools.partial(collective, axis_name=names), primitive, node.dtype, x)


def _all_gather(call: Operations, node: Node, x: Array) -> Array:
    _, names, axis = node.attributes
    return lax.all_gather(x, names, axis=axis, tiled=True)


def _reduce_scatter(call: Operations, node: Node, x: Array) -> Array:
    _, names, axis = node.attributes
    scatter = functools.partial(
        lax.psum_scatter, axis_name=names, scatter_dimension=axis, tiled=True
    )
    return folds.folded(scatter, primitives.ADD, node.dtype, x)


_FILLS = {primitives.CONSTANT, primitives.SCALAR, primitives.SIZE}

RULES: dict[Primitive, Callable[..., Array]] = {
    primitives.CONSTANT: lambda call, node: jnp.asarray(of_literal(node.attributes[0])),
    primitives.SCALAR: _scalar,
    primitives.SIZE: lambda call, node: jnp.asarray(call.size(node.attributes[0]), np.int64),
    primitives.IOTA: lambda call, node: lax.broadcasted_iota(
        np.int64, call.shape(node.shape), node.attributes[0]
    ),
    primitives.RESHAPE: lambda call, node, x: lax.reshape(x, call.shape(node.shape)),
    primitives.TRANSPOSE: lambda call, node, x: lax.transpose(x, node.attributes[0]),
    primitives.BROADCAST: lambda call, node, x: jnp.broadcast_to(x, call.shape(node.shape)),
    primitives.SLICE: _slice,
    primitives.SLIDE: _slide,
    primitives.GATHER: _gather,
    primitives.CONCAT: lambda call, node, *parts: lax.concatenate(parts, node.attributes[0]),
    primitives.UPDATE_SLICE: _update_slice,
    primitives.SCATTER: _scatter,
    primitives.REDUCE: _reduce,
    primitives.DOT: _dot,
    primitives.CONV: _conv,
    primitives.SCAN: lambda call, node, x: folds.scan(call.elements, x, *node.attributes),
    primitives.ARGSORT: _argsort,
    primitives.SHARD_INDEX: lambda call, node: lax.axis_index(node.attributes[1]).astype(np.int64),
    primitives.ALL_REDUCE: _all_reduce,
    primitives.ALL_GATHER: _all_gather,
    primitives.REDUCE_SCATTER: _reduce_scatter,
}
