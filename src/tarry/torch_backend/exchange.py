"""Tensors on their way in and out, without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.experimental.symbolic_shapes import optimization_hint

import tarry as ty
from tarry.torch_backend.table import DTYPES

# Any size above 1 serves to tell the order of axes whose sizes depend on the data.
_SOME_SIZE = 8


def is_lendable(x: Any) -> bool:
    return x.device.type == "cpu" and x.layout is torch.strided and x.dtype in DTYPES


def _typical(sizes: Sequence[Any]) -> list[int]:
    """Symbolic sizes as they were when traced. To compare them would add to Dynamo's guards."""
    return [optimization_hint(size, fallback=_SOME_SIZE) for size in sizes]


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    span = 1
    for axis in reversed(_memory_order(shape, strides)):
        if shape[axis] != 1 and strides[axis] != span:
            return 0 in shape
        span *= shape[axis]
    return True


def fills_its_storage(example: Any) -> bool:
    stored, count = _typical([example.untyped_storage().size(), example.numel()])
    is_whole = stored == count * example.element_size()
    return is_whole and _is_dense(_typical(example.shape), _typical(example.stride()))


def _is_static(example: Any) -> bool:
    return all(type(each) is int for each in (*example.shape, *example.stride()))


class Entrance:
    """Where one of a segment's tensors comes in.

    Tarry is given only an address, which is good for the call. So it keeps no tensor alive and
    reads whatever is there now, and a weight that is where it was needs no new wrapper.
    """

    __slots__ = ("_is_static", "_last")

    def __init__(self, example: Any) -> None:
        self._is_static = _is_static(example)
        self._last: tuple[Any, Any] = (None, None)

    def lend(self, x: Any) -> ty.Tensor:
        place = (x.data_ptr(), x.shape, x.stride(), x.dtype)
        last_place, lent = self._last
        if place != last_place:
            if self._needs_a_copy(x):
                return ty.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format))
            memory = _at(*place)
            lent = ty.from_dlpack(memory)
            if ty.shares_memory(lent, memory):
                self._last = place, lent
        return lent  # type: ignore[no-any-return]

    def _needs_a_copy(self, x: Any) -> bool:
        if x.is_neg() or not x.data_ptr():
            return True
        # A program is made for one pattern of gaps, and these change with the sizes.
        shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride())]
        return not (self._is_static or _is_dense(shape, x.stride()))


def _at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> NDArray[Any]:
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple([stride * dtype.itemsize for stride in strides]),
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
    }
    bits = np.asarray(SimpleNamespace(__array_interface__=interface))
    return bits.view(DTYPES[dtype].numpy)


class Exit:
    """Where one of a segment's results goes out, laid out as PyTorch would have."""

    __slots__ = ("_order", "_strides")

    def __init__(self, example: Any) -> None:
        shape, strides = _typical(example.shape), _typical(example.stride())
        self._order = _memory_order(shape, strides)
        is_fixed = _is_static(example) and _is_dense(shape, strides)
        self._strides = example.stride() if is_fixed else None

    def arranged(self, x: ty.Tensor) -> ty.Tensor:
        """While tracing: `x` in memory of its own, and in the right order there."""
        back = tuple([self._order.index(axis) for axis in range(x.ndim)])
        return ty.permute_dims(ty.permute_dims(x, self._order).copy(), back)

    def given(self, x: ty.Tensor) -> Any:
        result = torch.from_dlpack(x)
        # The stride of an axis of size 1 moves nothing, but PyTorch reads a memory format from it.
        if self._strides is not None and result.stride() != self._strides:
            result.as_strided_(result.shape, self._strides)
        return result
