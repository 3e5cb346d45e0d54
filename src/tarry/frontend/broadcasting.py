"""Bringing operands to one shape, and recording them in the order they have in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tarry.core import guards
from tarry.core.errors import ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import arguments, layout, record, views
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build
from tarry.ir.node import Node

Order = tuple[int, ...] | None


def _meet(left: Size, right: Size) -> Size | None:
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    if guards.equal(left, right):
        return right if isinstance(right, int) else left
    if guards.equal(right, 1):
        return left
    return right if guards.equal(left, 1) else None


def common_shape(shapes: Sequence[Shape], action: str, operands: Sequence[Any]) -> Shape:
    """The shape that all of `shapes` broadcast to. `action` and `operands` are for the error."""
    common = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if plainly_fits(shape, common):
            continue
        rank = max(len(shape), len(common))
        padded = [(1,) * (rank - len(each)) + each for each in (common, shape)]
        met = list(map(_meet, *padded))
        for back, size in enumerate(reversed(met), 1):
            if size is None:
                *others, last = (str(static(each)) for each in shapes)
                left, right = (static(each)[-back] for each in padded)
                where = "the last axis" if back == 1 else f"axis {-back}"
                raise ShapeError(
                    f"cannot {action} shapes {', '.join(others)} and {last}: {where} is {left} in "
                    f"one and {right} in {'another' if others[1:] else 'the other'}",
                    origins=record.operand_origins(operands),
                )
        common = tuple([size for size in met if size is not None])
        arguments.check_size(common)
    return common


def stretching(shape: Shape, target: Shape) -> views.Window | None:
    """The step that broadcasts `shape` to `target`, or None if there is none."""
    if len(shape) > len(target):
        return None
    matched: list[Size] = []
    for size, wanted in zip(shape, target[len(target) - len(shape) :]):
        if size != 1 and guards.equal(size, wanted):
            matched.append(wanted)
        elif guards.equal(size, 1):
            matched.append(1)
        else:
            return None
    return views.broadcasting(tuple(matched), target)


def stretched(node: Node, shape: Shape) -> Node:
    """`node` broadcast to `shape`, which it is known to fit."""
    if node.shape == shape:
        return node
    window = stretching(node.shape, shape)
    assert window is not None
    return views.read(node, (window,))


def order_of(operands: Sequence[Any], rank: int) -> Order:
    """The axes from outermost to innermost in the operands' memory, or None for row-major."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    for x in tensors:
        if x._view and views.is_permuted(x._view):
            break
    else:
        return None
    ranks = [
        [None] * (rank - len(x._shape)) + layout.axis_ranks(x._storage.node.shape, x._view)
        for x in tensors
    ]
    order = layout.memory_order(ranks, rank)
    return None if order == tuple(range(rank)) else order


def reordered(shape: Shape, order: Order) -> Shape:
    return shape if order is None else tuple([shape[axis] for axis in order])


def plainly_fits(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` with no guard."""
    added = len(target) - len(shape)
    if added < 0:
        return False
    if shape != (tail := target[added:]):
        for size, wanted in zip(shape, tail):
            if size != wanted and size != 1:
                return False
    return True


def stored_in(x: Tensor, shape: Shape, order: Order) -> Node:
    """`x` as it is stored, broadcast to `shape`, with its axes then put in `order`."""
    base, view = record.base_of(x), x._view
    if order is None and plainly_fits(x._shape, shape):
        return build.broadcast(views.read(base, view), shape)
    if x._shape != shape:
        window = stretching(x._shape, shape)
        assert window is not None
        view = views.extended(base.shape, view, window)
    if order is not None:
        view = views.extended(base.shape, view, views.rearranging(shape, order))
    return views.read(base, view)


def read_in(x: Tensor, shape: Shape, order: Order) -> Node:
    return build.convert(stored_in(x, shape, order), x._storage.dtype)


def restored(x: Tensor, order: Order) -> Tensor:
    """A result that was recorded with its axes in `order`, as the user is to see it."""
    if order is None:
        return x
    return record.viewed(x, views.rearranging(x._shape, views.inverse(order)))
