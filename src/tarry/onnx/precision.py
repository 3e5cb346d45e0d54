"""Arithmetic in float16 that is not rounded between one node and the next.

A CPU computes float16 in float32 anyway. ONNX Runtime's keeps that from node to node, and models
come to rely on it: a layer norm that is spelled out squares numbers that float16 cannot.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.graph import Node
from tarry.onnx.values import Known, Operand, Value, tensor_of

# Each gives the type of float that it takes. Any other operator, such as one that compares, rounds
# or converts, is given the float16 that the graph declares.
_COMPUTING = (
    {"Add", "Div", "Mean", "Mul", "Pow", "Reciprocal", "Sub", "Sum"}
    | {"Cos", "Erf", "Exp", "Gelu", "Log", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh"}
    | {"ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
    | {"AveragePool", "GlobalAveragePool", "LogSoftmax", "Softmax"}
    | {"BatchNormalization", "InstanceNormalization", "LayerNormalization"}
)
# These compute too, but a GPU's tensor cores need their factors in float16.
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
# These lose nothing in float16, so they only pass on the digits that they are given.
_CHOOSING = (
    {"Abs", "Clip", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Where"}
    | {"Concat", "Expand", "Gather", "Slice", "Split"}
    | {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)


class Unrounded:
    """The float32 behind each float16 that a node has made. What nothing reads is not computed."""

    def __init__(self, device: ty.Device) -> None:
        self._computing = _COMPUTING if device.kind == "cuda" else _COMPUTING | _PRODUCTS
        self._wide: dict[int, Tensor] = {}

    def through(
        self, node: Node, convert: Callable[[list[Value]], Sequence[Value]], inputs: list[Value]
    ) -> Sequence[Value]:
        """A node's outputs. They have the declared type, whichever `convert` is given."""
        if not self._suits(node, inputs):
            return convert(inputs)
        return list(map(self._rounded, convert(list(map(self._widened, inputs)))))

    def _suits(self, node: Node, inputs: list[Value]) -> bool:
        if node.domain or not inputs:
            return False
        if node.operator in _CHOOSING:
            return any(id(each) in self._wide for each in inputs)
        # A norm's further outputs are statistics, whose type need not be that of its input.
        is_plain = node.operator in self._computing and not any(node.outputs[1:])
        return is_plain and _is_half(inputs[0])

    def _widened(self, value: Value) -> Value:
        if not (isinstance(value, Operand) and _is_half(value)):
            return value
        if isinstance(value, Known) and value.is_small:
            return Known(value.array.astype(np.float32))
        wide = self._wide.get(id(value))
        return tensor_of(value).astype(ty.float32) if wide is None else wide

    def _rounded(self, wide: Value) -> Value:
        if not (isinstance(wide, Tensor) and wide.dtype.is_float):
            return wide
        narrow = wide.astype(ty.float16)
        self._wide[id(narrow)] = wide
        weakref.finalize(narrow, self._wide.pop, id(narrow))
        return narrow


def _is_half(value: Value) -> bool:
    return isinstance(value, Operand) and value.dtype is ty.float16
