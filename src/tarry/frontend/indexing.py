"""Indexing: basic keys give views, and integer arrays and masks give gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, promotion, sizes
from tarry.core.dtypes import ALL, INTEGERS, NUMBERS, bool_, int64, uint64
from tarry.core.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.core.source import here
from tarry.frontend import (
    arguments,
    broadcasting,
    importing,
    mapping,
    naming,
    reading,
    record,
    selection,
    views,
)
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.replay import replayed
from tarry.frontend.storage import element_of, fit, is_static, static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import View, Window
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.tape import tapes

# Finding the ends of this many takes longer than recording the lookup does.
MANY_INDICES = 1 << 13

_WHOLE = slice(None)
_PLAIN_BOUNDS = (int, type(None))


def _refuse(message: str, x: Tensor) -> IndexingError:
    return IndexingError(message, origins=record.origins(("the tensor", x)))


def _out_of_range(index: int, axis: int, x: Tensor) -> IndexingError:
    extent = sizes.hint(x._shape[axis])
    return _refuse(f"index {index} is out of range for axis {axis}, which has size {extent}", x)


def clamped(bound: Size, extent: Size, lowest: int = 0) -> Size:
    """A slice's bound by Python's rules: counted from the end if negative, and kept in range."""
    bound = guards.if_negative(bound, bound + extent, bound)
    return guards.minimum(guards.maximum(bound, lowest), extent + lowest)


def _sliced(item: slice, extent: Size) -> tuple[Size, int, Size]:
    """The start, step and length of a slice."""
    step = 1 if item.step is None else arguments.integer(item.step, "a slice's step")
    if step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    if (
        type(extent) is int
        and type(item.start) in _PLAIN_BOUNDS
        and type(item.stop) in _PLAIN_BOUNDS
    ):
        places = range(extent)[item.start : item.stop : step]
        return (places.start, step if places[1:] else 1, len(places)) if places else (0, 1, 0)
    lowest = 0 if step > 0 else -1
    start, stop = (0, extent) if step > 0 else (extent - 1, -1)
    if item.start is not None:
        start = clamped(arguments.size(item.start, "a slice's start"), extent, lowest)
    if item.stop is not None:
        stop = clamped(arguments.size(item.stop, "a slice's stop"), extent, lowest)
    span = guards.maximum(stop - start if step > 0 else start - stop, 0)
    if span == 0:
        return 0, 1, 0
    length = span if abs(step) == 1 else sizes.ceil_divide(span, abs(step))
    return start, 1 if length == 1 else step, length


def _parsed(item: Any, x: Tensor) -> Any:
    """One entry of a key as None, an ellipsis, a slice, a size, or a tensor of ints or bools."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, (list, tuple, range, np.ndarray, bool, np.bool_)):
        node = importing.node_of(item, None)
        if isinstance(item, (list, tuple, range)) and 0 in node.shape:
            node = build.constant(0, node.shape, int64)
        item = record.result(node, x.device)
    if isinstance(item, Tensor):
        if not (item.dtype.is_integer or item.dtype is bool_):
            raise _refuse(f"an index tensor must hold integers or bools, not {item.dtype}", x)
        return item
    if not hasattr(item, "__index__"):
        raise _refuse(
            f"cannot index with {type(item).__name__}: use integers, slices, ..., None, "
            "or tensors of integers or bools",
            x,
        )
    return arguments.size(item, "an index")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is bool_


class _Index(NamedTuple):
    """A tensor in a key."""

    tensor: Tensor
    axes: range
    """The axes that it indexes in the view that the rest of the key gives."""
    original: int
    """The first of them in the tensor that the user indexed."""


def _masked_lengths(mask: Tensor, x: Tensor, first: int) -> list[Size]:
    lengths: list[Size] = []
    for axis, size in enumerate(mask._shape, first):
        fits = guards.equal(size, x._shape[axis])
        if not (fits or guards.equal(size, 0)):
            raise IndexingError(
                f"a mask of shape {static(mask._shape)} does not match shape {static(x._shape)}: "
                f"axis {axis} has size {sizes.hint(x._shape[axis])}, not {sizes.hint(size)}",
                origins=record.origins(("the tensor", x), ("the mask", mask)),
            )
        lengths.append(x._shape[axis] if fits else 0)
    return lengths


