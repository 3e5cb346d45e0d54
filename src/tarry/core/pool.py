"""Where host memory comes from, and the pool that recycles it."""

from __future__ import annotations

import ctypes
import mmap
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tarry.core.metrics import counters

# A cache line, an AVX-512 vector, and what XLA needs to take memory without a copy.
ALIGNMENT = 64
# Idle memory kept for reuse. Faulting in fresh pages costs more than most kernels do.
POOL_BYTES = 1 << 30
# NumPy asks for huge pages only from 4 MB up. A model's matrices are often smaller, and stream a
# third slower from small pages, so blocks in this range are cut from slabs that have huge ones.
SLAB_BLOCKS = range(1 << 17, 1 << 22) if hasattr(mmap, "MADV_HUGEPAGE") else range(0)
SLAB_BYTES = 1 << 26
# From this size on, fresh memory is paid for by giving up idle memory: see `Pool._make_room`.
LARGE_BYTES = 1 << 22


@dataclass(slots=True, eq=False)
class Block:
    address: int
    capacity: int
    memory: NDArray[np.uint8] | _Stretch


class _Stretch:
    """Part of a slab. Its pages go back to the system when it dies, though the slab lives on."""

    def __init__(self, slab: mmap.mmap, start: int, length: int) -> None:
        self._slab, self._start, self._length = slab, start, length

    # The default outlives the module's globals, which are cleared as the interpreter exits.
    def __del__(self, advice: int = getattr(mmap, "MADV_DONTNEED", 0)) -> None:
        self._slab.madvise(advice, self._start, self._length)


class _Slabs(threading.local):
    """Each thread cuts from a slab of its own, and so needs no lock."""

    _used = SLAB_BYTES

    def cut(self, capacity: int) -> Block:
        length = -(-capacity // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._used + length > SLAB_BYTES:
            try:
                self._slab = mmap.mmap(-1, SLAB_BYTES, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError(f"cannot allocate {capacity} bytes") from error
            with suppress(OSError):  # A kernel without huge pages refuses the advice.
                self._slab.madvise(mmap.MADV_HUGEPAGE)
            self._address, self._used = np.frombuffer(self._slab, np.uint8).ctypes.data, 0
        start, self._used = self._used, self._used + length
        return Block(self._address + start, capacity, _Stretch(self._slab, start, length))


class Pool:
    """Idle blocks by capacity.

    It takes no lock: finalisers call it at any moment, and each list operation is atomic.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[int, list[Block]] = {}
        self._idle_bytes = 0
        self._slabs = _Slabs()
        self._given_up: set[int] = set()

    def take(self, size: int, is_zeroed: bool = False) -> Block:
        """Fresh zeros are left untouched, and so take no memory until they are written to."""
        counters.bytes_allocated += size
        # Eight capacities to an octave: at most an eighth is wasted, and near sizes share blocks.
        step = 1 << size.bit_length() >> 4 if size > 16 * ALIGNMENT else ALIGNMENT
        capacity = -(-size // step) * step or ALIGNMENT
        try:
            block = self._idle[capacity].pop()
        except (KeyError, IndexError):
            return self._fresh(capacity, is_zeroed)
        self._idle_bytes -= capacity
        if is_zeroed:
            ctypes.memset(block.address, 0, size)
        return block

    def _make_room(self, wanted: int) -> None:
        """Free about `wanted` idle bytes, so that an outgrown array does not add to the next peak.

        Each capacity is given up only once. If it comes back it is part of a loop, which would
        otherwise fault in fresh pages at every step.
        """
        for capacity, blocks in sorted(self._idle.copy().items(), reverse=True):
            if wanted <= 0 or capacity < LARGE_BYTES:
                break
            if blocks and capacity not in self._given_up:
                self._given_up.add(capacity)
                freed = capacity * len(self._idle.pop(capacity, ()))
                self._idle_bytes -= freed
                wanted -= freed

    def _fresh(self, capacity: int, is_zeroed: bool) -> Block:
        if capacity >= LARGE_BYTES:
            self._make_room(capacity)
        if capacity in SLAB_BLOCKS:
            return self._slabs.cut(capacity)
        memory = (np.zeros if is_zeroed else np.empty)(capacity + ALIGNMENT, np.uint8)
        return Block(-(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT, capacity, memory)

    def give_back(self, block: Block) -> None:
        capacity = block.capacity
        if self._idle_bytes + capacity > self._limit:
            if capacity > self._limit:
                return
            # What fills the pool belongs to an earlier phase of the program: start afresh.
            self._idle, self._idle_bytes = {}, 0
        try:
            self._idle[capacity].append(block)
        except KeyError:
            self._idle[capacity] = [block]
        self._idle_bytes += capacity


pool = Pool(POOL_BYTES)
