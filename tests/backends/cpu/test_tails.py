"""The points of a loop that do not fill a vector."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cpu.target import host_target
from tarry.core.pool import pool
from tests.support.counting import arrays, checked
from tests.support.guarded_memory import guarded_block


@pytest.fixture
def guarded(monkeypatch):
    """Every array ends against a page that faults."""
    monkeypatch.setattr(pool, "take", lambda size: guarded_block(size, at_end=True))
    monkeypatch.setattr(pool, "give_back", lambda block: None)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16, np.int32, np.float64])
def test_a_tail_touches_nothing_past_the_end(each_target, guarded, dtype):
    for length in (17, 31, 79):
        (x,) = arrays((3, length))
        x = (x * 3).astype(np.int8).astype(dtype)
        checked(lambda xp, x: (xp.where(x == x[0], x, x[1]), xp.max(x, axis=0)), x)


def test_lanes_past_the_end_take_no_part_in_a_fold(each_target):
    def folds(xp, x):
        return xp.min(x, axis=1), xp.prod(x, axis=1), xp.sum(1 / x, axis=1), xp.argmin(x, axis=1)

    for length in (47, 65, 95):
        checked(folds, arrays((5, length))[0] + 0.5)


def test_a_tail_leaves_its_neighbours_alone(each_target):
    def update(xp, x):
        x[:, :23] *= 2
        return x

    checked(update, *arrays((5, 29)))


def test_one_kernel_serves_rows_of_every_length(guarded):
    def shares(xp, x):
        return (x + 1) * xp.sum(x + 1, axis=1, keepdims=True)

    rows = ty.InputInfo((3, ty.Dim("length")), ty.float32)
    compiled = ty.compile(lambda x: shares(ty, x), args=[rows])
    for length in (0, 1, 9, 16, 17, 65):
        x = np.arange(3 * length, dtype=np.float32).reshape(3, length)
        np.testing.assert_array_equal(compiled(ty.asarray(x)).numpy(), shares(np, x))


@pytest.mark.parametrize("blocks", [3, 7])
def test_a_last_block_of_codes_is_not_read_as_a_pair(guarded, blocks):
    rng = np.random.default_rng(0)
    codes = [rng.integers(-8, 8, (rows, 32 * blocks)) for rows in (1, 9)]
    scales = [rng.integers(1, 4, (rows, blocks)).astype(np.float32) for rows in (1, 9)]
    x, weights = (
        ty.dequantize(
            ty.asarray(each.astype(dtype.numpy)), ty.asarray(scale), ty.float32, 1, block_size=32
        )
        for each, scale, dtype in zip(codes, scales, (ty.int8, ty.int4))
    )
    left, right = (each * scale.repeat(32, axis=1) for each, scale in zip(codes, scales))
    np.testing.assert_array_equal((x @ weights.T).numpy(), left @ right.T)


@pytest.mark.parametrize("width", [2, 4, 10, 31])
def test_a_softmax_of_short_rows_is_one_kernel(width):
    def softmax(xp, x):
        weights = xp.exp(x - xp.max(x, axis=1, keepdims=True))
        return weights / xp.sum(weights, axis=1, keepdims=True)

    assert checked(softmax, *arrays((1003, width))).kernels_run == 1


@pytest.mark.skipif(not host_target().masks(ty.float32), reason="this processor has no masks")
@pytest.mark.parametrize("width", [3, 10])
def test_short_rows_take_their_exponentials_in_vectors(width):
    code = str(ty.explain(ty.softmax(ty.ones((1024, width)).eval(), axis=1), "llvm"))
    assert "@llvm.fma.v" in code
    assert "@llvm.fma.f32" not in code
