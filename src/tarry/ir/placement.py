"""Constructors for the primitives that place values on a mesh, or work on one shard of them.

Per-shard code is no graph of its own. Whatever depends on a `to_local`, a `shard_index` or a
collective has one value on each device, until a `to_global` puts those together. So every other
primitive, pass and derivative serves for per-shard code as it is.

The first attribute of each but `shard_like` says where it happens.
"""

from __future__ import annotations

from collections.abc import Iterable

from tarry.core.device import Device
from tarry.core.dtypes import int64
from tarry.core.mesh import Mesh, Names, Sharding, count_along, tile_counts
from tarry.core.sizes import Shape, Size
from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Family

REDUCTIONS = ("sum", "max", "min")


def shard(x: Node, where: Sharding | Device) -> Node:
    """The same value, spread by a sharding, or whole on a device."""
    return Node(primitives.SHARD, (x,), (where,), x.shape, x.dtype)


def shard_like(x: Node, model: Node) -> Node:
    """The same value, with the sharding that the input `model` has in this run, if it has one."""
    return Node(primitives.SHARD_LIKE, (x, model), (), x.shape, x.dtype)


def to_local(x: Node, sharding: Sharding) -> Node:
    """On each device, its tile of `x`, which must divide evenly."""
    shape = tuple(extent // count for extent, count in zip(x.shape, tile_counts(sharding)))
    return Node(primitives.TO_LOCAL, (x,), (sharding,), shape, x.dtype)


def to_global(tile: Node, sharding: Sharding) -> Node:
    """The value whose tiles these are. Devices that share a tile must agree on it."""
    shape = tuple(extent * count for extent, count in zip(tile.shape, tile_counts(sharding)))
    return Node(primitives.TO_GLOBAL, (tile,), (sharding,), shape, tile.dtype)


def shard_index(mesh: Mesh, names: Names) -> Node:
    """On each device, its position along some axes of the mesh, as a 0-d int64."""
    return Node(primitives.SHARD_INDEX, (), (mesh, names), (), int64)


def all_reduce(x: Node, mesh: Mesh, names: Names, reduction: str = "sum") -> Node:
    """One of the `REDUCTIONS` of the values that `x` has along some axes of the mesh."""
    return Node(primitives.ALL_REDUCE, (x,), (mesh, names, reduction), x.shape, x.dtype)


def all_gather(x: Node, mesh: Mesh, names: Names, axis: int) -> Node:
    """The values that `x` has along some axes of the mesh, joined along `axis`."""
    shape = with_extent(x.shape, axis, x.shape[axis] * count_along(mesh, names))
    return Node(primitives.ALL_GATHER, (x,), (mesh, names, axis), shape, x.dtype)


def reduce_scatter(x: Node, mesh: Mesh, names: Names, axis: int) -> Node:
    """The sum of those values, of which each device keeps its part along `axis`."""
    shape = with_extent(x.shape, axis, x.shape[axis] // count_along(mesh, names))
    return Node(primitives.REDUCE_SCATTER, (x,), (mesh, names, axis), shape, x.dtype)


def with_extent(shape: Shape, axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def place_of(node: Node) -> Mesh | Device | None:
    """Where a node says that its value is, if it does."""
    if node.primitive.family is not Family.PLACEMENT or not node.attributes:
        return None
    where: Sharding | Mesh | Device = node.attributes[0]
    return where.mesh if isinstance(where, Sharding) else where


def device_named_by(nodes: Iterable[Node]) -> Device | None:
    """The device that some nodes can run on, if there is just one kind."""
    where = next(filter(None, map(place_of, nodes)), None)
    return where.device if isinstance(where, Mesh) else where
