"""Many zeros are evaluated with no kernel, on pages that nothing has touched."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tarry as ty

COUNT = 1 << 17


@pytest.mark.parametrize("dtype", [ty.float32, ty.bfloat16, ty.int64, ty.bool, ty.int4])
@pytest.mark.parametrize("make", [ty.zeros, lambda n, dtype: ty.full(n, 0, dtype=dtype)])
def test_zeros_need_no_kernel_even_in_memory_that_was_used_before(make, dtype):
    ty.asarray(np.full(int(dtype.nbytes(4 * COUNT)), 255, np.uint8))  # It goes back to the pool.
    before = ty.metrics()
    first, second = make(4 * COUNT, dtype=dtype), make(4 * COUNT, dtype=dtype)
    ty.eval(first, second)
    assert (ty.metrics() - before).kernels_run == 0
    assert not first.numpy().view(np.uint8).any() and not second.numpy().view(np.uint8).any()


def test_negative_zeros_keep_their_sign():
    assert np.signbit(ty.full(COUNT, -0.0).numpy()).all()


def test_each_tensor_of_zeros_has_memory_of_its_own():
    first, second = ty.zeros(COUNT), ty.zeros(COUNT)
    ty.eval(first, second)
    first[5] = 1
    assert (first.numpy().sum(), second.numpy().sum()) == (1, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_zeros_take_memory_only_where_they_are_written():
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    before = resident_pages()
    cache = ty.zeros(1 << 27).eval()
    assert cache[-1].item() == 0 and resident_pages() - before < 1 << 13
