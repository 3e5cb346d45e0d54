import numpy as np
import pytest

import tarry as ty
from benchmarks import workloads
from tests.support.counting import arrays, checked


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1 << 25,), 0), ((1 << 25, 2), 0), ((2, 1 << 25), 1), ((1 << 13, 3, 1 << 12), (0, 2))],
)
def test_a_float32_sum_of_many_ones_is_exact_along_any_axis(shape, axis):
    ones = ty.asarray(np.ones(shape, np.uint8))
    assert np.all(ty.sum(ones.astype(ty.float32), axis=axis).numpy() == 1 << 25)


@pytest.mark.parametrize("shape", [(200_003,), (3, 100_003), (3001, 67), (5, 2401, 41)])
@pytest.mark.parametrize("name", ["sum", "max", "argmin"])
def test_blocked_reductions_agree_with_numpy(shape, name):
    axis = int(np.argmax(shape))
    used = checked(lambda xp, x: getattr(xp, name)(x, axis=axis), *arrays(shape))
    assert used.kernels_run == 2


def test_blocks_of_axes_that_cannot_be_merged():
    checked(lambda xp, x: xp.sum(x[:, 1:-1]), *arrays((3, 90_001)))
    checked(lambda xp, x: xp.sum(x[:, 1:-1]), *arrays((9001, 31)))


def test_columns_are_standardised_without_a_temporary_of_their_size():
    (x,) = arrays((3000, 200))
    assert checked(workloads.column_zscore, x).bytes_allocated < 1.1 * x.nbytes


def test_the_first_of_equal_maxima_wins_across_blocks():
    x = np.zeros(300_000, np.float32)
    x[[70_001, 70_002, 250_000]] = 1
    assert ty.argmax(ty.asarray(x)).item() == 70_001


@pytest.mark.parametrize("shape", [(768, 300), (260, 1027), (40, 9001), (772, 300)])
@pytest.mark.parametrize("rows", [1, 3])
def test_wide_rows_are_added_in_streams(rows, shape):
    assert checked(lambda xp, x, w: x @ w, *arrays((rows, shape[0]), shape)).kernels_run == 2


def test_streams_carry_several_sums_and_a_batch():
    checked(lambda xp, x: (xp.sum(x, axis=1), xp.sum(x * x, axis=1)), *arrays((3, 400, 259)))


def test_streams_over_a_symbolic_number_of_rows():
    sums = ty.compile(lambda x: ty.sum(x.reshape((-1, 512)), axis=0))
    for count in (20, 7, 0, 1, 33):
        x = np.arange(count * 16384, dtype=np.float32).reshape(count, 16384) % 7
        assert sums(x).tolist() == x.reshape(-1, 512).sum(0).tolist()


def test_operands_that_lie_different_ways_are_summed_right():
    checked(lambda xp, x, y: xp.sum(x * y.T, axis=1), *arrays((600, 200), (200, 600)))
    checked(lambda xp, x, y: xp.sum(x.T * y, axis=1), *arrays((200, 600), (600, 200)))
