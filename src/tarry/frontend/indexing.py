"""Indexing: basic keys give views, and integer arrays give gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL, INTEGERS, bool_, int64, uint64
from tarry.core.errors import ArgumentError, IndexingError, ShapeError
from tarry.core.sizes import Size
from tarry.core.source import here
from tarry.frontend import arguments, broadcasting, importing, mapping, reading, record, views
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import element_of, is_static, static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import Window
from tarry.ir import build, primitives
from tarry.ir.node import Node

_WHOLE = slice(None)


def _refuse(message: str, x: Tensor) -> IndexingError:
    return IndexingError(message, origins=record.origins(("the tensor", x)))


def _out_of_range(index: int, axis: int, x: Tensor) -> IndexingError:
    extent = sizes.hint(x._shape[axis])
    return _refuse(f"index {index} is out of range for axis {axis}, which has size {extent}", x)


def clamped(bound: Size, extent: Size, lowest: int = 0) -> Size:
    """A slice's bound by Python's rules: counted from the end if negative, and kept in range.

    Each choice is a guard rather than a min or max, so that sizes stay simple expressions.
    """
    if guards.less(bound, 0):
        bound = bound + extent
        return bound if guards.at_most(lowest, bound) else lowest
    return bound if guards.at_most(bound, extent + lowest) else extent + lowest


def _sliced(item: slice, extent: Size) -> tuple[Size, int, Size]:
    """The start, step and length of a slice."""
    step = 1 if item.step is None else arguments.integer(item.step, "a slice's step")
    if step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    lowest = 0 if step > 0 else -1
    start, stop = (0, extent) if step > 0 else (extent - 1, -1)
    if item.start is not None:
        start = clamped(arguments.size(item.start, "a slice's start"), extent, lowest)
    if item.stop is not None:
        stop = clamped(arguments.size(item.stop, "a slice's stop"), extent, lowest)
    span = stop - start if step > 0 else start - stop
    if span == 0 or guards.less(span, 0):
        return 0, 1, 0
    length = span if abs(step) == 1 else sizes.ceil_divide(span, abs(step))
    return start, 1 if length == 1 else step, length


def _parsed(item: Any, x: Tensor) -> Any:
    """One entry of a key as None, an ellipsis, a slice, a size or an integer tensor."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, (list, tuple, range, np.ndarray)):
        is_empty = not isinstance(item, np.ndarray) and np.size(item[:1]) == 0
        item = record.result(importing.node_of(item, int64 if is_empty else None), x.device)
    if isinstance(item, (bool, np.bool_)) or (isinstance(item, Tensor) and item.dtype is bool_):
        raise _refuse("indexing with a boolean mask is not supported yet: use ty.where", x)
    if isinstance(item, Tensor):
        if not item.dtype.is_integer:
            raise _refuse(f"an index tensor must hold integers, not {item.dtype}", x)
        return item
    if not hasattr(item, "__index__"):
        raise _refuse(
            f"cannot index with {type(item).__name__}: use integers, slices, ..., None "
            "or integer tensors",
            x,
        )
    return arguments.size(item, "an index")


def _entries(x: Tensor, key: Any) -> list[Any]:
    return [_parsed(item, x) for item in (key if isinstance(key, tuple) else (key,))]


def _window(x: Tensor, entries: Sequence[Any]) -> tuple[Window, list[tuple[int, int, Tensor]]]:
    """The view that a key's basic entries give, and each tensor with its axis there and in `x`."""
    ellipses = sum(item is ... for item in entries)
    spare = x.ndim - sum(item is not None for item in entries) + ellipses
    if ellipses > 1:
        raise _refuse("an index can have only one ellipsis (...)", x)
    if spare < 0:
        raise _refuse(f"{x.ndim - spare} indices are too many for shape {static(x._shape)}", x)
    described: list[tuple[Size, int | None, int]] = []
    starts: list[Size] = []
    tensors = []
    for item in entries if ellipses else (*entries, ...):
        axis = len(starts)
        if item is None:
            described.append((1, None, 1))
        elif item is ...:
            described += [(x._shape[each], each, 1) for each in range(axis, axis + spare)]
            starts += [0] * spare
        elif isinstance(item, (slice, Tensor)):
            if isinstance(item, Tensor):
                tensors.append((len(described), axis, item))
                item = _WHOLE
            start, step, length = _sliced(item, x._shape[axis])
            described.append((length, axis, step))
            starts.append(start)
        else:
            index = item + x._shape[axis] if guards.less(item, 0) else item
            if not (guards.at_most(0, index) and guards.less(index, x._shape[axis])):
                raise _out_of_range(sizes.hint(item), axis, x)
            starts.append(index)
    arguments.check_rank(len(described))
    shape, axes, steps = zip(*described) if described else ((), (), ())
    return Window(shape, axes, steps, tuple(starts)), tensors


