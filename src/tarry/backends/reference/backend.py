"""The reference back end: an interpreter that computes one node at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tarry.backends.reference import elements
from tarry.backends.reference.elements import Array
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.errors import EvaluationError
from tarry.core.sizes import Shape, Symbol
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive


class ReferenceBackend:
    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ReferenceProgram:
        return ReferenceProgram(graph, donated)

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str | None:
        return None


class ReferenceProgram:
    def __init__(self, graph: Graph, donated: frozenset[int]) -> None:
        self._graph = graph
        self._donated = donated
        self._last_user = {operand: node for node in graph.nodes for operand in node.operands}
        for output in graph.outputs:
            self._last_user.pop(output, None)

    def run(
        self, inputs: Sequence[Buffer], scalars: Sequence[float], sizes: Mapping[Symbol, int]
    ) -> list[Buffer]:
        call = _Call(inputs, scalars, sizes)
        values: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            for node in self._graph.nodes:
                values[node] = call.compute(node, [values[each] for each in node.operands])
                for operand in node.operands:
                    if self._last_user.get(operand) is node:
                        values.pop(operand, None)
        outputs = [Buffer.copy_of(values[node], node.dtype) for node in self._graph.outputs]
        # Nothing was overwritten, but taking all that was offered exposes a wrong donation.
        for position in self._donated:
            inputs[position].surrender(
                EvaluationError("this value was given up to an update that did not finish")
            )
        return outputs


@dataclass(frozen=True)
class _Call:
    """The arguments of one run."""

    inputs: Sequence[Buffer]
    scalars: Sequence[float]
    symbols: Mapping[Symbol, int]

    def concrete(self, shape: Shape) -> tuple[int, ...]:
        return tuple(sizes.evaluate(extent, self.symbols) for extent in shape)

    def compute(self, node: Node, operands: list[Array]) -> Array:
        shape = self.concrete(node.shape)
        if 0 in shape:
            return np.empty(shape, node.dtype.numpy)
        if node.primitive.family is Family.ELEMENTWISE:
            result = elements.apply(node, operands)
        else:
            result = np.asarray(RULES[node.primitive](self, node, *operands))
        if node.primitive.family is Family.GENERATOR:
            result = np.broadcast_to(result, shape)
        # The verifier had to trust the symbolic sizes. Here they are known.
        assert (result.shape, result.dtype) == (shape, node.dtype.numpy), (node, result.shape)
        return result


def _element(literal: Literal) -> Array:
    return np.frombuffer(literal.encoded, literal.dtype.numpy).reshape(())


def _region(call: _Call, node: Node, shape: Shape) -> tuple[slice, ...]:
    starts, steps = node.attributes
    region = []
    for start, step, count in zip(call.concrete(starts), steps, call.concrete(shape)):
        assert start >= 0, (node, start)
        stop = start + step * count
        region.append(slice(start, stop if stop >= 0 else None, step))
    return tuple(region)


def _parameter(call: _Call, node: Node) -> Array:
    return call.inputs[node.payload].array(call.concrete(node.shape), node.dtype)


def _scalar(call: _Call, node: Node) -> Array:
    value = call.scalars[node.payload]
    if node.dtype.is_float:
        return elements.convert(np.asarray(value, np.float64), node.dtype)
    return np.asarray(value, node.dtype.numpy)


def _iota(call: _Call, node: Node) -> Array:
    positions = np.indices(call.concrete(node.shape), np.int64, sparse=True)
    return np.array(positions[int(node.attributes[0])])


def _gather(call: _Call, node: Node, table: Array, *indices: Array) -> Array:
    (axes,) = node.attributes
    clamped = [np.clip(index, 0, table.shape[axis] - 1) for index, axis in zip(indices, axes)]
    return np.asarray(np.moveaxis(table, axes, range(len(axes)))[tuple(clamped)])


def _update_slice(call: _Call, node: Node, base: Array, value: Array) -> Array:
    result = base.copy()
    if value.size:
        result[_region(call, node, node.operands[1].shape)] = value
    return result


def _reduce(call: _Call, node: Node, *operands: Array) -> Array:
    axes, combiner, result = node.attributes
    shape = call.concrete(node.shape)
    length = math.prod(operands[0].shape[axis] for axis in axes)

    def compute(step: Node, values: list[Array]) -> Array:
        if step.operands:
            return elements.apply(step, np.broadcast_arrays(*values))
        return call.compute(step, [])

    # The identity leads each column, so that an empty one needs no case of its own.
    columns = [
        np.concatenate(
            [
                np.broadcast_to(_element(identity), (1, *shape)),
                np.moveaxis(operand, axes, range(len(axes))).reshape(length, *shape),
            ]
        )
        for identity, operand in zip(combiner.identities, operands)
    ]
    # Folding neighbours in pairs keeps the rounding error logarithmic in the length.
    while (pairs := len(columns[0]) // 2) > 0:
        left = [column[0 : 2 * pairs : 2] for column in columns]
        right = [column[1 : 2 * pairs : 2] for column in columns]
        columns = [
            np.concatenate([np.broadcast_to(folded, (pairs, *shape)), column[2 * pairs :]])
            for folded, column in zip(combiner.apply(left, right, compute), columns)
        ]
    return np.asarray(columns[result][0])


RULES: dict[Primitive, Callable[..., Array]] = {
    primitives.PARAMETER: _parameter,
    primitives.CONSTANT: lambda call, node: _element(node.attributes[0]),
    primitives.SCALAR: _scalar,
    primitives.SIZE: lambda call, node: np.asarray(call.concrete(node.attributes)[0], np.int64),
    primitives.IOTA: _iota,
    primitives.RESHAPE: lambda call, node, x: x.reshape(call.concrete(node.shape)),
    primitives.TRANSPOSE: lambda call, node, x: x.transpose(node.attributes[0]),
    primitives.BROADCAST: lambda call, node, x: np.broadcast_to(x, call.concrete(node.shape)),
    primitives.SLICE: lambda call, node, x: x[_region(call, node, node.shape)],
    primitives.GATHER: _gather,
    primitives.CONCAT: lambda call, node, *parts: np.concatenate(parts, node.attributes[0]),
    primitives.UPDATE_SLICE: _update_slice,
    primitives.REDUCE: _reduce,
    primitives.DOT: lambda call, node, left, right: np.matmul(left, right),
}
