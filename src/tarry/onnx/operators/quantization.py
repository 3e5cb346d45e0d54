"""Quantised tensors: to and from floats, and the products that work on their codes."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.casts import FLOAT8, cast_to, readable
from tarry.onnx.operators.common import (
    along,
    axis_of,
    converted,
    is_always,
    is_float,
    sliced,
    widened,
)
from tarry.onnx.operators.convolution import conv
from tarry.onnx.operators.windows import AutoPad
from tarry.onnx.table import operator
from tarry.onnx.values import Known, Operand, dtype_of, numpy_dtype

# What a product reads as it is stored.
_PACKED = (ty.int8, ty.int4, *FLOAT8)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, in a shape that broadcasts to that of `x`."""
    if is_always(values.size, 1):
        return ty.reshape(values, ())
    axis = axis_of(axis, x.ndim)
    if block_size:
        values = sliced(ty.repeat(values, block_size, axis=axis), axis, 0, x.shape[axis])
    else:
        values = along(values, axis, x.ndim)
    return ty.broadcast_to(values, x.shape)


def _is_all(zero: Operand | None, value: int) -> bool:
    if not (isinstance(zero, Known) and zero.is_constant):
        return False
    return bool(np.all(zero.array.astype(np.float32) == value))


def _signed(x: Known) -> np.ndarray[Any, Any]:
    """A constant of UINT4, which Tarry lacks, less 8. That takes no more room."""
    return (x.array.astype(np.int8) - 8).astype(numpy_dtype(ty.int4))


def _symmetric(x: Operand, zero: Operand | None) -> tuple[Tensor, Tensor | None]:
    """Codes and their zero point, both shifted if that makes it zero, and then it is None."""
    if isinstance(x, Known) and x.code == TensorProto.UINT4 and isinstance(zero, Known):
        return x.as_made_by(_signed), None if _is_all(zero, 8) else zero.as_made_by(_signed)
    codes = readable(x)
    if codes.dtype == ty.uint8 and _is_all(zero, 128):
        return converted(codes ^ 128, ty.int8), None
    return codes, None if zero is None or _is_all(zero, 0) else readable(zero)


@operator("DequantizeLinear", 10, 28)
def dequantize(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    (codes, zeros), scales = _symmetric(x, zero), readable(scale)
    if zeros is None and codes.dtype in _PACKED:
        if is_always(scales.size, 1):
            return ty.dequantize(codes, ty.reshape(scales, ()), dtype)
        return ty.dequantize(codes, scales, dtype, axis, block_size=block_size or None)
    wide = ty.float64 if dtype == ty.float64 else ty.float32
    values = converted(codes, wide)
    if zeros is not None:
        values = values - _spread(converted(zeros, wide), codes, axis, block_size)
    return converted(values * _spread(widened(scales), codes, axis, block_size), dtype)


def _codes(ratio: Tensor, zero: Tensor | None, dtype: ty.DType, saturate: int = 1) -> Tensor:
    if dtype not in FLOAT8:
        ratio = ty.round(ratio)
    if zero is not None:
        ratio = ratio + converted(zero, ratio.dtype)
    # A conversion from a float to an integer saturates.
    return cast_to(ratio, dtype, saturate) if dtype in FLOAT8 else converted(ratio, dtype)


@operator("QuantizeLinear", 10, 28)
def quantize(
    x: Tensor,
    scale: Operand,
    zero: Operand | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype or TensorProto.UINT8) if zero is None else zero.dtype
    scales = readable(scale)
    working = dtype_of(precision) if precision else scales.dtype if is_float(scales) else ty.float64
    ratio = converted(x, working) / _spread(converted(scales, working), x, axis, block_size)
    if zero is None or _is_all(zero, 0):
        return _codes(widened(ratio), None, dtype, saturate)
    return _codes(widened(ratio), _spread(readable(zero), x, axis, block_size), dtype, saturate)


@operator("DynamicQuantizeLinear", 11, 11)
def quantize_by_range(x: Tensor, /) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ty.reduce(x, 0, ty.minimum), ty.reduce(x, 0, ty.maximum)
    scale = ty.where(low == high, 1, (high - low) / 255)
    zero = _codes(-low / scale, None, ty.uint8)
    return _codes(x / scale, zero, ty.uint8), scale, zero


def _less(x: Tensor, zero: Tensor | None) -> Tensor:
    """Codes as the int32 that they stand for, but for their scale."""
    return converted(x, ty.int32) if zero is None else x.astype(ty.int32) - zero.astype(ty.int32)


def _by_row(values: Tensor) -> Tensor:
    """Scales or zero points of a left factor. A vector has one for each row."""
    if is_always(values.size, 1):
        return ty.reshape(values, ())
    return values[:, None] if values.ndim == 1 else values


def _by_column(values: Tensor) -> Tensor:
    return ty.reshape(values, ()) if is_always(values.size, 1) else values


@operator("MatMulInteger", 10, 10)
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, /
) -> Tensor:
    left = _less(a, None if a_zero is None else _by_row(a_zero))
    return left @ _less(b, None if b_zero is None else _by_column(b_zero))


@operator("QLinearMatMul", 10, 21)
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    /,
) -> Tensor:
    if is_float(a) or is_float(b):
        left, right = (
            converted(x, ty.float32) - converted(offset, ty.float32)
            for x, offset in ((a, _by_row(a_zero)), (b, _by_column(b_zero)))
        )
        sums = left @ right
    else:
        sums = converted(integer_matmul(a, b, a_zero, b_zero), ty.float32)
    factor = _by_row(widened(a_scale)) * _by_column(widened(b_scale)) / _by_row(widened(scale))
    return _codes(sums * factor, _by_row(zero), zero.dtype)


@operator("ConvInteger", 10, 10)
def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    return conv(
        _less(x, None if x_zero is None else ty.reshape(x_zero, ())),
        _less(weight, None if weight_zero is None else along(weight_zero, 0, weight.ndim)),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@operator("QLinearConv", 10, 10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sums = integer_conv(
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = sums + along(bias, 1, x.ndim)
    factor = ty.reshape(x_scale, ()) * along(weight_scale, 1, x.ndim) / ty.reshape(scale, ())
    return _codes(converted(sums, ty.float32) * factor, ty.reshape(zero, ()), zero.dtype)
