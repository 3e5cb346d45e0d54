import math
import random

import numpy as np
import pytest

import tarry as ty


def writable_diagonal(array, *given):
    view = np.diagonal(array, *given)
    view.flags.writeable = True
    return view


def random_step(rng, shape):
    """A function of a namespace and an array that rearranges it."""
    rank, kind = len(shape), rng.randrange(7)
    if kind == 6 and rank > 1:
        given = rng.randint(-2, 2), *rng.sample(range(rank), 2)
        return lambda xp, x: xp.diagonal(x, *given) if xp is ty else writable_diagonal(x, *given)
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


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("window", "axis"), [(2, 0), ((2, 3), None), ((2, 2), (1, 1)), (1, -1), (5, 1), (0, 0)]
)
def test_sliding_windows_are_views_as_in_numpy(window, axis, device):
    base = np.arange(20).reshape(5, 4)
    x = ty.asarray(base, device=device)
    expected = np.lib.stride_tricks.sliding_window_view(base.T, window, axis)[::-1]
    found = ty.sliding_window_view(x.T, window, axis)[::-1]
    x[1], base[1] = -1, -1
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    np.testing.assert_array_equal(found.sum(-1).numpy(), expected.sum(-1))
    np.testing.assert_array_equal(found.reshape(-1).numpy(), expected.reshape(-1))


def test_overlapping_windows_refuse_writes():
    with pytest.raises(ty.ArgumentError, match="overlapping windows"):
        ty.sliding_window_view(ty.zeros(4), 2)[0] = 1
    with pytest.raises(ty.ShapeError, match="a window of 5 does not fit"):
        ty.sliding_window_view(ty.zeros(4), 5)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_diagonals_and_windows_go_into_and_out_of_compiled_functions(device):
    @ty.compile
    def step(diagonal, windows):
        diagonal += 1
        return windows.sum(-1), ty.diagonal(windows)

    for size in (3, 4, 6):
        square, line = np.zeros((size, size + 1)), np.arange(size * 2)
        x, y = ty.asarray(square, device=device), ty.asarray(line, device=device)
        sums, corner = step(ty.diagonal(x, 1), ty.sliding_window_view(y, size - 1))
        windows = np.lib.stride_tricks.sliding_window_view(line, size - 1)
        np.testing.assert_array_equal(x.numpy(), np.eye(size, size + 1, 1))
        assert sums.tolist() == windows.sum(-1).tolist()
        assert corner.tolist() == np.diagonal(windows).tolist()


def test_shares_memory_is_exact_and_computes_nothing():
    array = np.arange(24).reshape(4, 6)
    x, before = ty.asarray(array) + 1, ty.metrics()
    keys = [np.s_[::2], np.s_[1::2], np.s_[:, ::-3], np.s_[1:3, 3], np.s_[:0], np.s_[2, 2, ...]]
    for first in keys:
        for second in keys:
            expected = np.shares_memory(array[first], array[second])
            assert ty.shares_memory(x[first], x[second].T) is expected
    assert not any(ty.shares_memory(x, each) for each in (x.copy(), x + 0, x.flatten(), array))
    assert (ty.metrics() - before).programs_run == 0


def test_contiguity_in_each_order():
    images = ty.zeros((2, 3, 4, 5))
    orders = ("C", "F", "channels_last", "any")
    for order in orders[:3]:
        x = images.contiguous(order)
        assert x.shape == images.shape and x.contiguous(order) is x
        for result in (x, ty.exp(x) + 1):
            assert [result.is_contiguous(each) for each in orders] == [
                each in (order, "any") for each in orders
            ]
    assert images.contiguous("channels_last").numpy().strides == (240, 4, 60, 12)
    gappy = images[:, 1:], ty.flip(images), ty.broadcast_to(images[0], images.shape)
    assert not any(x.is_contiguous("any") for x in gappy)


def test_split_takes_sections_or_cut_points_on_any_axis():
    array = np.arange(24).reshape(4, 6)
    x = ty.asarray(array)
    for given in (1, 3, [], [2, 2, 99], [-5, -1], [0, 3]):
        parts = ty.split(x, given, axis=-1)
        assert type(parts) is tuple
        assert [each.tolist() for each in parts] == [e.tolist() for e in np.split(array, given, -1)]
    ty.split(x, 2, dim=0)[1][...] = 0
    assert x[2:].sum().item() == 0
    for given, message in ((4, "4 equal sections"), ([3, 1], "do not ascend"), (0, "0 sections")):
        with pytest.raises(ValueError, match=message):
            ty.split(x, given, axis=1)


def test_windows_slide_along_a_declared_size():
    windows = ty.compile(
        lambda x: ty.sliding_window_view(x, 3) + 0, args=[ty.InputInfo((ty.Dim("n"),), ty.int64)]
    )
    assert windows(ty.arange(4)).tolist() == [[0, 1, 2], [1, 2, 3]]
    with pytest.raises(ty.ShapeError):
        windows(ty.arange(2))
