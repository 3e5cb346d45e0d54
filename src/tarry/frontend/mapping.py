"""What all element-wise operations share: promotion, broadcasting, layout and `out=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tarry.core import promotion
from tarry.core.dtypes import NATIVE, DType, bool_
from tarry.core.errors import DTypeError, ShapeError, TraceError
from tarry.core.options import current
from tarry.frontend import broadcasting, importing, naming, record, views
from tarry.frontend.storage import active_recording, improvise, resolve, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import BROADCAST, SCALAR, Primitive

_QUICK_DTYPES = {
    primitive: frozenset(primitive.dtypes).intersection(NATIVE)
    for primitive in primitives.BY_NAME.values()
}
# `here`, `result`, `quick`, and then at least two more: an operator's, or an operation's.
_QUICK_FRAMES = 5


def quick(primitive: Primitive, left: Any, right: Any) -> Tensor | None:
    """The commonest cases, recorded with no further ado; None for all others.

    Those are a row-major tensor with a number that fits it, and two of one dtype of which one has
    the result's shape.
    """
    x, other = (left, right) if type(left) is Tensor else (right, left)
    if type(x) is not Tensor or x._names or (x._view and views.is_permuted(x._view)):
        return None
    storage = x._storage
    node, dtype = storage.node, storage.dtype
    if node.dtype is not dtype or storage.recording is not active_recording():
        return None
    if dtype not in _QUICK_DTYPES[primitive]:
        return None
    if x._view:
        node = views.read(node, x._view)
    kind, shape = type(other), node.shape
    if kind is Tensor:
        theirs = other._storage
        second = theirs.node
        if (
            other._names
            or second.dtype is not dtype
            or theirs.dtype is not dtype
            or theirs.device is not storage.device
            or theirs.recording is not storage.recording
        ):
            return None
        if other._view:
            if views.is_permuted(other._view):
                return None
            second = views.read(second, other._view)
        if second.shape != shape:
            if broadcasting.plainly_fits(second.shape, shape):
                second = Node(BROADCAST, (second,), (), shape, dtype)
            elif broadcasting.plainly_fits(shape, second.shape):
                shape = second.shape
                node = Node(BROADCAST, (node,), (), shape, dtype)
            else:
                return None
    elif kind is float and dtype.is_float:
        second = Node(SCALAR, (), (), shape, dtype, other)
    elif kind is int and 0 <= other < 128 and dtype is not bool_:
        second = Node(SCALAR, (), (), shape, dtype, float(other) if dtype.is_float else other)
    else:
        return None
    operands = (node, second) if x is left else (second, node)
    node = Node(primitive, operands, (), shape, bool_ if primitive.is_predicate else dtype)
    return record.result(node, storage.device, None, _QUICK_FRAMES)


def mapped(
    action: str,
    compute: Callable[..., Node],
    operands: Sequence[Any],
    dtypes: Sequence[DType],
    out: Tensor | None = None,
) -> Tensor:
    """`compute` on tensors and numbers, each broadcast to one shape and cast to its dtype."""
    device = record.device_of(operands)
    shapes = [x._shape for x in operands if isinstance(x, Tensor)]
    shape = broadcasting.common_shape(shapes, action, operands)
    names = naming.unified(operands, len(shape))
    order = broadcasting.order_of(operands, len(shape))
    node = compute(
        *[
            record.convert(broadcasting.read_in(x, shape, order), dtype)
            if isinstance(x, Tensor)
            else record.number(x, broadcasting.reordered(shape, order), dtype)
            for x, dtype in zip(operands, dtypes)
        ]
    )
    made = broadcasting.restored(record.result(node, device), order)
    made._names = names
    return deliver(made, out)


def common_dtype(operands: Sequence[Any], floating: bool = False) -> DType:
    dtype = importing.promoted(operands)
    return current().default_float if floating and not dtype.is_inexact else dtype


def apply(primitive: Primitive, *operands: Any, out: Tensor | None, action: str = "") -> Tensor:
    """One primitive. If it takes only floats, other operands become the default float."""
    if len(operands) == 1:
        (x,) = operands
        if not (x._view or x._names) and x._storage.dtype in _QUICK_DTYPES[primitive]:
            node = build.elementwise(primitive, record.read(x))
            return deliver(record.result(node, x._storage.device), out)
    elif (made := quick(primitive, *operands)) is not None:
        return deliver(made, out)
    dtype = common_dtype(operands, floating=primitive.dtypes[0].is_float)
    if dtype is bool_:
        primitive = _ON_BOOLS.get(primitive, primitive)
    return mapped(
        action or f"take the {primitive.name} of",
        lambda *nodes: build.elementwise(primitive, *nodes),
        operands,
        [dtype] * len(operands),
        out,
    )


_ON_BOOLS = {primitives.ADD: primitives.OR, primitives.MULTIPLY: primitives.AND}


def resize(out: Tensor, value: Tensor) -> None:
    """Give an empty target the shape and memory order of the value that it is about to take."""
    if out._shape == value._shape or 0 not in out._shape:
        return
    cell, recording = resolve(out._storage), active_recording()
    if out._view or out._storage.memory is not None:
        raise ShapeError(
            f"cannot resize out to {static(value._shape)}: its memory is not its own",
            origins=record.origins(("the target", out)),
        )
    if recording is not None and cell in recording.shadows.values():
        raise TraceError(
            "a compiled function cannot resize a tensor from outside it: make out with shape "
            f"{static(value._shape)}, or return the result"
        )
    record.require_device_of(out, value)
    order = broadcasting.order_of([value], value.ndim)
    blank = build.constant(0, broadcasting.reordered(value._shape, order), cell.node.dtype)
    made = broadcasting.restored(record.result(blank, out.device, out.dtype), order)
    out._storage, out._view, out._shape = made._storage, made._view, made._shape
    out._names = out._form = None
    improvise()


def deliver(value: Tensor, out: Tensor | None, *, resizes: bool = True) -> Tensor:
    """`value`, or `out` once the value is written into it."""
    if out is None:
        return value
    if not isinstance(out, Tensor):
        raise DTypeError(f"out= takes a tensor, not {type(out).__name__}")
    if not promotion.can_write(value.dtype, out.dtype):
        raise DTypeError(
            f"cannot write a result of {value.dtype} into a tensor of {out.dtype}: "
            "make a new tensor, or convert with astype",
            origins=record.origins(("the target", out)),
        )
    if resizes:
        resize(out, value)
    assign(out, value)
    if value._names:
        out._names = naming.unified([out, value], out.ndim)
    return out


def assign(target: Tensor, value: Tensor) -> None:
    """Write `value`, broadcast and cast, into `target`."""
    record.require_device_of(target, value)
    if value._shape != target._shape and not broadcasting.stretching(value._shape, target._shape):
        raise ShapeError(
            f"cannot write shape {static(value._shape)} into shape {static(target._shape)}",
            origins=record.origins(("the target", target), ("the value", value)),
        )
    if value._names:
        naming.unified([target, value], target.ndim)
    record.write(
        target,
        lambda: record.convert(broadcasting.read_in(value, target._shape, None), target.dtype),
    )
