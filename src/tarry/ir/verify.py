"""The verifier: one rule for each primitive, stating what `ir.build` takes on trust.

A condition on symbolic sizes fails only if it is false for every value of the symbols. The guards
of a compiled function hold the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType, bool_, int64, uint8
from tarry.core.mesh import Mesh, Sharding
from tarry.core.sizes import Shape, Size
from tarry.ir import placement, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.graph import Graph
from tarry.ir.host_functions import HOST_FUNCTIONS
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive


class MalformedGraphError(Exception):
    """A graph breaks a rule of the IR. The fault is in Tarry, not in the user's code."""


def verify(graph: Graph) -> None:
    """Raise `MalformedGraphError` at the first node that breaks a rule."""
    seen: set[Node] = set()
    for node in graph.nodes:
        try:
            _require(node not in seen, "it is listed twice")
            _require(seen.issuperset(node.operands), "an operand does not come before it")
            _verify_node(node)
        except MalformedGraphError as error:
            place = "" if node.source is None else f", made at {node.source}"
            raise MalformedGraphError(
                f"{node} of {list(node.operands)} with {list(node.attributes)}{place}: {error}"
            ) from None
        seen.add(node)
    _require(seen.issuperset(graph.outputs), "an output is not among the graph's nodes")


def _verify_node(node: Node) -> None:
    primitive = node.primitive
    if primitive.arity is None:
        _require(len(node.operands) > 0, "it has no operands")
    else:
        _require(len(node.operands) == primitive.arity, "it has the wrong number of operands")
    _require(type(node.shape) is tuple, "its shape is not a tuple")
    for extent in node.shape:
        _require(_is_size(extent) and not _below(extent, 0), "an extent is not a size")
    if node.operands:
        _require(node.operands[-1].dtype in primitive.dtypes, "it does not take this dtype")
    RULES[primitive](node)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise MalformedGraphError(complaint)


def _is_size(value: object) -> bool:
    return type(value) is int or isinstance(value, sizes.Expression)


def _below(left: Size, right: Size) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        return left < right
    return sizes.at_most(left + 1, right)


def _differ(left: Size, right: Size) -> bool:
    return left != right and (_below(left, right) or _below(right, left))


def _require_shape(found: Shape, expected: Shape) -> None:
    if found != expected and (len(found) != len(expected) or any(map(_differ, found, expected))):
        raise MalformedGraphError(f"found the shape {found} where {expected} belongs")


def _require_dtype(node: Node, *operands: Node) -> None:
    for operand in operands:
        _require(operand.dtype is node.dtype, "the dtypes differ")


def _require_axes(axes: Sequence[int], rank: int) -> None:
    _require(all(0 <= axis < rank for axis in axes), "an axis is out of range")
    _require(len(set(axes)) == len(axes), "an axis is repeated")


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def _require_region(node: Node, whole: Shape, part: Shape) -> None:
    starts, steps = node.attributes
    _require(len(starts) == len(steps) == len(part) == len(whole), "the ranks differ")
    for start, step, count, extent in zip(starts, steps, part, whole):
        _require(_is_size(start), "a start is not a size")
        _require(type(step) is int and step != 0, "a step is not a non-zero int")
        if _below(0, count):
            for end in (start, start + step * (count - 1)):
                _require(not _below(end, 0) and not _below(extent - 1, end), "it is out of bounds")


def _require_accumulators(combiner: Combiner, operands: Sequence[Node]) -> None:
    dtypes = [operand.dtype for operand in operands]
    for accumulators in (combiner.identities, combiner.graph.outputs):
        _require([each.dtype for each in accumulators] == dtypes, "its combiner has other dtypes")


def _data(node: Node) -> None:
    _require(isinstance(node.payload, Buffer), "it has no buffer")
    expected = node.dtype.nbytes(sizes.product(node.shape))
    _require(not _differ(node.payload.nbytes, expected), "its buffer has the wrong size")


def _parameter(node: Node) -> None:
    _require(type(node.payload) is int and node.payload >= 0, "it has no position")


def _constant(node: Node) -> None:
    (literal,) = node.attributes
    _require(isinstance(literal, Literal) and literal.dtype is node.dtype, "the dtypes differ")


