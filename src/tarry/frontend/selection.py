"""Sizes that depend on values. Masks, `nonzero`, `unique_*` and `repeat` all rest on these."""

from __future__ import annotations

from tarry.core import sizes
from tarry.core.device import Device
from tarry.core.dtypes import bool_, int64
from tarry.core.errors import ArgumentError
from tarry.core.sizes import Shape, Size, Symbol
from tarry.core.source import here
from tarry.frontend import reading, record, storage, symbolic
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive

# The bound on a count that the size of no input limits.
UNBOUNDED = Symbol("unbounded")


def flattened(node: Node) -> Node:
    return build.reshape(node, (sizes.product(node.shape),))


def folded(primitive: Primitive, vector: Node) -> Node:
    return build.reduce([vector], (0,), combiners.folding(primitive, vector.dtype))[0]


def running_total(counts: Node) -> Node:
    return build.scan(counts, 0, combiners.folding(primitives.ADD, int64))


def offsets_of(counts: Node) -> Node:
    """For each element of an int64 vector, the sum of those before it."""
    return build.elementwise(primitives.SUBTRACT, running_total(counts), counts)


def size_from(count: Node, most: Size, source: Tensor) -> tuple[Size, Node]:
    """A 0-d int64 that was worked out from `source`, as a size and as a node.

    Outside a trace it is read now. Inside one, whatever has the size must depend on the node.
    """
    value = record.result(count, source.device)
    if reading.has_no_value(value):
        return symbolic.measured(count, most)
    # The source is kept too, so that what is made from it next cannot disagree with the size.
    storage.settle([source._storage, value._storage])
    size = int(value)
    return size, build.scalar(size, (), int64)


def zeros_after(measure: Node, shape: Shape) -> Node:
    """int64 zeros that depend on the node of a size."""
    zero = build.elementwise(primitives.MINIMUM, measure, build.constant(0, (), int64))
    return build.broadcast(zero, shape)


def counts_within(counts: Node, most: Size, complaint: str, device: Device) -> Node:
    """An int64 vector that lies in `[0, most]`, or an error: a late one inside a trace."""
    is_bad = build.elementwise(
        primitives.OR,
        build.elementwise(primitives.LESS, counts, build.constant(0, counts.shape, int64)),
        build.elementwise(primitives.LESS, build.size(most, counts.shape), counts),
    )
    verdict = record.result(folded(primitives.MAXIMUM, is_bad), device)
    if not reading.has_no_value(verdict):
        if verdict:
            raise ArgumentError(complaint)
        return counts
    faults = build.check_index(build.convert(is_bad, int64), 1, complaint)
    faults.source = here()
    # A bad count becomes zero, so that nothing is allocated for it before the error is raised.
    kept = build.elementwise(primitives.SUBTRACT, build.constant(1, counts.shape, int64), faults)
    return build.elementwise(primitives.MULTIPLY, counts, kept)


def positions_of(mask: Tensor) -> Tensor:
    """The row-major int64 positions of the elements of `mask` that are true, or not zero."""
    flags = record.result(flattened(record.read(mask, bool_)), mask.device)
    (length,) = flags._shape
    count, measure = size_from(folded(primitives.ADD, record.read(flags, int64)), length, flags)
    # A false element aims at the place of the next true one, which comes later and so wins. Those
    # after the last true one aim at a spare place.
    places = offsets_of(record.read(flags, int64))
    room = zeros_after(measure, (count + 1,))
    filled = build.scatter(room, build.iota((length,), 0), [places], (0,))
    return record.result(build.slice_(filled, (0,), (1,), (count,)), mask.device)
