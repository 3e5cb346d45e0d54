"""Complex and int4 programs, which the CPU runs as real and int8 ones."""

import ml_dtypes
import numpy as np
import pytest

import tarry as ty


def complex_numbers(*shape, dtype=np.complex64, seed=0):
    parts = np.random.default_rng(seed).normal(size=(*shape, 2))
    return parts.view(np.complex128)[..., 0].astype(dtype)


def nibbles(*shape, seed=0):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.int8)


def packed(values):
    return ty.asarray(values.astype(ml_dtypes.int4))


def wrapped(values):
    return (np.asarray(values, np.int64) + 8) % 16 - 8


def written(xp, x):
    x = xp.asarray(x, copy=True)
    x[1, ::2] = x[0, ::2]
    x[[4, 2], 1] = 3
    x.T[3] += x[:, 0]
    return x


@pytest.fixture(params=["cpu", "reference"])
def _device(request):
    with ty.options(device=request.param):
        yield


on_each_device = pytest.mark.usefixtures("_device")

MOVES = {
    "views": lambda xp, x: xp.reshape(x.T[::-1, 1:], (-1,)) + 1,
    "broadcast": lambda xp, x: x[:, :1] * x[0],
    "gather": lambda xp, x: x[[3, 0, 3]][:, [1, 6]] - x[0, 0],
    "concat": lambda xp, x: xp.concat([x, -x, x[:2]]),
    "concat of memory": lambda xp, x: xp.concat([x, x[:, :2]], axis=1),
    "writes": written,
    "where": lambda xp, x: xp.where(x == x[0], x, 2),
    "matmul": lambda xp, x: x @ x.T,
    "empty": lambda xp, x: x[:0] * 2,
    "sum": lambda xp, x: xp.sum(x, axis=0),
    "product": lambda xp, x: xp.prod(x, axis=1),
    "running sum": lambda xp, x: xp.cumulative_sum(x, axis=1),
    "running product": lambda xp, x: xp.cumulative_prod(x, axis=1),
}
COMPLEX_PROGRAMS = MOVES | {
    "numbers": lambda xp, x: (2j - x) * (1 + 0.5j) / 3 + True,
    "parts": lambda xp, x: xp.real(x) * xp.imag(xp.conj(x)),
    "mean": lambda xp, x: xp.mean(x),
    "round": lambda xp, x: xp.round(x * 3),
    "truth": lambda xp, x: xp.astype(xp.round(x), xp.bool) ^ (x != x[1]),
    "widening": lambda xp, x: x + xp.astype(xp.real(x), xp.float64),
}


@on_each_device
@pytest.mark.parametrize("program", COMPLEX_PROGRAMS.values(), ids=COMPLEX_PROGRAMS)
def test_complex_program(program):
    z = complex_numbers(5, 7)
    found, expected = program(ty, ty.asarray(z)).numpy(), program(np, z)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@on_each_device
def test_tests_of_complex_numbers():
    z = np.array([1j, complex(np.inf, np.nan), complex(0, np.nan), complex(1, -np.inf)])
    for name in ("isnan", "isinf", "isfinite"):
        assert getattr(ty, name)(ty.asarray(z)).tolist() == getattr(np, name)(z).tolist()


def test_complex_arithmetic_is_one_kernel_for_any_number():
    z = complex_numbers(100_003)
    x = ty.asarray(z)
    (x * x + 1j).eval()
    before = ty.metrics()
    found = (x * x + (2 - 3j)).numpy()
    used = ty.metrics() - before
    assert (used.kernels_run, used.kernels_compiled, used.bytes_allocated) == (1, 0, z.nbytes)
    np.testing.assert_allclose(found, z * z + (2 - 3j), rtol=1e-5, atol=1e-6)


def test_a_write_to_complex_memory_is_in_place():
    x = ty.asarray(complex_numbers(1000, 64))
    before = ty.metrics()
    x[3] = 1j
    x[[5, 9]] = 2
    x.eval()
    assert (ty.metrics() - before).bytes_allocated < 10_000
    assert x.numpy()[[3, 5, 9], 7].tolist() == [1j, 2, 2]


def test_complex_with_a_symbolic_length():
    function = ty.compile(lambda z: ty.cumulative_prod(z * 1j) + ty.sum(z))
    for length in (5, 6, 0, 1, 3, 20):
        z = complex_numbers(length)
        np.testing.assert_allclose(function(z).numpy(), np.cumprod(z * 1j) + z.sum(), rtol=1e-4)


@on_each_device
@pytest.mark.parametrize("program", MOVES.values(), ids=MOVES)
def test_int4_program(program):
    values = nibbles(5, 7)
    found, expected = program(ty, packed(values)), program(np, values)
    is_narrow = expected.dtype == np.int8
    assert found.dtype is (ty.int4 if is_narrow else ty.int64)
    assert found.tolist() == (wrapped(expected) if is_narrow else expected).tolist()


INT4_ORACLES = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "floor_divide": lambda x, y: x // y if y else 0,
    "remainder": lambda x, y: x % y if y else 0,
    "pow": lambda x, y: pow(x, y, 16) if y >= 0 or abs(x) == 1 else 0,
    "bitwise_left_shift": lambda x, y: x << y if y >= 0 else 0,
    "bitwise_right_shift": lambda x, y: x >> (y if y >= 0 else 4),
    "bitwise_xor": lambda x, y: x ^ y,
    "maximum": max,
    "less": lambda x, y: x < y,
}


@on_each_device
@pytest.mark.parametrize("name", INT4_ORACLES)
def test_every_pair_of_int4_wraps_inside_a_kernel(name):
    x, y = np.mgrid[-8:8, -8:8].reshape(2, -1)
    found = getattr(ty, name)(packed(x), packed(y)).astype(ty.int32)
    expected = wrapped(list(map(INT4_ORACLES[name], x.tolist(), y.tolist())))
    assert found.tolist() == expected.tolist()


@on_each_device
def test_int4_reductions():
    values = nibbles(9, 33)
    x = packed(values)
    for name in ("max", "min", "argmax", "argmin", "any"):
        assert getattr(ty, name)(x, axis=1).tolist() == getattr(np, name)(values, axis=1).tolist()
    assert ty.sum(x, axis=0, dtype=ty.int4).tolist() == wrapped(values.sum(0)).tolist()


@pytest.mark.parametrize("count", [1, 2, 7, 100_001])
def test_int4_takes_half_a_byte(count):
    values = nibbles(count)
    before = ty.metrics()
    x = packed(values)
    assert (ty.metrics() - before).bytes_allocated == (count + 1) // 2
    assert (-x).tolist() == wrapped(-values).tolist()


def test_unpacking_fuses_into_its_reader():
    values = nibbles(64, 256)
    x = packed(values)
    before = ty.metrics()
    found = ty.sum(x.astype(ty.float32) * 0.5, axis=1).numpy()
    used = ty.metrics() - before
    assert used.kernels_run == 1 and used.bytes_allocated < 1000
    np.testing.assert_array_equal(found, values.sum(1) / 2)


def test_int4_with_a_symbolic_length():
    function = ty.compile(lambda x: x[:, ::-1] + 1)
    for rows in (3, 4, 0, 1, 2, 5, 1001):
        values = nibbles(rows, 3)
        expected = wrapped(values[:, ::-1] + 1).tolist()
        assert function(packed(values)).tolist() == expected
        assert function(values.astype(ml_dtypes.int4)).tolist() == expected