def _scalar(node: Node) -> None:
    _require(node.payload is not None, "it has no value")


def _size(node: Node) -> None:
    _require(_is_size(node.attributes[0]), "its value is not a size")
    _require(node.dtype is int64, "it is not int64")


def _iota(node: Node) -> None:
    _require_axes(node.attributes, len(node.shape))
    _require(node.dtype is int64, "it is not int64")


def _elementwise(node: Node) -> None:
    for operand in node.operands:
        _require_shape(operand.shape, node.shape)
    if node.primitive.is_predicate:
        _require(node.dtype is bool_, "it is not bool")
        _require_dtype(*node.operands)
    else:
        _require_dtype(node, *node.operands)


def _convert(node: Node) -> None:
    _require_shape(node.operands[0].shape, node.shape)


def _bitcast(node: Node) -> None:
    _convert(node)
    _require(node.dtype in node.primitive.dtypes, "it does not give this dtype")
    _require(node.dtype.bits == node.operands[0].dtype.bits, "the widths differ")


def _select(node: Node) -> None:
    for operand in node.operands:
        _require_shape(operand.shape, node.shape)
    _require(node.operands[0].dtype is bool_, "its condition is not bool")
    _require_dtype(node, *node.operands[1:])


def _require_parts(whole: Node, *parts: Node) -> None:
    _require(whole.dtype.is_complex, "it is not complex")
    for part in parts:
        _require_shape(part.shape, whole.shape)
        _require(part.dtype is whole.dtype.real, "a part has another dtype")


def _reshape(node: Node) -> None:
    (x,) = node.operands
    _require_dtype(node, x)
    _require(not _differ(sizes.product(x.shape), sizes.product(node.shape)), "the sizes differ")


def _transpose(node: Node) -> None:
    (x,), (order,) = node.operands, node.attributes
    _require_dtype(node, x)
    _require(sorted(order) == list(range(len(x.shape))), "its order is not a permutation")
    _require_shape(node.shape, tuple(x.shape[axis] for axis in order))


def _broadcast(node: Node) -> None:
    (x,) = node.operands
    _require_dtype(node, x)
    _require(len(x.shape) <= len(node.shape), "it drops axes")
    for before, after in zip(reversed(x.shape), reversed(node.shape)):
        _require(before == 1 or not _differ(before, after), "it stretches an axis that is not 1")


def _slice(node: Node) -> None:
    (x,) = node.operands
    _require_dtype(node, x)
    _require_region(node, x.shape, node.shape)


def _slide(node: Node) -> None:
    (x,), (axis,) = node.operands, node.attributes
    _require_dtype(node, x)
    _require_axes([axis], len(x.shape))
    _require(len(node.shape) == len(x.shape) + 1, "it does not add one axis")
    covered = node.shape[axis] + node.shape[-1] - 1
    _require_shape(x.shape, (*node.shape[:axis], covered, *node.shape[axis + 1 : -1]))


def _require_lookup(table: Node, indices: Sequence[Node], axes: Sequence[int], part: Node) -> None:
    _require_dtype(part, table)
    _require(len(indices) == len(axes) > 0, "it needs one operand of indices for each axis")
    _require_axes(axes, len(table.shape))
    for index in indices:
        _require(index.dtype is int64, "its indices are not int64")
        _require_shape(index.shape, indices[0].shape)
    _require_shape(part.shape, indices[0].shape + _without(table.shape, axes))
    if any(table.shape[axis] == 0 for axis in axes):
        _require(not _below(0, sizes.product(part.shape)), "it indexes an empty axis")


def _gather(node: Node) -> None:
    (table, *indices), (axes,) = node.operands, node.attributes
    _require_lookup(table, indices, axes, node)


def _scatter(node: Node) -> None:
    _require(len(node.operands) > 2, "it has the wrong number of operands")
    (base, values, *indices), (axes, combiner) = node.operands, node.attributes
    _require_dtype(node, base)
    _require_shape(base.shape, node.shape)
    _require_lookup(base, indices, axes, values)
    if combiner is not None:
        _require_accumulators(combiner, [base])


