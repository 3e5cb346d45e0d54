"""Runs element-wise builder code over NumPy arrays, at any vector width."""

import ctypes

import numpy as np

from tarry.backends.cpu import jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import host_target
from tarry.core import dtypes


def generate(function, operand_dtypes, lanes, target):
    """The IR of `void map(count, out, *operands)`, and the dtype of its result."""
    module = Module(target)
    code = module.function("map", [dtypes.int64] * (2 + len(operand_dtypes)))
    count, out, *addresses = code.parameters
    with code.loop(0, count, lanes) as index:
        pointers = [code.pointer(*pair) + index for pair in zip(addresses, operand_dtypes)]
        result = code.splat(function(*(pointer.load(lanes) for pointer in pointers)), lanes)
        (code.pointer(out, result.dtype) + index).store(result)
    code.finish()
    return str(module), result.dtype


def run(function, *arrays, lanes=8, target=None):
    """`function` of builder values, applied to 1-d arrays of one length."""
    target = target or host_target()
    ir, dtype = generate(function, [dtypes.named(a.dtype.name) for a in arrays], lanes, target)
    library = jit.Library(jit.object_code(ir, target), "map")
    count = len(arrays[0])
    padded = [np.resize(array, -(-count // lanes) * lanes) for array in arrays]
    out = np.empty(len(padded[0]), dtype.numpy)
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(arrays)))(library.addresses["map"])
    call(len(out), *(array.ctypes.data for array in (out, *padded)))
    return out[:count]
