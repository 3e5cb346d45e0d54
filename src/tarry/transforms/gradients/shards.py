"""Derivatives of placing values on a mesh, and of the collectives of per-shard code.

A per-shard value is one number for each device, even where they agree. Each rule is then the plain
transpose of a linear map.
"""

from __future__ import annotations

from collections.abc import Hashable

from tarry.core.mesh import Sharding, unused_axes
from tarry.ir import build, placement, primitives
from tarry.ir.term import Term
from tarry.transforms.gradients.cotangents import Masked, Total
from tarry.transforms.gradients.step import Cotangents, Rule, Step


def _shard(step: Step, total: Total) -> Cotangents:
    (where,), (value, mask) = step.attributes, total.masked()
    if isinstance(where, Sharding):
        value = Term(placement.shard(value.node, where))
    return [Masked(value, mask)]


def _to_local(step: Step, total: Total) -> Cotangents:
    (sharding,), tile = step.attributes, total.dense().node
    if repeated := unused_axes(sharding):
        tile = placement.all_reduce(tile, sharding.mesh, repeated)
    return [Term(placement.to_global(tile, sharding))]


def _to_global(step: Step, total: Total) -> Cotangents:
    (sharding,) = step.attributes
    tile = Term(placement.to_local(total.dense().node, sharding))
    if not (repeated := unused_axes(sharding)):
        return [tile]
    # Of the devices that agree on a tile, the first is the one that counts.
    is_first = Term(placement.shard_index(sharding.mesh, repeated)).equals(0)
    return [Masked(tile, Term(build.broadcast(is_first.node, tile.node.shape)))]


def _all_reduce(step: Step, total: Total) -> Cotangents:
    mesh, names, reduction = step.attributes
    cotangent = Term(placement.all_reduce(total.dense().node, mesh, names))
    if reduction == "sum":
        return [cotangent]
    # As in `ty.max`, equal winners share it.
    x = Term(step.inputs[0])
    wins = x.equals(step.result) | x.is_nan()
    winners = Term(placement.all_reduce(wins.astype(cotangent.dtype).node, mesh, names))
    return [Masked(cotangent / winners, wins)]


def _all_gather(step: Step, total: Total) -> Cotangents:
    return [Term(placement.reduce_scatter(total.dense().node, *step.attributes))]


def _reduce_scatter(step: Step, total: Total) -> Cotangents:
    return [Term(placement.all_gather(total.dense().node, *step.attributes))]


PRIMITIVES: dict[Hashable, Rule] = {
    primitives.SHARD: _shard,
    primitives.TO_LOCAL: _to_local,
    primitives.TO_GLOBAL: _to_global,
    primitives.ALL_REDUCE: _all_reduce,
    primitives.ALL_GATHER: _all_gather,
    primitives.REDUCE_SCATTER: _reduce_scatter,
}
