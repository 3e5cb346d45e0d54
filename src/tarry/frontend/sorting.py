"""Order: sorting, the greatest few, and binary search."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from tarry.core import dtypes, guards, sizes
from tarry.core.dtypes import ORDERED, QUANTIZED, bool_, float32, int8, int64, uint8, uint64
from tarry.core.errors import ArgumentError, ShapeError
from tarry.core.sizes import Size
from tarry.frontend import arguments, importing, indexing, lines, naming, record
from tarry.frontend.arguments import Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node

# `topk` sifts a row rather than sorts it, given this many elements in all and for each one wanted.
SHORTEST_SIFTED, SIFTED_FOR_EACH = 512, 64


def keys_of(node: Node) -> Node:
    """Unsigned integers in the order of the values. The zeros are equal, and NaN is greatest."""
    values = Term(node)
    if values.dtype is bool_:
        return values.astype(uint8).node
    if values.dtype in QUANTIZED:
        values = values.astype(float32 if values.dtype.is_float else int8)
    signed, unsigned = (dtypes.integer(values.dtype.bits, signed=each) for each in (True, False))
    if values.dtype.is_float:
        # From sign and magnitude to two's complement, which has only one zero.
        bits = values.bits()
        magnitude = bits & signed.highest
        ranks = (bits < 0).choose(-magnitude, magnitude)
        values = values.is_nan().choose(ranks.like(signed.highest), ranks)
    if values.dtype is signed:
        return build.bitcast(values.apply(primitives.XOR, signed.lowest).node, unsigned)
    return values.node


def _ranking(values: Node, axis: int, descending: bool, count: Size | None = None) -> Node:
    """The positions in order along `axis`: all, or the first `count`."""
    keys, last = keys_of(values), len(values.shape) - 1
    if descending:
        keys = build.elementwise(primitives.NOT, keys)
    keys = lines.moved(keys, axis, last)
    return lines.moved(build.argsort(keys) if count is None else _least(keys, count), last, axis)


def _least(keys: Node, count: Size) -> Node:
    """The first `count` positions in the stable order of each row."""
    last, length = len(keys.shape) - 1, keys.shape[-1]

    def first_of(rows: Node) -> Node:
        return lines.part(build.argsort(rows), last, 0, count)

    if not (
        isinstance(length, int)
        and isinstance(count, int)
        and count > 0
        and length >= max(SHORTEST_SIFTED, count * SIFTED_FOR_EACH)
    ):
        return first_of(keys)
    # They all lie in the `count` groups whose least keys come first, or after the last whole group.
    group = 1 << math.isqrt(length // count).bit_length()
    batch, (groups, rest) = keys.shape[:-1], divmod(length, group)
    grouped = build.reshape(lines.part(keys, last, 0, length - rest), (*batch, groups, group))
    (minima,) = build.reduce(
        [grouped], (last + 1,), combiners.folding(primitives.MINIMUM, keys.dtype)
    )
    chosen = first_of(build.reshape(minima, (*batch, groups)))
    # Back in the order of the row, which decides between equal keys.
    chosen = lines.looked_up(chosen, build.argsort(build.convert(chosen, uint64)), last)
    shape, tail = (*batch, count, group), (*batch, rest)
    starts = Term(build.broadcast(build.reshape(chosen, (*batch, count, 1)), shape)) * group
    within = build.reshape(
        (starts + Term(build.iota(shape, last + 1))).node, (*batch, count * group)
    )
    after = Term(build.iota(tail, last)) + Term(build.size(length - rest, tail))
    places = lines.joined([within, after.node], last)
    return lines.looked_up(places, first_of(lines.looked_up(keys, places, last)), last)


@operation(x=ORDERED, names=naming.kept)
def argsort(
    x: Tensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that put `x` in order along `axis`.

    NaN is greatest, and -0.0 equals 0.0. Equal elements keep their order, whatever `stable` is.

    >>> ty.argsort(ty.asarray([3.0, ty.nan, 1.0, 3.0])).tolist()
    [2, 0, 3, 1]
    """
    return record.result(_ranking(record.read(x), arguments.axis(axis, x), descending), x.device)


