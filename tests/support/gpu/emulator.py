"""Runs one launch of a CUDA kernel on the CPU, and fails on anything that a GPU might punish."""

import ctypes
import math
import re
import struct
import threading
from typing import NamedTuple

import numpy as np

from tests.support.gpu import building

# The limits of every architecture that CUDA 13 supports.
MOST_THREADS = 1024
LARGEST_BLOCK = (1024, 1024, 64)
LARGEST_GRID = ((1 << 31) - 1, 65535, 65535)
MOST_SHARED_BYTES = 48 << 10
MOST_PARAMETER_BYTES = 32764
ALIGNMENT = 256

# Every float that is made of this byte is a NaN.
POISON = 0xFF
_NEVER, _HOST = 0, 1
_GLOBAL, _SHARED, _CONSTANT = range(3)

_lock = threading.Lock()


class GpuError(AssertionError):
    """The program did something whose result on a GPU is an error, or is not defined."""


class Memory(NamedTuple):
    """Device memory, and what the emulator knows of each byte's past."""

    data: np.ndarray
    history: np.ndarray
    address: int

    @classmethod
    def allocate(cls, nbytes, offset=0):
        """Unwritten bytes, which start at `offset` from an aligned address."""
        # With room on both sides, so that what is just out of bounds is not in a neighbour.
        room = np.full(nbytes + offset + 3 * ALIGNMENT, POISON, np.uint8)
        start = ALIGNMENT + -room.ctypes.data % ALIGNMENT + offset
        history = np.zeros(nbytes, np.uint64)
        return cls(room[start : start + nbytes], history, room.ctypes.data + start)

    @classmethod
    def holding(cls, array, offset=0):
        memory = cls.allocate(array.nbytes, offset)
        memory.write(array)
        return memory

    def part(self, offset, nbytes):
        if not 0 <= offset <= offset + nbytes <= len(self.data):
            raise GpuError(f"out of bounds: {nbytes} bytes at {offset} of {len(self.data)}")
        span = slice(offset, offset + nbytes)
        return Memory(self.data[span], self.history[span], self.address + offset)

    def write(self, array):
        self.data[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.count_as_written()

    def count_as_written(self):
        self.history[:] = _HOST

    def read(self, dtype=np.uint8):
        if not self.history.all():
            first = int(np.argmin(self.history))
            raise GpuError(f"uninitialised: byte {first} of {len(self.data)} was never written")
        return self.data.copy().view(dtype)

    def copy_from(self, other):
        self.data[:], self.history[:] = other.data, other.history

    def forget(self):
        self.data[:], self.history[:] = POISON, _NEVER


class _Fault(ctypes.Structure):
    _fields_ = (("site", ctypes.c_void_p), ("message", ctypes.c_char * 400))


def check_shape(source, grid, block, shared_bytes):
    """Refuse what a driver would refuse before it ran anything."""
    if not all(1 <= extent <= most for extent, most in zip(grid, LARGEST_GRID, strict=True)):
        raise GpuError(f"launch limit: a grid of {grid}")
    bounds = re.search(r"__launch_bounds__\((\d+)", source)
    fits = all(1 <= extent <= most for extent, most in zip(block, LARGEST_BLOCK, strict=True))
    if not fits or math.prod(block) > min(MOST_THREADS, int(bounds[1]) if bounds else MOST_THREADS):
        raise GpuError(f"launch limit: a block of {block}")
    if shared_bytes > MOST_SHARED_BYTES:
        raise GpuError(f"launch limit: {shared_bytes} bytes of shared memory")
    if 8 * building.parameter_count(source) > MOST_PARAMETER_BYTES:
        raise GpuError(f"launch limit: {building.parameter_count(source)} parameters")


def pack(arguments):
    """Memories as their addresses, floats as float64, and integers as 64 bits."""
    words = (each.address if isinstance(each, Memory) else each for each in arguments)
    return b"".join(
        struct.pack("d", x) if isinstance(x, float) else struct.pack("Q", int(x) % (1 << 64))
        for x in words
    )


def launch(source, grid, block, parameters, memories, shared_bytes=0, is_reversed=False):
    """Run the `kernel` of `source`, which may touch only `memories`.

    Blocks, the warps of a block and the lanes of a warp go first to last, or all the other way.
    """
    with _lock:
        (compiled,) = building.load([source])
        check_shape(source, grid, block, shared_bytes + sum(size for _, size in compiled.shared))
        if len(parameters) != 8 * (count := building.parameter_count(source)):
            raise GpuError(f"{len(parameters) // 8} arguments for {count} parameters")
        native = building.emulator()
        dynamic = ctypes.addressof(ctypes.c_char.in_dll(native, "dynamic_shared"))
        shared = [
            (at, np.empty(n, np.uint64)) for at, n in [*compiled.shared, (dynamic, shared_bytes)]
        ]
        regions = sorted(
            [
                *_merged(memories),
                *((at, len(history), history.ctypes.data, _SHARED) for at, history in shared),
                *((at, size, 0, _CONSTANT) for at, size in compiled.constants),
            ]
        )
        table, fault = np.array(regions, np.uint64), _Fault()
        native.emulator_set_regions(table.ctypes.data_as(ctypes.c_void_p), len(regions))
        shape = struct.pack("6I", *grid, *block)
        entry = ctypes.c_void_p(compiled.entry)
        native.emulator_launch(entry, parameters, shape, is_reversed, ctypes.byref(fault))
    if fault.message:
        raise GpuError(_report(fault, compiled, source, grid, block))


def _merged(memories):
    """The regions that `memories` cover. Parts of one allocation may overlap."""
    regions = []
    for memory in sorted(memories, key=lambda each: each.address):
        if regions and memory.address < sum(regions[-1][:2]):
            start, size, history, _ = regions.pop()
            size = max(size, memory.address + len(memory.data) - start)
            regions.append((start, size, history, _GLOBAL))
        elif len(memory.data):
            regions.append((memory.address, len(memory.data), memory.history.ctypes.data, _GLOBAL))
    return regions


def _report(fault, compiled, source, grid, block):
    line, lines = building.line_of(compiled, fault.site), source.splitlines()
    path = compiled.batch.with_name(
        f"fault-{compiled.entry - compiled.base:x}-{compiled.batch.stem}.cu"
    )
    path.write_text(source)
    where = f"{path}:{line}: {lines[line - 1].strip()}" if 0 < line <= len(lines) else path
    return f"{fault.message.decode()}, with grid {grid} and block {block}\n  {where}"
