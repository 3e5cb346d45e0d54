"""Sizes that depend on values. Masks, `nonzero`, `unique_*` and `repeat` all rest on these."""

from __future__ import annotations

from tarry.core import sizes
from tarry.core.dtypes import bool_, int64
from tarry.core.sizes import Size
from tarry.frontend import reading, record, storage, symbolic
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node


def total_of(counts: Tensor, most: Size) -> tuple[Size, Node]:
    """The sum of a vector of bools or counts, as a size and as a 0-d int64 node.

    Outside a trace it is read now. Inside one, whatever has the size must depend on the node.
    """
    adding = combiners.folding(primitives.ADD, int64)
    total = record.result(
        build.reduce([record.read(counts, int64)], (0,), adding)[0], counts.device
    )
    if reading.has_no_value(total):
        return symbolic.measured(record.read(total), most)
    # The counts are kept too, so that what is made from them next cannot disagree with their sum.
    storage.settle([counts._storage, total._storage])
    size = int(total)
    return size, build.scalar(size, (), int64)


def offsets_of(counts: Node) -> Node:
    """For each element of an int64 vector, the sum of those before it."""
    ends = build.scan(counts, 0, combiners.folding(primitives.ADD, int64))
    return build.elementwise(primitives.SUBTRACT, ends, counts)


def positions_of(mask: Tensor) -> Tensor:
    """The row-major int64 positions of the elements of `mask` that are true, or not zero."""
    length = sizes.product(mask._shape)
    flags = record.result(build.reshape(record.read(mask, bool_), (length,)), mask.device)
    count, measure = total_of(flags, length)
    # A false element aims at the place of the next true one, which comes later and so wins. Those
    # after the last true one aim at a spare place.
    places = offsets_of(record.read(flags, int64))
    room = build.broadcast(measure, (count + 1,))
    filled = build.scatter(room, build.iota((length,), 0), [places], (0,))
    return record.result(build.slice_(filled, (0,), (1,), (count,)), mask.device)
