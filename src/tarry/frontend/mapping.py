"""What all element-wise operations share: promotion, broadcasting, layout and `out=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tarry.core import promotion
from tarry.core.dtypes import DType, bool_
from tarry.core.errors import DTypeError, ShapeError
from tarry.core.options import current
from tarry.frontend import broadcasting, importing, record
from tarry.frontend.storage import active_recording, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.primitives import SCALAR, Primitive


def quick(primitive: Primitive, left: Any, right: Any) -> Tensor | None:
    """The commonest cases, recorded with no further ado; None for all others.

    Those are whole tensors of one shape and dtype, and a whole tensor with a number that fits it.
    """
    x, other = (left, right) if type(left) is Tensor else (right, left)
    if type(x) is not Tensor or x._view:
        return None
    storage = x._storage
    node, dtype = storage.node, storage.dtype
    if node.dtype is not dtype or storage.recording is not active_recording():
        return None
    if dtype not in primitive.dtypes:
        return None
    kind, shape = type(other), node.shape
    if kind is Tensor:
        theirs = other._storage
        second = theirs.node
        if (
            other._view
            or second.shape != shape
            or second.dtype is not dtype
            or theirs.dtype is not dtype
            or theirs.device is not storage.device
            or theirs.recording is not storage.recording
        ):
            return None
    elif kind is float and dtype.is_float:
        second = Node(SCALAR, (), (), shape, dtype, other)
    elif kind is int and 0 <= other < 128 and dtype is not bool_:
        second = Node(SCALAR, (), (), shape, dtype, float(other) if dtype.is_float else other)
    else:
        return None
    operands = (node, second) if x is left else (second, node)
    node = Node(primitive, operands, (), shape, bool_ if primitive.is_predicate else dtype)
    return record.result(node, storage.device)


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
    order = broadcasting.order_of(operands, len(shape))
    node = compute(
        *[
            record.convert(broadcasting.read_in(x, shape, order), dtype)
            if isinstance(x, Tensor)
            else record.number(x, broadcasting.reordered(shape, order), dtype)
            for x, dtype in zip(operands, dtypes)
        ]
    )
    return deliver(broadcasting.restored(record.result(node, device), order), out)


def common_dtype(operands: Sequence[Any], floating: bool = False) -> DType:
    dtype = importing.promoted(operands)
    return current().default_float if floating and not dtype.is_float else dtype


def apply(primitive: Primitive, *operands: Any, out: Tensor | None, action: str = "") -> Tensor:
    """One primitive. If it takes only floats, other operands become the default float."""
    if len(operands) == 1:
        (x,) = operands
        if not x._view and x._storage.dtype in primitive.dtypes:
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


def deliver(value: Tensor, out: Tensor | None) -> Tensor:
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
    assign(out, value)
    return out


def assign(target: Tensor, value: Tensor) -> None:
    """Write `value`, broadcast and cast, into `target`."""
    record.device_of([target, value])
    if value._shape != target._shape and not broadcasting.stretching(value._shape, target._shape):
        raise ShapeError(
            f"cannot write shape {static(value._shape)} into shape {static(target._shape)}",
            origins=record.origins(("the target", target), ("the value", value)),
        )
    record.write(
        target,
        lambda: record.convert(broadcasting.read_in(value, target._shape, None), target.dtype),
    )
