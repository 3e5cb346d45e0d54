"""Every element-wise primitive on every dtype that it takes, but for the casts."""

import operator
import re

import numpy as np
import pytest

from tarry.backends.cpu import jit
from tarry.backends.cpu.target import Target
from tarry.core import dtypes
from tarry.ir import primitives
from tests.codegen.harness import (
    TARGETS,
    all_pairs,
    assert_same,
    generate,
    random_bits,
    rule,
    run,
    wrapped,
)
from tests.codegen.maths import accuracy

ELEMENTWISE = [
    primitive
    for primitive in primitives.BY_NAME.values()
    if primitive.family is primitives.Family.ELEMENTWISE
    and primitive not in (primitives.CONVERT, primitives.BITCAST, primitives.SELECT)
    and primitive not in (primitives.REAL, primitives.IMAG, primitives.COMPLEX)
]
NUMPY_NAMES = {
    "negate": "negative",
    "not": "invert",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def _power(x, y):
    return pow(x, y, 2**64) if y >= 0 or abs(x) == 1 else 0


# On Python's integers, before wrapping. NumPy is the oracle of the other primitives.
INTEGER_ORACLES = {
    "floor_divide": lambda x, y: x // y if y else 0,
    "remainder": lambda x, y: x % y if y else 0,
    "power": _power,
    "shift_left": lambda x, y: x << y if 0 <= y < 64 else 0,
    "shift_right": lambda x, y: x >> (y if 0 <= y < 64 else 64),
}


def edges(dtype):
    if dtype is dtypes.bool_:
        return np.array([False, True])
    if dtype.is_integer:
        small = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, dtype.bits + 1, dtype.highest]
        return wrapped([*small, *(-k for k in small), dtype.lowest], dtype)
    positive = np.array([0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 1000, np.inf, np.nan]).astype(dtype.numpy)
    bits = f"u{dtype.itemsize}"
    smallest, before = np.ones(1, bits), positive[1:].view(bits) - 1
    positive = np.concatenate([positive, smallest.view(dtype.numpy), before[:-1].view(dtype.numpy)])
    return np.concatenate([positive, -positive])


def operands_for(primitive, dtype):
    rng = np.random.default_rng(0)
    fixed = all_pairs(edges(dtype))[: primitive.arity]
    if dtype.is_float:
        moderate = rng.normal(size=(2, 1500)) * 2.0 ** rng.integers(-4, dtype.bits, (2, 1500))
    else:
        moderate = rng.integers(-70, 70, (2, 1500))
    with np.errstate(all="ignore"):
        return [
            np.concatenate([each, random_bits(rng, dtype.numpy, 1500), more.astype(dtype.numpy)])
            for each, more in zip(fixed, moderate)
        ]


