"""Small models, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tarry.onnx


def parsed(text, opset=21, **weights):
    imports = f'"" : {opset}, "local" : 1'
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def loaded(model, folder, **keywords):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return tarry.onnx.load(path, **keywords)


def assert_agrees(ours, model: onnx.ModelProto, **inputs):
    """With the evaluator that the onnx package ships."""
    expected, found = ReferenceEvaluator(model).run(None, inputs), ours(inputs)
    assert list(found) == [each.name for each in model.graph.output]
    for result, answer in zip(found.values(), expected):
        np.testing.assert_allclose(result.numpy(), answer, rtol=1e-5, atol=1e-5, strict=True)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