def _window(x: Tensor, entries: Sequence[Any]) -> tuple[Window, list[_Index]]:
    """The view that a key's basic entries give, and the tensors that go on to index it."""
    ellipses, spare = 0, len(x._shape)
    for item in entries:
        if item is ...:
            ellipses += 1
        elif item is not None:
            spare -= item.ndim if _is_mask(item) else 1
    if ellipses > 1:
        raise _refuse("an index can have only one ellipsis (...)", x)
    if spare < 0:
        raise _refuse(f"{x.ndim - spare} indices are too many for shape {static(x._shape)}", x)
    described: list[tuple[Size, int | None, int]] = []
    starts: list[Size] = []
    indices = []
    for item in entries if ellipses else (*entries, ...):
        axis, place = len(starts), len(described)
        if item is None:
            described.append((1, None, 1))
        elif item is ...:
            described += [(x._shape[each], each, 1) for each in range(axis, axis + spare)]
            starts += [0] * spare
        elif type(item) is slice:
            start, step, length = _sliced(item, x._shape[axis])
            described.append((length, axis, step))
            starts.append(start)
        elif isinstance(item, Tensor):
            lengths = _masked_lengths(item, x, axis) if _is_mask(item) else [x._shape[axis]]
            # A 0-d mask makes a new axis, and keeps or drops its one element.
            described += [(size, k, 1) for k, size in enumerate(lengths, axis)] or [(1, None, 1)]
            starts += [0] * len(lengths)
            indices.append(_Index(item, range(place, len(described)), axis))
        else:
            index = guards.if_negative(item, item + x._shape[axis], item)
            if not (guards.at_most(0, index) and guards.less(index, x._shape[axis])):
                raise _out_of_range(sizes.hint(item), axis, x)
            starts.append(index)
    arguments.check_rank(len(described))
    shape, axes, steps = zip(*described) if described else ((), (), ())
    return Window(shape, axes, steps, tuple(starts)), indices


def _entries(x: Tensor, key: Any) -> list[Any]:
    return [_parsed(item, x) for item in (key if isinstance(key, tuple) else (key,))]


def _element(x: Tensor) -> Tensor:
    """A copy of a 0-d view."""
    base = record.base_of(x)
    if x._view and is_static(base.shape) and views.is_static(x._view):
        position = np.unravel_index(sizes.hint(record.layout_of(x).offset), static(base.shape))
        node = element_of(base, tuple(map(int, position)))
    else:
        node = record.stored(x)
    # It is a value in its own right, so writes to it are not rounded to the storage's dtype.
    is_known = node.primitive is primitives.DATA and not (node.payload.error or tapes)
    if node.dtype is not x.dtype and is_known:
        node = importing.from_array(node.payload.array((), node.dtype), x.dtype)
    return record.result(build.convert(node, x.dtype), x.device)


def positions_in(indices: Tensor, x: Tensor, axis: int) -> Node:
    """Indices into an axis of `x`: checked now if their values are known, and made positive."""
    extent = x._shape[axis]
    values = reading.known_values(indices)
    node = record.read(indices)
    if node.dtype is uint64:
        # Saturated, or the largest would pass for small negative indices.
        node = Term(node).apply(primitives.MINIMUM, int64.highest).node
    node = build.convert(node, int64)
    if values is not None:
        if values.size == 0:
            return node
        lowest, highest = _ends(indices, values)
        for index, needed in ((highest, highest + 1), (lowest, -lowest)):
            if not guards.at_most(needed, extent):
                raise _out_of_range(index, axis, x)
        if lowest >= 0:
            return node
    else:
        if not guards.can_look_up(sizes.product(node.shape), extent):
            raise _refuse(f"cannot index axis {axis} of shape {static(x._shape)}: it is empty", x)
        node = build.check_index(node, extent, axis)
        node.source = here()
    positions = Term(node)
    return (positions < 0).choose(positions + Term(build.size(extent, node.shape)), positions).node


def _ends(indices: Tensor, values: NDArray[Any]) -> tuple[int, int]:
    """The least and the greatest. A loop often looks up the same many, so they are remembered."""
    node = indices._storage.node
    # One buffer may serve storages of several shapes.
    buffer, key = node.payload, (node.dtype, node.shape, repr(indices._view))
    is_kept = values.size >= MANY_INDICES and buffer.is_owned
    if is_kept and (kept := (buffer.derived or {}).get(_ends)) and kept[0] == key:
        return kept[1], kept[2]
    values = values.astype(np.int8) if indices.dtype.is_packed else values
    lowest, highest = int(values.min()), int(values.max())
    if is_kept:
        buffer.derived = {**(buffer.derived or {}), _ends: (key, lowest, highest)}
    return lowest, highest


def _gathered(x: Tensor, table: Node, positions: Sequence[Node], axes: Sequence[int]) -> Tensor:
    # Looking up before widening touches only the rows that are wanted.
    node = build.gather(table, positions, tuple(axes))
    arguments.check_rank(len(node.shape))
    arguments.check_size(node.shape)
    return record.result(build.convert(node, x.dtype), x.device)


