import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, sample
from tests.support.counting import arrays, checked


@pytest.mark.parametrize(
    ("repeats", "axis"),
    [(0, None), (1, 0), (3, None), (2, -1), ([2], 1), ([0, 0], 0), ([0, 2, 0], 1), ([3, 0, 1], 1)],
)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_repeat(repeats, axis, device):
    with ty.options(device=device):
        agrees(lambda xp, x: xp.repeat(x, repeats, axis=axis), sample((2, 3)))


@pytest.mark.parametrize("run", [ty.repeat, ty.compile(lambda x, n: ty.repeat(x, n))])
@pytest.mark.parametrize("counts", [[2, -1, 1, 1], [2**62] * 4])
def test_counts_that_are_negative_or_would_wrap(run, counts):
    with pytest.raises(ValueError, match="negative, or too large"):
        run(ty.arange(4), ty.asarray(counts)).tolist()


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (0, 2)])
@pytest.mark.parametrize("repetitions", [(), 2, (2, 1), (3, 0, 2)])
def test_tile(shape, repetitions):
    agrees(lambda xp, x: xp.tile(x, repetitions), sample(shape))


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("shape", [(3, 4), (1, 2)])
@pytest.mark.parametrize("width", [0, 1, (2,), (0, 2), ((1, 2),), ((1, 0), (2, 3)), (7, 12)])
def test_pad(mode, shape, width):
    agrees(lambda xp, x: xp.pad(x, width, mode=mode), sample(shape))


@pytest.mark.parametrize("values", [-np.inf, (1, 2), ((1, 2), (3, 4))])
def test_pad_values(values):
    agrees(lambda xp, x: xp.pad(x, 1, constant_values=values), sample((2, 2)))


@pytest.mark.parametrize(("mode", "sides"), [("constant", 1), ("reflect", 0)])
def test_padding_fuses_into_a_stencil(mode, sides):
    def blur(xp, x):
        wide = xp.pad(x, ((1, 1), (sides, sides)), mode=mode)
        return wide[:-2, :50] + wide[2:, :50] + wide[1:-1, -50:]

    (image,) = arrays((40, 50))
    with ty.options(device="cpu"):
        assert checked(blur, image).bytes_allocated == image.nbytes


def test_symbolic_sizes():
    def program(xp, x, counts):
        padded = xp.pad(x, (1, 2), mode="reflect"), xp.pad(x, x.shape[0])
        return *padded, xp.repeat(x, counts), xp.repeat(x, 2), xp.tile(x, (x.shape[0], 2))

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [sample(n), sample(n, "uint8", seed=n)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.repeat(x, -1), "cannot be negative"),
        (lambda x: ty.repeat(x, [1, 2]), "6 entries to repeat"),
        (lambda x: ty.repeat(x, [1.5]), "must be integers"),
        (lambda x: ty.tile(x, (2**40, 2**40)), "too many elements"),
        (lambda x: ty.pad(x, (1, 1, 2, 2)), "a pair for each axis"),
        (lambda x: ty.pad(x, -1), "cannot be negative"),
        (lambda x: ty.pad(x, 1, mode="mean"), "'edge' or 'wrap'"),
        (lambda x: ty.pad(x[:0], 1, mode="reflect"), "it is empty"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ty.TarryError, match=message):
        call(ty.zeros((2, 3)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize(
    "widths", [[(0, 0), (1, 0), (2, 1), (0, 3)], [(5, 0), (0, 7), (9, 4), (1, 1)]]
)
def test_padding_keeps_the_memory_order(mode, widths):
    array = np.arange(120).reshape(2, 3, 4, 5)
    fills = {"constant_values": [(1, 2), (3, 4), (5, 6), (7, 8)]} if mode == "constant" else {}
    found = ty.pad(ty.moveaxis(ty.asarray(array), -1, 1), widths, mode, **fills)
    assert found.is_contiguous("channels_last")
    np.testing.assert_array_equal(found, np.pad(np.moveaxis(array, -1, 1), widths, mode, **fills))
