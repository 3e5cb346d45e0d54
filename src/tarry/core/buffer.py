"""Host memory for tensors, and the pool that recycles it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarry.core.dtypes import DType
from tarry.core.metrics import counters

# A cache line, an AVX-512 vector, and what XLA needs to take memory without a copy.
ALIGNMENT = 64
# Idle memory kept for reuse. Faulting in fresh pages costs more than most kernels do.
POOL_BYTES = 1 << 30


class Block(NamedTuple):
    address: int
    capacity: int
    memory: NDArray[np.uint8]


class Pool:
    """Idle blocks by capacity.

    It takes no lock: finalisers call it at any moment, and each list operation is atomic.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes = 0

    def take(self, size: int) -> Block:
        counters.bytes_allocated += size
        # Eight capacities to an octave: at most an eighth is wasted, and near sizes share blocks.
        step = max(ALIGNMENT, 1 << size.bit_length() >> 4)
        capacity = -(-size // step) * step or ALIGNMENT
        try:
            block = self._idle[capacity].pop()
        except (KeyError, IndexError):
            memory = np.empty(capacity + ALIGNMENT, np.uint8)
            return Block(-(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT, capacity, memory)
        self._idle_bytes -= capacity
        return block

    def give_back(self, block: Block) -> None:
        if block.capacity > self._limit:
            return
        if self._idle_bytes + block.capacity > self._limit:
            # What fills the pool belongs to an earlier phase of the program: start afresh.
            self._idle, self._idle_bytes = {}, 0
        self._idle.setdefault(block.capacity, []).append(block)
        self._idle_bytes += block.capacity


pool = Pool(POOL_BYTES)


class Buffer:
    """The elements of one value, in row-major order.

    Its contents never change while anything can read them. `error` is set when computing them
    failed; reading the value raises it.
    """

    __slots__ = ("_owner", "address", "error", "nbytes")

    def __init__(self, address: int, nbytes: int, owner: Block | NDArray[Any] | None) -> None:
        self.address = address
        self.nbytes = nbytes
        self.error: Exception | None = None
        self._owner = owner

    @staticmethod
    def allocate(nbytes: int) -> Buffer:
        block = pool.take(nbytes)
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
        """The memory of a C-contiguous, aligned array, which kernels will only ever read."""
        assert array.flags.c_contiguous and array.flags.aligned
        return Buffer(array.ctypes.data, array.nbytes, array)

    @property
    def is_owned(self) -> bool:
        """Whether the memory is ours to overwrite once this value is dead."""
        return type(self._owner) is Block

    def surrender(self, error: Exception) -> Buffer:
        """Move the memory to a new buffer. Reading this one raises `error` from now on."""
        self.error = error
        owner, self._owner = self._owner, None
        return Buffer(self.address, self.nbytes, owner)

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

    # The defaults outlive the module's globals, which are cleared as the interpreter exits.
    def __del__(self, pool: Pool = pool, block_type: type[Block] = Block) -> None:
        if isinstance(self._owner, block_type):
            pool.give_back(self._owner)
