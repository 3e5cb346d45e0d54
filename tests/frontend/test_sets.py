import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, assert_same, sample


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (7, 9)])
def test_unique(dtype, shape):
    values = sample(shape, dtype)
    x, expected = ty.asarray(values), np.unique_all(values)
    assert_same(ty.unique_all(x), expected)
    assert_same(ty.unique_values(x), expected.values)
    assert_same(ty.unique_counts(x), (expected.values, expected.counts))
    assert_same(ty.unique_inverse(x), (expected.values, expected.inverse_indices))


def test_each_nan_is_distinct_and_the_zeros_are_not():
    found = ty.unique_all(ty.asarray([ty.nan, -0.0, 0.0, ty.nan], device="cpu"))
    assert [part.tolist() for part in found[1:]] == [[1, 0, 3], [1, 0, 0, 2], [2, 1, 1]]


@pytest.mark.parametrize("members", [[], [2], [[4, -4], [2**63 - 1, 0]]])
@pytest.mark.parametrize("invert", [False, True])
def test_isin(members, invert):
    values = np.append(sample(20, "int64"), 2**63 - 1)
    agrees(lambda xp, a, b: xp.isin(a, b, invert=invert), values, np.array(members, np.int64))


def test_isin_compares_as_equal_does():
    agrees(lambda xp, a, b: xp.isin(a, b), np.array([np.nan, -0.0, 1]), np.array([np.nan, 0.0]))
    agrees(lambda xp, x: (xp.isin(x, 2), xp.isin(2, x)), sample(9, "int8"))


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(("length", "minlength"), [(0, 0), (0, 3), (40, 0), (40, 9)])
def test_bincount(length, minlength, device):
    bins, weights = sample(length, "uint8"), sample(length)
    x = ty.asarray(bins, device=device)
    assert_same(ty.bincount(x, minlength=minlength), np.bincount(bins, minlength=minlength))
    expected = np.bincount(bins, weights, minlength).astype(np.float64)
    assert_same(ty.bincount(x, weights, minlength), expected)


def test_bincount_adds_halves_in_float32():
    assert ty.bincount(ty.zeros(4096, ty.int8), ty.ones(4096, ty.float16)).tolist() == [4096]


@pytest.mark.parametrize("run", [ty.bincount, ty.compile(lambda x: ty.bincount(x))])
@pytest.mark.parametrize("bad", [-1, 2**63 - 1])
def test_bincount_refuses_what_has_no_bin(run, bad):
    with pytest.raises(ValueError, match="negative, or too large"):
        run(ty.asarray([1, bad])).tolist()


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_symbolic_sizes(device):
    def program(xp, x):
        distinct = xp.unique_all(x)
        return *distinct, xp.bincount(x), xp.isin(x + 1, distinct.values)

    with ty.options(device=device):
        agrees_compiled(program, lambda n: [abs(sample(n, "int64", seed=n))])
