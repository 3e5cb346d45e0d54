import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, assert_same, sample


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(0,), (9,), (3, 0), (3, 4, 5)])
def test_nonzero(dtype, shape):
    def program(xp, x):
        return *xp.nonzero(x.T), xp.count_nonzero(x), xp.count_nonzero(x, axis=0, keepdims=True)

    agrees(program, sample(shape, dtype))


@pytest.mark.parametrize("values", [[0, 0, 0], [1, 1, 1], [1, 0, 0], [0, 0, np.nan]])
def test_nonzero_at_the_ends(values):
    with ty.options(device="cpu"):
        agrees(lambda xp, x: xp.nonzero(x), np.array(values, np.float32))


def test_nonzero_with_symbolic_sizes():
    agrees_compiled(lambda xp, x: xp.nonzero(x > 0), lambda n: [sample((3, n), seed=n)])


def test_masked_fill_keeps_shape_and_dtype():
    values, mask = sample((3, 4), "float16"), sample(4, "bool")
    for filler in (7, ty.asarray(7.0)):
        filled = ty.masked_fill(ty.asarray(values), mask, filler)
        assert_same(filled, np.where(mask, np.float16(7), values))
    with pytest.raises(ty.ShapeError, match="does not broadcast"):
        ty.masked_fill(ty.zeros(4), ty.zeros((2, 4), ty.bool), 1)
    with pytest.raises(ty.DTypeError, match="cannot fill"):
        ty.masked_fill(ty.arange(4), mask, 0.5)


@pytest.mark.parametrize("equal_nan", [False, True])
def test_allclose(equal_nan):
    values = [0.0, 1e-9, 1.0, 1.000001, 1.001, np.inf, -np.inf, np.nan]
    for a in values:
        for b in values:
            agrees(lambda xp, *x: xp.allclose(*x, equal_nan=equal_nan), np.array(a), np.array([b]))


def test_allclose_does_not_wrap_integers_or_drop_imaginary_parts():
    assert ty.allclose(ty.asarray([1], ty.uint8), ty.asarray([2], ty.uint8), atol=1)
    assert not ty.allclose(ty.asarray([1 + 1j]), 1)
