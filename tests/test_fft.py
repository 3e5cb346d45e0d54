import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, assert_same, sample


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with ty.options(device="reference"):
        yield


def signal(name, shape, bits=64):
    is_real = name in ("rfft", "ihfft", "rfftn")
    return sample(shape, f"float{bits}" if is_real else f"complex{2 * bits}")


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
@pytest.mark.parametrize("n", [None, 1, 4, 5, 12])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_one_axis(name, n, norm):
    def program(xp, x):
        return getattr(xp.fft, name)(x, n=n, axis=0, norm=norm)

    agrees(program, signal(name, (6, 2)), tolerance=1e-12)
    agrees(program, signal(name, (5, 2), bits=32), tolerance=1e-5)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize(
    ("s", "axes"), [(None, None), (None, (2, 0)), ((2, 7), (0, 1)), ((-1, 6), (-1, 0))]
)
def test_many_axes(name, s, axes):
    values = signal(name, (3, 4, 5))
    agrees(lambda xp, x: getattr(xp.fft, name)(x, s=s, axes=axes), values, tolerance=1e-12)


@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies(name, n):
    with ty.options(default_float=ty.float64):
        agrees(lambda xp: getattr(xp.fft, name)(n, d=0.1), tolerance=1e-15)


@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
@pytest.mark.parametrize("axes", [None, 0, (1,)])
def test_shifts(name, axes):
    agrees(lambda xp, x: getattr(xp.fft, name)(x, axes=axes), sample((5, 4)))


def test_symbolic_sizes():
    def convolved(xp, x):
        spectrum = xp.fft.rfft(x, n=2 * x.shape[0])
        return xp.fft.fftshift(xp.fft.irfft(spectrum * spectrum))

    with ty.options(device="cpu"):
        agrees_compiled(convolved, lambda n: [sample(n)], tolerance=1e-12)


def test_a_declared_length_is_cut_or_padded_as_each_call_needs():
    signature = [ty.InputInfo((ty.Dim("length"),), ty.float64)]
    spectrum = ty.compile(lambda x: ty.fft.fft(x, n=4), args=signature)
    for values in map(sample, (1, 4, 7)):
        assert_same(spectrum(values), np.fft.fft(values, n=4), tolerance=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.fft.fft(x, n=-1), "a point or more"),
        (lambda x: ty.fft.fft(x[:0]), "a point or more"),
        (lambda x: ty.fft.irfft(x[:1]), "a point or more"),
        (lambda x: ty.fft.fft(x, norm="both"), "'backward', 'ortho' or 'forward'"),
        (lambda x: ty.fft.fftn(x, s=(2, 2), axes=(0,)), "2 lengths"),
        (lambda x: ty.fft.fftfreq(0), "a point or more"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(ty.zeros(4))
