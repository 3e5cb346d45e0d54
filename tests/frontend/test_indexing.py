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
        (True, "boolean mask"),
        ([True, False, True], "boolean mask"),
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
    with pytest.raises(ty.IndexingError, match="not supported yet"):
        x[[0, 1]] = 0
    assert x.tolist() == [[2, 2, 7], [1, 2, 8]]
