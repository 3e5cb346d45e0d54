import random

import numpy as np
import pytest

import tarry as ty

ARRAY = np.arange(120).reshape(2, 3, 4, 5)
ROWS, GRID = np.array([1, -2, 0]), np.array([[0], [-1]])
ALL = slice(None)


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        (ROWS,),
        (ALL, ROWS),
        (..., GRID),
        (ALL, ROWS, GRID),
        (ALL, ROWS, ALL, GRID),
        (1, ALL, ROWS),
        (ALL, 1, ROWS),
        (ALL, ROWS, None, 2),
        (None, slice(None, None, -1), GRID, ..., slice(1, 4)),
        (ALL, ROWS, ..., 1, 1),
        (ALL, np.array(2)),
        (ALL, []),
        ([[0, 1]], [2, 0]),
    ],
)
def test_integer_arrays_index_as_in_numpy(key, pending):
    ours = tuple(ty.asarray(k) + 0 if pending and isinstance(k, np.ndarray) else k for k in key)
    np.testing.assert_array_equal(ty.asarray(ARRAY)[ours].numpy(), ARRAY[key], strict=True)


def test_take_and_take_along_axis():
    x = ty.asarray(ARRAY)
    for axis in (None, 1, -1):
        np.testing.assert_array_equal(ty.take(x, GRID, axis=axis), np.take(ARRAY, GRID, axis))
    indices = np.array([[[[3, -1]]], [[[0, 2]]]])
    np.testing.assert_array_equal(
        ty.take_along_axis(x[:, :1], indices, axis=3), np.take_along_axis(ARRAY[:, :1], indices, 3)
    )


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "index 3 is out of range for axis 0"),
        ((0, -1), "index -1 is out of range for axis 1"),
        ([0, -4], "index -4 is out of range"),
        (np.array([2**64 - 1], np.uint64), "out of range"),
        ((ALL, [0]), "out of range"),
        ((0, 0, 0), "too many"),
        ((..., ...), "one ellipsis"),
        (1.0, "cannot index with float"),
        ([True, False], "axis 0 has size 3, not 2"),
        (np.ones((3, 0, 1), bool), "too many"),
        ([0.5], "must hold integers"),
        (([0, 1], [0, 1, 2]), "cannot index with shapes"),
    ],
)
def test_a_bad_key_raises_at_the_call(key, message):
    with pytest.raises(ty.IndexingError, match=message):
        ty.zeros((3, 0))[key]


def test_a_late_error_belongs_to_what_depends_on_it():
    table = ty.arange(3)
    sound = table * 2
    looked_up = table[ty.arange(2) * 9]
    dependent = looked_up + 1
    ty.eval(sound, dependent)
    assert sound.tolist() == [0, 2, 4]
    for read in (dependent.tolist, lambda: int(dependent[0])):
        with pytest.raises(IndexError, match=r"looked_up = table\["):
            read()


def test_writes_cast_broadcast_and_refuse():
    x = ty.zeros((2, 3), dtype=ty.int8)
    x[0] = 2.9
    x[1] = [[1, 2, 3]]
    x[:, ty.asarray(2)] = ty.asarray([7.5, 8.5])
    assert x.tolist() == [[2, 2, 7], [1, 2, 8]]
    with pytest.raises(OverflowError, match="300 does not fit in int8"):
        x[0] = 300
    with pytest.raises(ty.ShapeError, match=r"\(2,\) into shape \(3,\)"):
        x[0] = [1, 2]
    with pytest.raises(ty.IndexingError, match="index 2 is out of range"):
        x[[0, 2]] = 0
    with pytest.raises(ty.ShapeError, match=r"\(2,\) into the indexed shape \(3,\)"):
        x[x == 2] = [1, 2]
    assert x.tolist() == [[2, 2, 7], [1, 2, 8]]


def random_key(rng, shape):
    """Any mixture of entries, with at least one array. Most are valid."""
    values, key, axis = np.random.default_rng(rng.randrange(1 << 30)), [], 0
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = shape[axis], rng.randrange(9)
        if kind < 2:
            key.append(slice(rng.choice([None, 1]), None, rng.choice([1, 2, -1])))
        elif kind == 2:
            key.append(rng.choice([None, None, True, np.array(False)]))
            continue
        elif kind == 3:
            key.append(rng.randrange(-size, size))
        elif kind < 6:
            covered = shape[axis : axis + rng.randint(1, 2)]
            key.append(values.random(covered) < 0.6)
            axis += len(covered) - 1
        else:
            key.append(values.integers(-size, size, rng.choice([(), (1,), (3,), (2, 1)])))
        axis += 1
    return tuple(key)


VIEWS = [
    lambda xp, x: x,
    lambda xp, x: x[1, ::-1, 1:],
    lambda xp, x: xp.permute_dims(x, (2, 0, 3, 1))[::2, None],
    lambda xp, x: xp.reshape(x, (6, 20))[1:],
    lambda xp, x: xp.reshape(x[:, 1:], (2, 8, 5)),
]