def _concat(node: Node) -> None:
    (axis,) = node.attributes
    _require_dtype(node, *node.operands)
    _require_axes([axis], len(node.shape))
    for part in node.operands:
        _require(len(part.shape) == len(node.shape), "the ranks differ")
        _require_shape(_without(part.shape, [axis]), _without(node.shape, [axis]))
    total = sizes.total(part.shape[axis] for part in node.operands)
    _require(not _differ(total, node.shape[axis]), "its parts do not add up")


def _update_slice(node: Node) -> None:
    base, value = node.operands
    _require_dtype(node, base, value)
    _require_shape(base.shape, node.shape)
    _require_region(node, base.shape, value.shape)


def _reduce(node: Node) -> None:
    axes, combiner, result = node.attributes
    shape = node.operands[0].shape
    _require_axes(axes, len(shape))
    _require(list(axes) == sorted(axes), "its axes do not ascend")
    for operand in node.operands:
        _require_shape(operand.shape, shape)
    _require_shape(node.shape, _without(shape, axes))
    _require_accumulators(combiner, node.operands)
    _require(0 <= result < len(node.operands), "it has no such result")
    _require_dtype(node, node.operands[result])


def _dot(node: Node) -> None:
    left, right = node.operands
    _require_dtype(node, left, right)
    _require(not node.dtype.is_narrow_float, "it accumulates in a narrow float")
    _require(len(left.shape) == len(right.shape) >= 2, "the ranks differ or are below 2")
    _require_shape(right.shape[:-1], (*left.shape[:-2], left.shape[-1]))
    _require_shape(node.shape, (*left.shape[:-1], right.shape[-1]))


def _conv(node: Node) -> None:
    (x, weight), (strides, dilations) = node.operands, node.attributes
    _require_dtype(node, x, weight)
    _require(not node.dtype.is_narrow_float, "it accumulates in a narrow float")
    ranks = {len(x.shape), len(weight.shape), len(node.shape), len(strides) + 3, len(dilations) + 3}
    _require(len(ranks) == 1, "the ranks differ")
    _require_shape(weight.shape[-3:-1], x.shape[-2:])
    _require_shape((node.shape[0], *node.shape[-2:]), (x.shape[0], x.shape[-2], weight.shape[-1]))
    axes = zip(x.shape[1:], weight.shape, node.shape[1:], strides, dilations)
    for extent, window, positions, stride, dilation in axes:
        for step in (stride, dilation):
            _require(type(step) is int and step > 0, "a step is not a positive int")
        if _below(0, positions) and _below(0, window):
            last = stride * (positions - 1) + dilation * (window - 1)
            _require(not _below(extent - 1, last), "it is out of bounds")


def _scan(node: Node) -> None:
    axis, combiner = node.attributes
    _elementwise(node)
    _require_axes([axis], len(node.shape))
    _require_accumulators(combiner, node.operands)


def _argsort(node: Node) -> None:
    _require_shape(node.operands[0].shape, node.shape)
    _require(len(node.shape) > 0, "it has no axis")
    _require(node.dtype is int64, "it is not int64")


def _check_index(node: Node) -> None:
    (indices,) = node.operands
    _require(indices.dtype is int64 and node.dtype is int64, "it is not int64")
    _require(_is_size(node.attributes[0]), "its extent is not a size")
    _require_shape(indices.shape, node.shape)


def _host_call(node: Node) -> None:
    name, settings, results = node.attributes
    _require(name in HOST_FUNCTIONS, "there is no such function")
    function = HOST_FUNCTIONS[name]
    _require(len(node.operands) == function.arity, "it has the wrong number of operands")
    _require(all(key in function.keywords for key, _ in settings), "there is no such setting")
    for shape, dtype in results:
        _require(all(map(_is_size, shape)) and isinstance(dtype, DType), "a result has no type")
    _require(node.dtype is uint8, "it is not uint8")
    nbytes = sizes.total(dtype.nbytes(sizes.product(shape)) for shape, dtype in results)
    _require_shape(node.shape, (nbytes,))


def _host_result(node: Node) -> None:
    (packed,), (start,) = node.operands, node.attributes
    _require(packed.dtype is uint8 and len(packed.shape) == 1, "it is not cut from bytes")
    _require(_is_size(start), "its start is not a size")
    stop = start + node.dtype.nbytes(sizes.product(node.shape))
    _require(not _below(start, 0) and not _below(packed.shape[0], stop), "it is out of bounds")