class _Lookup:
    """The places that a key's tensors pick in a view, in which each mask's axes count as one."""

    def __init__(
        self, x: Tensor, view: Tensor, entries: Sequence[Any], indices: Sequence[_Index]
    ) -> None:
        record.require_device_of(x, *(each.tensor for each in indices))
        firsts = {each.axes[0]: each.axes for each in indices}
        covered = {axis for each in indices for axis in each.axes}
        others = [axis for axis in range(view.ndim) if axis not in covered]
        merged = sorted([*firsts, *others])
        self.table: Shape = tuple(
            [sizes.product(view._shape[k] for k in firsts.get(axis, [axis])) for axis in merged]
        )
        self.axes = tuple(map(merged.index, firsts))
        tensors = [
            selection.positions_of(each) if _is_mask(each) else each for each, _, _ in indices
        ]
        try:
            shape = broadcasting.common_shape([x._shape for x in tensors], "index with", tensors)
        except ShapeError as error:
            raise IndexingError(error.message, origins=error.origins) from None
        self.positions = [
            broadcasting.stretched(
                record.read(found) if found is not given else positions_in(given, x, axis), shape
            )
            for found, (given, _, axis) in zip(tensors, indices)
        ]
        self.shape = (*shape, *(view._shape[axis] for axis in others))
        """That of a gather: the indices' axes, and then the others."""

        # As in NumPy, the indices' axes take the place of the indexed ones if those are
        # neighbours, counting plain integers, and otherwise come first.
        places = [
            place
            for place, item in enumerate(entries)
            if not (item is None or item is ... or type(item) is slice)
        ]
        before = self.axes[0] if places[-1] - places[0] < len(places) else 0
        rank = len(shape)
        self.order = (
            *range(rank, rank + before),
            *range(rank),
            *range(rank + before, len(self.shape)),
        )
        """The axes of a gather in the order that the user sees."""

        own = tensors[0]._names if len(tensors) == 1 else None
        self.names = naming.distinct(
            [*(own or [None] * rank), *(view.axis_names[k] for k in others)]
        )


def get(x: Tensor, key: Any) -> Tensor:
    entries = _entries(x, key)
    window, indices = _window(x, entries)
    view = record.viewed(x, window)
    if not indices:
        return view if window.shape or any(item is ... for item in entries) else _element(view)
    lookup = _Lookup(x, view, entries, indices)
    made = _gathered(
        x, build.reshape(record.stored(view), lookup.table), lookup.positions, lookup.axes
    )
    made._names = lookup.names
    return record.viewed(made, views.rearranging(made._shape, lookup.order))


def _without_leading_units(value: Tensor, rank: int) -> Tensor:
    extra = value.ndim - rank
    if extra > 0 and all(guards.equal(size, 1) for size in value._shape[:extra]):
        return record.viewed(value, views.rearranging(value._shape, range(extra, value.ndim)))
    return value


def _spread(value: Any, shape: Shape, order: tuple[int, ...] | None, target: Tensor) -> Node:
    """A number or a tensor in the target's dtype, broadcast to `shape`, and then put in `order`."""
    if not isinstance(value, Tensor):
        return record.number(value, broadcasting.reordered(shape, order), target.dtype)
    record.require_device_of(target, value)
    value = _without_leading_units(value, len(shape))
    if not broadcasting.stretching(value._shape, shape):
        raise ShapeError(
            f"cannot write shape {static(value._shape)} into the indexed shape {static(shape)}",
            origins=record.origins(("the target", target), ("the value", value)),
        )
    return record.convert(broadcasting.read_in(value, shape, order), target.dtype)


def _select(target: Tensor, index: _Index, value: Any) -> None:
    """Write one value wherever a mask is true. Nothing needs to know how many places that is."""
    mask, shape = index.tensor, target._shape
    record.require_device_of(target, mask)

    def selected() -> Node:
        covered = shape[index.axes[0] : index.axes[-1] + 1]
        flags = fit(record.read(mask), covered) if mask.ndim else record.read(mask)
        flags = build.reshape(flags, (*covered, *[1] * (len(shape) - index.axes.stop)))
        chosen = Term(_spread(value, shape, None, target))
        return Term(build.broadcast(flags, shape)).choose(chosen, Term(record.read(target))).node

    record.write(target, selected)


def _scatter(target: Tensor, lookup: _Lookup, value: Any, adds: bool) -> None:
    shown = broadcasting.reordered(lookup.shape, lookup.order)

    def scattered(base: Node, view: View) -> Node:
        values = _spread(value, shown, views.inverse(lookup.order), target)
        if any(size == 0 for size in lookup.shape):
            return base
        # Sums are rounded once, at the end.
        dtype = record.widened(values).dtype if adds else base.dtype
        combiner = combiners.folding(primitives.ADD, dtype) if adds else None
        values = record.convert(values, dtype)
        if lookup.table == target._shape and dtype is base.dtype:
            return views.scatter(base, view, values, lookup.positions, lookup.axes, combiner)
        table = build.convert(build.reshape(views.read(base, view), lookup.table), dtype)
        table = build.scatter(table, values, lookup.positions, lookup.axes, combiner)
        return views.write(
            base, view, build.reshape(build.convert(table, base.dtype), target._shape)
        )

    record.update(target, scattered)


