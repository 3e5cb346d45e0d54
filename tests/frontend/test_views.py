import math
import random

import numpy as np
import pytest

import tarry as ty


def random_step(rng, shape):
    """A function of a namespace and an array that rearranges it."""
    rank, kind = len(shape), rng.randrange(6)
    if kind == 0:
        order = rng.sample(range(rank), rank)
        return lambda xp, x: xp.permute_dims(x, order)
    if kind in (1, 2):
        left, new = math.prod(shape), []
        for _ in range(rng.randrange(4)):
            new.append(rng.choice([d for d in range(1, 13) if left % d == 0]))
            left //= new[-1]
        new.insert(rng.randint(0, len(new)), left)
        return lambda xp, x: xp.reshape(x, tuple(new))
    if kind == 3:
        axes = tuple(axis for axis in range(rank) if rng.random() < 0.5)
        return lambda xp, x: xp.flip(x, axis=axes) if x.ndim else x
    key = []
    for size in shape:
        key += [None] * (rng.random() < 0.1)
        start, stop = (rng.choice([None] * 4 + [rng.randint(-size - 1, size + 1)]) for _ in "ab")
        part = slice(start, stop, rng.choice([1, 1, 1, 2, -1, -2]))
        key.append(rng.randrange(-size, size) if size and rng.random() < 0.15 else part)
    return lambda xp, x: x[(*key, ...)]


@pytest.mark.parametrize("seed", range(6))
def test_chains_of_views_read_alias_and_lie_as_in_numpy(seed):
    rng = random.Random(seed)
    for _ in range(150):
        shape = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 4)))
        expected = base = np.arange(math.prod(shape)).reshape(shape)
        found = tensor = ty.asarray(base)
        for _ in range(rng.randint(1, 5)):
            step = random_step(rng, expected.shape)
            expected, found = step(np, expected), step(ty, found)
            assert found.is_contiguous() == expected.flags.c_contiguous
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
        doubled = found * 2
        np.testing.assert_array_equal(doubled.numpy(), expected * 2, strict=True)
        assert doubled.is_contiguous() == np.asarray(expected * 2).flags.c_contiguous
        values = -1 - np.arange(expected.size).reshape(expected.shape)
        expected[...], found[...] = values, values
        np.testing.assert_array_equal(tensor.numpy(), base)


def test_results_keep_their_operands_memory_order():
    a = np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)
    for function in (
        lambda xp, x: x + x[0],
        lambda xp, x: x + x.copy(),
        lambda xp, x: xp.sum(x, axis=1),
        lambda xp, x: xp.max(x, axis=0),
        lambda xp, x: xp.zeros_like(x),
        lambda xp, x: xp.astype(x, xp.int64),
    ):
        x = ty.permute_dims(ty.asarray(a.transpose(1, 2, 0)), (2, 0, 1))
        found, expected = function(ty, x).numpy(), function(np, a)
        np.testing.assert_array_equal(found, expected)
        assert found.strides == expected.strides
    assert "transpose" not in ty.explain(ty.exp(x) + x, "trace")


def test_a_write_through_nested_views_is_one_update():
    cache = ty.zeros((2, 3, 8, 4)).eval()
    cache[1][:, 2:4] = ty.ones((3, 2, 4))
    cache[0, 0] += 1
    assert ty.explain(cache, "trace").count("update_slice") == 2


def test_a_write_to_an_emptied_new_axis_changes_nothing():
    x, y = ty.ones(3), ty.ones(())
    x[None][1:] = 5
    y[None][:-1] -= 0.5
    assert (x.tolist(), y.item()) == ([1, 1, 1], 1)


def test_overlapping_writes_and_swaps():
    x = ty.arange(5)
    x[1:] += x[:-1]
    x[0], x[4] = x[4], x[0]
    assert x.tolist() == [7, 1, 3, 5, 0]


@pytest.mark.parametrize("key", [..., 0, (0, 0)])
def test_no_part_of_a_broadcast_view_can_be_written(key):
    with pytest.raises(ty.ArgumentError, match="broadcast view"):
        ty.broadcast_to(ty.zeros(3), (2, 3))[key] = 1
