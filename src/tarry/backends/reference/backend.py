"""The reference back end: an interpreter that computes one node at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tarry.backends.facts import ProgramFacts
from tarry.backends.reference import elements, folds
from tarry.backends.reference.elements import Array
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.errors import EvaluationError
from tarry.core.sizes import Shape, Symbol
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive


class ReferenceBackend:
    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ReferenceProgram:
        return ReferenceProgram(graph, donated)

    def describe(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ProgramFacts:
        return ProgramFacts()

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str:
        raise ValueError(f"an interpreter has no stage {stage!r}")


class ReferenceProgram:
    def __init__(self, graph: Graph, donated: frozenset[int]) -> None:
        self._graph = graph
        self._donated = donated
        self._last_user = {operand: node for node in graph.nodes for operand in node.operands}
        for output in graph.outputs:
            self._last_user.pop(output, None)

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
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


def _region(call: _Call, node: Node, shape: Shape) -> tuple[slice, ...]:
    starts, steps = node.attributes
    region = []
    for start, step, count in zip(call.concrete(starts), steps, call.concrete(shape)):
        assert start >= 0, (node, start)
        stop = start + step * count
        region.append(slice(start, stop if stop >= 0 else None, step))
    return tuple(region)


def _parameter(call: _Call, node: Node) -> Array:
    buffer: Buffer = call.inputs[node.payload]
    return buffer.array(call.concrete(node.shape), node.dtype)


def _scalar(call: _Call, node: Node) -> Array:
    value = call.scalars[node.payload]
    if node.dtype.is_float:
        return elements.convert(np.asarray(value, np.float64), node.dtype)
    return np.asarray(value, node.dtype.numpy)


def _iota(call: _Call, node: Node) -> Array:
    shape, (axis,) = call.concrete(node.shape), node.attributes
    positions: Array = np.arange(shape[axis], dtype=np.int64)
    return np.expand_dims(positions, tuple(range(1, len(shape) - axis)))


def _slide(call: _Call, node: Node, x: Array) -> Array:
    return sliding_window_view(x, call.concrete(node.shape)[-1], node.attributes[0])


def _look_up(table: Array, axes: tuple[int, ...], indices: Sequence[Array]) -> Array:
    clamped = [np.clip(index, 0, table.shape[axis] - 1) for index, axis in zip(indices, axes)]
    return np.asarray(np.moveaxis(table, axes, range(len(axes)))[tuple(clamped)])


def _update_slice(call: _Call, node: Node, base: Array, value: Array) -> Array:
    result = base.copy()
    if value.size:
        result[_region(call, node, node.operands[1].shape)] = value
    return result


def _scatter(call: _Call, node: Node, base: Array, values: Array, *indices: Array) -> Array:
    axes, combiner = node.attributes
    # The flat position in `base` of each value is what a gather of those positions finds.
    positions = np.arange(base.size).reshape(base.shape)
    places = _look_up(positions, axes, indices) if values.size else np.empty(0, np.int64)
    return folds.scatter(base.flatten(), places.ravel(), values.ravel(), combiner).reshape(
        base.shape
    )


def _reduce(call: _Call, node: Node, *operands: Array) -> Array:
    axes, combiner, result = node.attributes
    shape = (math.prod(operands[0].shape[axis] for axis in axes), *call.concrete(node.shape))
    columns = [np.moveaxis(each, axes, range(len(axes))).reshape(shape) for each in operands]
    return folds.reduce(columns, combiner)[int(result)]


def _conv(call: _Call, node: Node, x: Array, weight: Array) -> Array:
    total = np.zeros(call.concrete(node.shape), x.dtype)
    for tap in np.ndindex(weight.shape[:-3]):
        region = [
            slice(offset * dilation, offset * dilation + count * stride, stride)
            for offset, count, stride, dilation in zip(tap, total.shape[1:], *node.attributes)
        ]
        total += np.matmul(x[:, *region][..., None, :], weight[tap])[..., 0, :]
    return total


def _scan(call: _Call, node: Node, x: Array) -> Array:
    axis, combiner = node.attributes
    return np.moveaxis(folds.scan(np.moveaxis(x, axis, 0), combiner), 0, axis)


RULES: dict[Primitive, Callable[..., Array]] = {
    primitives.PARAMETER: _parameter,
    primitives.CONSTANT: lambda call, node: elements.of_literal(node.attributes[0]),
    primitives.SCALAR: _scalar,
    primitives.SIZE: lambda call, node: np.asarray(call.concrete(node.attributes)[0], np.int64),
    primitives.IOTA: _iota,
    primitives.RESHAPE: lambda call, node, x: x.reshape(call.concrete(node.shape)),
    primitives.TRANSPOSE: lambda call, node, x: x.transpose(node.attributes[0]),
    primitives.BROADCAST: lambda call, node, x: np.broadcast_to(x, call.concrete(node.shape)),
    primitives.SLICE: lambda call, node, x: x[_region(call, node, node.shape)],
    primitives.SLIDE: _slide,
    primitives.GATHER: lambda call, node, x, *indices: _look_up(x, node.attributes[0], indices),
    primitives.CONCAT: lambda call, node, *parts: np.concatenate(parts, node.attributes[0]),
    primitives.UPDATE_SLICE: _update_slice,
    primitives.SCATTER: _scatter,
    primitives.REDUCE: _reduce,
    primitives.DOT: lambda call, node, left, right: np.matmul(left, right).astype(left.dtype),
    primitives.CONV: _conv,
    primitives.SCAN: _scan,
    primitives.ARGSORT: lambda call, node, keys: keys.argsort(kind="stable").astype(np.int64),
}
