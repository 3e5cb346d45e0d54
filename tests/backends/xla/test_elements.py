"""Every element-wise primitive and every cast on XLA, against the reference back end.

There are two exceptions, both in docs/xla.md: XLA's CPU takes a subnormal float for zero, and its
maths routines are its own.
"""

import ml_dtypes
import numpy as np
import pytest

from tarry.core import dtypes
from tarry.core.device import XLA
from tarry.ir import build, primitives
from tarry.runtime.evaluate import evaluate
from tests.support.nodes import apply, data, interpret, read

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]

SPECIAL = ("convert", "bitcast", "select", "real", "imag", "complex")
ELEMENTWISE = [
    each
    for each in primitives.BY_NAME.values()
    if each.family is primitives.Family.ELEMENTWISE and each.name not in SPECIAL
]
ROUTINES = {each for each in ELEMENTWISE if each.cost >= 16} - {
    primitives.FLOOR_DIVIDE,
    primitives.REMAINDER,
}
# In units of the dtype's epsilon. XLA takes sinh and cosh from the exponential of a rounded sum.
ROUTINE_ERROR, HYPERBOLIC_ERROR = 8, 600


def edges(dtype):
    if dtype is dtypes.bool_:
        return np.array([False, True])
    if dtype.is_complex:
        parts = np.array([0.0, 0.5, -1.0, -2.25, 3.0])
        # Without 0, whose negative powers are infinite in Tarry's formulas and NaN in NumPy's.
        return (parts[:, None] + 1j * parts).ravel()[1:].astype(dtype.numpy)
    rng = np.random.default_rng(0)
    if dtype.is_integer:
        small = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, dtype.highest, dtype.highest // 3]
        # Just past a tie of bfloat16, which two roundings would miss.
        small += [(1 << k) + (1 << k - 8) + 1 for k in (30, 60)]
        values = [*small, *(-k for k in small), dtype.lowest]
        return np.array([k % 2**64 for k in values], np.uint64).astype(dtype.numpy)
    values = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 80, 127.5, 256, 1000, 2.0**31, 2.0**63, 1e30]
    values += [1 + 2.0**-k + 2.0**-40 for k in (3, 4, 8, 11)] + [np.inf, np.nan, *rng.random(8)]
    with np.errstate(all="ignore"):
        return np.concatenate([values, np.negative(values)]).astype(dtype.numpy)


def wide(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def both(nodes):
    expected = interpret(nodes)
    evaluate(nodes, XLA)
    return zip([read(node, XLA) for node in nodes], expected)


def mismatches(found, expected, dtype, error=0):
    if not dtype.is_inexact:
        return found != expected
    info, (found, expected) = ml_dtypes.finfo(dtype.numpy), map(wide, (found, expected))
    with np.errstate(all="ignore"):
        is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        if dtype.is_float:
            is_same &= (expected != 0) | (np.signbit(found) == np.signbit(expected))
        is_near = abs(found - expected) < error * float(info.eps) * abs(expected)
    is_flushed = (found == 0) & (expected != 0) & (abs(expected) < np.finfo("f").smallest_normal)
    return ~(is_same | is_near | is_flushed)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=repr)
def test_primitives(dtype):
    values = edges(dtype)
    operands = [np.repeat(values, len(values)), np.tile(values, len(values))]
    taken = [each for each in ELEMENTWISE if dtype in each.dtypes]
    nodes = [build.elementwise(each, *map(data, operands[: each.arity])) for each in taken]
    results = [node.dtype for node in nodes]
    wrong = {}
    for primitive, result, (found, expected) in zip(taken, results, both(nodes)):
        error = 0
        if dtype.is_complex or primitive in ROUTINES:
            error = HYPERBOLIC_ERROR if primitive.name in ("sinh", "cosh") else ROUTINE_ERROR
            error = 1.01 if dtype.is_narrow_float else error
        for place in np.flatnonzero(mismatches(found, expected, result, error))[:1]:
            wrong[primitive] = [each[place] for each in (*operands, found, expected)]
    assert not wrong


@pytest.mark.parametrize("source", dtypes.ALL, ids=repr)
def test_casts_round_once_and_saturate(source):
    values, wrong = edges(source), {}
    nodes = [build.convert(data(values), target) for target in dtypes.ALL]
    for target, (found, expected) in zip(dtypes.ALL, both(nodes)):
        for place in np.flatnonzero(mismatches(found, expected, target))[:1]:
            wrong[target] = values[place], found[place], expected[place]
    assert not wrong


def test_xla_does_no_algebra_that_changes_a_value():
    rng = np.random.default_rng(0)
    x, y = (data(rng.random(shape, np.float32) + 0.5) for shape in [(64, 64), (64,)])
    y = build.broadcast(y, x.shape)
    half, large = build.convert(x, dtypes.bfloat16), build.constant(1e8, x.shape, x.dtype)
    nodes = [
        apply("divide", x, y),
        apply("add", apply("multiply", x, y), x),
        apply("divide", apply("divide", x, y), 3.0),
        apply("divide", x, apply("sqrt", y)),
        apply("multiply", apply("multiply", x, 0.3), 0.7),
        apply("log", apply("exp", apply("multiply", x, 1000.0))),
        apply("subtract", apply("add", x, large), large),
        build.convert(apply("add", apply("multiply", half, half), half), x.dtype),
    ]
    for place, (found, expected) in enumerate(both(nodes)):
        np.testing.assert_array_equal(found, expected, err_msg=str(place))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=repr)
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    powers = np.arange(11)
    nodes = [apply(f"log{base}", data(float(base) ** powers, dtype)) for base in (2, 10)]
    assert [found.tolist() for found, _ in both(nodes)] == [powers.tolist()] * 2


def test_scalars_are_rounded_once_and_keep_all_their_bits():
    numbers = [(1 + 2.0**-8 + 2.0**-40, dtypes.bfloat16), (1e300, dtypes.float32)]
    numbers += [(2**64 - 1, dtypes.uint64), (-8, dtypes.int4), (True, dtypes.bool_)]
    for found, expected in both([build.scalar(value, (2,), dtype) for value, dtype in numbers]):
        assert found.tobytes() == expected.tobytes()
