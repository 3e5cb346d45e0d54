"""New tensors, copies and conversions. Memory order is settled where a value leaves Tarry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tarry as ty
from tarry.torch_backend.table import Call, is_float, lowers


@lowers("clone _to_copy lift_fresh_copy alias detach")
def same(call: Call, x: ty.Tensor) -> ty.Tensor:
    return x


@lowers("prims::convert_element_type")
def convert(call: Call, x: ty.Tensor, dtype: Any) -> ty.Tensor:
    return x


@lowers("copy")
def copy(call: Call, x: ty.Tensor, source: Any, non_blocking: bool) -> ty.Tensor:
    return ty.broadcast_to(call.tensor(source), x.shape)


@lowers("full")
def full(call: Call, shape: Sequence[int], value: Any) -> ty.Tensor:
    return ty.broadcast_to(call.tensor(value), tuple(shape))


@lowers("full_like fill.Scalar fill.Tensor")
def full_like(call: Call, x: ty.Tensor, value: Any) -> ty.Tensor:
    return full(call, x.shape, value)


@lowers("scalar_tensor")
def scalar_tensor(call: Call, value: Any) -> ty.Tensor:
    return call.tensor(value)


@lowers("empty.memory_format empty_strided empty_permuted")
def empty(call: Call, shape: Sequence[int], layout: Any = None) -> ty.Tensor:
    return full(call, shape, 0)


def _steps(count: int, start: Any, step: Any, dtype: ty.DType) -> ty.Tensor:
    steps = ty.iota((count,), dtype=ty.float64 if is_float(dtype) else ty.int64)
    return ty.add(steps * step, start)


@lowers("arange.start_step arange.start arange")
def arange(call: Call, *bounds: Any) -> ty.Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    kept = [
        x if is_float(call.dtype) or type(x) is not float else int(x) for x in (start, end, step)
    ]
    # Integers are made from truncated bounds, but PyTorch counts from those only for int64.
    if call.dtype is ty.int64:
        start, end, step = kept
    is_whole = all(isinstance(each, int) for each in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    return _steps(count, kept[0], kept[2], call.dtype)


@lowers("prims::iota")
def iota(call: Call, count: int, start: int, step: int) -> ty.Tensor:
    return _steps(count, start, step, call.dtype)
