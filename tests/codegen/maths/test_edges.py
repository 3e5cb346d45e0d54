"""Zeros, infinities, NaN and the ends of each domain, and results that must be exact."""

import numpy as np
import pytest

from tests.codegen.harness import TARGETS, all_pairs, assert_same, run
from tests.codegen.maths import accuracy
from tests.codegen.maths.accuracy import BINARY, ROUTINES

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS),
]
INF, PI = np.inf, np.pi

EXACT = {
    "exp": {0: 1, INF: INF, -INF: 0, 1000: INF, -1000: 0},
    "expm1": {0: 0, INF: INF, -INF: -1, -100: -1},
    "sinh": {0: 0, INF: INF, -1000: -INF},
    "cosh": {0: 1, -INF: INF},
    "tanh": {0: 0, INF: 1, -INF: -1, 25: 1, -25: -1},
    "log": {1: 0, 0: -INF, INF: INF},
    "log2": {1: 0, **{2.0**k: k for k in range(-149, 128)}},
    "log10": {10.0**k: k for k in range(-22, 23)},
    "log1p": {0: 0, -1: -INF},
    "acosh": {1: 0},
    "atanh": {1: INF, -1: -INF},
    "sin": {0: 0, PI / 2: 1, -PI / 2: -1},
    "cos": {0: 1, 1e-30: 1, PI: -1},
    "asin": {1: PI / 2, -1: -PI / 2},
    "acos": {1: 0, 0: PI / 2, -1: PI},
    "atan": {1: PI / 4, INF: PI / 2, -INF: -PI / 2},
    "erf": {0: 0, 6: 1, -6: -1, INF: 1, -INF: -1},
}


def edges(dtype):
    info = np.finfo(dtype)
    overflow, underflow = np.log(info.max), -np.log(info.smallest_subnormal)
    points = [0.5, 1, 2, 3, 2 / info.eps, 1 / info.eps, info.smallest_normal, np.sqrt(info.max)]
    points = np.array([*points, overflow, overflow + np.log(2), underflow], dtype)
    ends = np.array([0, info.smallest_subnormal, info.max, INF, np.nan], dtype)
    positive = np.concatenate([ends, points, np.nextafter(points, 0), np.nextafter(points, INF)])
    # NaN's payload must not be mistaken for an exponent.
    return np.concatenate(
        [positive, -positive, np.full(dtype().itemsize, 255, np.uint8).view(dtype)]
    )


@pytest.mark.parametrize("name", ROUTINES)
def test_edges_agree_with_the_c_library(name, dtype, target):
    if dtype is np.float64 and not accuracy.HAS_WIDE_FLOAT:
        pytest.skip("the oracle of float64 is long double")
    operands = all_pairs(edges(dtype)) if name in BINARY else (edges(dtype),)
    actual, exact = run(ROUTINES[name], *operands, target=target), accuracy.oracle(name, *operands)
    errors = accuracy.errors(actual, exact)
    assert errors.max() <= accuracy.stated_error(name, dtype), [
        x[errors.argmax()] for x in operands
    ]
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype)
    special = (exact == 0) | ~np.isfinite(rounded) | ~np.isfinite(actual)
    assert_same(actual[special], rounded[special], *(operand[special] for operand in operands))
    assert (np.signbit(actual) == np.signbit(exact))[~np.isnan(exact)].all()


def test_exact_values(dtype, target):
    for name, table in EXACT.items():
        x, expected = np.array(list(table), dtype), np.array(list(table.values()), dtype)
        assert_same(run(ROUTINES[name], x, target=target), expected, [name] * len(x), x)


def test_powers_that_a_float_can_hold_are_exact(dtype, target):
    info = np.finfo(dtype)
    cases = [(b, k, b**k) for b in range(-300, 300) for k in range(40) if abs(b**k) < 2**info.nmant]
    cases += [(2, k, 2.0**k) for k in range(info.minexp - info.nmant, info.maxexp)]
    cases += [(root * root, 0.5, root) for root in range(4000)]
    x, y, expected = np.array(cases, dtype).T
    assert_same(run(ROUTINES["power"], x, y, target=target), expected, x, y)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(name, dtype, target):
    rng = np.random.default_rng(0)
    peaks = (
        rng.integers(-4, 5, 50_000) * (PI / 2)
        + rng.normal(size=50_000) * np.finfo(dtype).eps ** 0.5
    )
    x = np.concatenate([peaks, rng.uniform(-25, 25, 50_000)]).astype(dtype)
    assert abs(run(ROUTINES[name], x, target=target)).max() == 1


def test_symmetry_is_exact(dtype, target):
    odd = ["sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "erf"]
    for name in [*odd, "cos", "cosh"]:
        (x,) = accuracy.arguments(name, dtype, 8000)
        forward, mirrored = (run(ROUTINES[name], each, target=target) for each in (x, -x))
        assert_same(mirrored, -forward if name in odd else forward, x)
