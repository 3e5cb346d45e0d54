import ml_dtypes
import numpy as np
import pytest

import tarry as ty

CODES = [ty.int8, ty.int4, ty.float8_e4m3fn, ty.float8_e5m2]
# The scale's shape, the axis, the block size, and the same scales with one for each element.
SHAPE = (4, 6, 10)
LAYOUTS = {
    "tensor": ((), None, None, lambda s: s),
    "one element": ((1,), None, None, lambda s: s),
    "channels": ((6,), 1, None, lambda s: s[:, None]),
    "last channels": ((10,), -1, None, lambda s: s),
    "rows": ((4, 6, 1), 2, None, lambda s: s),
    "blocks": ((4, 6, 2), -1, None, lambda s: s.repeat(5, 2)),
    "inner blocks": ((4, 3, 10), 1, None, lambda s: s.repeat(2, 1)),
    "a short last block": ((4, 6, 2), 2, 8, lambda s: s.repeat(8, 2)[..., :10]),
    "one short block": ((1, 6, 10), 0, 2**62, lambda s: s),
}


def rounded(ratio, dtype):
    if dtype.is_integer:
        ratio, info = np.rint(np.nan_to_num(ratio)), ml_dtypes.iinfo(dtype.numpy)
    else:
        info = ml_dtypes.finfo(dtype.numpy)
    return np.clip(ratio, float(info.min), float(info.max)).astype(dtype.numpy)


def assert_same(found, expected):
    assert found.dtype.numpy == expected.dtype
    np.testing.assert_array_equal(found.numpy().astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_directions_agree_with_numpy(layout, dtype):
    shape, axis, block, spread = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, SHAPE).astype(np.float32)
    scale = rng.uniform(0.01, 1, shape).astype(np.float16)
    each = spread(scale).astype(np.float32)
    codes = ty.quantize(x, scale, dtype, axis, block_size=block)
    assert_same(codes, rounded(x / each, dtype))
    for floats in (ty.float32, ty.bfloat16):
        expected = (codes.numpy().astype(np.float32) * each).astype(floats.numpy)
        assert_same(ty.dequantize(codes, scale, floats, axis, block_size=block), expected)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", CODES)
def test_ties_go_to_even_and_the_ends_saturate(dtype, device):
    edges = [0.5, 1.5, 2.5, 7.5, 8.5, 17, 19, 127.5, 128.5, 464, 465, 61440, 1e30, np.inf, np.nan]
    x = np.array([*edges, *(-each for each in edges)], np.float32)
    assert_same(ty.quantize(ty.asarray(x * 2, device=device), 2, dtype), rounded(x, dtype))


def test_float64_keeps_its_precision():
    codes = ty.quantize(np.array([0.5 + 1e-12]), 1.0, ty.int8)
    assert ty.dequantize(codes, 0.1, ty.float64).tolist() == [0.1]


def test_vectors_empty_tensors_and_axis_names():
    codes = ty.asarray([1, 2, 3, 4], dtype=ty.int8)
    assert ty.dequantize(codes, [1.0, 2.0, 3.0, 4.0], ty.float32, 0).tolist() == [1, 4, 9, 16]
    assert ty.dequantize(codes, [1.0, 2.0], ty.float32, 0).tolist() == [1, 2, 6, 8]
    assert ty.quantize(ty.zeros((2, 0)), ty.ones((2, 0)), ty.int4, 1).shape == (2, 0)
    x = ty.ones((2, 3))
    x.axis_names = ("out", "in")
    assert ty.quantize(x, ty.ones(2), ty.int8, "out").axis_names == ("out", "in")


def test_sizes_may_vary_in_a_compiled_function():
    widen = ty.compile(lambda codes, scale: ty.dequantize(codes, scale, ty.float32, 1))
    for rows, blocks, length in [(2, 2, 4), (3, 5, 4), (4, 3, 4), (4, 3, 2), (1, 1, 3)]:
        codes = np.ones((rows, blocks * length), np.int8)
        scale = np.arange(rows * blocks, dtype=np.float32).reshape(rows, blocks)
        assert_same(widen(codes, scale), scale.repeat(length, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ty.quantize(x, 1.0, ty.int32), ty.DTypeError, "gives int8 or int4"),
        (lambda x: ty.quantize(x > 0, 1.0, ty.int8), ty.DTypeError, "takes floats"),
        (lambda x: ty.dequantize(x, 1.0, ty.float32), ty.DTypeError, "takes int8 or int4"),
        (lambda x: ty.dequantize(x.astype(ty.int8), 1.0, ty.int8), ty.DTypeError, "gives floats"),
        (lambda x: ty.quantize(x, ty.arange(4), ty.int8, 0), ty.DTypeError, "not int64"),
        (lambda x: ty.quantize(x, 1j, ty.int8), ty.DTypeError, "complex"),
        (lambda x: ty.quantize(x, ty.ones(4), ty.int8), ty.ShapeError, "pass the axis"),
        (lambda x: ty.quantize(x, ty.ones(4), ty.int8, 1), ty.ShapeError, "10 positions"),
        (lambda x: ty.quantize(x, 1.0, ty.int8, 2), ty.ShapeError, "out of range"),
        (lambda x: ty.quantize(x, ty.ones((2, 5)), ty.int8, 1), ty.ShapeError, "must match"),
        (lambda x: ty.quantize(x, ty.ones((4, 3)), ty.int8, 1), ty.ShapeError, "pass block_size"),
        (lambda x: ty.quantize(x, ty.ones((4, 0)), ty.int8, 1), ty.ShapeError, "do not divide"),
        (lambda x: ty.quantize(x, x, ty.int8, 1, block_size=4), ty.ShapeError, "needs 3 scales"),
        (lambda x: ty.quantize(x, x, ty.int8, 1, block_size=0), ty.ArgumentError, "at least 1"),
        (lambda x: ty.quantize(x, 1.0, ty.int8, block_size=2), ty.ArgumentError, "each block"),
        (lambda x: ty.quantize(x, x.to_device("cpu"), ty.int8, 1), ty.DeviceError, "devices"),
    ],
)
def test_mistakes_raise_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call(ty.ones((4, 10)))