def _element(x: Tensor) -> Tensor:
    """A copy of a 0-d view."""
    base = record.base_of(x)
    if x._view and is_static(base.shape) and views.is_static(x._view):
        position = np.unravel_index(sizes.hint(record.layout_of(x).offset), static(base.shape))
        node = element_of(base, tuple(map(int, position)))
    else:
        node = record.stored(x)
    # It is a value in its own right, so writes to it are not rounded to the storage's dtype.
    if node.dtype is not x.dtype and node.primitive is primitives.DATA and not node.payload.error:
        node = importing.from_array(node.payload.array((), node.dtype), x.dtype)
    return record.result(build.convert(node, x.dtype), x.device)


def _positions(indices: Tensor, x: Tensor, axis: int) -> Node:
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
        lowest, highest = int(values.min()), int(values.max())
        for index, needed in ((highest, highest + 1), (lowest, -lowest)):
            if not guards.at_most(needed, extent):
                raise _out_of_range(index, axis, x)
        if lowest >= 0:
            return node
    else:
        if guards.equal(extent, 0) and not guards.equal(sizes.product(node.shape), 0):
            raise _refuse(f"cannot index axis {axis} of shape {static(x._shape)}: it is empty", x)
        node = build.check_index(node, extent, axis)
        node.source = here()
    positions = Term(node)
    return (positions < 0).choose(positions + Term(build.size(extent, node.shape)), positions).node


def _gathered(x: Tensor, positions: Sequence[Node], axes: Sequence[int]) -> Tensor:
    # Looking up before widening touches only the rows that are wanted.
    node = build.gather(record.stored(x), positions, tuple(axes))
    arguments.check_rank(len(node.shape))
    return record.result(build.convert(node, x.dtype), x.device)


def get(x: Tensor, key: Any) -> Tensor:
    entries = _entries(x, key)
    window, tensors = _window(x, entries)
    view = record.viewed(x, window)
    if not tensors:
        return view if window.shape or any(item is ... for item in entries) else _element(view)
    indices = [each for _, _, each in tensors]
    record.device_of([x, *indices])
    try:
        shape = broadcasting.common_shape([each._shape for each in indices], "index with", indices)
    except ShapeError as error:
        raise IndexingError(error.message, origins=error.origins) from None
    positions = [broadcasting.stretched(_positions(each, x, k), shape) for _, k, each in tensors]
    made = _gathered(view, positions, [axis for axis, _, _ in tensors])
    # As in NumPy, the indices' axes take the place of the indexed ones if those are neighbours,
    # counting plain integers, and otherwise come first.
    places = [
        place
        for place, item in enumerate(entries)
        if not (item is None or item is ... or type(item) is slice)
    ]
    before = tensors[0][0] if places[-1] - places[0] < len(places) else 0
    rank = len(shape)
    order = [*range(rank, rank + before), *range(rank), *range(rank + before, made.ndim)]
    return record.viewed(made, views.rearranging(made._shape, order))


def put(x: Tensor, key: Any, value: Any) -> None:
    entries = [
        item.__index__() if isinstance(item, Tensor) and not item.ndim else item
        for item in _entries(x, key)
    ]
    window, tensors = _window(x, entries)
    if tensors:
        raise _refuse(
            "writing through an integer array is not supported yet: write slices, or use ty.where",
            x,
        )
    target, value = record.viewed(x, window), importing.weak(value)
    target._source, target.name = x._source, x.name
    if importing.is_number(value):
        record.write(target, lambda: record.number(value, target._shape, target.dtype))
        return
    if not isinstance(value, Tensor):
        value = record.result(importing.node_of(value, x.dtype), x.device)
    elif (value._storage, value._view) == (x._storage, target._view) and not views.is_broadcast(
        target._view
    ):
        return  # The end of `x[key] += y`, which has already written through the view.
    extra = value.ndim - target.ndim
    if extra > 0 and all(guards.equal(size, 1) for size in value._shape[:extra]):
        value = record.viewed(value, views.rearranging(value._shape, range(extra, value.ndim)))
    mapping.assign(target, value)


@operation(x=ALL, indices=INTEGERS)
def take(x: Tensor, indices: Tensor, /, axis: int | None = None) -> Tensor:
    """The entries at `indices` along `axis`, or in the flattened tensor if there is no axis.

    >>> ty.take(ty.asarray([10, 20, 30]), ty.asarray([2, 0, -1])).tolist()
    [30, 10, 30]
    """
    if axis is None:
        x, axis = x.reshape(exposed(sizes.product(x._shape))), 0
    return get(x, (*[_WHOLE] * arguments.axis(axis, x), indices))


@operation(x=ALL, indices=INTEGERS)
def take_along_axis(x: Tensor, indices: Tensor, /, axis: int = -1) -> Tensor:
    """From each row along `axis`, the entries that the matching row of `indices` names.

    >>> ty.take_along_axis(ty.asarray([[1, 2], [3, 4]]), ty.asarray([[1], [0]])).tolist()
    [[2], [3]]
    """
    along = arguments.axis(axis, x)
    record.device_of([x, indices])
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
        broadcasting.stretched(_positions(indices, x, along), shape)
        if each == along
        else build.iota(shape, each)
        for each in range(x.ndim)
    ]
    return _gathered(x, positions, range(x.ndim))
