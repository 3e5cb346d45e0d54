"""Host memory for tensors."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core.dtypes import DType, float32, float64, int4, int32, int64
from tarry.core.pool import Block, Pool, pool

_new = object.__new__
_C_TYPES: dict[DType, Any] = {
    int32: ctypes.c_int32,
    int64: ctypes.c_int64,
    float32: ctypes.c_float,
    float64: ctypes.c_double,
}


class Buffer:
    """The elements of one value, in row-major order.

    Its contents never change while anything can read them. `error` is set when computing them
    failed; reading the value raises it. `derived` is a back end's cache of other forms of the
    contents, such as a packed matrix. It is sound only while `is_owned`: whatever opens owned
    memory to writes clears it.
    """

    __slots__ = ("_owner", "address", "derived", "error", "is_owned", "nbytes")

    def __init__(self, address: int, nbytes: int, owner: Block | NDArray[Any] | None) -> None:
        self.address = address
        self.nbytes = nbytes
        self.error: Exception | None = None
        self.derived: dict[Any, Any] | None = None
        self.is_owned = type(owner) is Block
        """Whether the memory is ours to overwrite once this value is dead."""
        self._owner: Any = owner

    @staticmethod
    def allocate(nbytes: int) -> Buffer:
        # Written out, since on small tensors a call's results cost more than its kernels.
        buffer = _new(Buffer)
        buffer._owner = block = pool.take(nbytes)
        buffer.address, buffer.nbytes = block.address, nbytes
        buffer.error = buffer.derived = None
        buffer.is_owned = True
        return buffer

    @staticmethod
    def zeros(nbytes: int) -> Buffer:
        block = pool.take(nbytes, is_zeroed=True)
        return Buffer(block.address, nbytes, block)

    @staticmethod
    def copy_of(array: NDArray[Any], dtype: DType) -> Buffer:
        """A copy of `array`, which must hold `dtype` in some byte order."""
        buffer = Buffer.allocate(dtype.nbytes(array.size))
        if dtype.is_packed:
            halves = array.astype(np.int8).ravel().view(np.uint8) & 0xF
            packed = np.asarray(buffer)
            packed[...] = halves[0::2]
            packed[: array.size // 2] |= halves[1::2] << 4
        else:
            buffer.array(array.shape, dtype)[...] = array
        return buffer

    @staticmethod
    def borrow(array: NDArray[Any]) -> Buffer:
        """The memory of a C-contiguous array, which kernels will only ever read.

        NumPy gives an int4 a whole byte, so an array of those is copied and packed.
        """
        if array.dtype.kind == "V" and array.dtype == int4.numpy:
            return Buffer.copy_of(array, int4)
        assert array.flags.c_contiguous
        return Buffer(array.ctypes.data, array.nbytes, array)

    def copy(self) -> Buffer:
        """A new buffer with the same contents, in the same kind of memory."""
        copy = Buffer.allocate(self.nbytes)
        np.asarray(copy)[...] = np.asarray(self)
        return copy

    def element(self, shape: tuple[int, ...], dtype: DType, index: tuple[int, ...]) -> Buffer:
        """A copy of one element."""
        key: tuple[Any, ...] = (*index, ...)  # The ellipsis keeps it an array.
        return Buffer.copy_of(self.array(shape, dtype)[key], dtype)

    def surrender(self, error: Exception) -> Buffer:
        """Move the memory to a new buffer. Reading this one raises `error` from now on."""
        # Written out, since a training step does this to every one of its tensors.
        heir = _new(Buffer)
        heir.address, heir.nbytes = self.address, self.nbytes
        heir.error = heir.derived = None
        heir._owner, self._owner = self._owner, None
        heir.is_owned, self.is_owned = self.is_owned, False
        self.error, self.derived = error, None
        return heir

    def number(self, dtype: DType) -> Any:
        """The first element as a Python number. The commonest dtypes are read without NumPy."""
        if dtype in _C_TYPES:
            return _C_TYPES[dtype].from_address(self.address).value
        return self.array((self.nbytes * 8 // dtype.bits,), dtype)[0].item()

    def array(self, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
        """A NumPy view of the memory. It holds this buffer, and so keeps it from being reused.

        NumPy cannot view packed elements, so of those it is a read-only copy.
        """
        if dtype.is_packed:
            packed = np.asarray(self).view(np.int8)
            halves = np.stack([packed << 4, packed], axis=-1).ravel()[: math.prod(shape)]
            unpacked = (halves >> 4).astype(dtype.numpy).reshape(shape)
            unpacked.flags.writeable = False
            return unpacked
        return np.asarray(self).view(dtype.numpy).reshape(shape)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    # The default outlives the module's globals, which are cleared as the interpreter exits.
    def __del__(self, pool: Pool = pool) -> None:
        try:
            if self.is_owned:
                pool.give_back(self._owner)
        except AttributeError:  # Ctrl-C came before it had any memory.
            return
