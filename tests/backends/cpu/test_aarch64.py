"""Whole programs, cross-compiled and run under emulation, against NumPy."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from benchmarks import applications, workloads
from tarry.backends.cpu import jit
from tarry.backends.cpu.backend import CpuBackend
from tarry.backends.cpu.target import Target
from tarry.core.pool import Pool
from tarry.runtime import backends, evaluate
from tarry.runtime.disk_cache import DiskCache, default_folder
from tests.support import emulation

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not emulation.is_installed(),
        reason="needs the packages qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    ),
]

# The first version of the architecture, and a server core with half-precision arithmetic.
TARGETS = {
    "cortex-a53": Target("aarch64-unknown-linux-gnu", "cortex-a53", "+neon", 128),
    "neoverse-n1": Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+fullfp16,+lse", 128),
}


@pytest.fixture(scope="module")
def guest_program(tmp_path_factory):
    return emulation.build_guest(tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(autouse=True, params=TARGETS)
def emulated(request, guest_program, monkeypatch):
    target, blocks, take = TARGETS[request.param], {}, Pool.take

    def take_and_note(self, size):
        block = take(self, size)
        blocks[block.address] = block
        return block

    guest = emulation.Guest(guest_program, target.cpu)
    request.addfinalizer(guest.close)
    backend = CpuBackend(DiskCache(default_folder()), target)
    backend._pool = emulation.GuestPool(guest, target, blocks)
    monkeypatch.setattr(Pool, "take", take_and_note)
    monkeypatch.setattr(jit, "Library", partial(emulation.GuestLibrary, guest))
    monkeypatch.setitem(backends._made, "cpu", backend)
    monkeypatch.setattr(evaluate, "cache", evaluate.ProgramCache(evaluate.CACHE_NODES))
    with ty.options(device="cpu", threads=backend._pool.threads):
        yield
    assert backend._pool.programs_run > 0


def uniform(*shapes, dtype=np.float32, low=0.05, high=1.0):
    rng = np.random.default_rng(0)
    return [rng.uniform(low, high, shape).astype(dtype) for shape in shapes]


def computed(program, *inputs):
    return np.asarray(program(ty, *map(ty.asarray, inputs)))


def assert_close(program, *inputs):
    found, dtype = computed(program, *inputs), inputs[0].dtype
    expected = program(np, *(x.astype(np.float64) for x in inputs))
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    assert np.abs(found - expected).max() <= 16 * np.finfo(dtype).eps * np.abs(expected).max()


def assert_same(program, *inputs):
    with np.errstate(all="ignore"):
        found, expected = computed(program, *inputs), program(np, *inputs)
    assert found.dtype == expected.dtype
    if found.dtype == ml_dtypes.bfloat16:  # NumPy's comparison knows NaN only in its own types.
        found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "sin", "tanh", "atan", "sqrt"])
def test_element_wise_maths(name, dtype):
    [x] = uniform((1003,), dtype=dtype, low=-30, high=30)
    x[:6] = 0, np.inf, -np.inf, np.nan, 1e-30, 1e30
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    found = computed(lambda xp, x: getattr(xp, name)(x), x)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (workloads.softmax, [(301, 517)]),
        (workloads.layer_norm, [(37, 259), (259,), (259,)]),
        (workloads.column_zscore, [(1201, 53)]),
        (workloads.nbody, [(67, 3), (67,)]),
        (workloads.attention, [(3, 70, 24)] * 3),
        (applications.squared_error, [(300_007,)] * 2),
        (applications.row_cdf, [(9, 131)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_reductions_and_scans(program, shapes):
    assert_close(program, *uniform(*shapes))


def test_a_transposed_add():
    assert_same(workloads.add_transposed, *uniform((259, 131), (131, 259)))


def test_every_float16_widens_exactly():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same(lambda xp, x: xp.astype(x, xp.float32), every)


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_narrowing_to_float16_rounds_once(wide):
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(wide)
    ties = (finite[:-1] + finite[1:]) / 2
    edges = np.array([65519, 65520, -1e9, np.inf, np.nan], wide)
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), edges])
    assert_same(lambda xp, x: xp.astype(x, xp.float16), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_arithmetic(dtype):
    assert_same(lambda xp, x, y: x * y, *uniform((1003,), (1003,), dtype=dtype, low=-9, high=9))


def test_integer_arithmetic():
    inputs = uniform((1003,), (1003,), dtype=np.int32, low=-2e9, high=2e9)
    assert_same(applications.bucket_ids, *inputs)


def test_a_gather():
    [table], [ids] = uniform((50, 19)), uniform((77,), dtype=np.int64, low=0, high=50)
    assert_same(lambda xp, table, ids: xp.take(table, ids, axis=0), table, ids)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 131])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matrix_products(is_transposed, rows, dtype):
    # Small whole numbers make every order of summation exact.
    shapes = (rows, 300), ((75, 300) if is_transposed else (300, 75))
    inputs = [x.round() for x in uniform(*shapes, dtype=dtype, low=-4, high=4)]
    assert_same(lambda xp, a, b: a @ (b.T if is_transposed else b), *inputs)


@pytest.mark.parametrize("dtype", [ty.int8, ty.int4, ty.float8_e4m3fn, ty.float8_e5m2])
@pytest.mark.parametrize("rows", [1, 9])
def test_products_on_codes(rows, dtype):
    shapes = (rows, 192), (75, 192), (75, 6)
    x, codes, scale = (each.round() for each in uniform(*shapes, low=-8, high=7))
    weights = ty.dequantize(codes.astype(dtype.numpy), scale, ty.float32, axis=1)
    assert (x @ weights.T).tolist() == (x @ (codes * scale.repeat(32, 1)).T).tolist()


@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_sorting(name):
    x = uniform((5, 333), low=-50, high=50)[0].round()
    x[0, :3] = np.nan, np.inf, -np.inf
    assert_same(lambda xp, x: getattr(xp, name)(x, axis=-1, stable=True), x)
