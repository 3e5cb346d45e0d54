"""Importing, casting and describing dtypes, and the 8-bit floats as a user meets them."""

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes

each_device = pytest.mark.parametrize("device", ["cpu", "reference"])
each_float8 = pytest.mark.parametrize("dtype", [ty.float8_e4m3fn, ty.float8_e5m2], ids=repr)


def every(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


def assert_equal(found, expected):
    assert found.dtype.numpy == expected.dtype
    np.testing.assert_array_equal(found.numpy().astype(np.float64), expected.astype(np.float64))


def test_python_data_takes_the_highest_kind():
    assert ty.asarray([[1, 2.5], [True, 1j]]).dtype is ty.asarray(1j).dtype is ty.complex64
    assert ty.asarray([1, 2], dtype=ty.complex128).tolist() == [1 + 0j, 2 + 0j]
    assert ty.asarray([ty.asarray(1.0), 2j]).tolist() == [1, 2j]
    assert ty.asarray([0j, 1j], dtype=ty.bool).tolist() == [False, True]
    with ty.options(default_float=ty.float64):
        assert ty.asarray(1j).dtype is ty.complex128


def test_an_imaginary_part_is_never_dropped():
    for data in ([1j], np.array([1j]), ty.asarray([1j])):
        with pytest.raises(ty.DTypeError, match="imaginary"):
            ty.asarray(data, dtype=ty.float32)
    with pytest.raises(ty.DTypeError, match="imaginary"):
        ty.asarray([1j]).astype(ty.int32)
    x = ty.zeros(2)
    for value in (1j, ty.asarray(1j), np.array([1j, 2j])):
        with pytest.raises(ty.DTypeError):
            x[:] = value
        with pytest.raises(ty.DTypeError):
            x += value


@pytest.mark.parametrize("name", ["less", "maximum", "floor_divide", "atan2", "hypot", "clip"])
def test_complex_numbers_have_no_order(name):
    for x, y in ((ty.asarray([1j]), 1), (ty.ones(1), 1j)):
        with pytest.raises(ty.DTypeError):
            getattr(ty, name)(x, y)


def test_questions_about_dtypes():
    assert ty.float8 is ty.float8_e4m3fn
    assert ty.finfo(ty.complex64) == ty.finfo(ty.float32)
    assert (ty.finfo(ty.float8).max, ty.finfo(ty.float8_e5m2).eps) == (448, 0.25)
    assert ty.iinfo(ty.int4)[:3] == (4, 7, -8)
    assert ty.isdtype(ty.complex64, "numeric") and not ty.isdtype(ty.complex64, "real floating")
    assert ty.can_cast(ty.float32, ty.complex64) and not ty.can_cast(ty.float64, ty.complex64)


@each_device
def test_int4_casts(device):
    def narrowed(data):
        return ty.asarray(data, device=device).astype(ty.int4).tolist()

    assert narrowed([-300.0, -8.9, -0.9, 7.9, 9.0, np.nan]) == [-8, -8, 0, 7, 7, 0]
    assert narrowed([8, -9, 259]) == [-8, 7, 3]
    assert narrowed([True, False]) == [1, 0]


def test_int4_refuses_a_python_int_that_it_cannot_hold():
    assert ty.asarray([-8, 7], dtype=ty.int4).tolist() == [-8, 7]
    with pytest.raises(OverflowError):
        ty.asarray([8], dtype=ty.int4)
    with pytest.raises(OverflowError):
        ty.ones(2, dtype=ty.int4) + 8


@each_device
@each_float8
def test_float8_is_rounded_once_from_float64(dtype, device):
    values = np.unique(every(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    ties = values[:-1] / 2 + values[1:] / 2
    for nudged, expected in ((-np.inf, values[:-1]), (np.inf, values[1:])):
        found = ty.asarray(np.nextafter(ties, nudged), dtype=dtype, device=device)
        assert_equal(found, expected.astype(dtype.numpy))
    assert_equal(ty.asarray(ties, dtype=dtype, device=device), ties.astype(dtype.numpy))


@each_device
@each_float8
def test_float8_rounds_after_each_operation(dtype, device):
    x, y = every(dtype)[:, None], every(dtype)
    a, b = ty.asarray(x, device=device), ty.asarray(y, device=device)
    with np.errstate(all="ignore"):
        assert_equal(a * b - a, x * y - x)
        assert_equal(a < b, x < y)
        for name in ("isnan", "isinf", "isfinite", "signbit"):
            assert_equal(getattr(ty, name)(b), getattr(np, name)(y))


@each_device
@each_float8
def test_float8_reductions_and_writes(dtype, device):
    values = np.random.default_rng(0).normal(size=(5, 300)).astype(dtype.numpy)
    x, wide = ty.asarray(values, device=device), values.astype(np.float32)
    assert_equal(ty.sum(x, axis=1), wide.sum(1).astype(dtype.numpy))
    assert_equal(ty.max(-abs(x) - 1, axis=0), (-abs(values) - dtype.numpy.type(1)).max(0))
    assert_equal(ty.argmin(x, axis=1), wide.argmin(1))
    x[1, ::2], values[1, ::2] = 2.5, 2.5
    assert_equal(x[[4, 1]].T, values[[4, 1]].T)


def test_a_number_beyond_float8_still_compares_and_clips():
    x = ty.asarray([-448.0, 448.0], dtype=ty.float8)
    assert (x < 1000.0).tolist() == (x > -ty.inf).tolist() == [True, True]
    assert (x < ty.nan).tolist() == [False, False]
    assert ty.clip(x, -ty.inf, 1000.0).tolist() == [-448, 448]


@pytest.mark.parametrize(
    ("dtype", "storage", "expected"),
    [
        (ty.float32, ty.float8, [1, 3.25, -7]),
        (ty.bfloat16, ty.float8_e5m2, [1, 3.5, -7]),
        (ty.int64, ty.int4, [1, 3, -7]),
        (ty.complex128, ty.complex64, [1, float(np.float32(3.3)), -7]),
    ],
    ids=repr,
)
def test_stored_as(dtype, storage, expected):
    x = ty.asarray([1, 3.3, -7]).astype(dtype).stored_as(storage)
    assert (x.dtype, x.storage_dtype, x.tolist()) == (dtype, storage, expected)
    assert (x * 4).tolist() == [4 * each for each in expected]
    x[0] = 2
    assert (x.storage_dtype, x.tolist()[0]) == (storage, 2)


def test_stored_as_keeps_the_kind():
    with pytest.raises(ty.DTypeError, match="narrower"):
        ty.ones(2).stored_as(ty.int4)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=repr)
def test_iota_counts_in_integers_and_casts_once(dtype):
    with np.errstate(over="ignore"):
        expected = np.arange(3000).astype(dtype.numpy)
    found = ty.iota((3000,), dtype=dtype).numpy()
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype(complex), expected.astype(complex))


def test_arrays_of_any_dtype_import_as_any_other():
    for source in dtypes.ORDERED:
        for dtype in dtypes.ALL:
            x = ty.asarray(np.array([0, 1]).astype(source.numpy), dtype=dtype)
            assert (x.dtype, x.tolist()) == (dtype, [0, 1])
    assert ty.asarray(ml_dtypes.int4(-3)).dtype is ty.int4