def _measure(node: Node) -> None:
    (count,), (symbol,) = node.operands, node.attributes
    _require(count.dtype is int64 and node.dtype is int64, "it is not int64")
    _require(count.shape == node.shape == (), "it is not one number")
    _require(isinstance(symbol, sizes.Symbol), "it has no symbol")


def _shard(node: Node) -> None:
    _elementwise(node)
    (where,) = node.attributes
    if not isinstance(where, Device):
        _require_sharding(node)


def _require_sharding(node: Node) -> None:
    (sharding,) = node.attributes
    _require(isinstance(sharding, Sharding), "it has no sharding")
    _require(len(sharding.spec) == len(node.shape), "its sharding has another rank")


def _require_tiles(node: Node, whole: Node, tile: Node) -> None:
    _require_sharding(node)
    _require_dtype(whole, tile)
    _require(len(tile.shape) == len(whole.shape), "the ranks differ")
    _require_shape(whole.shape, placement.to_global(tile, *node.attributes).shape)


def _require_mesh_axes(node: Node) -> None:
    mesh, names = node.attributes[:2]
    _require(isinstance(mesh, Mesh), "it has no mesh")
    _require(0 < len(names) == len(mesh.axes.keys() & names), "it has no distinct axes of its mesh")


def _shard_index(node: Node) -> None:
    _require_mesh_axes(node)
    _require(node.dtype is int64 and node.shape == (), "it is not one int64")


def _all_reduce(node: Node) -> None:
    _require_mesh_axes(node)
    _elementwise(node)
    _require(node.attributes[2] in placement.REDUCTIONS, "there is no such reduction")


def _require_gathered(node: Node, whole: Node, part: Node) -> None:
    _require_mesh_axes(node)
    _require_dtype(whole, part)
    _require_axes(node.attributes[2:], len(part.shape))
    _require_shape(whole.shape, placement.all_gather(part, *node.attributes).shape)


RULES: dict[Primitive, Callable[[Node], None]] = {
    **{
        primitive: _elementwise
        for primitive in primitives.BY_NAME.values()
        if primitive.family is Family.ELEMENTWISE
    },
    primitives.DATA: _data,
    primitives.PARAMETER: _parameter,
    primitives.CONSTANT: _constant,
    primitives.SCALAR: _scalar,
    primitives.SIZE: _size,
    primitives.IOTA: _iota,
    primitives.CONVERT: _convert,
    primitives.BITCAST: _bitcast,
    primitives.SELECT: _select,
    primitives.REAL: lambda node: _require_parts(node.operands[0], node),
    primitives.IMAG: lambda node: _require_parts(node.operands[0], node),
    primitives.COMPLEX: lambda node: _require_parts(node, *node.operands),
    primitives.RESHAPE: _reshape,
    primitives.TRANSPOSE: _transpose,
    primitives.BROADCAST: _broadcast,
    primitives.SLICE: _slice,
    primitives.SLIDE: _slide,
    primitives.GATHER: _gather,
    primitives.CONCAT: _concat,
    primitives.UPDATE_SLICE: _update_slice,
    primitives.SCATTER: _scatter,
    primitives.REDUCE: _reduce,
    primitives.DOT: _dot,
    primitives.CONV: _conv,
    primitives.SCAN: _scan,
    primitives.ARGSORT: _argsort,
    primitives.CHECK_INDEX: _check_index,
    primitives.HOST_CALL: _host_call,
    primitives.HOST_RESULT: _host_result,
    primitives.MEASURE: _measure,
    primitives.SHARD: _shard,
    primitives.SHARD_LIKE: _elementwise,
    primitives.TO_LOCAL: lambda node: _require_tiles(node, node.operands[0], node),
    primitives.TO_GLOBAL: lambda node: _require_tiles(node, node, node.operands[0]),
    primitives.SHARD_INDEX: _shard_index,
    primitives.ALL_REDUCE: _all_reduce,
    primitives.ALL_GATHER: lambda node: _require_gathered(node, node, node.operands[0]),
    primitives.REDUCE_SCATTER: lambda node: _require_gathered(node, node.operands[0], node),
}