def numpy_function(name):
    if name == "floor_divide":  # At an infinity the standard takes the limit, and NumPy does not.
        return lambda x, y: np.where(np.isinf(x) | np.isinf(y), x / y, x // y)
    return getattr(np, NUMPY_NAMES.get(name, name))


def expected_of(primitive, dtype, operands):
    if dtype.is_integer and primitive.name in INTEGER_ORACLES:
        exact = map(INTEGER_ORACLES[primitive.name], *(operand.tolist() for operand in operands))
        return wrapped(exact, dtype)
    function = numpy_function(primitive.name)
    with np.errstate(all="ignore"):
        if not dtype.is_narrow_float:
            return function(*operands)
        result = function(*(operand.astype(np.float32) for operand in operands))
        return result if primitive.is_predicate else result.astype(dtype.numpy)


def is_approximate(primitive, dtype):
    return dtype.is_float and primitive.name in accuracy.ROUTINES


def check_exact(primitive, dtype, **options):
    operands = operands_for(primitive, dtype)
    actual = run(rule(primitive.name), *operands, **options)
    expected = expected_of(primitive, dtype, operands)
    if dtype.is_float and primitive in (primitives.MAXIMUM, primitives.MINIMUM):
        # Between two zeros, NumPy's choice depends on the machine.
        with np.errstate(invalid="ignore"):
            expected = np.where(operator.eq(*operands), operands[1], expected)
    assert_same(actual, expected, *operands)


EXACT = [
    (p, dtype)
    for p in ELEMENTWISE
    for dtype in p.dtypes
    if dtype in dtypes.NATIVE and not is_approximate(p, dtype)
]


@each_target
@pytest.mark.parametrize(("primitive", "dtype"), EXACT, ids=repr)
def test_exact_primitive(primitive, dtype, target):
    check_exact(primitive, dtype, target=target)


@pytest.mark.parametrize("lanes", [1, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("primitive", "dtype"), EXACT, ids=repr)
def test_exact_primitive_at_other_widths(primitive, dtype, lanes):
    check_exact(primitive, dtype, lanes=lanes)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=repr)
@pytest.mark.parametrize("name", accuracy.ROUTINES)
def test_maths_primitive_is_its_routine_rounded_to_the_dtype(name, dtype):
    operands = operands_for(primitives.BY_NAME[name], dtype)
    wide = np.float32 if dtype.is_narrow_float else dtype.numpy
    with np.errstate(all="ignore"):
        widened = [operand.astype(wide) for operand in operands]
        expected = run(accuracy.ROUTINES[name], *widened).astype(dtype.numpy)
    assert_same(run(rule(name), *operands), expected, *operands)


@each_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_dividends_close_to_a_multiple(name, dtype, target):
    rng = np.random.default_rng(0)
    y = random_bits(rng, dtype, 30_000)
    with np.errstate(all="ignore"):
        x = y * np.rint(2 ** rng.uniform(0, 60, len(y))).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, 0), -np.nextafter(x, np.inf)])
        y = np.tile(y, 3)
        assert_same(run(rule(name), x, y, target=target), numpy_function(name)(x, y), x, y)


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.float32, dtypes.float64], ids=repr)
@pytest.mark.parametrize("name", ["power", "remainder", "floor_divide", "maximum"])
@pytest.mark.parametrize("constant", [0, -1, 3])
def test_constant_operand_changes_no_bit(name, dtype, constant):
    """LLVM folds whatever depends on constants alone."""
    x, _ = operands_for(primitives.BY_NAME[name], dtype)
    filled, function = np.full_like(x, constant), rule(name)
    assert_same(run(lambda v: function(v, v.like(constant)), x), run(function, x, filled), x)
    assert_same(run(lambda v: function(v.like(constant), v), x), run(function, filled, x), x)


@pytest.mark.parametrize("dtype", dtypes.NATIVE, ids=repr)
def test_select(dtype):
    x, y = all_pairs(edges(dtype))
    condition = np.arange(len(x)) % 3 == 0
    assert_same(run(rule("select"), condition, x, y), np.where(condition, x, y), x, y)


@pytest.mark.parametrize(
    "target",
    [
        Target("x86_64-unknown-linux-gnu", "x86-64", "", 128),
        pytest.param(
            Target("aarch64-unknown-linux-gnu", "generic", "", 128), marks=pytest.mark.slow
        ),
        pytest.param(
            Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+fma,+f16c,+sse4.1", 512),
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda target: target.cpu,
)
@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=repr)
def test_generated_code_calls_no_library(dtype, target):
    cases = [(rule(p.name), [dtype] * p.arity) for p in ELEMENTWISE if dtype in p.dtypes]
    for other in (dtypes.uint64, dtypes.int64, dtypes.float64):
        cases += [(rule("convert", other), [dtype]), (rule("convert", dtype), [other])]
    callees = set()
    for function, operand_dtypes in cases:
        text = jit.assembly(generate(function, operand_dtypes, 4, target)[0], target)
        callees.update(re.findall(r"^\s(?:callq?|blr?)\s+(\S+)", text, re.MULTILINE))
    assert {name.rstrip("0123456789") for name in callees} == {"routine"}
