"""A graph on a mesh: where each of its values is, and its per-shard parts as manual regions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from tarry.backends.xla.buffers import Extents, Layout
from tarry.backends.xla.devices import Platform, constrained, partition_spec
from tarry.backends.xla.elements import Array
from tarry.backends.xla.operations import Operations
from tarry.core.device import Device
from tarry.core.mesh import Mesh, Sharding, tile_counts
from tarry.ir import placement, primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER, SHARD, SHARD_LIKE, TO_GLOBAL, TO_LOCAL, Family

_COLLECTIVE = {
    primitives.SHARD_INDEX,
    primitives.ALL_REDUCE,
    primitives.ALL_GATHER,
    primitives.REDUCE_SCATTER,
}
_CONSTRAINTS = (SHARD, SHARD_LIKE)


class Place(NamedTuple):
    mesh: Mesh | None
    """None for a value that owes nothing to a sharded one, or has been made whole since."""
    is_per_shard: bool
    phase: int
    """Whole values are computed in even phases, and each odd one is a manual region."""
    meshes: frozenset[Mesh]
    """All that computing it involves."""


def places_in(graph: Graph, inputs: Mapping[int, Layout]) -> dict[Node, Place]:
    places: dict[Node, Place] = {}
    for node in graph.nodes:
        primitive, before = node.primitive, [places[operand] for operand in node.operands]
        where = placement.place_of(node)
        is_per_shard = any(each.is_per_shard for each in before)
        if primitive is PARAMETER:
            layout = inputs[node.payload]
            where, is_per_shard = layout.mesh if layout.is_spread else None, layout.is_per_shard
        elif primitive is SHARD_LIKE:
            where = before[1].mesh
        elif primitive is SHARD and is_per_shard:
            where = None
        elif primitive in _COLLECTIVE or primitive in (TO_LOCAL, TO_GLOBAL):
            is_per_shard = primitive is not TO_GLOBAL
        inherited = [
            each.mesh for each in before if each.mesh and each.is_per_shard == is_per_shard
        ]
        mesh = None if isinstance(where, Device) else where or next(iter(inherited), None)
        phase = max([each.phase for each in before], default=0)
        phase += (phase % 2 == 1) != (is_per_shard and primitive not in (PARAMETER, TO_LOCAL))
        meshes = frozenset([mesh] if mesh else []).union(*[each.meshes for each in before])
        places[node] = Place(mesh, is_per_shard, phase, meshes)
    return places


def required_layout(
    node: Node, shape: Extents, place: Place, inputs: Mapping[int, Layout], platform: Platform
) -> Layout | None:
    """How an output must lie, unless that is the partitioner's choice or it is not sharded."""
    if place.is_per_shard:
        return Layout.of(platform, shape, node.dtype, place.mesh, is_per_shard=True)
    if node.primitive is SHARD_LIKE:
        value, model = node.operands
        if model.primitive is PARAMETER and inputs[model.payload].is_spread:
            return inputs[model.payload]
        node = value
    if node.primitive is PARAMETER:
        given = inputs[node.payload]
        return given if given.is_spread and given.shape == shape else None
    if node.primitive in (SHARD, TO_GLOBAL) and isinstance(node.attributes[0], Sharding):
        return Layout.of(platform, shape, node.dtype, node.attributes[0])
    return None


def uneven_shardings(
    graph: Graph, shape: Callable[[Node], Extents], inputs: Mapping[int, Layout]
) -> dict[Node, Sharding]:
    """Uneven shardings, carried through element-wise nodes. XLA would infer whole copies."""
    found: dict[Node, Sharding] = {}
    for node in graph.nodes:
        where = None
        if node.primitive is PARAMETER and inputs[node.payload].shape == shape(node):
            where = inputs[node.payload].sharding
        elif node.primitive is SHARD:
            (where,) = node.attributes
        elif node.primitive.family is Family.ELEMENTWISE or node.primitive is SHARD_LIKE:
            where = next(filter(None, map(found.get, node.operands)), None)
        if isinstance(where, Sharding) and any(map(operator.mod, shape(node), tile_counts(where))):
            found[node] = where
    return found


def entering(array: Array, layout: Layout, shape: Extents) -> Array:
    """An input's value in a parameter's shape, from its array."""
    if layout.is_per_shard:
        return array
    if layout.array_shape != layout.shape:
        array = lax.slice(array, [0] * array.ndim, layout.shape)
        array = constrained(array, layout.placement)
    return lax.reshape(array, shape)


def leaving(value: Array, layout: Layout) -> Array:
    if layout.is_per_shard:
        return value
    padding = [(0, padded - extent, 0) for extent, padded in zip(layout.shape, layout.array_shape)]
    value = lax.reshape(value, layout.shape)
    if layout.array_shape == layout.shape:
        return value
    return lax.pad(value, np.zeros((), value.dtype), padding)


