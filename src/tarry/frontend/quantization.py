"""Floats as small codes and a scale. Both directions are ordinary element-wise work, and fuse."""

from __future__ import annotations

from typing import Any

from tarry.core import dtypes, guards, sizes
from tarry.core.dtypes import FLOATS, DType, float32, float64
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Size
from tarry.frontend import arguments, broadcasting, importing, record
from tarry.frontend.arguments import Axis, Operand
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, primitives
from tarry.ir.node import Node

CODES = (dtypes.int8, dtypes.int4, dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_LARGEST = {dtypes.float8_e4m3fn: 448.0, dtypes.float8_e5m2: 57344.0}


@operation(x=FLOATS)
def quantize(
    x: Tensor,
    /,
    scale: Operand,
    dtype: DType,
    axis: Axis | None = None,
    *,
    block_size: int | None = None,
) -> Tensor:
    """`x / scale`, rounded to even and saturated, as int8, int4 or an 8-bit float.

    `scale` is one number, or a vector with one for each position along `axis`, or has the shape of
    `x` but for a shorter `axis`, with one for each block. Blocks divide the axis evenly, unless
    `block_size` is given: then the last one may be short. NaN gives 0 as an integer.

    >>> ty.quantize(ty.asarray([0.25, 0.75, -9.0]), 0.5, ty.int4).tolist()
    [0, 2, -8]
    """
    dtype = arguments.dtype(dtype)
    if dtype not in CODES:
        raise DTypeError(f"quantize gives {' or '.join(map(str, CODES))}, not {dtype}")
    values, scales = _operands(x, scale, x.dtype, axis, block_size)
    ratio = values / scales
    if dtype.is_integer:
        ratio = ratio.apply(primitives.ROUND)
    else:
        ratio = ratio.apply(primitives.MINIMUM, _LARGEST[dtype])
        ratio = ratio.apply(primitives.MAXIMUM, -_LARGEST[dtype])
    return _result(ratio.astype(dtype), x)


@operation(x=CODES)
def dequantize(
    x: Tensor,
    /,
    scale: Operand,
    dtype: DType,
    axis: Axis | None = None,
    *,
    block_size: int | None = None,
) -> Tensor:
    """`x * scale` as a float `dtype`. `scale`, `axis` and `block_size` are as for `quantize`.

    A matrix product or a lookup reads the codes themselves, and never builds the float tensor.

    >>> codes = ty.asarray([[1, 2, 3, 4]], dtype=ty.int4)
    >>> ty.dequantize(codes, ty.asarray([[0.5, 10.0]]), ty.float32, axis=1).tolist()
    [[0.5, 1.0, 30.0, 40.0]]
    """
    dtype = arguments.dtype(dtype)
    if not dtype.is_float:
        raise DTypeError(f"dequantize gives floats, not {dtype}")
    codes, scales = _operands(x, scale, dtype, axis, block_size)
    return _result((codes * scales).astype(dtype), x)


def _result(value: Term, x: Tensor) -> Tensor:
    made = record.result(value.node, x.device)
    made._names = x._names
    return made


def _operands(x: Tensor, scale: Any, floats: DType, axis: Any, block: Any) -> tuple[Term, Term]:
    """`x` and each element's scale, in float32 unless `floats` or the scale is float64."""
    if importing.is_number(scale := importing.weak(scale)):
        if axis is not None:
            arguments.axis(axis, x)
        if block is not None:
            raise ArgumentError("block_size needs a tensor with a scale for each block")
        wide = float64 if floats is float64 else float32
        return Term(record.read(x, wide)), Term(record.number(scale, x._shape, wide))
    scale = importing.as_tensor_among(scale, [x, scale], x.device)
    record.require_device_of(x, scale)
    if not scale.dtype.is_float:
        raise DTypeError(
            f"a scale is a float, not {scale.dtype}: convert with astype",
            origins=record.origins(("the scale", scale)),
        )
    wide = float64 if float64 in (floats, scale.dtype) else float32
    return Term(record.read(x, wide)), Term(build.convert(_spread(scale, x, axis, block), wide))


def _misfit(scale: Tensor, x: Tensor, reason: str) -> ShapeError:
    return ShapeError(
        f"a scale of shape {static(scale._shape)} does not fit a tensor of shape "
        f"{static(x._shape)}: {reason}",
        origins=record.origins(("the tensor", x), ("the scale", scale)),
    )


def _spread(scale: Tensor, x: Tensor, axis: Any, block: Any) -> Node:
    """Each element's scale, as it is stored."""
    node, shape = record.stored(scale), x._shape
    axis = None if axis is None else arguments.axis(axis, x)
    if block is None and sizes.product(node.shape) == 1 and scale.ndim <= max(x.ndim, 1):
        return build.broadcast(build.reshape(node, ()), shape)
    if axis is None:
        raise _misfit(scale, x, "pass the axis that it runs along")
    before, extent, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if scale.ndim == 1 < x.ndim and block is None:
        if not guards.equal(node.shape[0], extent):
            reason = f"it needs one for each of the {sizes.hint(extent)} positions on axis {axis}"
            raise _misfit(scale, x, reason)
        return broadcasting.stretched(
            build.reshape(node, (*node.shape, *(1 for _ in after))), shape
        )

    others = (*node.shape[:axis], *node.shape[axis + 1 :])
    if scale.ndim != x.ndim or not all(map(guards.equal, others, (*before, *after))):
        raise _misfit(scale, x, f"for blocks along axis {axis}, the other axes must match")
    count = node.shape[axis]
    length = _block_length(scale, x, axis, block)
    node = build.reshape(fit(node, (*before, count, *after)), (*before, count, 1, *after))
    node = build.broadcast(node, (*before, count, length, *after))
    node = build.reshape(node, (*before, count * length, *after))
    return build.slice_(node, (0,) * x.ndim, (1,) * x.ndim, shape)


def _block_length(scale: Tensor, x: Tensor, axis: int, block: Any) -> Size:
    count, extent = scale._shape[axis], x._shape[axis]
    if block is None:
        length = guards.pin(sizes.floor_divide(extent, sizes.maximum(count, 1)))
        if guards.equal(count * length, extent) and (length or guards.equal(count, 0)):
            return max(length, 1)
        reason = (
            f"{sizes.hint(count)} blocks do not divide {sizes.hint(extent)} elements evenly; "
            "if the last block is short, pass block_size"
        )
        raise _misfit(scale, x, reason)
    length = arguments.integer(block, "block_size")
    if length < 1:
        raise ArgumentError(f"block_size must be at least 1, not {length}")
    needed = sizes.ceil_divide(extent, length)
    if not guards.equal(count, needed):
        reason = f"in blocks of {length}, axis {axis} needs {sizes.hint(needed)} scales"
        raise _misfit(scale, x, reason)
    return extent if count == 1 else length
