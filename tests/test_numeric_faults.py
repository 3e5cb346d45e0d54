"""Wrong numbers that other compilers have shipped, at sizes that reach vector and threaded code."""

import numpy as np
import pytest

import tarry as ty

# Enough to be split between threads, with a tail after the last whole vector.
LENGTH = 200_003


@pytest.fixture(autouse=True, params=[False, True], ids=["fused", "eager"])
def _two_threads(request):
    with ty.options(device="cpu", threads=2, eager=request.param):
        yield


def tiled(values, dtype):
    return np.resize(np.array(values, dtype), LENGTH)


def assert_same(found, expected):
    found = found.numpy()
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[expected == expected].all()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * 0,
        lambda x: x + 0,
        lambda x: 0 - x,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: x + 1e30 - 1e30,
        lambda x: x / 3,
        lambda x: ~(x < 1),
    ],
)
def test_no_real_number_algebra_on_floats(formula):
    x = tiled([0.0, -0.0, 5.0, -7.0, np.inf, -np.inf, np.nan], np.float32)
    with np.errstate(invalid="ignore"):
        assert_same(formula(ty.asarray(x)), formula(x))


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "log"])
def test_body_tail_and_constant_round_alike(name):
    function = getattr(ty, name)
    alone = function(ty.asarray(0.7)).item()
    for x in (ty.asarray(tiled([0.7], np.float32)), ty.full(LENGTH, 0.7)):
        assert np.unique(function(x).numpy()).tolist() == [alone]


def test_no_multiply_add_is_formed():
    x = np.random.default_rng(0).normal(size=LENGTH).astype(np.float32)
    assert not (ty.asarray(x) * x - x * x).numpy().any()


def test_fusion_keeps_every_cast_and_wrap():
    assert_same(ty.asarray(tiled([1, 2], np.int64)) * 0.5, tiled([0.5, 1], np.float32))
    top = ty.asarray(tiled([2**31 - 1, 5], np.int32))
    assert_same(top + 1 > top, tiled([False, True], bool))
    assert_same((ty.asarray(tiled([200, 3], np.uint8)) * 2) // 2, tiled([72, 3], np.uint8))
    half = ty.asarray(tiled([2048, 60000], np.float16))
    assert_same((half + 1 + 1) * 2 / 2, tiled([2048, np.inf], np.float16))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 25,), 0), ((1 << 25, 2), 0), ((2, 1 << 25), 1)])
def test_float32_sum_of_many_ones_is_exact(shape, axis):
    ones = ty.asarray(np.ones(shape, np.int8))
    assert (ty.sum(ones, axis=axis, dtype=ty.float32).numpy() == 1 << 25).all()


@pytest.mark.parametrize("place", [0, 7, LENGTH // 2, LENGTH - 2])
def test_nan_and_ties_do_not_depend_on_the_lane(place):
    for special in (np.nan, 2.0):
        x = np.ones(LENGTH, np.float32)
        x[[place, -1]] = special
        assert_same(ty.max(ty.asarray(x)), x.max())
        assert ty.argmax(ty.asarray(x)).item() == place


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_edges_do_not_trap(dtype):
    lowest = np.iinfo(dtype).min
    x, y = ty.asarray(tiled([4, lowest, -7], dtype)), ty.asarray(tiled([0, -1, 2], dtype))
    assert_same(x // y, tiled([0, lowest, -4], dtype))
    assert_same(x % y, tiled([0, 0, 1], dtype))
    assert_same(x >> 100, tiled([0, -1, -1], dtype))
    assert_same(x << 100, tiled([0], dtype))
    floats = ty.asarray(tiled([np.nan, 1e30, -np.inf], np.float32))
    assert_same(floats.astype(x.dtype), tiled([0, -(lowest + 1), lowest], dtype))