def put(x: Tensor, key: Any, value: Any, adds: bool = False) -> None:
    """`x[key] = value`. If it `adds`, the key has a tensor, and every value for a place counts."""
    entries = _entries(x, key)
    window, indices = _window(x, entries)
    target, value = record.viewed(x, window), importing.weak(value)
    target._source, target.name = x._source, x.name
    if not (isinstance(value, Tensor) or importing.is_number(value)):
        value = record.result(importing.node_of(value, x.dtype), x.device)
    if indices:
        (first, *others) = indices
        if _is_mask(first.tensor) and not (others or adds):
            after = target.ndim - first.axes.stop
            # A count that is not known yet may be 1 or not, and the scatter serves either way.
            if isinstance(value, Tensor) and not any(map(guards.is_open, value._shape[:1])):
                value = _without_leading_units(value, after)
            if not isinstance(value, Tensor) or value.ndim <= after:
                _select(target, first, value)
                return
        _scatter(target, _Lookup(x, target, entries, indices), value, adds)
    elif not isinstance(value, Tensor):
        record.write(target, lambda: record.number(value, target._shape, target.dtype))
    elif (value._storage, value._view) == (x._storage, target._view):
        # The end of `x[key] += y`, which has already written through the view.
        record.writable(target)
    else:
        mapping.assign(target, _without_leading_units(value, target.ndim))


put_unrelated = replayed(put)
"""`put`, for a value that is not in the storage of `x`."""


@operation(x=ALL, indices=INTEGERS)
def take(x: Tensor, indices: Tensor, /, axis: int | str | None = None) -> Tensor:
    """The entries at `indices` along `axis`, or in the flattened tensor if there is no axis.

    >>> ty.take(ty.asarray([10, 20, 30]), ty.asarray([2, 0, -1])).tolist()
    [30, 10, 30]
    """
    if axis is None:
        x, axis = x.reshape(exposed(sizes.product(x._shape))), 0
    return get(x, (*[_WHOLE] * arguments.axis(axis, x), indices))


@operation(x=ALL, indices=INTEGERS, names=naming.kept)
def take_along_axis(x: Tensor, indices: Tensor, /, axis: int | str = -1) -> Tensor:
    """From each row along `axis`, the entries that the matching row of `indices` names.

    >>> ty.take_along_axis(ty.asarray([[1, 2], [3, 4]]), ty.asarray([[1], [0]])).tolist()
    [[2], [3]]
    """
    along = arguments.axis(axis, x)
    record.require_device_of(x, indices)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"the indices need as many axes as shape {static(x._shape)}, "
            f"and have shape {static(indices._shape)}",
            origins=record.origins(("the tensor", x), ("the indices", indices)),
        )
    rows = (*x._shape[:along], 1, *x._shape[along + 1 :])
    shape = broadcasting.common_shape([rows, indices._shape], "match the rows of", [x, indices])
    # Positions are clamped, so an axis of size 1 broadcasts by itself.
    positions = [
        broadcasting.stretched(positions_in(indices, x, along), shape)
        if each == along
        else build.iota(shape, each)
        for each in range(x.ndim)
    ]
    return _gathered(x, record.stored(x), positions, range(x.ndim))


@operation(x=NUMBERS, indices=INTEGERS)
def index_add(
    x: Tensor, indices: Tensor, values: Any, /, axis: int | str = 0, *, out: Tensor | None = None
) -> Tensor:
    """`x`, with `values` added where `take(x, indices, axis)` reads. A repeated index adds again.

    `x[indices] += values` counts a repeated index once. With `out=x` this one works in place.

    >>> ty.index_add(ty.zeros(3), ty.asarray([0, 2, 0]), ty.asarray([1.0, 2.0, 4.0])).tolist()
    [5.0, 0.0, 2.0]
    """
    (_, values) = importing.as_operands([x, values])
    dtype = importing.promoted([values])
    if not promotion.can_write(dtype, x.dtype):
        raise DTypeError(
            f"cannot add {dtype} into a tensor of {x.dtype}: convert one with astype",
            origins=record.origins(("the tensor", x), ("the values", values)),
        )
    made = x if out is x else x.astype(x.dtype)
    put(made, (*[_WHOLE] * arguments.axis(axis, x), indices), values, adds=True)
    return x if out is x else mapping.deliver(made, out)
