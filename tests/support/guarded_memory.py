"""Memory that lies against a page which faults, so that a stray read or write stops the process."""

import ctypes
import mmap

import numpy as np

from tarry.core.pool import Block

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_NO_ACCESS = 0
# Wide enough that an access which is off by whole rows still lands in it.
_GUARD = 16 * mmap.PAGESIZE


def guarded_block(size, at_end):
    """`size` bytes of junk, with a guard just after them or just before."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
    memory[_GUARD : _GUARD + room] = 0x5A
    first = memory.ctypes.data + _GUARD
    assert _protect(first - _GUARD, _GUARD, _NO_ACCESS) == 0
    assert _protect(first + room, _GUARD, _NO_ACCESS) == 0
    return Block(first + (room - size) * at_end, size, memory)
