"""Where ONNX means something other than Tarry's function of the same name, and other edges."""

import numpy as np
import pytest

import tarry as ty

pytest.importorskip("onnx")

import ml_dtypes
from onnx import TensorProto

from tests.onnx.operators.nodes import Node, by_reference, fixed, run

NAN, INF = np.nan, np.inf


@pytest.fixture(params=["cpu", "reference"])
def on(request):
    def values(*arguments, **attributes):
        return run(*arguments, device=request.param, **attributes).tolist()

    return values


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=False)


def test_integers_divide_towards_zero(on):
    a, b = np.int64([7, -7, 7, -7, -(2**63), 2**62 + 1]), np.int64([2, 2, -2, -2, 3, -1])
    assert on("Div", 14, a, b) == [3, -3, -3, 3, -(2**63 // 3), -(2**62) - 1]
    assert on("Mod", 13, a, b, fmod=1) == [1, -1, 1, -1, -2, 0]
    assert on("Mod", 13, a, b) == [1, 1, -1, -1, 1, 0]
    assert on("ReduceMean", 18, np.int32([-3, -4]), keepdims=0) == -3


def test_a_power_has_the_dtype_of_its_base(on):
    assert on("Pow", 15, np.int64([3]), np.uint32([39])) == [3**39]
    assert on("Pow", 15, np.int32([9]), np.float32([0.5])) == [3]
    assert on("Pow", 15, np.float32([-1]), np.int64([2**24 + 1])) == [-1]
    assert on("Pow", 15, np.float32([-1]), fixed(2**24 + 1)) == [-1]


def test_casts_wrap_integers_and_saturate_float8(on):
    assert on("Cast", 21, np.int16([200]), to=TensorProto.INT8) == [-56]
    assert on("Cast", 21, np.float32([-0.0, NAN, 0.1]), to=TensorProto.BOOL) == [False, True, True]
    large, to = np.float32([1e6, -INF]), TensorProto.FLOAT8E4M3FN
    assert on("Cast", 21, large, to=to) == [448, -448]
    assert_same(on("Cast", 21, large, to=to, saturate=0), [NAN, NAN])


@pytest.mark.parametrize(
    ("name", "dtype", "identity"),
    [
        ("Max", np.float32, -INF),
        ("Min", np.float32, INF),
        ("Max", np.int8, -128),
        ("Min", np.bool_, True),
        ("Sum", np.int32, 0),
        ("Prod", np.float32, 1),
        ("LogSumExp", np.float32, -INF),
    ],
)
def test_an_empty_reduction_gives_its_identity(name, dtype, identity):
    result = run(f"Reduce{name}", 20, np.zeros((2, 0), dtype), fixed([1]), keepdims=0)
    assert (result.dtype, result.tolist()) == (dtype, [identity] * 2)


@pytest.mark.parametrize("name", ["Relu", "LeakyRelu", "Elu", "Selu", "HardSwish", "Softplus"])
def test_activations_keep_nan_and_do_not_overflow(name):
    nan, large = run(name, 22, np.float32([NAN, 1e30]))
    assert np.isnan(nan) and 1e30 <= large < 1.1e30


def test_log_softmax_keeps_a_tiny_logarithm_and_counts_ties(on):
    found = on("LogSoftmax", 13, np.float32([[0, -30, -INF], [5, 5, -INF]]))
    expected = [[-np.exp(-30), -30, -INF], [-np.log(2), -np.log(2), -INF]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("max", [NAN, 5, 7]), ("min", [NAN, -3, 7]), ("mul", [NAN, -15, 7]), ("mean", [NAN, 1, 7])],
)
def test_scatters_fold_every_update_for_a_place(on, reduction, expected):
    x, updates = np.float32([1, 1, 7]), np.float32([NAN, 5, 2, -3])
    found = on("ScatterElements", 29, x, np.int64([0, 1, -3, -2]), updates, reduction=reduction)
    assert_same(found, expected)


def test_an_empty_tuple_of_indices_names_the_whole_tensor():
    x, nothing = np.float32([1, 2, 3]), np.zeros((2, 0), np.int64)
    assert run("GatherND", 13, x, nothing).tolist() == [[1, 2, 3]] * 2
    assert run("GatherND", 13, x[:2], nothing[:, None], batch_dims=1).tolist() == [[1], [2]]
    assert run("ScatterND", 18, x, nothing, np.stack([x, x]), reduction="add").tolist() == [3, 6, 9]


def test_an_index_out_of_range_is_an_error():
    x, indices = np.float32([1, 2]), np.int64([2])
    with pytest.raises(ty.IndexingError, match="Gather"):
        run("Gather", 13, x, indices)
    with pytest.raises(ty.IndexingError, match="ScatterElements"):
        run("ScatterElements", 18, x, indices, x[:1], reduction="max")


def test_a_backward_slice_from_before_the_front_has_the_first_element():
    assert run("Slice", 13, np.arange(3), *map(fixed, ([-9], [-9], [0], [-1]))).tolist() == [0]


def test_a_scale_means_the_fraction_that_it_was_rounded_from():
    x, scales = np.arange(10, dtype=np.float32), fixed([0.7], np.float32)
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert run("Resize", 13, x, None, scales, **attributes).tolist() == [0, 1, 2, 4, 5, 7, 8]


def test_a_query_that_may_look_nowhere_gives_zeros(on):
    x, mask = np.ones((1, 1, 2, 1), np.float32), np.array([[False, False], [True, False]])
    for softcap in (0.0, 5.0):
        assert on("Attention", 23, x, x, x, mask, softcap=softcap) == [[[[0], [1]]]]


@pytest.mark.parametrize("zero", [8, 3])
def test_unsigned_four_bit_weights_are_read(on, zero):
    codes = np.arange(16).reshape(2, 8)
    inputs = [fixed(codes, ml_dtypes.uint4), np.float32([[1, 2], [4, 8]])]
    inputs.append(fixed(np.full((2, 2), zero), ml_dtypes.uint4))
    expected = (codes - zero) * inputs[1].repeat(4, axis=1)
    assert on("DequantizeLinear", 21, *inputs, block_size=4) == expected.tolist()


def test_a_batch_first_lstm_agrees_with_the_reference():
    shapes = (2, 3, 4), (1, 20, 4), (1, 20, 5)
    inputs = [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in shapes]
    expected = by_reference(Node("LSTM", 14, inputs, {"hidden_size": 5, "layout": 1}, 2))
    for ours, theirs in zip(run("LSTM", 14, *inputs, hidden_size=5, layout=1, outputs=2), expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


IMAGE = np.ones((1, 1, 5, 5), np.float32)
OVERHANGING = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "named"),
    [
        ("Dropout", [IMAGE, None, fixed(True)], {}, "training_mode"),
        ("AveragePool", [IMAGE], OVERHANGING, "hangs over the end"),
        (
            "Resize",
            [IMAGE, fixed([0.0, 0.5]), fixed([2], np.float32)],
            {"axes": [3], "coordinate_transformation_mode": "tf_crop_and_resize"},
            "a cropped region",
        ),
        ("Cast", [IMAGE], {"to": TensorProto.FLOAT4E2M1}, "FLOAT4E2M1"),
        ("BitCast", [IMAGE], {"to": TensorProto.INT32}, "float32 as int32"),
        ("RNN", [IMAGE[0]] * 3, {"activations": ["Wiggle"]}, "Wiggle"),
        ("RNN", [np.ones((n, 1, 1), np.float32) for n in (5000, 1, 1)], {}, "4096 steps"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(operator, inputs, attributes, named):
    with pytest.raises(ty.ModelError, match=f"{operator} with .*{named}"):
        run(operator, 26, *inputs, **attributes)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "complaint"),
    [
        ("Softmax", [IMAGE], {"axis": 4}, "axis 4 is out of range"),
        ("ReduceSum", [IMAGE, fixed([3, -1])], {}, "one axis twice"),
        ("Split", [IMAGE, fixed([2, 2])], {"axis": 2, "outputs": 2}, "do not make up"),
        ("Pad", [IMAGE, fixed([1, 1])], {}, "pads needs 8 numbers"),
        ("Tile", [IMAGE, fixed([2])], {}, "repeats needs 4 numbers"),
        ("Conv", [IMAGE, IMAGE], {"kernel_shape": [3, 3]}, "kernel_shape"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [0, 1]}, "positive"),
        ("Resize", [IMAGE], {}, "scales and sizes"),
        ("Gemm", [IMAGE[0, 0], IMAGE[0, 0], IMAGE], {}, "broadcast"),
    ],
)
def test_a_malformed_node_is_explained(operator, inputs, attributes, complaint):
    with pytest.raises(ty.TarryError, match=f"in the {operator} node.*{complaint}"):
        run(operator, 21, *inputs, **attributes)
