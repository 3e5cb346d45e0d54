"""Making a tensor larger with copies of its elements, or with a border."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, int64
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import (
    arguments,
    broadcasting,
    creation,
    importing,
    lines,
    naming,
    record,
    selection,
)
from tarry.frontend.arguments import Number, ShapeLike
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import fit, static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node


def _count(value: Any, what: str) -> Size:
    count = arguments.size(value, what)
    if not guards.at_most(0, count):
        raise ArgumentError(f"{what} cannot be negative, and one is {sizes.hint(count)}")
    return count


def _checked(shape: Shape) -> Shape:
    return arguments.shape(tuple(map(exposed, shape)))


def copied(node: Node, axis: int, times: Size, *, each_element: bool) -> Node:
    """An axis `times` as long: each element in turn, or the whole line over again."""
    if times == 1:
        return node
    shape = _checked(lines.resized(node.shape, axis, node.shape[axis] * times))
    place = axis + each_element
    spaced = build.reshape(node, (*node.shape[:place], 1, *node.shape[place:]))
    return build.reshape(build.broadcast(spaced, lines.resized(spaced.shape, place, times)), shape)


def _sources(repeats: Tensor) -> Node:
    """Each position of a vector of counts, as many times as it says."""
    complaint = "a number of repeats is negative, or too large for any memory"
    most = arguments.MAX_ELEMENTS // sizes.maximum(repeats._shape[0], 1)
    checked = selection.counts_within(record.read(repeats, int64), most, complaint, repeats.device)
    counts = record.result(checked, repeats.device)
    total = selection.folded(primitives.ADD, checked)
    length, measure = selection.size_from(total, selection.UNBOUNDED, counts)
    # Mark where each run starts, and count the marks so far. Empty runs at the end mark a spare.
    marks = build.scatter(
        selection.zeros_after(measure, (length + 1,)),
        build.constant(1, checked.shape, int64),
        [selection.offsets_of(checked)],
        (0,),
        combiners.folding(primitives.ADD, int64),
    )
    return (Term(selection.running_total(lines.part(marks, 0, 0, length))) - 1).node


@operation(x=ALL, names=naming.kept)
def repeat(x: Tensor, /, repeats: int | Tensor, axis: int | None = None) -> Tensor:
    """Each entry along `axis`, or of the flattened tensor, several times in a row.

    `repeats` is one count, or a vector with a count for each entry.

    >>> ty.repeat(ty.asarray([7, 8, 9]), ty.asarray([2, 0, 1])).tolist()
    [7, 7, 9]
    """
    along = 0 if axis is None else arguments.axis(axis, x)
    values = selection.flattened(record.read(x)) if axis is None else record.read(x)
    if not isinstance(repeats, Tensor) and not arguments.is_sequence(repeats):
        times = _count(repeats, "a number of repeats")
        return record.result(copied(values, along, times, each_element=True), x.device)
    counts, extent = importing.as_tensor(repeats, x.device), values.shape[along]
    record.require_device_of(x, counts)
    if not counts.dtype.is_integer and counts._shape != (0,):
        raise DTypeError(f"the numbers of repeats must be integers, not {counts.dtype}")
    node = record.read(counts)
    if counts.ndim == 1 and guards.equal(counts._shape[0], extent):
        node = fit(node, (extent,))
    elif counts.ndim == 0 or (counts.ndim == 1 and guards.equal(counts._shape[0], 1)):
        node = build.broadcast(fit(node, (1,) * counts.ndim), (extent,))
    else:
        raise ShapeError(
            f"there are {sizes.hint(extent)} entries to repeat, and the counts have shape "
            f"{static(counts._shape)}: give one count, or one for each",
            origins=record.origins(("the tensor", x), ("the counts", counts)),
        )
    rows = build.gather(values, [_sources(record.result(node, x.device))], (along,))
    return record.result(lines.moved(rows, 0, along), x.device)


@operation(x=ALL, names=naming.kept)
def tile(x: Tensor, /, repetitions: ShapeLike) -> Tensor:
    """Copies of `x` side by side, so many along each axis. The axes are matched from the last.

    >>> ty.tile(ty.asarray([1, 2]), (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    counts = [_count(exposed(each), "a repetition") for each in arguments.extents(repetitions)]
    values = build.reshape(record.read(x), (1,) * (len(counts) - x.ndim) + x._shape)
    for axis, times in enumerate(counts, len(values.shape) - len(counts)):
        values = copied(values, axis, times, each_element=False)
    return record.result(values, x.device)


def _pairs(given: Any, x: Tensor, name: str) -> list[Sequence[Any]]:
    """A (before, after) for each axis, from any of the forms that NumPy takes."""
    if not arguments.is_sequence(given):
        return [(given, given)] * x.ndim
    rows = list(given) if all(map(arguments.is_sequence, given)) else [given]
    if len(rows) not in (1, x.ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(
            f"{name} is one number, one (before, after) pair, or a pair for each axis of shape "
            f"{static(x._shape)} from the first to the last, not {given!r}",
            origins=record.origins(("the tensor", x)),
        )
    return [(row[0], row[-1]) for row in (rows * x.ndim if len(rows) == 1 else rows)]


def _reflected(node: Node, axis: int, before: Size, after: Size) -> Node:
    extent = node.shape[axis]
    if guards.less(before, extent) and guards.less(after, extent):
        head = lines.part(node, axis, before, before, -1)
        tail = lines.part(node, axis, sizes.maximum(extent - 2, 0), after, -1)
        return lines.joined([head, node, tail], axis)
    # Wider than the tensor, so it bounces to and fro. A remainder by zero is zero.
    shape = (before + extent + after,)
    period = Term(build.size(2 * extent - 2, shape))
    place = Term(build.iota(shape, 0)) - Term(build.size(before, shape))
    phase = place.apply(primitives.REMAINDER, period)
    sources = phase.apply(primitives.MINIMUM, period - phase)
    return lines.moved(build.gather(node, [sources.node], (axis,)), 0, axis)


def _extended(node: Node, axis: int, before: Size, after: Size) -> Node:
    head, tail = (
        build.broadcast(lines.part(node, axis, end, 1), lines.resized(node.shape, axis, width))
        for end, width in ((0, before), (node.shape[axis] - 1, after))
    )
    return lines.joined([head, node, tail], axis)


def _wrapped(node: Node, axis: int, before: Size, after: Size) -> Node:
    extent = node.shape[axis]
    if guards.less(before, extent) and guards.less(after, extent):
        head, tail = (
            lines.part(node, axis, extent - before, before),
            lines.part(node, axis, 0, after),
        )
        return lines.joined([head, node, tail], axis)
    shape = (before + extent + after,)
    place = Term(build.iota(shape, 0)) - Term(build.size(before, shape))
    sources = place.apply(primitives.REMAINDER, Term(build.size(extent, shape)))
    return lines.moved(build.gather(node, [sources.node], (axis,)), 0, axis)


_BORDERS = {"reflect": _reflected, "edge": _extended, "wrap": _wrapped}


@operation(x=ALL, names=naming.kept)
def pad(
    x: Tensor,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    *,
    constant_values: Number | Sequence[Any] = 0,
) -> Tensor:
    """`x` with a border of constants, or of its own entries. The result keeps its memory order.

    "reflect" mirrors `x` about its first and last entries, "edge" repeats those, and "wrap" goes on
    from the other end. `pad_width` and `constant_values` are one number, one (before, after) pair,
    or a pair for each axis.

    >>> ty.pad(ty.asarray([1, 2, 3]), (1, 2)).tolist()
    [0, 1, 2, 3, 0, 0]
    >>> ty.pad(ty.asarray([1, 2, 3]), 2, mode="reflect").tolist()
    [3, 2, 1, 2, 3, 2, 1]
    """
    if mode not in ("constant", *_BORDERS):
        raise ArgumentError(
            f"the mode of pad is 'constant', 'reflect', 'edge' or 'wrap', not {mode!r}"
        )
    order, fills = broadcasting.order_of([x], x.ndim), _pairs(constant_values, x, "constant_values")
    values = broadcasting.read_in(x, x._shape, order)
    for given, pair in enumerate(_pairs(pad_width, x, "pad_width")):
        before, after = (_count(each, "a width") for each in pair)
        if before == 0 and after == 0:
            continue
        axis = given if order is None else order.index(given)
        _checked(lines.resized(values.shape, axis, before + values.shape[axis] + after))
        if mode == "constant":
            head, tail = (
                creation.filled(fill)(lines.resized(values.shape, axis, width), x.dtype)
                for fill, width in zip(fills[given], (before, after))
            )
            values = lines.joined([head, values, tail], axis)
        elif not guards.equal(values.shape[axis], 0):
            values = _BORDERS[mode](values, axis, before, after)
        elif not guards.equal(before + after, 0):
            raise ShapeError(
                f"cannot {'extend' if mode == 'edge' else mode} axis {given} of shape "
                f"{static(x._shape)}: it is empty",
                origins=record.origins(("the tensor", x)),
            )
    return broadcasting.restored(record.result(values, x.device), order)
