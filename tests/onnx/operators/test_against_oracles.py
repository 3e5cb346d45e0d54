"""Random nodes at old and new opsets, against ONNX's reference and ONNX Runtime."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import tarry as ty

pytest.importorskip("onnx")

from onnx import TensorProto, defs, helper
from onnx.shape_inference import infer_shapes

from tarry.onnx import backend
from tests.onnx.operators import array_families, network_families  # noqa: F401
from tests.onnx.operators.drawing import FAMILIES, Draw
from tests.onnx.operators.nodes import Fixed, assert_agree, by_onnx_runtime, by_reference

# The batch size and the length of two calls, which one load has to serve.
SIZES = ((2, 7), (3, 10))
ORACLES = {"reference": by_reference, "onnxruntime": by_onnx_runtime}


def check(name, seed, oracle, device):
    family = FAMILIES[name]
    nodes = [family(Draw(seed, *sizes, oracle)) for sizes in SIZES]
    expected = list(map(ORACLES[oracle], nodes))
    prepared = backend.prepare(nodes[0].model(nodes[1]), device)
    traces = ty.metrics().traces
    for node, results in zip(nodes, expected):
        assert_agree(prepared.run(node.feeds()), results, node)
    assert not family.is_general or ty.metrics().traces == traces, f"{nodes[0]} fixed a size"


def names_for(oracle):
    return [name for name, family in FAMILIES.items() if oracle in family.oracles]


@pytest.mark.parametrize("name", names_for("reference"))
def test_agrees_with_the_reference(name):
    for seed in range(8):
        check(name, seed, "reference", "reference")


@pytest.mark.peers
@pytest.mark.parametrize("name", names_for("onnxruntime"))
def test_agrees_with_onnx_runtime(name):
    for seed in range(30):
        check(name, seed, "onnxruntime", "cpu" if seed < 3 else "reference")


def as_dtype(node, dtype):
    """The node with its float32 data in another float, or None if that would not be valid."""
    schema = defs.get_schema(node.operator, node.opset)
    wanted = f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
    inputs = list(node.inputs)
    for place, x in enumerate(inputs):
        if (x.array if isinstance(x, Fixed) else np.asarray(x)).dtype == np.float32:
            if (
                isinstance(x, Fixed)
                or wanted not in schema.inputs[min(place, len(schema.inputs) - 1)].types
            ):
                return None
            inputs[place] = x.astype(dtype)
    return dataclasses.replace(node, inputs=inputs)


def check_dtype(name, seed, dtype, device):
    """Results have the dtypes that ONNX infers, and are near those in float32."""
    node = as_dtype(FAMILIES[name](Draw(seed, *SIZES[0], "onnxruntime")), np.dtype(dtype))
    if node is None:
        return
    inputs = [x.astype(np.float32) if getattr(x, "dtype", 0) == dtype else x for x in node.inputs]
    single = dataclasses.replace(node, inputs=inputs)
    expected = backend.run_model(single.model(), single.feeds(), "reference")
    found = backend.run_model(node.model(), node.feeds(), device)
    tolerance = max(4 * float(ml_dtypes.finfo(dtype).eps), 1e-4)
    for ours, theirs, port in zip(found, expected, infer_shapes(node.model()).graph.output):
        if code := port.type.tensor_type.elem_type:
            assert ours.dtype == helper.tensor_dtype_to_np_dtype(code), str(node)
        scale = np.abs(theirs.astype(np.float64)).max(initial=1)
        np.testing.assert_allclose(
            ours.astype(np.float64), theirs, rtol=0, atol=tolerance * scale, err_msg=str(node)
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"quantisation"}))
def test_other_floats(name, dtype):
    for seed in range(8):
        check_dtype(name, seed, dtype, "reference")
