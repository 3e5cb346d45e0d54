"""Rearranging elements: views where strides allow them, and joins."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tarry.core import guards, sizes
from tarry.core.dtypes import ALL
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import arguments, broadcasting, importing, indexing, naming, record, views
from tarry.frontend.arguments import Axes, Axis, ShapeLike
from tarry.frontend.creation import chosen_axis
from tarry.frontend.declaration import operation
from tarry.frontend.storage import fit, static
from tarry.frontend.symbolic import exposed
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import Diagonal, Reshape, Slide
from tarry.ir import build


def _refuse(message: str, x: Tensor) -> ShapeError:
    return ShapeError(message, origins=record.origins(("the tensor", x)))


def _rearranged(x: Tensor, axes: Sequence[int | None]) -> Tensor:
    arguments.check_rank(len(axes))
    return record.viewed(x, views.rearranging(x._shape, axes))


def _completed(x: Tensor, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out, if it has as many elements as `x`."""
    unknown = [axis for axis, size in enumerate(wanted) if guards.less(size, 0)]
    count = sizes.product(x._shape)
    known = sizes.product(size for axis, size in enumerate(wanted) if axis not in unknown)
    if len(unknown) > 1 or not all(guards.equal(wanted[axis], -1) for axis in unknown):
        reason = "only one size can be -1, and no other can be negative"
    elif not unknown:
        if guards.equal(count, known):
            return wanted
        reason = f"one has {sizes.hint(count)} elements and the other {sizes.hint(known)}"
    elif guards.equal(known, 0):
        reason = "next to a size of 0, the -1 could stand for anything"
    elif guards.equal(count % known, 0):
        return (*wanted[: unknown[0]], count // known, *wanted[unknown[0] + 1 :])
    else:
        reason = f"{sizes.hint(count)} elements do not divide by {sizes.hint(known)}"
    raise _refuse(f"cannot reshape {static(x._shape)} to {static(wanted)}: {reason}", x)


@operation(x=ALL)
def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one size may be -1.

    The result is a view whenever NumPy's would be.

    >>> ty.reshape(ty.arange(4), (2, -1)).tolist()
    [[0, 1], [2, 3]]
    """
    new = _completed(x, arguments.extents(shape))
    if 0 in new:
        arguments.check_size(new)

    def copied() -> Tensor:
        if copy is False:
            raise _refuse(f"copy=False, but no strides give this view the shape {static(new)}", x)
        return record.result(build.reshape(record.stored(x), new), x.device, x.dtype)

    def viewed() -> Tensor:
        return record.viewed(x, Reshape(new))

    if copy:
        return copied()
    if not x._view:
        return viewed()
    if [size for size in x._shape if size != 1] == [size for size in new if size != 1]:
        # Only unit axes come and go, which a window can say.
        moving = (axis for axis, size in enumerate(x._shape) if size != 1)
        made = _rearranged(x, [None if size == 1 else next(moving) for size in new])
        made._names = None
        return made
    if copy is False:
        return viewed() if record.layout_of(x).reshaped(new) else copied()
    return record.view_or_copy(x, lambda layout: layout.reshaped(new) is not None, viewed, copied)


@operation(x=ALL)
def permute_dims(x: Tensor, /, axes: Sequence[Axis]) -> Tensor:
    """A view whose axis `k` is axis `axes[k]` of `x`.

    >>> ty.permute_dims(ty.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    order = arguments.axes(axes, x)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise _refuse(
            f"a permutation of shape {static(x._shape)} names all {x.ndim} axes, not {axes}. "
            "To move only some, use ty.moveaxis",
            x,
        )
    return _rearranged(x, order)


def refuse_swap(x: Tensor, first: Any, second: Any) -> ArgumentError:
    """The error for PyTorch's `transpose(first, second)`."""
    order = list(range(x.ndim))
    a, b = arguments.axis(first, x), arguments.axis(second, x)
    order[a], order[b] = b, a
    return ArgumentError(
        "transpose takes the new order of all the axes, as in NumPy, and not two axes to swap, as "
        f"in PyTorch: to swap {first!r} and {second!r}, write x.transpose({tuple(order)})",
        origins=record.origins(("the tensor", x)),
    )


@operation(x=ALL)
def transpose(x: Tensor, /, axes: Sequence[Axis] | None = None, *swapped: Axis) -> Tensor:
    """NumPy's transpose: a view with the axes reversed, or in the order given.

    >>> ty.transpose(ty.zeros((2, 3, 4))).shape
    (4, 3, 2)
    """
    if swapped:
        raise refuse_swap(x, axes, swapped[0])
    return permute_dims(x, range(x.ndim)[::-1] if axes is None else axes)


@operation(x=ALL)
def flatten(x: Tensor, /, *axes: Any) -> Tensor:
    """NumPy's flatten: a copy with one axis, in row-major order.

    >>> ty.flatten(ty.asarray([[1, 2], [3, 4]]).T).tolist()
    [1, 3, 2, 4]
    """
    if axes not in ((), ("C",)):
        raise ArgumentError(
            "flatten copies all the axes into one, in row-major order, as in NumPy. For "
            "PyTorch's flatten(1), write x.reshape(x.shape[0], -1)"
        )
    return reshape(x, -1, copy=True)


@operation(x=ALL)
def diagonal(x: Tensor, /, offset: int = 0, axis1: Axis = 0, axis2: Axis = 1) -> Tensor:
    """A view of the elements `[i, i + offset]` of two axes, along a new last axis. It is writable.

    >>> x = ty.zeros((2, 3), dtype=ty.int64)
    >>> ty.diagonal(x, 1)[...] = 7
    >>> x.tolist()
    [[0, 7, 0], [0, 0, 7]]
    """
    if x.ndim < 2:
        raise _refuse(f"a diagonal needs two axes, and the shape is {static(x._shape)}", x)
    first, second = arguments.axes((axis1, axis2), x)
    shift = arguments.size(offset, "an offset")
    row, column = guards.maximum(-shift, 0), guards.maximum(shift, 0)
    height, width = x._shape[first] - row, x._shape[second] - column
    length = guards.maximum(guards.minimum(height, width), 0)
    if length == 0:
        row = column = 0
    key = [slice(None)] * x.ndim
    for axis, start in ((first, row), (second, column)):
        key[axis] = slice(exposed(start), exposed(start + length))
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = (*(x._shape[axis] for axis in others), length)
    square = indexing.get(x, tuple(key))
    made = record.viewed(square, Diagonal(shape, (min(first, second), max(first, second))))
    made._names = naming.packed([*(x.axis_names[axis] for axis in others), None])
    return made


@operation(x=ALL)
def sliding_window_view(x: Tensor, /, window_shape: ShapeLike, axis: Axes = None) -> Tensor:
    """A view of every window along some axes, or all, with a new last axis for each of those.

    Windows that overlap cannot be written to.

    >>> ty.sliding_window_view(ty.arange(4), 3).tolist()
    [[0, 1, 2], [1, 2, 3]]
    """
    windows = arguments.shape(window_shape)
    named: Any = range(x.ndim) if axis is None else axis if arguments.is_sequence(axis) else [axis]
    axes = [arguments.axis(each, x) for each in named]
    if len(axes) != len(windows):
        raise _refuse(f"{len(windows)} window sizes for {len(axes)} axes: say which with axis=", x)
    arguments.check_rank(x.ndim + len(axes))
    made = x[...]
    for along, window in zip(axes, windows):
        old, rank = made._shape, made.ndim
        if not guards.at_most(window, old[along]):
            raise _refuse(
                f"a window of {sizes.hint(window)} does not fit in axis {along} of shape "
                f"{static(old)}",
                x,
            )
        shape = (*old[:along], old[along] - window + 1, *old[along + 1 :], window)
        arguments.check_size(shape)
        if window == 0:
            made = record.result(build.constant(0, shape, x.dtype), x.device)
        elif window == 1:
            made = _rearranged(made, [*range(rank), None])
        elif window == old[along]:
            made = _rearranged(made, [*(None if k == along else k for k in range(rank)), along])
        else:
            made = record.viewed(made, Slide(shape, along))
    made._names = naming.packed([*x.axis_names, *[None] * len(axes)])
    return made


@operation(x=ALL)
def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view with the last two axes swapped.

    >>> ty.matrix_transpose(ty.zeros((5, 2, 3))).shape
    (5, 3, 2)
    """
    if x.ndim < 2:
        raise _refuse(f"a matrix has two axes, and the shape is {static(x._shape)}", x)
    return _rearranged(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@operation(x=ALL)
def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    """A view with some axes moved, and the others in their old order.

    >>> ty.moveaxis(ty.zeros((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    sources, destinations = arguments.axes(source, x), arguments.axes(destination, x)
    if len(sources) != len(destinations):
        raise _refuse(f"cannot move {len(sources)} axes to {len(destinations)} places", x)
    moved = dict(zip(destinations, sources))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return _rearranged(x, [moved[k] if k in moved else next(others) for k in range(x.ndim)])


@operation(x=ALL)
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with a new axis of size 1 at each of the given places in the result.

    >>> ty.expand_dims(ty.zeros(3), axis=-1).shape
    (3, 1)
    """
    places: Any = axis if arguments.is_sequence(axis) else [axis]
    added = arguments.axes(places, x, len(places))
    old = iter(range(x.ndim))
    return _rearranged(x, [None if k in added else next(old) for k in range(x.ndim + len(added))])


@operation(x=ALL)
def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """A view without the given axes of size 1, or without all of them.

    >>> ty.squeeze(ty.zeros((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    named = arguments.axes(axis, x)
    dropped = [each for each in named if guards.equal(x._shape[each], 1)]
    if axis is not None and len(dropped) < len(named):
        shape = x._shape if any(map(guards.is_open, x._shape)) else static(x._shape)
        raise _refuse(f"cannot squeeze axis {axis} of shape {shape}: it is not 1", x)
    return _rearranged(x, [each for each in range(x.ndim) if each not in dropped])


@operation(x=ALL)
def broadcast_to(x: Tensor, /, shape: ShapeLike) -> Tensor:
    """A view that repeats `x` to fill `shape`. It cannot be written to.

    >>> ty.broadcast_to(ty.asarray([1, 2]), (2, 2)).tolist()
    [[1, 2], [1, 2]]
    """
    target = arguments.shape(shape)
    window = broadcasting.stretching(x._shape, target)
    if window is None:
        raise _refuse(
            f"cannot broadcast shape {static(x._shape)} to {static(target)}: counting from the "
            "last axis, each size must match or be 1",
            x,
        )
    made = record.viewed(x, window)
    if x._names:
        made._names = naming.unified([x], len(target))
    return made


def _tensors(arrays: Any, action: str) -> list[Tensor]:
    if not isinstance(arrays, (list, tuple)):
        raise DTypeError(f"{action} takes a list or tuple of tensors, not {type(arrays).__name__}")
    device = record.device_of(arrays)
    return [importing.as_tensor_among(each, arrays, device) for each in arrays]


@operation()
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Views of all the tensors in the shape that they broadcast to.

    >>> [x.shape for x in ty.broadcast_arrays(ty.zeros((2, 1)), ty.zeros(3))]
    [(2, 3), (2, 3)]
    """
    tensors = _tensors(arrays, "broadcast_arrays")
    shape = broadcasting.common_shape([x._shape for x in tensors], "broadcast", tensors)
    return tuple(broadcast_to(x, tuple(map(exposed, shape))) for x in tensors)


@operation(x=ALL)
def flip(x: Tensor, /, axis: Axes = None) -> Tensor:
    """A view with some axes, or all, reversed.

    >>> ty.flip(ty.arange(3)).tolist()
    [2, 1, 0]
    """
    flipped = arguments.axes(axis, x)
    key = [slice(None, None, -1 if each in flipped else 1) for each in range(x.ndim)]
    return indexing.get(x, (*key, ...))


def _part(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * axis, index, ...)]


@operation(x=ALL, names=naming.kept)
def roll(x: Tensor, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Elements moved along an axis, those that fall off one end coming in at the other.

    >>> ty.roll(ty.arange(4), 1).tolist()
    [3, 0, 1, 2]
    """
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts: Any = shift if arguments.is_sequence(shift) else [shift]
    along: Any = axis if arguments.is_sequence(axis) else [axis]
    if len(shifts) != len(along) and 1 not in (len(shifts), len(along)):
        raise ArgumentError(f"roll was given {len(shifts)} shifts for {len(along)} axes")
    x = x.copy()
    count = len(along) if len(shifts) == 1 else len(shifts)
    for amount, each in itertools.islice(
        zip(itertools.cycle(shifts), itertools.cycle(along)), count
    ):
        each = arguments.axis(each, x)
        extent, distance = x._shape[each], arguments.size(amount, "a shift")
        if extent != 0:
            cut = exposed(-distance % guards.maximum(extent, 1))
            x = concat([_part(x, each, slice(cut, None)), _part(x, each, slice(cut))], axis=each)
    return x


def _joined(tensors: Sequence[Tensor], axis: int, action: str) -> Tensor:
    first, dtype = tensors[0], importing.promoted(tensors)
    parts = []
    for place, x in enumerate(tensors):
        shape = (*first._shape[:axis], *x._shape[axis : axis + 1], *first._shape[axis + 1 :])
        if x.ndim != first.ndim or not all(map(guards.equal, x._shape, shape)):
            raise ShapeError(
                f"cannot {action} shapes {static(first._shape)} and {static(x._shape)} along axis "
                f"{axis}: all the other axes must match",
                origins=record.origins(("tensor 0", first), (f"tensor {place}", x)),
            )
        parts.append(fit(record.read(x, dtype), shape))
    filled = [part for part in parts if part.shape[axis] != 0]
    made = record.result(build.concat(filled or parts[:1], axis), first.device)
    arguments.check_size(made._shape)
    made._names = naming.unified(tensors, first.ndim)
    return made


@operation()
def concat(arrays: Sequence[Tensor], /, axis: Axis | None = 0) -> Tensor:
    """Tensors joined along an axis that they have. With `axis=None` they are flattened first.

    >>> ty.concat([ty.asarray([1, 2]), ty.asarray([3])]).tolist()
    [1, 2, 3]
    """
    tensors = _tensors(arrays, "concat")
    if not tensors:
        raise ArgumentError("concat needs at least one tensor")
    if axis is None:
        tensors, axis = [reshape(x, -1) for x in tensors], 0
    named = next((x for x in tensors if isinstance(axis, str) and axis in x.axis_names), tensors[0])
    return _joined(tensors, arguments.axis(axis, named), "concatenate")


@operation()
def stack(arrays: Sequence[Tensor], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis.

    >>> ty.stack([ty.asarray([1, 2]), ty.asarray([3, 4])], axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    tensors = _tensors(arrays, "stack")
    if not tensors:
        raise ArgumentError("stack needs at least one tensor")
    first = tensors[0]
    for place, x in enumerate(tensors):
        if x.ndim != first.ndim or not all(map(guards.equal, x._shape, first._shape)):
            raise ShapeError(
                f"cannot stack shapes {static(first._shape)} and {static(x._shape)}: they differ",
                origins=record.origins(("tensor 0", first), (f"tensor {place}", x)),
            )
    along = arguments.axis(axis, first, added=1)
    return _joined([expand_dims(x, along) for x in tensors], along, "stack")


@operation(x=ALL)
def unstack(x: Tensor, /, *, axis: Axis = 0) -> tuple[Tensor, ...]:
    """A view for each position along `axis`.

    >>> [row.tolist() for row in ty.unstack(ty.asarray([[1, 2], [3, 4]]))]
    [[1, 2], [3, 4]]
    """
    along = arguments.axis(axis, x)
    return tuple(_part(x, along, index) for index in range(guards.pin(x._shape[along])))


@operation(x=ALL)
def split(
    x: Tensor, /, indices_or_sections: int | Sequence[int], axis: Any = 0, *, dim: int | None = None
) -> tuple[Tensor, ...]:
    """Views of a number of equal sections, or of the stretches between ascending cut points.

    >>> [part.tolist() for part in ty.split(ty.arange(4), 2)]
    [[0, 1], [2, 3]]
    >>> [part.tolist() for part in ty.split(ty.arange(4), [1, 3])]
    [[0], [1, 2], [3]]
    """
    along = arguments.axis(chosen_axis(axis, dim), x)
    extent = x._shape[along]
    given: Any = indices_or_sections
    cuts: list[Size]
    if arguments.is_sequence(given):
        cuts = [indexing.clamped(arguments.size(each, "a cut point"), extent) for each in given]
        if not all(map(guards.at_most, cuts, cuts[1:])):
            raise ArgumentError(
                f"the cut points {list(given)} do not ascend. They are positions, not sizes"
            )
    else:
        sections = arguments.integer(given, "the number of sections")
        if sections < 1:
            raise ArgumentError(f"cannot split into {sections} sections")
        if not guards.equal(extent % sections, 0):
            raise _refuse(
                f"cannot split axis {along} of shape {static(x._shape)} into {sections} equal "
                "sections: give a list of cut points",
                x,
            )
        cuts = [extent // sections * place for place in range(1, sections)]
    edges = map(exposed, [0, *cuts, extent])
    return tuple(_part(x, along, slice(*ends)) for ends in itertools.pairwise(edges))
