"""What converted operators compile to, and that sizes which a graph works out stay symbolic."""

import re

import numpy as np
import pytest

import tarry as ty

pytest.importorskip("onnx")

import ml_dtypes
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from tarry.onnx import backend
from tarry.onnx.model import model_of


def parsed(signature, body, **weights):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


@pytest.mark.parametrize(
    ("dtype", "zero", "stored"),
    [
        (np.int8, 0, "int8"),
        (np.uint8, 128, "uint8"),
        (np.uint8, 100, "uint8"),
        (ml_dtypes.int4, 0, "int4"),
        (ml_dtypes.uint4, 8, "int4"),
        (ml_dtypes.uint4, 5, "int4"),
    ],
)
def test_a_product_reads_quantised_weights_as_they_are_stored(dtype, zero, stored):
    rng = np.random.default_rng(0)
    steps, x = rng.integers(-5, 8, (64, 48)), rng.normal(size=(8, 64)).astype(np.float32)
    scales = rng.uniform(0.5, 1, 48).astype(np.float32)
    weights = {"w": (steps + zero).astype(dtype), "s": scales, "z": np.full(48, zero).astype(dtype)}
    body = "d = DequantizeLinear(w, s, z) y = MatMul(x, d)"
    model = model_of(parsed("(float[8, 64] x) => (float[8, 48] y)", body, **weights), "cpu")
    np.testing.assert_allclose(model(x)["y"].numpy(), x @ (steps * scales), atol=1e-4)
    explanation = str(ty.explain(model))
    assert re.findall(r"(\w+)\[(?:64, 48|48, 64)\]", explanation) == [stored]


@pytest.mark.parametrize(
    "body",
    [
        "y = LogSoftmax(x)",
        "y = LayerNormalization(x, w, w)",
        "m = ReduceMax(x, last) d = Sub(x, m) y = Exp(d)",
    ],
)
def test_a_row_is_one_kernel(body):
    weights = {"w": np.ones(1, np.float32), "last": np.int64([-1])}
    model = model_of(parsed("(float[n, m] x) => (float[n, m] y)", body, **weights), "cpu")
    before = ty.metrics().kernels_run
    model(np.ones((5, 40), np.float32))
    assert ty.metrics().kernels_run == before + 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Reshape(x, turned)",
        "y = Expand(one, shape)",
        "y = Tile(x, turned)",
        "y = ConstantOfShape(turned)",
        "y = Slice(x, zero, n, last)",
        "p = Concat<axis=0>(shape, turned) y = Pad(x, p)",
        "y = CenterCropPad(x, turned)",
        'y = Resize<mode="linear">(x, , , turned)',
        "y, i = TopK(x, n)",
        "s = Squeeze(n) y = Trilu(x, s)",
        "a = Squeeze(n) b = Squeeze(m) r = Range(a, b, two) y = Cast<to=1>(r)",
        "r = Sub(m, n) s = Concat<axis=0>(n, r) y, z = Split<axis=1>(x, s)",
    ],
)
def test_arguments_may_be_sizes(body):
    sizes = (
        "shape = Shape(x) n = Shape<end=1>(x) m = Shape<start=1>(x) turned = Concat<axis=0>(m, n)"
    )
    weights = {"zero": np.int64([0]), "last": np.int64([-1]), "two": np.int64(2)}
    model = parsed(
        "(float[b, t] x) => (float[] y)", f"{sizes} {body}", one=np.float32(1), **weights
    )
    prepared, traces = backend.prepare(model, "reference"), ty.metrics().traces
    for shape in ((2, 5), (3, 8), (1, 2)):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
        np.testing.assert_allclose(prepared.run([x])[0], expected, atol=1e-6, strict=True)
    assert ty.metrics().traces == traces
