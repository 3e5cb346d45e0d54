"""Convolutions and products of integers, on tiles in shared memory."""

import random

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import tiled
from tests.support import windows
from tests.support.gpu.watching import assert_close, whole_numbers

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype", [ty.int32, *(pytest.param(x, marks=slow) for x in (ty.int8, ty.uint16, ty.int64))]
)
def test_products_of_integers_wrap(watcher, dtype):
    generator = np.random.default_rng(0)
    left, right = (
        generator.integers(dtype.lowest, dtype.highest, shape, dtype.numpy)
        for shape in [(2, 70, 19), (2, 19, 35)]
    )
    assert_close(watcher.run(ty.matmul, left, right), left @ right)
    assert watcher.kinds == ["Tiled"]


@slow
@pytest.mark.parametrize("index_limit", [None, 100])
def test_the_largest_tiles(watcher, monkeypatch, index_limit):
    monkeypatch.setattr(tiled, "ENOUGH_BLOCKS", 1)
    watcher.index_limit = index_limit
    watcher.check(lambda a, b: a.T @ b.T + 1, *whole_numbers((17, 131), (133, 17), dtype=ty.int32))
    assert watcher.steps[0].design.tile == (8, 8)
    assert ("divide(" in watcher.source_of("Tiled")) == (index_limit is None)


@slow
def test_blocks_share_a_long_sum(watcher):
    watcher.check(lambda a, b: a @ b - 1, *whole_numbers((9, 2100), (2100, 10), dtype=ty.int32))
    assert watcher.kinds[0] == "Tiled"
    assert watcher.steps[0].design.blocks == 3


def test_a_convolution_takes_its_epilogue_and_keeps_infinities_apart(watcher):
    x, weight, bias = whole_numbers((2, 5, 9, 8), (7, 5, 3, 3), (7,))
    x[1, -1, -1, -1] = np.inf
    watcher.check(lambda *each: ty.relu(ty.conv(*each, padding=1)), x, weight, bias)
    assert watcher.kinds[-1] == "Tiled"


@slow
@pytest.mark.parametrize("seed", range(12))
def test_strides_dilations_and_groups(watcher, seed):
    choices = random.Random(seed)
    axes, groups = seed % 3 + 1, choices.choice([1, 2, 3])
    window = [choices.choice([2, 3]) for _ in range(axes)]
    settings = {
        "stride": [choices.choice([1, 2, 3]) for _ in window],
        "dilation": [choices.choice([1, 2]) for _ in window],
        "padding": [(choices.randrange(3), choices.randrange(3)) for _ in window],
        "groups": groups,
    }
    channels, features = choices.choice([3, 5, 17]), choices.choice([5, 18])
    space = [choices.randrange(6, 9) * (4 if axes == 1 else 1) for _ in window]
    dtype = choices.choice([ty.float32, ty.float32, ty.float64, ty.float16])
    x, weight = whole_numbers(
        (2, groups * channels, *space), (groups * features, channels, *window), dtype=dtype
    )
    found = watcher.run(lambda x, w: ty.conv(x, w, **settings), x, weight)
    assert_close(found, windows.conv(x.astype(float), weight.astype(float), **settings))
    assert "Tiled" in watcher.kinds


@slow
@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_convolution_is_a_matrix_product(watcher, stride):
    arrays = whole_numbers((2, 6, 9, 8), (10, 6, 1, 1))
    watcher.check(lambda x, w: ty.conv(x, w, stride=stride), *arrays)
    assert "ProductStep" in watcher.kinds


@slow
@pytest.mark.parametrize("argument", [0, 1])
def test_gradients_of_a_convolution(watcher, argument):
    def loss(x, weight):
        return ty.sum(ty.square(ty.conv(x, weight, stride=2, padding=1)))

    watcher.check(ty.grad(loss, argument), *whole_numbers((2, 6, 9, 8), (7, 6, 3, 3)))
    assert "Tiled" in watcher.kinds