@operation(x=ORDERED, names=naming.kept)
def sort(x: Tensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """A copy in the order that `argsort` gives.

    >>> ty.sort(ty.asarray([[3, 1, 2], [0, 9, 4]]), descending=True).tolist()
    [[3, 2, 1], [9, 4, 0]]
    """
    along, values = arguments.axis(axis, x), record.read(x)
    ranking = _ranking(values, along, descending)
    return record.result(lines.looked_up(values, ranking, along), x.device)


class TopKResult(NamedTuple):
    values: Tensor
    indices: Tensor


@operation(x=ORDERED, names=naming.kept)
def topk(x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True) -> TopKResult:
    """The `k` greatest elements along `axis`, or the least, in order, and their positions.

    NaN is greatest. Of equal elements, the earlier comes first.

    >>> values, indices = ty.topk(ty.asarray([1, 5, 3, 5]), 3)
    >>> values.tolist(), indices.tolist()
    ([5, 5, 3], [1, 3, 2])
    """
    along, count = arguments.axis(axis, x), arguments.size(k, "k")
    if not (guards.at_most(0, count) and guards.at_most(count, x._shape[along])):
        raise ShapeError(
            f"cannot take the top {sizes.hint(count)} along axis {along} of shape "
            f"{static(x._shape)}: k must be from 0 to {sizes.hint(x._shape[along])}",
            origins=record.origins(("the tensor", x)),
        )
    values = record.read(x)
    best = _ranking(values, along, largest, count)
    return TopKResult(
        record.result(lines.looked_up(values, best, along), x.device), record.result(best, x.device)
    )


def in_common(first: Any, second: Any) -> tuple[Node, Node]:
    """Two tensors or numbers in their common dtype, each in its own shape."""
    dtype = importing.promoted([first, second])
    left, right = (
        record.read(x, dtype) if isinstance(x, Tensor) else record.number(x, (), dtype)
        for x in (first, second)
    )
    return left, right


def search(table: Node, keys: Node, *, past_equals: bool) -> tuple[Term, Term]:
    """Where keys belong in a sorted vector of keys, and whether the entry there is equal."""
    (length,) = table.shape
    # A probe past the end is clamped onto this last entry, so an empty table needs no case.
    ended = lines.joined([table, build.constant(table.dtype.highest, (1,), table.dtype)], 0)
    # Whole bytes, so that few lengths need kernels of their own.
    longest = int(min(sizes.bounds(length)[1], arguments.MAX_ELEMENTS))
    steps = min(8 * -(-longest.bit_length() // 8), arguments.MAX_ELEMENTS.bit_length())
    comes_before = primitives.LESS_EQUAL if past_equals else primitives.LESS

    def entry(place: Term) -> Term:
        return Term(build.gather(ended, [place.node], (0,)))

    place, end = Term(build.constant(0, keys.shape, int64)), Term(build.size(length, keys.shape))
    for bit in reversed(range(steps)):
        probe = place + ((1 << bit) - 1)
        place = entry(probe).apply(comes_before, Term(keys)).choose(probe + 1, place)
    return place.apply(primitives.MINIMUM, end), (place < end) & entry(place).equals(Term(keys))


@operation(x1=ORDERED, x2=ORDERED, promotes=True)
def searchsorted(
    x1: Tensor,
    x2: Operand,
    /,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each element of `x2` would go in the ascending vector `x1`: before equals, or after.

    If `x1` is not in order, `sorter` is its `argsort`.

    >>> ty.searchsorted(ty.asarray([1, 3, 3, 7]), ty.asarray([0, 3, 9]), side="right").tolist()
    [0, 3, 4]
    """
    if side not in ("left", "right"):
        raise ArgumentError(f"side is 'left' or 'right', not {side!r}")
    device = record.device_of([x1, x2])
    x1 = importing.as_tensor_among(x1, [x1, x2])
    if x1.ndim != 1:
        raise ShapeError(
            f"searchsorted looks in a vector, not in shape {static(x1._shape)}",
            origins=record.origins(("the tensor", x1)),
        )
    if sorter is not None:
        sorter = importing.as_tensor(sorter, device)
        if sorter.ndim != 1 or not guards.equal(sorter._shape[0], x1._shape[0]):
            raise ShapeError(
                f"the sorter has shape {static(sorter._shape)}, and the vector {static(x1._shape)}",
                origins=record.origins(("the vector", x1), ("the sorter", sorter)),
            )
        x1 = indexing.take(x1, sorter, axis=0)
    table, keys = map(keys_of, in_common(x1, x2))
    return record.result(search(table, keys, past_equals=side == "right")[0].node, device)