@pytest.mark.parametrize(
    ("device", "count"),
    [("reference", 600), ("cpu", 12), pytest.param("cpu", 300, marks=pytest.mark.slow)],
)
def test_any_key_reads_and_writes_through_any_view_as_in_numpy(device, count):
    rng, compared = random.Random(count), 0
    for _ in range(count):
        base, view = ARRAY.copy(), rng.choice(VIEWS)
        tensor = ty.asarray(base, device=device)
        expected, found = view(np, base), view(ty, tensor)
        key = random_key(rng, expected.shape)
        ours = tuple(
            ty.where(True, ty.asarray(k, device=device), k) if isinstance(k, np.ndarray) else k
            for k in key
        )
        try:
            picked = expected[key]
        except IndexError:
            with pytest.raises(IndexError):
                found[ours]
            continue
        np.testing.assert_array_equal(found[ours].numpy(), picked, strict=True)
        shape = picked.shape[rng.choice([0, 0, 1, 2, 9]) :]
        value = -1 - np.arange(int(np.prod(shape))).reshape(shape)
        expected[key], found[ours] = value, value if shape else -1
        np.testing.assert_array_equal(tensor.numpy(), base)
        compared += 1
    assert compared > count / 2


def test_a_masked_write_of_one_value_or_row_reads_no_count():
    x = ty.reshape(ty.arange(6), (3, 2))
    before = ty.metrics()
    x[x > 4] = -1
    x[x[:, 0] == 2] = ty.asarray([8, 9])
    assert (ty.metrics() - before).programs_run == 0
    assert x.tolist() == [[0, 1], [8, 9], [4, -1]]


def test_the_last_value_wins_and_index_add_counts_them_all():
    x, indices = ty.zeros(3), ty.asarray([0, 2, 0])
    x[indices] = [1, 2, 3]
    x[indices] += 1
    assert x.tolist() == [4, 0, 3]
    assert ty.index_add(x, indices, 1).tolist() == [6, 0, 4] and x.tolist() == [4, 0, 3]
    with pytest.raises(ty.DTypeError, match="cannot add float32"):
        ty.index_add(indices, indices, 0.5)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.complex64])
def test_index_add_in_place_through_a_view(dtype, device):
    expected = np.arange(24).reshape(4, 6).astype(dtype)
    x, values = ty.asarray(expected, device=device), np.arange(9).reshape(3, 3).astype(dtype)
    view = x[1:, ::2]
    assert ty.index_add(view, [2, -1, 0], values, axis=1, out=view) is view
    np.add.at(expected[1:, ::2], (ALL, [2, -1, 0]), values)
    np.testing.assert_array_equal(x.numpy(), expected, strict=True)


def test_a_scatter_through_a_view_costs_only_its_values():
    cache = ty.zeros((4, 3, 4096, 8), device="cpu").eval()
    position, row = ty.asarray(7, device="cpu"), ty.ones((3, 8), device="cpu")
    before = ty.metrics()
    cache[2][:, position] = row
    cache.eval()
    assert (ty.metrics() - before).bytes_allocated < 4096
    assert cache.numpy().sum() == cache.numpy()[2, :, 7].sum() == 24


def test_a_late_index_error_in_a_write_names_its_line():
    x = ty.zeros(3)
    x[ty.arange(2) * 9] = 1
    with pytest.raises(IndexError, match=r"x\[ty.arange\(2\) \* 9\] = 1"):
        x.tolist()


def test_an_index_is_checked_even_on_an_axis_of_one():
    with pytest.raises(IndexError, match="index 1 is out of range for axis 1"):
        ty.zeros((3, 1, 4))[:, 1]


def test_masks_and_scatters_under_compile():
    @ty.compile
    def step(x, rows, position):
        x[x < 0] = 0
        x[rows, 1:] += 1
        x[:, position] = 5

    for height in (3, 4, 5):
        expected = np.arange(-3.0, height * 3 - 3).reshape(height, 3)
        x = ty.asarray(expected)
        step(x, ty.asarray([0, -1]), ty.asarray(height % 3))
        step.__wrapped__(expected, [0, -1], height % 3)
        np.testing.assert_array_equal(x.numpy(), expected)


def test_the_remembered_ends_of_many_indices_follow_views_and_writes():
    table, count = ty.arange(4), 1 << 14
    indices = ty.asarray(np.append(np.zeros(count, np.int64), -1))
    for _ in range(2):
        assert ty.sum(table[indices[:count]]).item() == 0
        assert ty.sum(table[indices[1:]]).item() == 3
    indices[1] = 4
    with pytest.raises(IndexError, match="4"):
        table[indices.eval()[1:]]
    indices[1] = 2
    assert ty.sum(table[indices.eval()[1:]]).item() == 5
    shared = np.from_dlpack(indices)
    shared[1] = 7
    del shared
    with pytest.raises(IndexError, match="7"):
        table[indices[1:]]


def test_the_remembered_ends_tell_two_shapes_of_one_buffer_apart():
    count = 1 << 13
    narrow = ty.asarray(np.repeat([0, 0, 9, 0], count).reshape(4, count), device="cpu")
    wide = narrow.reshape(2, 2 * count).copy().eval()
    assert wide._storage.node.payload is narrow._storage.node.payload
    table = ty.arange(4, device="cpu")
    assert table[narrow[:2, :count]].shape == (2, count)
    with pytest.raises(IndexError, match="9"):
        table[wide[:2, :count]]
