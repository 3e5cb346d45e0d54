import numpy as np
import pytest

import tarry as ty
from tests.support.counting import arrays, checked

ROWS, COLUMNS = 500, 400


def write_row(x):
    x[7] = 2.5


def add_to_column(x):
    x[:, 3] += 1


def swap_rows(x):
    saved = x[1].copy()
    x[1] = x[2]
    x[2] = saved


def shift_within_row(x):
    x[5, 1:] += x[5, :-1]


def write_through_reshape(x):
    x.reshape(-1)[1000:1010] = 0


def scale_everything(x):
    x *= 3


@pytest.mark.parametrize(
    "update",
    [
        write_row,
        add_to_column,
        swap_rows,
        shift_within_row,
        write_through_reshape,
        scale_everything,
    ],
)
def test_an_update_allocates_nothing_of_the_tensors_size(update):
    (expected,) = arrays((ROWS, COLUMNS))
    x = ty.asarray(expected)
    before = ty.metrics()
    update(x)
    x.eval()
    assert (ty.metrics() - before).bytes_allocated < expected.nbytes / 50
    update(expected)
    assert np.array_equal(x.numpy(), expected)


def test_an_update_copies_when_the_old_value_is_read_afterwards():
    def program(xp, x):
        old = x.copy()
        x[0] = 9
        return x, old + x

    checked(program, *arrays((30, 40)))


def test_temporaries_take_turns_in_the_arena():
    def layers(xp, x, w):
        for _ in range(20):
            x = xp.tanh(x @ w / 64)
        return x

    x, w = arrays((20_000, 64), (64, 64))
    with ty.options(threads=1):  # Each thread has scratch memory too.
        assert checked(layers, x, w).bytes_allocated < 4 * x.nbytes
