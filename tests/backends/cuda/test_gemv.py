"""A few rows times a matrix of weights, which are decoded in registers."""

from collections import defaultdict

import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tarry.backends.cuda import gemv
from tests.support.gpu.watching import assert_close, whole_numbers

slow = pytest.mark.slow


def quantised(watcher, dtype, rows, columns, depth, block=None, kind=ty.float32):
    """Multiply by codes from their whole range. Scales are powers of two, so nothing rounds."""
    generator, block = np.random.default_rng(0), block or depth
    low, high = (dtype.lowest, dtype.highest + 1) if dtype.is_integer else (-16, 17)
    codes = generator.integers(low, high, (columns, depth)).astype(np.float32).astype(dtype.numpy)
    scales = 2.0 ** generator.integers(-2, 2, (columns, -(-depth // block)))
    (x,) = whole_numbers((rows, depth), dtype=kind)

    def product(x, codes, scales):
        return x @ ty.dequantize(codes, scales, kind, 1, block_size=block).T

    found = watcher.run(product, x, codes, scales.astype(ty.bfloat16.numpy))
    weights = codes.astype(np.float64) * scales.repeat(block, 1)[:, :depth]
    assert_close(found, (x.astype(np.float64) @ weights.T).astype(np.float32).astype(kind.numpy))
    assert watcher.kinds == ["Gemv"]
    assert watcher.plans[0].memory.arena == 0
    return watcher.source_of("Gemv")


@pytest.mark.parametrize(
    ("dtype", "rows", "block"),
    [
        (ty.int4, 1, 32),
        (ty.int8, 3, None),
        pytest.param(ty.int4, 11, 64, marks=slow),
        pytest.param(ty.int4, 1, 8, marks=slow),
        pytest.param(ty.int8, 1, 32, marks=slow),
        pytest.param(ty.float8_e4m3fn, 2, None, marks=slow),
        pytest.param(ty.float8_e5m2, 1, 32, marks=slow),
    ],
)
def test_codes_are_loaded_in_vectors_and_no_float_matrix_is_built(watcher, dtype, rows, block):
    assert "uint32x4*)((uint32*)(array" in quantised(watcher, dtype, rows, 21, 1344, block)


@slow
@pytest.mark.parametrize(("depth", "block"), [(200, 32), (201, 32), (96, 24), (65, 5), (16, 16)])
def test_blocks_and_rows_that_vectors_do_not_fit(watcher, depth, block):
    quantised(watcher, ty.int4, 2, 19, depth, block)


@slow
def test_codes_that_stand_for_halves(watcher):
    quantised(watcher, ty.int4, 1, 19, 128, 32, ty.bfloat16)


@slow
@pytest.mark.parametrize("rows", [1, 3])
def test_teams_that_take_several_columns(watcher, monkeypatch, rows):
    monkeypatch.setattr(gemv, "ENOUGH_TEAMS", 2)
    quantised(watcher, ty.int4, rows, 37, 2176, 32)
    assert watcher.steps[0].design.team_columns == 4


@slow
@pytest.mark.parametrize("dtype", [ty.int8, ty.float8_e4m3fn, ty.float8_e5m2])
def test_every_code_has_its_value_in_every_byte(watcher, dtype):
    patterns = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    codes = np.zeros((256, 16, 16), dtype.numpy)
    codes[:, range(16), range(16)] = patterns[:, None]
    ones = np.ones(16, np.float32)
    found = watcher.run(lambda w, x: w.astype(ty.float32) @ x, codes.reshape(-1, 16), ones)
    assert_close(found, patterns.repeat(16))
    assert watcher.kinds == ["Gemv"]


@pytest.mark.parametrize(
    "dtype",
    [ty.bfloat16, *(pytest.param(x, marks=slow) for x in (ty.float16, ty.float32, ty.float64))],
)
def test_floats_with_an_epilogue_that_overwrites_its_operand(watcher, dtype):
    def layer(x, weight, residual):
        return ty.relu((residual * 2).eval() + x @ weight.T)

    watcher.check(layer, *whole_numbers((2, 1096), (23, 1096), (2, 23), dtype=dtype))
    assert watcher.kinds[-1] == "Gemv"


@slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, v: (x @ w.T) * (x @ v.T), [(64,), (20, 64), (20, 64)]),
        (lambda x, w, v: w[:, 1:65] @ x, [(64,), (20, 68), (1,)]),
        (lambda x, w, v: x @ w.mT, [(3, 2, 64), (3, 20, 64), (1,)]),
        (lambda x, w, v: (w + v) @ x, [(64,), (20, 64), (20, 64)]),
        (lambda x, w, v: (w * v) @ x[::2], [(128,), (20, 64), (64,)]),
        (lambda x, w, v: w[ty.abs(v).astype(ty.int32)] @ x, [(64,), (4, 64), (20,)]),
    ],
)
def test_siblings_batches_offsets_and_computed_weights(watcher, function, shapes):
    watcher.check(function, *whole_numbers(*shapes))
    assert "Gemv" in watcher.kinds


def test_nan_and_infinity_stay_in_their_own_sums(watcher):
    x, weight = whole_numbers((3, 72), (23, 72))
    x[1, -1], weight[4, -1], weight[-1, 0] = np.inf, np.inf, np.nan
    found = watcher.check(lambda x, w: x @ w.T, x, weight)
    assert np.isfinite(found[0, :4]).all()


@slow
def test_sizes_that_vary_and_wide_indices(watcher):
    columns, depth = ty.Dim("columns"), ty.Dim("depth")
    shapes = [(columns, depth), (depth,)]
    watcher.index_limit = 1000
    product = ty.compile(ty.matmul, args=[ty.InputInfo(shape, ty.float32) for shape in shapes])
    for shape in [(9, 64), (9, 63), (1, 1), (0, 8), (5, 0), (3, 1100)]:
        weight, x = whole_numbers(shape, shape[1:])
        assert_close(product(ty.asarray(weight), ty.asarray(x)).numpy(), weight @ x)
    assert watcher.kinds == ["Gemv"]
    for size, is_wide in [(8, False), (1100, True)]:
        (call,) = watcher.steps[0].calls(defaultdict(lambda size=size: size))
        assert ("for (uint64" in call.plan.source()) == is_wide


@slow
def test_a_layer_with_quantised_activations(watcher):
    def layer(x, weight):
        linear = nn.Linear(128, 24, bias=False)
        linear.weight = weight
        return nn.quantize(linear, "int8", activations=True)(x)

    watcher.check(layer, *whole_numbers((1, 128), (24, 128)), tolerance=1e-6)
    assert watcher.kinds[-1] == "Gemv"
