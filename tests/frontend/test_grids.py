import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, sample


@pytest.mark.parametrize("shape", [(0,), (3,), (2, 4), (4, 2)])
@pytest.mark.parametrize("k", [0, 1, -1, 9])
def test_eye(shape, k):
    agrees(lambda xp: xp.eye(*shape, k=k, dtype=xp.int8))


@pytest.mark.parametrize("num", [0, 1, 2, 7])
@pytest.mark.parametrize("endpoint", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_linspace_has_numpys_bits(num, endpoint, dtype):
    agrees(lambda xp: xp.linspace(-3.3, 10.1, num, endpoint=endpoint, dtype=getattr(xp, dtype)))


def test_linspace_of_complex_and_of_huge_ends():
    agrees(lambda xp: xp.linspace(1j, 4, 5, dtype=xp.complex128))
    assert ty.linspace(1j, 4, 5).dtype is ty.complex64
    assert ty.linspace(-1.5e308, 1.5e308, 3, dtype=ty.float64).tolist() == [-1.5e308, 0, 1.5e308]


@pytest.mark.parametrize("indexing", ["xy", "ij"])
@pytest.mark.parametrize("lengths", [(), (2,), (2, 3), (2, 1, 4)])
def test_meshgrid(indexing, lengths):
    agrees(lambda xp, *x: xp.meshgrid(*x, indexing=indexing), *map(sample, lengths))


def test_a_grid_can_be_written_to():
    x = ty.arange(2)
    grid, _ = ty.meshgrid(x, x)
    grid[0, 0] = 9
    assert (grid.tolist(), x.tolist()) == ([[9, 1], [0, 1]], [0, 1])


def test_broadcast_shapes():
    assert ty.broadcast_shapes() == ()
    assert ty.broadcast_shapes((0, 1), (3,), ()) == (0, 3)
    with pytest.raises(ty.ShapeError):
        ty.broadcast_shapes((2,), (3,))


def test_symbolic_sizes():
    def program(xp, x):
        n = x.shape[0]
        points = xp.linspace(0, n, n, dtype=xp.float64)
        return xp.eye(n, k=n - 2, dtype=xp.bool), *xp.meshgrid(x, points)

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [sample(n)])


@pytest.mark.parametrize("dtype", ty.core.dtypes.ALL, ids=str)
def test_iota_counts_in_integers_and_casts_once(dtype):
    expected = ty.asarray(np.arange(2100)).astype(dtype).numpy()
    assert ty.iota((2, 2100), -1, dtype)[1].numpy().tobytes() == expected.tobytes()


def test_iota_like_follows_its_input():
    made = ty.iota_like(ty.zeros((2, 2), ty.int8, device="cpu"), dim=1)
    assert (str(made.device), made.dtype, made.tolist()) == ("cpu", ty.int8, [[0, 1], [0, 1]])


@pytest.mark.parametrize("bounds", [(2**63, 2**63 + 3, 1), (2**64 - 1, 0, -(2**63))])
def test_arange_reaches_all_of_uint64(bounds):
    assert ty.arange(*bounds, dtype=ty.uint64).tolist() == list(range(*bounds))


def test_results_with_the_same_axes_keep_their_names():
    x = ty.ones((2, 3), axis_names=("batch", "time"))
    for made in (
        ty.zeros_like(x),
        ty.iota_like(x, axis="time"),
        ty.tril(x),
        ty.sort(x, axis="time"),
        ty.topk(x, 1, axis="batch").indices,
        ty.cumulative_sum(x, axis="time"),
        ty.diff(x, axis="time", prepend=0),
        ty.repeat(x, 2, axis="time"),
        ty.pad(x, 1),
        ty.masked_fill(x, x > 0, 2),
        ty.fft.rfft(x, axis="time"),
    ):
        assert made.axis_names == x.axis_names
