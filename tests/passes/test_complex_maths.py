"""Functions of complex numbers on the CPU, against NumPy in a wider type."""

import itertools

import numpy as np
import pytest

import tarry as ty

FUNCTIONS = [
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
each_dtype = pytest.mark.parametrize(
    "dtype", [np.complex128, pytest.param(np.complex64, marks=pytest.mark.slow)]
)
needs_wide_floats = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 60, reason="the oracle needs a float wider than float64"
)


def joined(real, imag, dtype):
    z = np.empty(len(real), dtype)
    z.real, z.imag = real, imag
    return z


def spread(dtype, count=4000, seed=0):
    """Parts of every size, about the branch points, and where exponentials overflow."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)

    def parts():
        signs = rng.choice([-1, 1], count)
        return [
            signs * 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, count),
            signs * 2 ** rng.uniform(info.maxexp - 3, info.maxexp - 0.01, count),
            signs * 2 ** rng.uniform(-70, 70, count),
            signs * (1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant - 2, 0, count)),
            signs * (np.log(info.max) + rng.uniform(-12, 2, count)),
            rng.normal(size=count) * 2,
        ]

    real, imag = zip(*itertools.product(parts(), parts()))
    return joined(np.concatenate(real), np.concatenate(imag), dtype)


def error(found, true):
    """The greatest distance from a finite result, in epsilons of its magnitude."""
    info = np.finfo(found.dtype)
    fits = np.maximum(abs(true.real), abs(true.imag)) < info.max * (1 - 8 * info.eps)
    distance = abs(found[fits] - true[fits]) / np.maximum(abs(true[fits]), info.smallest_normal)
    return float(distance.max() / info.eps)


def oracle(name, z):
    with np.errstate(all="ignore"):
        result = getattr(np, name)(z)
        if name == "log1p":  # NumPy's adds 1 first, and loses a small argument.
            near = np.log1p(z.real * (z.real + 2) + z.imag**2) / 2
            result.real = np.where(abs(z) < 0.5, near, result.real)
        return result


@needs_wide_floats
@each_dtype
@pytest.mark.parametrize("name", [*FUNCTIONS, "abs", "sign", "reciprocal"])
def test_accurate_over_the_whole_plane(name, dtype):
    z = spread(dtype, 500)
    found = getattr(ty, name)(ty.asarray(z)).numpy()
    assert error(found, oracle(name, z.astype(np.clongdouble))) <= 4


@needs_wide_floats
@each_dtype
def test_division_neither_overflows_nor_underflows(dtype):
    z = spread(dtype)
    w = np.random.default_rng(1).permutation(z)
    assert error((ty.asarray(z) / ty.asarray(w)).numpy(), z.astype(np.clongdouble) / w) <= 4


@each_dtype
@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"expm1"}))
def test_zeros_infinities_and_branch_cuts_are_as_in_c(name, dtype):
    edges = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, np.inf, -np.inf, np.nan]
    z = joined(*zip(*itertools.product(edges, repeat=2)), dtype)
    found = getattr(ty, name)(ty.asarray(np.resize(z, 18000))).numpy()[: len(z)]
    with np.errstate(all="ignore"):
        true = getattr(np, name)(z)
        if name == "log1p":
            true.real = np.log(z + 1).real
    if name in ("tan", "tanh"):
        # C99 had NaN for the zero part beside a NaN or infinite angle. The standard keeps it.
        part = "real" if name == "tanh" else "imag"
        getattr(true, part)[getattr(z, part) == 0] = getattr(z, part)[getattr(z, part) == 0]
    if name == "acosh":  # Likewise for the angle beside a NaN.
        true.imag[(z.real == 0) & np.isnan(z.imag)] = np.pi / 2
    is_finite = np.isfinite(z)
    for ours, theirs in ((found.real, true.real), (found.imag, true.imag)):
        # Signs are mostly left open where the argument has an infinity or a NaN.
        np.testing.assert_allclose(abs(ours), abs(theirs), rtol=1e-6)
        is_signed = is_finite | ((theirs != 0) & np.isfinite(theirs) & ~np.isnan(z))
        if name != "log1p":
            assert (np.signbit(ours) == np.signbit(theirs))[is_signed].all()


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_expm1_at_zeros_and_infinities(device):
    z = joined([-0.0, np.inf, -np.inf, -np.inf, np.nan], [0, 0, 1, np.inf, 0], np.complex128)
    found = ty.expm1(ty.asarray(z, device=device)).numpy()
    np.testing.assert_array_equal(found.real, [0, np.inf, -1, -1, np.nan])
    assert not found.imag.any() and not np.signbit([found.real[0], *found.imag]).any()


@each_dtype
def test_powers(dtype):
    rng = np.random.default_rng(0)
    z, w = (joined(*rng.normal(size=(2, 1000)), dtype) for _ in range(2))
    w[:500] = rng.integers(-70, 70, 500) // 4
    z[:8], w[:8] = [1j, 1j, 1 + 1j, 0, 0, np.nan, -4, 2], [4, -3, 8, 0, 1.5, 0, 0.5, 100]
    found = (ty.asarray(z) ** ty.asarray(w)).numpy()
    assert found[:6].tolist() == [1, 1j, 16, 1, 0, 1]
    np.testing.assert_allclose(found, z.astype(np.complex128) ** w, rtol=200 * np.finfo(dtype).eps)
    general = ty.asarray(z) ** ty.asarray(np.full(1000, 2, dtype))
    np.testing.assert_array_equal(general.numpy(), (ty.asarray(z) ** 2).numpy())
