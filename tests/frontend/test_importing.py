import numpy as np
import pytest

import tarry as ty

TENTHS = [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    "program",
    [
        lambda xp, x: x - TENTHS,
        lambda xp, x: x == TENTHS,
        lambda xp, x: x == range(3),
        lambda xp, x: x * [0.1j, 1, 0.3],
        lambda xp, x: xp.subtract(np.array(TENTHS), TENTHS),
        lambda xp, x: xp.where(x > 0.1, TENTHS, x),
        lambda xp, x: xp.isin(x, TENTHS),
        lambda xp, x: xp.searchsorted(x, TENTHS),
        lambda xp, x: xp.searchsorted(TENTHS, x, side="right"),
        lambda xp, x: xp.concat([x, TENTHS]),
        lambda xp, x: xp.diff(x, prepend=TENTHS),
        lambda xp, x: xp.einsum("i,j", x, TENTHS),
        lambda xp, x: xp.linalg.solve(xp.eye(3, dtype=xp.float64), TENTHS),
    ],
)
def test_a_list_beside_double_precision_keeps_its_digits(program):
    array = np.array(TENTHS)
    found = program(ty, ty.asarray(array))
    np.testing.assert_array_equal(found.numpy(), program(np, array), strict=True)


def test_a_list_widens_nothing():
    assert (ty.ones(3) + TENTHS).dtype is ty.float32
