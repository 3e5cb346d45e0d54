"""Runs element-wise builder code over NumPy arrays, at any vector width."""

import ctypes
from dataclasses import replace
from functools import cache

import numpy as np

from tarry.backends.cpu import jit
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.target import host_target
from tarry.codegen import elements
from tarry.core import dtypes
from tarry.ir import primitives

# With no features listed, the builder uses neither fused multiply-add nor float16 conversion.
TARGETS = {
    "host": host_target(),
    "baseline": replace(host_target(), cpu="generic", features="", vector_bits=128),
}
if TARGETS["baseline"].is_x86:
    TARGETS["baseline"] = replace(TARGETS["baseline"], cpu="x86-64")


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


@cache
def _compile(function, operand_dtypes, lanes, target):
    ir, dtype = generate(function, operand_dtypes, lanes, target)
    return jit.Library(jit.object_code(ir, target), "map"), dtype


def run(function, *arrays, lanes=8, target=None):
    """`function` of builder values, applied to 1-d arrays of one length."""
    operand_dtypes = tuple(dtypes.named(array.dtype.name) for array in arrays)
    library, dtype = _compile(function, operand_dtypes, lanes, target or host_target())
    count = len(arrays[0])
    length = -(-count // lanes) * lanes
    padded = [np.ascontiguousarray(a) if length == count else np.resize(a, length) for a in arrays]
    out = np.empty(length, dtype.numpy)
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(arrays)))(library.addresses["map"])
    call(length, *(array.ctypes.data for array in (out, *padded)))
    return out[:count]


@cache
def rule(name, dtype=None):
    """The primitive called `name` as a function of values. Only a cast needs its `dtype`."""
    primitive = primitives.BY_NAME[name]

    def function(*operands):
        natural = dtypes.bool_ if primitive.is_predicate else operands[-1].dtype
        return elements.apply(primitive, operands, dtype or natural)

    return function


def same_bits(actual, expected):
    """Which elements are identical, telling the zeros apart and taking all NaNs as one."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    return (actual.view(bits) == expected.view(bits)) | both_nan


def assert_same(actual, expected, *operands):
    wrong = np.flatnonzero(~same_bits(actual, expected))
    examples = [([each[k] for each in operands], actual[k], expected[k]) for k in wrong[:5]]
    assert not examples, f"{len(wrong)} differ; (operands, actual, expected): {examples}"


def random_bits(rng, dtype, count):
    """Elements of a NumPy dtype with every bit pattern equally likely."""
    if dtype == np.bool_:
        return rng.random(count) < 0.5
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def wrapped(integers, dtype):
    return np.array([integer % 2**64 for integer in integers], np.uint64).astype(dtype.numpy)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))
