"""Sorting is stable, for rows that share a tile and for rows of many tiles."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda.sorting import TILE
from tarry.core import dtypes
from tests.support.gpu.watching import assert_close

slow = pytest.mark.slow


def with_ties(shape, dtype=np.int32, spread=40):
    generator = np.random.default_rng(0)
    values = generator.integers(-spread, spread, shape).astype(dtype)
    # The greatest key is also what pads a row.
    return np.where(generator.random(shape) < 0.05, np.iinfo(dtype).max, values)


@pytest.mark.parametrize(
    "shape",
    [
        (1,),
        (4, 1),
        (0, 5),
        (5, 0),
        (300, 2),
        (7, 9),
        (30, 100),
        (2, TILE),
        (2, TILE + 1),
        (5 * TILE - 3,),
    ],
    ids=str,
)
def test_rows_of_any_length(watcher, shape):
    x = with_ties(shape)
    assert_close(watcher.run(ty.argsort, x), x.argsort(kind="stable"))


@slow
@pytest.mark.parametrize("order", ["rising", "falling", "equal", "distinct"])
def test_runs_that_do_not_interleave(watcher, order):
    rising = np.arange(4 * TILE + 1, dtype=np.int32)
    shuffled = np.random.default_rng(0).permutation(rising)
    x = {"rising": rising, "falling": -rising, "equal": 0 * rising, "distinct": shuffled}[order]
    assert_close(watcher.run(ty.argsort, x), x.argsort(kind="stable"))


@slow
@pytest.mark.parametrize("dtype", [*dtypes.NATIVE, ty.int4], ids=str)
def test_every_dtype_with_nan_last(watcher, dtype):
    bits = np.random.default_rng(0).integers(0, 256, (TILE + 50) * dtype.itemsize, np.uint8)
    is_bits = dtype.bits >= 8 and dtype is not ty.bool
    x = bits.view(dtype.numpy) if is_bits else (bits % 3).astype(dtype.numpy)
    if dtype.is_float:
        x[:6] = np.array([np.nan, -0.0, 0.0, -np.nan, -0.0, 1]).astype(dtype.numpy)
    with np.errstate(invalid="ignore"):
        keys = x if dtype.is_integer and is_bits else x.astype(np.float64)
    assert_close(watcher.run(ty.argsort, x), keys.argsort(kind="stable"))
    assert "SortStep" in watcher.kinds


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ty.sort(x, axis=0),
        lambda x: ty.argsort(x, axis=1, descending=True),
        lambda x: ty.topk(x[::2] * x[0], 3).indices,
    ],
)
def test_other_axes_and_computed_keys(watcher, function):
    watcher.check(function, with_ties((12, 5, 9), np.int8).astype(np.float32))


@slow
def test_the_top_few_of_long_rows(watcher):
    watcher.check(lambda x: ty.topk(x, 4).indices, with_ties((3, 700), np.int8).astype(np.float32))


@slow
@pytest.mark.parametrize("index_limit", [None, 100])
def test_one_program_for_every_length(watcher, index_limit):
    watcher.index_limit = index_limit
    shape = ty.Dim("rows"), ty.Dim("length")
    argsort = ty.compile(lambda x: ty.argsort(x), args=[ty.InputInfo(shape, ty.int32)])
    for shape in [(3, 1), (0, 4), (2, 0), (3, 70), (2, 2 * TILE + 5)]:
        x = with_ties(shape)
        assert_close(argsort(ty.asarray(x)).numpy(), x.argsort(kind="stable"))
    assert watcher.kinds == ["SortStep"]
    assert ("uint64 Position" in watcher.source_of("SortStep")) == bool(index_limit)
