"""Products and lookups that run on packed weights."""

import numpy as np
import pytest

import tarry as ty
from tests.support.counting import arrays, checked

CODES = [ty.int8, ty.int4, ty.float8_e4m3fn, ty.float8_e5m2]


class Matrix:
    """Codes over their whole range, their scales, and what NumPy makes of them."""

    def __init__(self, rows, depth, dtype, block, seed=0, scales=ty.bfloat16):
        rng = np.random.default_rng(seed)
        low, high = (dtype.lowest, dtype.highest + 1) if dtype.is_integer else (-400, 400)
        codes = rng.integers(low, high, (rows, depth)).astype(np.float32).astype(dtype.numpy)
        self.block = block or depth
        scale = rng.normal(size=(rows, -(-depth // self.block))).astype(scales.numpy)
        self.codes, self.scale = ty.asarray(codes), ty.asarray(scale)
        spread = scale.astype(np.float64).repeat(self.block, 1)[:, :depth]
        self.expected = codes.astype(np.float64) * spread

    @property
    def floats(self):
        return ty.dequantize(self.codes, self.scale, ty.float32, 1, block_size=self.block)


def measured(result, expected):
    before = ty.metrics()
    found = result.numpy()
    used = ty.metrics() - before
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    return used


def product(rows, weights):
    x = np.random.default_rng(1).normal(size=(rows, weights.codes.shape[1])).astype(np.float32)
    return measured(ty.asarray(x) @ weights.floats.T, x @ weights.expected.T)


@pytest.mark.parametrize("dtype", CODES[:3])
@pytest.mark.parametrize("block", [None, 32])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_product_never_builds_the_float_matrix(rows, block, dtype):
    with ty.options(threads=1):
        small, large = (product(rows, Matrix(count, 1024, dtype, block)) for count in (1024, 2048))
    # With many rows, the activations are laid out in panels by kernels of their own.
    assert large.kernels_run == 1 if rows <= 4 else large.kernels_run <= 4
    # The result and the scratch memory grow, but by less than half a byte for each added weight.
    assert large.bytes_allocated - small.bytes_allocated < 1024 * 1024 // 2


@pytest.mark.parametrize(
    ("rows", "dtype", "block"),
    [(1, ty.int4, 32), (1, ty.int8, None), (1, ty.float8, 64), (9, ty.int4, 32)],
)
def test_products_on_each_target(each_target, rows, dtype, block):
    product(rows, Matrix(67, 192, dtype, block))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("depth", "block"), [(200, 32), (201, 32), (120, 24), (65, 5), (512, 256)])
def test_blocks_and_rows_that_vectors_do_not_fit(rows, depth, block):
    assert product(rows, Matrix(67, depth, ty.int4, block)).kernels_run == 1


@pytest.mark.parametrize("rows", [1, 9])
def test_weights_with_their_inputs_first(rows):
    weights, (x,) = Matrix(40, 128, ty.int4, 32), arrays((rows, 40))
    assert measured(ty.asarray(x) @ weights.floats, x @ weights.expected).kernels_run == 1


@pytest.mark.parametrize(
    ("dtype", "depth", "blocks"),
    [
        (ty.int4, 192, (32, 32)),
        (ty.int4, 160, (32, 32)),
        (ty.int4, 192, (None, 32)),
        (ty.int4, 192, (None, 64)),
        (ty.int8, 192, (32, None)),
        (ty.int8, 203, (None, None)),
        (ty.int4, 202, (None, None)),
    ],
)
def test_quantised_activations_on_each_target(each_target, dtype, depth, blocks):
    x, weights = Matrix(1, depth, ty.int8, blocks[0], seed=1), Matrix(67, depth, dtype, blocks[1])
    assert measured(x.floats @ weights.floats.T, x.expected @ weights.expected.T).kernels_run == 1


@pytest.mark.parametrize("rows", [1, 3])
def test_two_products_of_the_same_quantised_activations(rows):
    x = Matrix(rows, 224, ty.int8, 32, seed=1)
    gate, up = (Matrix(40, 224, ty.int4, 32, seed) for seed in (2, 3))
    found = x.floats @ gate.floats.T - x.floats @ up.floats.T
    measured(found, x.expected @ (gate.expected - up.expected).T)


@pytest.mark.parametrize("dtype", [ty.int8, ty.int4])
@pytest.mark.parametrize("block", [32, 256])
def test_products_of_extreme_codes_do_not_saturate(dtype, block):
    def floats(codes):
        scales = ty.ones((len(codes), 256 // block)).eval()
        return ty.dequantize(codes, scales, ty.float32, 1, block_size=block)

    x = ty.asarray(np.array([[-128], [127]], np.int8).repeat(256, 1))
    ends = np.array([dtype.lowest, dtype.highest] * 32)
    weights = ty.asarray(ends[:, None].repeat(256, 1).astype(dtype.numpy))
    assert (floats(x) @ floats(weights).T).tolist() == (np.outer([-128, 127], ends) * 256).tolist()


def test_a_product_keeps_nan_and_infinities():
    weights = Matrix(8, 64, ty.int4, 32)
    weights.scale[2, 1] = ty.nan
    x = np.ones((3, 64), np.float32)
    x[0, 5], x[1, 40] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (x[:, None] * weights.floats.numpy()).sum(-1)
    np.testing.assert_allclose((x @ weights.floats.T).numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", CODES)
def test_a_lookup_decodes_only_its_rows(dtype):
    table, ids = Matrix(5000, 64, dtype, 32), ty.asarray([4999, 0, 17])
    assert measured(table.floats[ids], table.expected[[4999, 0, 17]]).bytes_allocated < 2000


def test_a_table_that_is_also_the_output_layer():
    table, ids = Matrix(5000, 64, ty.int4, 32), ty.asarray([17])
    used = measured(table.floats[ids] @ table.floats.T, table.expected[[17]] @ table.expected.T)
    assert used.bytes_allocated < 30_000


@pytest.mark.parametrize("part", [np.s_[1:], np.s_[::2], np.s_[1::2], np.s_[::-1], np.s_[3::6]])
def test_int4_is_read_from_any_offset_at_any_stride(each_target, part):
    codes = Matrix(1, 1001, ty.int4, None).codes[0]
    assert codes[part].astype(ty.float32).tolist() == codes.tolist()[part]


@pytest.mark.parametrize("count", [2, 5, 1027, 4096])
def test_rows_read_far_apart_are_each_added_once(count):
    def step(xp, total, x, weights):
        total += weights @ x
        return total

    checked(step, *arrays((count,), (300,), (count, 300)))


def test_any_number_of_threads_gives_the_same_bits():
    x, weights = Matrix(1, 576, ty.int8, 32), Matrix(1001, 576, ty.int4, 32)
    results = set()
    for threads in (1, 2, 5):
        with ty.options(threads=threads):
            both = ((left @ weights.floats.T).numpy() for left in (x.floats, x.floats.eval()))
            results.add(b"".join(each.tobytes() for each in both))
    assert len(results) == 1


def test_a_convolution_of_int4_wraps_before_it_is_widened():
    x, weight = (ty.asarray([[values]], dtype=ty.int4) for values in ([7, 6, 1], [3, 2]))
    # 33 and 20, in four bits.
    assert ty.conv(x, weight).astype(ty.int8).tolist() == [[[1, 4]]]
