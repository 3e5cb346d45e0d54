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
