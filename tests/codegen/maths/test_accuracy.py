"""Each routine against the error that its docstring states."""

import re
from pathlib import Path

import mpmath
import numpy as np
import pytest

from tests.codegen.harness import TARGETS, assert_same, run
from tests.codegen.maths import accuracy
from tests.codegen.maths.accuracy import ROUTINES, UNARY, stated_error

needs_wide_float = pytest.mark.skipif(
    not accuracy.HAS_WIDE_FLOAT, reason="the oracle of float64 is long double"
)
each_width = pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=needs_wide_float)]
)


@each_width
@pytest.mark.parametrize("name", ROUTINES)
@pytest.mark.parametrize("count", [50_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_sweep_is_within_the_stated_error(name, dtype, count):
    for label, (error, arguments) in accuracy.sampled_error(name, dtype, count, count).items():
        assert error <= stated_error(name, dtype) <= 4, (label, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY)
def test_every_ordinary_float32_is_within_the_stated_error(name):
    assert 0.49 < accuracy.exhaustive_error(name, TARGETS["host"]) <= stated_error(name, np.float32)


@each_width
@pytest.mark.parametrize("name", ROUTINES)
def test_result_depends_on_neither_width_nor_neighbours(name, dtype):
    operands = accuracy.arguments(name, dtype, 8000)
    order = np.random.default_rng(0).permutation(len(operands[0]))
    alone = run(ROUTINES[name], *operands, lanes=1)
    shuffled = [operand[order] for operand in operands]
    assert_same(run(ROUTINES[name], *shuffled), alone[order], *shuffled)


def closest_to_quarter_turns(dtype):
    """For each exponent, floats that lie very close to a multiple of pi / 2.

    Their integer parts are denominators of the continued fraction of `2^exponent / (pi / 2)`.
    """
    info, found = np.finfo(dtype), []
    with mpmath.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            numerator, denominator = int(mpmath.ldexp(2 / mpmath.pi, exponent + 256)), 1 << 256
            before, latest = 1, 0
            while latest < 2 << info.nmant:
                found.append(np.ldexp(dtype(latest), exponent))
                term, numerator, denominator = (
                    numerator // denominator,
                    denominator,
                    numerator % denominator,
                )
                before, latest = latest, term * latest + before
    return np.array(found, dtype)


@each_width
def test_angles_that_cancel_most(dtype):
    x = closest_to_quarter_turns(dtype)
    assert abs(accuracy.oracle("cos", x)).min() < (1e-8 if dtype is np.float32 else 1e-18)
    for name in ("sin", "cos", "tan"):
        exact = accuracy.oracle(name, x)
        for target in TARGETS.values():
            errors = accuracy.errors(run(ROUTINES[name], x, target=target), exact)
            assert errors.max() <= stated_error(name, dtype), (name, x[errors.argmax()])


def test_error_is_counted_in_last_places():
    actual = np.array([1 + 2**-23, 1, 2**-149, np.inf, np.inf, np.nan, np.nan, 1], np.float32)
    exact = np.array([1, 1 - 2**-25, 0, 1e60, 2.0**127, np.nan, 1, np.nan])
    assert accuracy.errors(actual, exact).tolist() == [1, 0.5, 1, 0, 2**23, 0, np.inf, np.inf]


def test_the_docs_give_the_stated_errors():
    page = (Path(__file__).parents[3] / "docs/accuracy.md").read_text().split("## Formulas")[0]
    rows = [line.split("|") for line in page.splitlines() if re.match(r"\| `\w+` \| \d", line)]
    assert {row[1].strip(" `"): (float(row[2]), float(row[5])) for row in rows} == {
        name: (stated_error(name, np.float32), stated_error(name, np.float64)) for name in ROUTINES
    }
