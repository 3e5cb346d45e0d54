import numpy as np
import pytest

import tarry as ty
from tarry.onnx.graph import Node
from tarry.onnx.precision import Unrounded
from tests.onnx.models import floats, loaded, parsed


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_norm_that_is_spelled_out_squares_what_float16_cannot(device, tmp_path):
    text = """g (float16[n, 8] x) => (float16[n, 8] y) {
        squares = Pow(x, two)
        turned = Transpose(squares)
        mean = ReduceMean<axes = [0]>(turned)
        back = Transpose(mean)
        size = Sqrt(back)
        y = Div(x, size)
    }"""
    model = loaded(parsed(text, 13, two=np.float16(2)), tmp_path, device=device)
    x = (floats(3, 8) * 1000).astype(np.float16)
    exact = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=1, keepdims=True))
    np.testing.assert_array_equal(model(x)["y"].numpy(), exact.astype(np.float16), strict=True)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Sub(sum, x)", 0.25),
        ("same = Cast<to = 10>(sum) y = Sub(same, x)", 0.25),
        ("y = Cast<to = 1>(sum)", 2048),
        ("y = Equal(sum, x)", True),
        ("y = Ceil(sum)", 2048),
        ("y = Identity(sum)", 2048),
    ],
)
def test_only_arithmetic_sees_more_digits_than_float16_has(nodes, expected, tmp_path):
    model = parsed(f"g (float16 x, float16 small) => (y) {{ sum = Add(x, small) {nodes} }}")
    assert loaded(model, tmp_path, device="reference")(2048, 0.25)["y"].item() == expected


@pytest.mark.parametrize(("device", "dtype"), [("cpu", ty.float32), ("cuda", ty.float16)])
def test_a_gpus_products_take_float16(device, dtype):
    def convert(factors):
        assert [each.dtype for each in factors] == [dtype, dtype]
        return [factors[0] @ factors[1]]

    node, x = Node("", "MatMul", "", "", ["x", "x"], ["y"], {}, 21), ty.ones(2, ty.float16)
    (result,) = Unrounded(ty.Device(device)).through(node, convert, [x, x])
    assert result.dtype == ty.float16
