import numpy as np
import pytest

import tarry as ty

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "function",
    [
        np.exp,
        np.conjugate,
        np.transpose,
        lambda x: np.mean(x, axis=0),
        lambda x: np.std(x, ddof=1),
        lambda x: np.argmax(x, 1),
        lambda x: np.sum(x, axis=0, dtype=np.float64, keepdims=True),
        lambda x: GRID.T @ x,
        lambda x: np.float32(2) ** x,
    ],
)
def test_numpy_calls_that_tarry_has_stay_lazy(function):
    before = ty.metrics()
    found = function(ty.asarray(GRID) + 0)
    assert isinstance(found, ty.Tensor) and (ty.metrics() - before).programs_run == 0
    np.testing.assert_allclose(found.numpy(), function(GRID), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "function", [np.median, np.cbrt, np.add.reduce, lambda x: np.reshape(x, 6, order="F")]
)
def test_other_numpy_calls_read_a_snapshot(function):
    np.testing.assert_array_equal(function(ty.asarray(GRID) + 0), function(GRID), strict=True)


@pytest.mark.peers
def test_pandas_reads_tensors():
    import pandas as pd

    x = ty.asarray(GRID) + 0
    pd.testing.assert_frame_equal(pd.DataFrame(x), pd.DataFrame(GRID))
    pd.testing.assert_series_equal(pd.Series(x[0]) + x[1], pd.Series(GRID[0]) + GRID[1])


@pytest.mark.peers
def test_matplotlib_draws_tensors_as_it_draws_arrays():
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    def pixels(x):
        canvas = FigureCanvasAgg(Figure((2, 2)))
        axes = canvas.figure.subplots()
        axes.imshow(x)
        axes.plot(x[0], x[1])
        axes.scatter(x[1], x[0], c=x[0])
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())

    np.testing.assert_array_equal(pixels(ty.asarray(GRID) + 0), pixels(GRID))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add.at(x, ([0, 0], [1, 1]), 5),
        lambda x: np.add(x, 1, out=x, where=x > 2),
        lambda x: np.clip(x[::-1], 1, 3, out=x),
        lambda x: np.modf(x[0] / 2, out=(x[1], None))[0],
        lambda x: np.add.accumulate(x, axis=1, out=x),
    ],
)
def test_any_ufunc_writes_into_a_tensor(write):
    x, array = ty.asarray(GRID), GRID.copy()
    before = x + 0
    assert isinstance(write(x), ty.Tensor) == isinstance(write(array), np.ndarray)
    assert x.tolist() == array.tolist() and before.tolist() == GRID.tolist()


@pytest.mark.peers
def test_another_librarys_tensor_is_told_the_way_in():
    import torch

    ours, theirs = ty.ones(2), torch.ones(2)
    for mistake in (lambda: ours == theirs, lambda: theirs + ours):
        with pytest.raises(ty.DTypeError, match=r"torch\.Tensor: convert that with ty\.asarray"):
            mistake()
    with pytest.raises(ty.DTypeError, match=r"ty\.from_dlpack"):
        ty.asarray(theirs.bfloat16())


def test_numpy_finds_a_tensor_s_dtype_without_computing_it():
    x = ty.ones(3, dtype=ty.int8) * 2
    before = ty.metrics()
    assert np.result_type(x, 1) == np.int8
    assert np.result_type(x, np.ones(1, np.float32)) == np.float32
    assert np.can_cast(x, np.int16) and not np.can_cast(x, np.uint8)
    assert (ty.metrics() - before).programs_run == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x, 7),
        lambda x: np.copyto(x, x[::-1], where=x > 1),
        lambda x: np.fill_diagonal(a=x, val=9),
        lambda x: np.place(x, x > 1, [8]),
        lambda x: np.put(x, [0, 3], [5, 6]),
        lambda x: np.put_along_axis(x, np.array([[1], [0]]), 9, axis=1),
        lambda x: np.putmask(x, x > 1, x * 2),
    ],
)
def test_numpy_s_functions_write_into_a_view(write):
    expected = np.arange(6).reshape(3, 2)
    x = ty.asarray(expected)
    assert write(x[1:]) is write(expected[1:]) is None
    assert x.tolist() == expected.tolist()
