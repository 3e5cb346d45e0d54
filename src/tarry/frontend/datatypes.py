"""Casts, copies, and questions about dtypes."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import numpy as np

from tarry.core import dtypes, promotion
from tarry.core.device import Device
from tarry.core.dtypes import ALL, DType
from tarry.core.errors import ArgumentError, DTypeError
from tarry.core.options import current
from tarry.core.promotion import Operand, Tier
from tarry.frontend import arguments, broadcasting, importing, reading, record, shards
from tarry.frontend.arguments import DeviceLike
from tarry.frontend.declaration import operation
from tarry.frontend.tensor import Tensor
from tarry.ir import build

_KINDS = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS,
}


def copy_of(x: Tensor, dtype: DType, storage_dtype: DType, device: Device) -> Tensor:
    """A copy in the same memory order, seen as one dtype and stored as another."""
    if device is not x.device:
        # What was recorded for one device is computed there.
        x = shards.moving_to(device, x, reading.settled(x, "move a tensor to another device"))
    order = broadcasting.order_of([x], x.ndim)
    node = broadcasting.stored_in(x, x._shape, order)
    if node.dtype is not storage_dtype:
        node = record.convert(build.convert(node, x.dtype), storage_dtype)
    made = broadcasting.restored(record.result(node, device, dtype), order)
    made._names = x._names
    return made


@operation(x=ALL)
def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """`x` in another dtype. A float that an integer cannot hold saturates, and NaN gives 0.

    A complex tensor converts only to a complex dtype or to bool.

    >>> ty.astype(ty.asarray([1.9, 300.0, ty.nan]), ty.int8).tolist()
    [1, 127, 0]
    """
    dtype, device = arguments.dtype(dtype), arguments.device(device or x.device)
    if dtype is not x.dtype:
        importing.refuse_lost_part(x.dtype, dtype, x)
        return copy_of(x, dtype, dtype, device)
    return copy_of(x, dtype, x.storage_dtype, device) if copy or device is not x.device else x


def stored_as(x: Tensor, dtype: DType) -> Tensor:
    dtype = arguments.dtype(dtype)
    if dtype is not x.dtype and not (dtype.kind is x.dtype.kind and dtype.bits < x.dtype.bits):
        raise DTypeError(
            f"{x.dtype} cannot be stored as {dtype}: only as a narrower dtype of the same kind",
            origins=record.origins(("the tensor", x)),
        )
    return copy_of(x, x.dtype, dtype, x.device)


def _dtype_of(value: Any) -> DType:
    return arguments.dtype(value.dtype if isinstance(value, (Tensor, np.ndarray)) else value)


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    """The dtype that these tensors, dtypes and Python numbers would be computed in together.

    >>> ty.result_type(ty.int8, ty.uint8), ty.result_type(ty.float16, 1.0)
    (int16, float16)
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type needs at least one tensor or dtype")
    operands = [
        Operand(importing.dtype_of_number(each), Tier.NUMBER)
        if importing.is_number(each)
        else Operand(_dtype_of(each), Tier.TENSOR)
        if not isinstance(each, Tensor) or each.ndim
        else Operand(each.dtype, Tier.ZERO_DIMENSIONAL)
        for each in map(importing.weak, arrays_and_dtypes)
    ]
    return promotion.result_type(operands, current().promotion)


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion within one kind turns `from_` into `to`, which loses nothing.

    >>> ty.can_cast(ty.uint8, ty.int16), ty.can_cast(ty.int16, ty.int8)
    (True, False)
    """
    source, target = _dtype_of(from_), arguments.dtype(to)
    is_one_kind = promotion.category(source) == promotion.category(target)
    if not (is_one_kind or (source.is_float and target.is_complex)):
        return False
    try:
        return promotion.promote(source, target) is target
    except DTypeError:
        return False


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` is a given dtype, is of a named kind, or is any of a tuple of those.

    >>> ty.isdtype(ty.uint8, "integral"), ty.isdtype(ty.bool, ("numeric", ty.float32))
    (True, False)
    """
    matching: list[DType] = []
    for each in kind if isinstance(kind, tuple) else (kind,):
        if isinstance(each, str) and each not in _KINDS:
            raise ArgumentError(f"there is no kind {each!r}: use {', '.join(map(repr, _KINDS))}")
        matching += _KINDS[each] if isinstance(each, str) else [arguments.dtype(each)]
    return arguments.dtype(dtype) in matching


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The precision and range of a float dtype, or of a complex one's parts.

    >>> ty.finfo(ty.float16).max
    65504.0
    """
    import ml_dtypes  # Deferred: most programs never need it.

    dtype = _dtype_of(type).real
    if not dtype.is_float:
        raise DTypeError(f"finfo takes a float dtype, not {dtype}: for integers use iinfo")
    info = cast(Any, ml_dtypes).finfo(dtype.numpy)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make([dtype.bits, *limits, dtype])


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The range of an integer dtype.

    >>> ty.iinfo(ty.int8).min
    -128
    """
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}: for floats use finfo")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest), dtype)
