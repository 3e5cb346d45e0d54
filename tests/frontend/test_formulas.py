"""The operations that are formulas of a few primitives. As a program, it prints their errors.

python -m tests.frontend.test_formulas
"""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import tarry as ty
from tests.codegen.maths import accuracy

ORACLES = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hypot": np.hypot,
    "logaddexp": np.logaddexp,
}
EDGES = [0.0, -0.0, 1.0, -1.0, 2.5, 1e-45, -1e-45, 3e38, np.inf, -np.inf, np.nan]


def greatest_error(name, dtype, count):
    operands = accuracy.arguments("atan2" if name in ("hypot", "logaddexp") else name, dtype, count)
    found = getattr(ty, name)(*(ty.asarray(x, device="cpu") for x in operands)).numpy()
    with np.errstate(all="ignore"):
        exact = ORACLES[name](*(x.astype(np.longdouble) for x in operands))
        errors = accuracy.errors(found, exact)
        if name == "logaddexp":  # Near zero its terms cancel, so the unit is that of 1.
            small = abs(exact) < 1
            errors[small] = abs(found - exact)[small] / np.finfo(dtype).eps
    return float(errors.max())


@pytest.mark.skipif(not accuracy.HAS_WIDE_FLOAT, reason="the oracle needs a wider float")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ORACLES)
def test_error_is_within_the_documented_limit(name, dtype):
    page = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
    (limit,) = re.findall(rf"^\| `{name}` \| ([\d.]+) \|", page, re.MULTILINE)
    assert greatest_error(name, dtype, 100_000) <= float(limit) <= 4


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", ["hypot", "logaddexp", "copysign", "nextafter"])
def test_edges(name):
    x, y = np.array(list(itertools.product(EDGES, repeat=2)), np.float32).T
    found = getattr(ty, name)(ty.asarray(x, device="cpu"), y).numpy()
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x, y)
    if name in ("copysign", "nextafter"):
        assert_same(found, np.where(x == y, y, expected) if name == "nextafter" else expected)
    else:
        np.testing.assert_allclose(found, expected, rtol=3e-7)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_floor_divide_takes_the_limit_at_an_infinity(device):
    x = ty.asarray([np.inf, np.inf, 1, -1, np.inf], device=device)
    found = x // ty.asarray([2, -2, -np.inf, -np.inf, np.inf], device=device)
    assert_same(found.numpy(), np.array([np.inf, -np.inf, -0.0, 0.0, np.nan]))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [ty.float16, ty.float32, ty.float64], ids=repr)
def test_a_literal_exponent_changes_no_bit(dtype, device):
    (spread,) = accuracy.arguments("exp", np.float64, 8000)
    x = ty.asarray(np.concatenate([EDGES, spread]), dtype=dtype, device=device).eval()
    for exponent in (-1, 0.5, 2, 3):
        general = x ** ty.full_like(x, exponent)
        assert "power" in ty.explain(general, "ir")
        assert "power" not in ty.explain(x**exponent, "ir")
        assert_same((x**exponent).numpy(), general.numpy())


if __name__ == "__main__":
    for name in ORACLES:
        errors = [greatest_error(name, dtype, 4_000_000) for dtype in (np.float32, np.float64)]
        print(name, *(f"{error:.2f}" for error in errors))
