import numpy as np
import pytest

import tarry as ty

devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def counted(function, x, **options):
    before = ty.metrics()
    results = [each.numpy() for each in function(x, **options)]
    return results, (ty.metrics() - before).kernels_run


@devices
@pytest.mark.parametrize("axis", [0, 1, None, ()])
def test_var_mean_is_one_kernel_and_keeps_its_digits_far_from_zero(axis, device):
    array = np.random.default_rng(0).normal(1e5, 1, (37, 301)).astype(np.float32)
    (variance, mean), kernels = counted(ty.var_mean, ty.asarray(array, device=device).T, axis=axis)
    wide = array.T.astype(np.float64)
    np.testing.assert_allclose(variance, wide.var(axis), rtol=1e-5)
    np.testing.assert_allclose(mean, wide.mean(axis), rtol=1e-6)
    assert device != "cpu" or kernels == 1


def test_var_mean_at_the_edges():
    x = ty.asarray([[np.inf, 1], [1, -np.inf], [1, 3], [3e38, 3e38]])
    variance, mean = ty.var_mean(x, axis=1, correction=1, keepdims=True)
    np.testing.assert_array_equal(variance, [[np.nan], [np.nan], [2], [0]])
    np.testing.assert_array_equal(mean[:3], [[np.inf], [-np.inf], [2]])
    assert all(np.isnan(each.item()) for each in ty.var_mean(ty.zeros(0)))


@devices
@pytest.mark.parametrize(("name", "axis"), [("max", 0), ("min", 1), ("max", None)])
def test_an_extreme_and_its_index_are_one_kernel(name, axis, device):
    array = np.random.default_rng(0).integers(0, 9, (19, 70)).astype(np.float32)
    array[3, 40] = array[5, 40] = np.nan
    x = ty.asarray(array, device=device).T
    (values, indices), kernels = counted(getattr(ty, f"{name}_with_index"), x, axis=axis)
    np.testing.assert_array_equal(values, getattr(np, name)(array.T, axis))
    np.testing.assert_array_equal(indices, getattr(np, f"arg{name}")(array.T, axis))
    assert device != "cpu" or kernels == 1


def test_logsumexp():
    array = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-1, 2]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ty.logsumexp(array, axis=1), np.logaddexp.reduce(array, 1))
    assert ty.logsumexp(ty.zeros(0)).item() == -np.inf


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "any", "all"])
def test_complex_reductions(name):
    array = np.array([[1 + 2j, 0, -1j], [3, 2 - 1j, 0.5j]], np.complex64)
    found, expected = getattr(ty, name)(array, axis=1).numpy(), getattr(np, name)(array, axis=1)
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)