def inferred_sharding(
    found: jax.sharding.Sharding, shape: Extents, meshes: Sequence[Mesh], platform: Platform
) -> Sharding | None:
    """What the partitioner chose, in terms of the first mesh that can say it."""
    indices: Any = found.devices_indices_map(shape)
    for mesh in meshes:
        # One step along an axis of the mesh moves along the axis of the tensor that it splits.
        moves: list[list[tuple[int, str]]] = [[] for _ in shape]
        stride = mesh.size
        for name, count in mesh.axes.items():
            stride //= count
            index = indices[platform.devices[stride]] if count > 1 else ()
            for axis, part in [(k, part) for k, part in enumerate(index) if part.start][:1]:
                moves[axis].append((-part.start, name))
        guess = Sharding(mesh, [[name for _, name in sorted(each)] for each in moves])
        if platform.named(guess).is_equivalent_to(found, len(shape)):
            return guess
    return None


class Interpreter:
    """Traces a graph. Outside a manual region a per-shard value has a row for each device."""

    def __init__(
        self,
        graph: Graph,
        places: Mapping[Node, Place],
        operations: Operations,
        platform: Platform,
        mesh: Mesh | None,
    ) -> None:
        self._graph, self._places, self._operations = graph, places, operations
        self._platform, self._mesh = platform, mesh

    def run(self, parameters: Mapping[Node, Array]) -> list[Array]:
        values, stages = dict(parameters), dict[tuple[int, Mesh | None], list[Node]]()
        for node in self._graph.nodes:
            mesh, _, phase, _ = self._places[node]
            if node not in values:
                stages.setdefault((phase, mesh if phase % 2 else None), []).append(node)
        for (_, mesh), nodes in sorted(stages.items(), key=lambda item: item[0][0]):
            if mesh is not None:
                values |= self._region(mesh, nodes, values)
                continue
            for node in nodes:
                values[node] = self._whole(node, [values[each] for each in node.operands])
        return [values[output] for output in self._graph.outputs]

    def _whole(self, node: Node, operands: Sequence[Array]) -> Array:
        primitive, platform = node.primitive, self._platform
        if primitive is SHARD_LIKE or (primitive is SHARD and self._mesh is None):
            return operands[0]
        if primitive is SHARD:
            (where,) = node.attributes
            is_split = isinstance(where, Sharding)
            wanted = platform.named(where) if is_split else platform.everywhere(self._mesh)
            return constrained(operands[0], wanted)
        if primitive not in (TO_LOCAL, TO_GLOBAL):
            return self._operations.compute(node, operands)
        (sharding,), (x,) = node.attributes, node.operands
        mesh, tiles = sharding.mesh, partition_spec(sharding)
        if primitive is TO_LOCAL:
            return self._manual(mesh, lambda tile: tile[None], [tiles], self._rows(mesh))(*operands)
        unpack = functools.partial(self._unpacked, x)
        return self._manual(mesh, unpack, [self._spec(x, mesh)], tiles)(*operands)

    def _region(
        self, mesh: Mesh, nodes: list[Node], outside: Mapping[Node, Array]
    ) -> dict[Node, Array]:
        members = set(nodes)
        taken = list(dict.fromkeys(x for node in nodes for x in node.operands if x not in members))
        wanted = {x for node in self._graph.nodes if node not in members for x in node.operands}
        given = [node for node in nodes if node in wanted or node in self._graph.outputs]

        def body(*arrays: Array) -> list[Array]:
            values = {node: self._unpacked(node, array) for node, array in zip(taken, arrays)}
            for node in nodes:
                operands = [values[each] for each in node.operands]
                is_idle = node.primitive in _CONSTRAINTS
                values[node] = operands[0] if is_idle else self._operations.compute(node, operands)
            return [values[node][None] for node in given]

        specs = [self._spec(node, mesh) for node in taken]
        region = self._manual(mesh, body, specs, self._rows(mesh))
        return dict(zip(given, region(*[outside[node] for node in taken])))

    def _manual(self, mesh: Mesh, body: Any, in_specs: Sequence[Any], out_specs: Any) -> Any:
        # `ty.shard_map` has checked, at the user's line, what varies along which axes.
        return jax.shard_map(
            body,
            mesh=self._platform.mesh(mesh),
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            check_vma=False,
        )

    def _rows(self, mesh: Mesh) -> Any:
        return self._platform.stacked(mesh).spec

    def _spec(self, node: Node, mesh: Mesh) -> Any:
        is_per_shard = self._places[node].is_per_shard
        return self._rows(mesh) if is_per_shard else partition_spec(Sharding(mesh, ()))

    def _unpacked(self, node: Node, array: Array) -> Array:
        return array[0] if self._places[node].is_per_shard else array
