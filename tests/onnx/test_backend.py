import numpy as np
from onnx import helper

from tarry.onnx import backend
from tests.onnx.models import parsed

X = np.float32([1, -2])


def test_a_prepared_model_takes_a_list_a_dict_or_one_array():
    model = parsed("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    prepared = backend.prepare(model)
    for inputs in ([X], {"x": X}, X):
        outputs = prepared.run(inputs)
        assert (outputs[0].tolist(), outputs["z"].tolist()) == ([-1, 2], [1, 2])
    assert backend.run_model(model, [X], "CPU")[1].flags.writeable


def test_one_node_runs_in_the_opset_that_is_given():
    node, x = helper.make_node("Softmax", ["x"], ["y"], axis=1), np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(node, [x])[0].max() == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0].max() == 0.25
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [X, np.float32(0)])[0].tolist() == [0, -2]


def test_it_says_what_it_can_run():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("ABACUS")
    assert backend.is_compatible(parsed("g (float x) => (float y) { y = Neg(x) }"))
    assert not backend.is_compatible(parsed("g (float x) => (float y) { y = local.New(x) }"))
