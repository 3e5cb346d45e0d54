"""A model of one node, and running it here and on an oracle."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tarry.onnx import backend


@dataclass
class Fixed:
    """An input that the model holds as a constant."""

    array: np.ndarray


def fixed(values, dtype=None):
    return Fixed(np.asarray(values, dtype))


@dataclass
class Node:
    operator: str
    opset: int
    inputs: list
    """Each an array, a `Fixed`, or None if it is left out."""
    attributes: dict = field(default_factory=dict)
    outputs: int = 1

    def __str__(self):
        inputs = [
            f"{each.dtype}{list(each.shape)}" if isinstance(each, np.ndarray) else each
            for each in self.inputs
        ]
        return f"{self.operator}-{self.opset} {inputs} {self.attributes}"

    def feeds(self):
        inputs = enumerate(self.inputs)
        return {f"x{k}": each for k, each in inputs if isinstance(each, np.ndarray)}

    def model(self, other=None):
        """An axis has a name, not a size, where `other` differs in it."""
        ports = []
        for (name, x), y in zip(self.feeds().items(), (other or self).feeds().values()):
            shape = [a if a == b else f"from_{a}_to_{b}" for a, b in zip(x.shape, y.shape)]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            ports.append(helper.make_tensor_value_info(name, code, shape))
        inputs = list(enumerate(self.inputs))
        held = [numpy_helper.from_array(x.array, f"x{k}") for k, x in inputs if type(x) is Fixed]
        names = [f"y{k}" for k in range(self.outputs)]
        node = helper.make_node(
            self.operator,
            ["" if each is None else f"x{k}" for k, each in inputs],
            names,
            **self.attributes,
        )
        results = [helper.make_value_info(name, onnx.TypeProto()) for name in names]
        graph = helper.make_graph([node], "node", ports, results, held)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def run(operator, opset, *inputs, outputs=1, device="reference", **attributes):
    node = Node(operator, opset, list(inputs), attributes, outputs)
    results = backend.run_model(node.model(), node.feeds(), device)
    return results[0] if outputs == 1 else results


def by_reference(node):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(node.model()).run(None, node.feeds())


def by_onnx_runtime(node):
    runtime = pytest.importorskip("onnxruntime")
    runtime.set_default_logger_severity(4)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    model = node.model().SerializeToString()
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, node.feeds())


def assert_agree(found, expected, node):
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), str(node)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, err_msg=str(node))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(node))
