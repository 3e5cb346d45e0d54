"""Changes of element type."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from onnx import TensorProto

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import converted, is_float, widened
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, Unsupported, dtype_of, numpy_dtype, tensor_of

FLOAT8 = (ty.float8_e4m3fn, ty.float8_e5m2)

# Element types that Tarry lacks, each with one that holds all its values.
_HOLDERS: dict[int, type] = {
    TensorProto.INT2: np.int8,
    TensorProto.UINT2: np.uint8,
    TensorProto.UINT4: np.uint8,
    TensorProto.FLOAT4E2M1: np.float32,
    TensorProto.FLOAT6E2M3: np.float32,
    TensorProto.FLOAT6E3M2: np.float32,
    TensorProto.FLOAT8E4M3FNUZ: np.float32,
    TensorProto.FLOAT8E5M2FNUZ: np.float32,
    TensorProto.FLOAT8E8M0: np.float32,
}

# It concerns only casts to FLOAT8E8M0, which are refused.
_RoundMode = Literal["up", "down", "nearest"]


def _held(x: Known) -> np.ndarray[Any, Any]:
    return x.array.astype(_HOLDERS[x.code])


def readable(x: Operand) -> Tensor:
    """`x` as a tensor. A constant of a type that Tarry lacks comes in a wider one."""
    if isinstance(x, Known) and x.code in _HOLDERS:
        return x.as_made_by(_held)
    return tensor_of(x)


def cast_to(x: Tensor, dtype: ty.DType, saturate: int) -> Tensor:
    if dtype in FLOAT8 and saturate:
        largest = ty.finfo(dtype).max
        x = ty.clip(widened(x) if is_float(x) else converted(x, ty.float32), -largest, largest)
    elif dtype == ty.int4 and is_float(x):
        # Unlike the wider integers, this one is rounded to even and then wraps.
        x = converted(ty.round(widened(x)), ty.int32)
    return converted(x, dtype)


@operator("Cast", 6, 28)
def cast(x: Operand, /, *, to: int, saturate: int = 1, round_mode: _RoundMode = "up") -> Tensor:
    return cast_to(readable(x), dtype_of(to), saturate)


@operator("CastLike", 15, 25)
def cast_like(
    x: Operand, like: Operand, /, *, saturate: int = 1, round_mode: _RoundMode = "up"
) -> Tensor:
    return cast_to(readable(x), like.dtype, saturate)


@operator("BitCast", 26, 26)
def reinterpret(x: Operand, /, *, to: int) -> Tensor:
    source, target = x.dtype, dtype_of(to)
    if source.nbytes(2) != target.nbytes(2):
        raise ty.DTypeError(f"{source} and {target} differ in width")
    if isinstance(x, Known) and x.is_constant:
        return ty.asarray(x.array.view(numpy_dtype(target)))
    is_whole = ty.isdtype(source, ("bool", "integral")) and ty.isdtype(target, "integral")
    if not (is_whole or source == target):
        raise Unsupported(f"the bits of {source} as {target}")
    return converted(tensor_of(x), target)
