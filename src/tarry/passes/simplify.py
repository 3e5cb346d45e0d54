"""Rewrites that remove work and change no value.

There is no algebra here: `x * 0`, `x + 0` and `x - x` all mean something for NaN, infinities or
signed zeros. Nodes keep their relative order, and no rule makes a read of an array reach back
past a write to it, because the scheduler relies on both to update in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeAlias

from tarry.core import dtypes
from tarry.core.dtypes import DType, bool_
from tarry.core.sizes import Shape
from tarry.ir import build, primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive

# The starts and the steps of a slice or an update.
Region: TypeAlias = tuple[Shape, tuple[int, ...]]

_SIGNIFICAND_BITS = {
    dtypes.float8_e5m2: 3,
    dtypes.float8_e4m3fn: 4,
    dtypes.bfloat16: 8,
    dtypes.float16: 11,
    dtypes.float32: 24,
    dtypes.float64: 53,
}


def simplify(graph: Graph) -> Graph:
    """An equivalent graph, in time linear in its size. It must have no `check_index` nodes."""
    known: dict[Hashable, Node] = {}

    def visit(node: Node) -> Node:
        # Sizes that only a guard proves equal are different expressions, and must not be mixed.
        while (simpler := _step(node)) is not node and simpler.shape == node.shape:
            if simpler.serial < node.serial:
                return simpler
            simpler.source = node.source
            node = simpler
        # Scalars and inputs that are equal in this call need not be in the next.
        if node.primitive is primitives.SCALAR or node.primitive.family is Family.INPUT:
            return node
        key = (node.primitive, node.operands, node.attributes, node.shape, node.dtype)
        return known.setdefault(key, node)

    return _drop_overwritten_updates(graph.rewrite(visit))


def _step(node: Node) -> Node:
    """`node`, an earlier node, or one new node whose operands are earlier nodes."""
    if not node.operands:
        return node
    if 0 in node.shape and node.primitive not in (primitives.SHARD, primitives.SHARD_LIKE):
        return build.constant(0, node.shape, node.dtype)
    first = node.operands[0]
    is_fill = first.primitive is primitives.CONSTANT or first.primitive is primitives.SIZE
    if is_fill and node.primitive.family is Family.MOVEMENT:
        return Node(first.primitive, (), first.attributes, node.shape, node.dtype)
    rule = _RULES.get(node.primitive)
    return node if rule is None else rule(node)


def _convert(node: Node) -> Node:
    (x,) = node.operands
    if x.dtype is node.dtype:  # It only marked a value for differentiation.
        return x
    is_round_trip = x.primitive is primitives.CONVERT and x.operands[0].dtype is node.dtype
    return x.operands[0] if is_round_trip and _survives(node.dtype, x.dtype) else node


def _survives(dtype: DType, other: DType) -> bool:
    """Whether every value of `dtype` comes back unchanged from `other`."""
    if dtype is bool_ or other is bool_:
        return dtype is bool_
    if dtype.is_complex:
        return other.is_complex and other.bits > dtype.bits
    other = other.real
    if dtype.is_float:
        return other is dtype or (other.is_float and other.bits > dtype.bits)
    return dtype.bits <= (_SIGNIFICAND_BITS[other] if other.is_float else other.bits)


def _bitcast(node: Node) -> Node:
    (x,) = node.operands
    return build.bitcast(x.operands[0], node.dtype) if x.primitive is node.primitive else node


def _reshape(node: Node) -> Node:
    (x,) = node.operands
    return build.reshape(x.operands[0], node.shape) if x.primitive is node.primitive else node


def _broadcast(node: Node) -> Node:
    (x,) = node.operands
    return build.broadcast(x.operands[0], node.shape) if x.primitive is node.primitive else node


def _transpose(node: Node) -> Node:
    (x,), (outer,) = node.operands, node.attributes
    if x.primitive is not node.primitive:
        return node
    (inner,) = x.attributes
    return build.transpose(x.operands[0], tuple(inner[axis] for axis in outer))


def _region(node: Node) -> Region:
    """The region of a slice or an update, with a step of 1 wherever no step is ever taken."""
    starts, steps = node.attributes
    shape = node.shape if node.primitive is primitives.SLICE else node.operands[1].shape
    return starts, tuple(1 if count == 1 else step for step, count in zip(steps, shape))


def _within(outer: Region, inner: Region) -> Region:
    """The `inner` region of the `outer` region of an array, as a region of that array."""
    starts = tuple(start + step * offset for start, step, offset in zip(*outer, inner[0]))
    return starts, tuple(a * b for a, b in zip(outer[1], inner[1]))


def _writes(update: Node, region: Region, shape: Shape) -> bool:
    """Whether `update` is an update of exactly this region."""
    return (
        update.primitive is primitives.UPDATE_SLICE
        and update.operands[1].shape == shape
        and _region(update) == region
    )


def _reads(part: Node, whole: Node, region: Region) -> bool:
    """Whether `part` is this region of `whole`."""
    is_slice = part.primitive is primitives.SLICE
    return is_slice and part.operands[0] is whole and _region(part) == region


def _slice(node: Node) -> Node:
    (x,), region = node.operands, _region(node)
    if x.primitive is primitives.SLICE:
        return build.slice_(x.operands[0], *_within(_region(x), region), node.shape)
    if _writes(x, region, node.shape):
        return x.operands[1]
    return node if region == node.attributes else build.slice_(x, *region, node.shape)


def _update_slice(node: Node) -> Node:
    (base, value), region = node.operands, _region(node)
    # `x[i] += y` ends by storing the view `x[i]` into itself.
    if 0 in value.shape or _reads(value, base, region):
        return base
    if _writes(base, region, value.shape) and base.operands[1] is value:
        return base
    # A write to part of a view, with the view then written back, need move only that part.
    if value.primitive is primitives.UPDATE_SLICE and _reads(value.operands[0], base, region):
        return build.update_slice(base, value.operands[1], *_within(region, _region(value)))
    return node if region == node.attributes else build.update_slice(base, value, *region)


def _scatter(node: Node) -> Node:
    return node.operands[0] if 0 in node.operands[1].shape else node


def _concat(node: Node) -> Node:
    (axis,) = node.attributes
    parts = [part for part in node.operands if part.shape[axis] != 0]
    return node if len(parts) == len(node.operands) else build.concat(parts, axis)


def _reduce(node: Node) -> Node:
    _, combiner, result = node.attributes
    if 0 not in node.operands[0].shape:
        return node
    return Node(primitives.CONSTANT, (), (combiner.identities[result],), node.shape, node.dtype)


def _dot(node: Node) -> Node:
    return build.constant(0, node.shape, node.dtype) if 0 in node.operands[0].shape else node


_RULES: dict[Primitive, Callable[[Node], Node]] = {
    primitives.CONVERT: _convert,
    primitives.BITCAST: _bitcast,
    primitives.RESHAPE: _reshape,
    primitives.BROADCAST: _broadcast,
    primitives.TRANSPOSE: _transpose,
    primitives.SLICE: _slice,
    primitives.UPDATE_SLICE: _update_slice,
    primitives.SCATTER: _scatter,
    primitives.CONCAT: _concat,
    primitives.REDUCE: _reduce,
    primitives.DOT: _dot,
}


def _drop_overwritten_updates(graph: Graph) -> Graph:
    """Skip each update whose region is written again before anything reads it.

    If something does read it, both updates can run in place as they stand, whereas two updates
    of one base would need a copy.
    """
    overwriting = [
        node
        for node in graph.nodes
        if node.primitive is primitives.UPDATE_SLICE
        and _writes(node.operands[0], _region(node), node.operands[1].shape)
    ]
    if not overwriting:
        return graph
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    uses.update(graph.outputs)
    dead = {node.operands[0] for node in overwriting if uses[node.operands[0]] == 1}
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        operands = tuple(copies[operand] for operand in node.operands)
        copies[node] = operands[0] if node in dead else node.with_operands(operands)
    return Graph.of(copies[output] for output in graph.outputs)
