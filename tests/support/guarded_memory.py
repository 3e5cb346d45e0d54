"""Memory that lies against a page which faults, so that a stray read or write stops the process."""

import ctypes
import mmap

import numpy as np
import pytest

from tarry.backends.reference.backend import ReferenceBackend
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.pool import Block, pool
from tarry.ir import primitives
from tarry.ir.verify import verify

LARGEST_INPUT = 4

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


def compare(backend, graph, runs=({},), scalars=(), donated=frozenset(), fuse=True):
    """Check `graph` against the reference on small integers, with each of the sizes in `runs`."""
    verify(graph)
    program = backend.compile(graph, donated, fuse)
    reference = ReferenceBackend().compile(graph, frozenset(), fuse)
    parameters = {n.payload: n for n in graph.nodes if n.primitive is primitives.PARAMETER}
    generator = np.random.default_rng(0)

    def shape_of(node, values):
        return tuple(sizes.evaluate(extent, values) for extent in node.shape)

    def run(program, arrays, values):
        inputs = [Buffer.allocate(0)] * (max(parameters, default=0) + 1)
        for position, node in parameters.items():
            inputs[position] = Buffer.copy_of(arrays[position], node.dtype)
        outputs = program.run(inputs, scalars, values)
        kept = [(inputs[k], node) for k, node in parameters.items() if k not in donated]
        return [
            buffer.array(shape_of(node, values), node.dtype)
            for buffer, node in [*zip(outputs, graph.outputs), *kept]
        ]

    for values in runs:
        arrays = {
            position: generator.integers(-1, LARGEST_INPUT + 1, shape_of(node, values))
            for position, node in parameters.items()
        }
        expected = run(reference, arrays, values)
        for at_end in (True, False):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(pool, "take", lambda size, end=at_end: guarded_block(size, end))
                patch.setattr(pool, "give_back", lambda block: None)
                # Its buffers die within this statement, and so never reach the real pool.
                matches = list(map(np.array_equal, run(program, arrays, values), expected))
            assert all(matches), (matches, values)
