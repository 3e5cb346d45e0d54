import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, sample

DTYPES = ["bool", "int8", "uint8", "float32", "complex128"]


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((), None), ((0,), None), ((3, 4), 0), ((3, 4), -1)])
@pytest.mark.parametrize("initial", [False, True])
def test_running_totals(name, dtype, shape, axis, initial):
    agrees(
        lambda xp, x: getattr(xp, name)(x, axis=axis, include_initial=initial), sample(shape, dtype)
    )


def test_a_given_dtype_wraps_and_halves_add_in_float32():
    agrees(lambda xp, x: xp.cumulative_sum(x, dtype=xp.int8), np.full(5, 100))
    assert ty.cumulative_sum(ty.ones(4096, ty.float16, device="cpu"))[-1].item() == 4096


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [0, 1, 2, 9])
def test_diff(dtype, n):
    agrees(lambda xp, x: xp.diff(x, n=n, axis=0), sample((4, 3), dtype))


def test_diff_with_ends():
    agrees(lambda xp, x, y: xp.diff(x, prepend=1.5, append=y), sample((2, 3)), sample((2, 2)))


def test_symbolic_sizes():
    def program(xp, x):
        return xp.cumulative_sum(x, axis=0, include_initial=True), xp.diff(x, n=2, axis=0)

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [sample((n, 3))], lengths=(5, 8, 11, 2, 3))


def test_mistakes():
    with pytest.raises(ty.ShapeError, match="say which axis"):
        ty.cumulative_sum(ty.zeros((2, 2)))
    with pytest.raises(ty.ArgumentError, match="-1 times"):
        ty.diff(ty.zeros(2), n=-1)
