"""The bodies by which ONNX defines some of its operators in terms of others."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper, numpy_helper

from tarry.onnx.graph import Function, Node
from tarry.onnx.reading import Reader
from tarry.onnx.table import schema_of
from tarry.onnx.values import Known, Unsupported, Value, code_of, is_symbolic


def has_body(schema: defs.OpSchema) -> bool:
    """One that takes a subgraph is left out: its body is built around that graph's message."""
    if any(each.type == defs.OpSchema.AttrType.GRAPH for each in schema.attributes.values()):
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def fixed_body(domain: str, name: str, opset: int) -> Function | None:
    """The body of an operator that has the same one whatever its inputs and attributes."""
    schema: Any = schema_of(domain, name, opset)
    if not schema.has_function:
        return None
    version = _in_force(schema.function_opset_versions, opset)
    return _function(schema.get_function_with_opset_version(version), schema, version)


def body_for(node: Node, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Function:
    if function := fixed_body(node.domain, node.operator, node.opset):
        return function
    schema: Any = schema_of(node.domain, node.operator, node.opset)
    given = ["" if value is None else name for name, value in zip(node.inputs, inputs)]
    message = helper.make_node(node.operator, given, node.outputs, domain=node.domain)
    for name, value in attributes.items():
        plain = numpy_helper.from_array(value.array) if isinstance(value, Known) else value
        kind = onnx.AttributeProto.AttributeType.Value(schema.attributes[name].type.name)
        message.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    version = _in_force(schema.context_dependent_function_opset_versions, node.opset)
    types = [_type_of(value).SerializeToString() for value in inputs]
    body = schema.get_context_dependent_function_with_opset_version(
        version, message.SerializeToString(), types
    )
    if not body:
        raise Unsupported("these inputs and attributes, for which ONNX does not define it")
    return _function(body, schema, version)


def _in_force(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _function(body: bytes, schema: defs.OpSchema, version: int) -> Function:
    reader = Reader({"": defs.onnx_opset_version(), schema.domain: version})
    function = reader.function(onnx.FunctionProto.FromString(body))
    defaults = {
        name: reader.attribute(each.default_value) for name, each in schema.attributes.items()
    }
    return Function(function.body, defaults)


def _type_of(value: Value) -> onnx.TypeProto:
    if value is None or isinstance(value, list):
        return onnx.TypeProto()
    code = value.code if isinstance(value, Known) else code_of(value.dtype)
    shape = [None if is_symbolic(size) else size for size in value.shape]
    return helper.make_tensor_type_proto(code, shape)
