"""From ONNX's messages to graphs, with each weight copied into its tensor as it is met."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import tarry as ty
from tarry.onnx import files
from tarry.onnx.graph import Function, Functions, Graph, Node, Port, Reference
from tarry.onnx.values import Known

# A sparse constant is made dense, so a few bytes could otherwise ask for any amount of memory.
MAX_SPARSE_ELEMENTS = 1 << 28

_PACKED_BITS = {
    "INT2": 2,
    "UINT2": 2,
    "INT4": 4,
    "UINT4": 4,
    "FLOAT4E2M1": 4,
    "FLOAT6E2M3": 6,
    "FLOAT6E3M2": 6,
}


def read_model(model: onnx.ModelProto, path: Path | None) -> tuple[Graph, Functions]:
    reader = Reader(opsets_of(model.opset_import), path)
    graph = reader.graph(model.graph)
    if graph.free:
        raise ty.ModelError(f"the graph reads {min(graph.free)!r}, which nothing in it defines")
    if not graph.outputs:
        raise ty.ModelError("the graph has no outputs")
    return graph, {
        (_domain(each.domain), _text(each.name), _text(each.overload)): reader.function(each)
        for each in model.functions
    }


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _text(text: str | bytes) -> str:
    """A field that is not valid UTF-8 arrives as bytes."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


class Reader:
    def __init__(self, opsets: Mapping[str, int], path: Path | None = None) -> None:
        self._opsets, self._path = opsets, path

    def graph(self, graph: onnx.GraphProto) -> Graph:
        nodes = list(map(self.node, graph.node))
        factors = _right_factors(nodes)
        constants = {
            _text(each.name): self.tensor(each, each.name in factors) for each in graph.initializer
        }
        for each in graph.sparse_initializer:
            constants[_text(each.values.name)] = self.sparse_tensor(each)
        inputs, outputs = list(map(_port, graph.input)), list(map(_port, graph.output))
        return Graph(inputs, outputs, constants, nodes)

    def function(self, function: onnx.FunctionProto) -> Function:
        reader = Reader({**self._opsets, **opsets_of(function.opset_import)}, self._path)
        inputs, outputs = (
            [Port(_text(name), "tensor", 0, None) for name in names]
            for names in (function.input, function.output)
        )
        body = Graph(inputs, outputs, {}, list(map(reader.node, function.node)))
        if body.free:
            raise ty.ModelError(
                f"function {function.name} reads {min(body.free)!r}, which nothing in it defines"
            )
        defaults = {_text(each.name): reader.attribute(each) for each in function.attribute_proto}
        return Function(body, dict.fromkeys(map(_text, function.attribute)) | defaults)

    def node(self, node: onnx.NodeProto) -> Node:
        domain, operator = _domain(node.domain), _text(node.op_type)
        if domain not in self._opsets:
            raise ty.ModelError(
                f"{operator} is in the domain {domain!r}, for which the model gives no opset"
            )
        return Node(
            domain,
            operator,
            _text(node.overload),
            _text(node.name),
            list(map(_text, node.input)),
            list(map(_text, node.output)),
            {_text(each.name): self.attribute(each) for each in node.attribute},
            self._opsets[domain],
        )

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(_text(attribute.ref_attr_name))
        value = helper.get_attribute_value(attribute)
        return list(map(self._plain, value)) if isinstance(value, list) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        match value:
            case bytes():
                return _text(value)
            case TensorProto():
                return self.tensor(value)
            case onnx.SparseTensorProto():
                return self.sparse_tensor(value)
            case onnx.GraphProto():
                return self.graph(value)
            case onnx.TypeProto():
                return _port(onnx.ValueInfoProto(type=value))
        return value

    def tensor(self, tensor: TensorProto, by_columns: bool = False) -> Known:
        return Known.stored(self._array(tensor), tensor.data_type, by_columns)

    def sparse_tensor(self, sparse: onnx.SparseTensorProto) -> Known:
        name, shape = sparse.values.name, tuple(sparse.dims)
        values, places = self._array(sparse.values), self._array(sparse.indices)
        if math.prod(shape) > MAX_SPARSE_ELEMENTS:
            raise ty.ModelError(f"the sparse tensor {name!r} has more than 2^28 elements")
        try:
            dense = np.zeros(shape, values.dtype)
            flat = np.ravel_multi_index(tuple(places.T), shape) if places.ndim == 2 else places
            dense.reshape(-1)[flat] = values
        except (IndexError, TypeError, ValueError) as error:
            raise ty.FileError(f"the sparse tensor {name!r} is damaged: {error}") from None
        return Known.stored(dense, sparse.values.data_type)

    def _array(self, tensor: TensorProto) -> np.ndarray[Any, Any]:
        code, shape = tensor.data_type, tuple(tensor.dims)
        if code not in helper.get_all_tensor_dtypes() or min(shape, default=0) < 0:
            raise ty.FileError(f"{tensor.name!r} has the element type {code} and the shape {shape}")
        dtype = helper.tensor_dtype_to_np_dtype(code)
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            bits = _PACKED_BITS.get(TensorProto.DataType.Name(code), 8 * dtype.itemsize)
            data = files.external_data(tensor, -(-math.prod(shape) * bits // 8), self._path)
            if bits < 8:
                return numpy_helper.to_array(TensorProto(data_type=code, dims=shape, raw_data=data))
            return np.frombuffer(data, dtype).reshape(shape)
        except ty.TarryError:
            raise
        except (TypeError, ValueError) as error:
            raise ty.FileError(f"the data of {tensor.name!r} is damaged: {error}") from None


def _right_factors(nodes: list[Node]) -> set[str]:
    """The values that serve only as the right factors of products.

    They are stored by columns, as `nn.Linear` has its weights: a product with few rows is fastest
    when the weights of each output lie together.
    """
    factors, others = set[str](), set[str]()
    for node in nodes:
        is_product = node.operator in ("MatMul", "Gemm") and not node.attributes.get("transB")
        for place, name in enumerate(node.inputs):
            (factors if is_product and place == 1 else others).add(name)
    return factors - others


def _port(info: onnx.ValueInfoProto) -> Port:
    declared = info.type
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    kind = (declared.WhichOneof("value") or "tensor").removesuffix("_type")
    if kind == "sequence":
        declared = declared.sequence_type.elem_type
    tensor = declared.tensor_type
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(_text(info.name), kind, tensor.elem_type, shape, is_optional)


def _axis(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write -1 and "?" for an axis of any size. Those are no names."""
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    return None if axis.dim_param in ("", "?", "-1", "None") else _text(axis.dim_param)
