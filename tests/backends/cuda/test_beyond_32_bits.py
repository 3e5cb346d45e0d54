"""Arrays whose offsets overflow the index limit: at their true size on a GPU, and scaled down."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda.steps import Target
from tarry.runtime.backends import backend_for
from tests.support.gpu.machine import needs_real_gpu


@pytest.fixture(params=[(258, 256), pytest.param((32770, 65536), marks=needs_real_gpu)], ids=str)
def x(request, on_gpu, monkeypatch):
    """Zeros, but for the last row, which is past the limit and counts 0 to 255 again and again."""
    rows, columns = request.param
    limit = (rows - 2) * columns - 1
    monkeypatch.setattr(backend_for(ty.Device("cuda")), "target", Target(index_limit=limit))
    values = np.zeros((rows, columns), np.uint8)
    values[-1] = np.arange(columns) % 256
    return ty.asarray(values).eval()


def test_reductions_reach_the_last_row(x):
    rows, columns = x.shape
    assert ty.max(x[:, 1:], axis=1).tolist() == [0] * (rows - 1) + [255]
    assert ty.max(x, axis=0).tolist() == list(range(256)) * (columns // 256)
    assert ty.sum(x).item() == 255 * columns // 2
    assert ty.argmax(x).item() == (rows - 1) * columns + 255


def test_elementwise_and_transposed_results_reach_it(x):
    expected = list(range(1, 9))
    assert (x + 1).eval()[-1, :8].tolist() == expected
    assert (x[::-1] + 1).eval()[0, :8].tolist() == expected
    assert (ty.reshape(x.T, -1) + 1).eval()[x.shape[0] - 1 :: x.shape[0]][:8].tolist() == expected


def test_gathers_and_scatters_reach_it(x):
    places = ty.asarray([x.shape[0] - 1, 0])
    assert x[places, 5].tolist() == [5, 0]
    x[places, 7] += 100
    assert (x[-1, 6:9].tolist(), x[0, 7].item()) == ([6, 107, 8], 100)
