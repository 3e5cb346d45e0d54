"""Finding all that a model needs and Tarry lacks, before any of it runs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import defs

import tarry as ty
from tarry.onnx import functions, table
from tarry.onnx.graph import Functions, Graph, Node, Reference
from tarry.onnx.values import Known, Unsupported, dtype_of

_KINDS: dict[str, type] = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": Known}


class Gaps:
    """What is not implemented, each thing with the nodes that need it."""

    def __init__(self) -> None:
        self.places: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self.places)

    def add(self, what: str, where: object) -> Gaps:
        self.places.setdefault(what, {})[str(where)] = None
        return self

    def copy(self) -> Gaps:
        return copy.deepcopy(self)

    def error(self) -> ty.ModelError:
        lines = ["the model needs what is not implemented:"]
        for what, (first, *others) in sorted(self.places.items()):
            lines.append(f"  {what}: {first}" + f" and {len(others)} more" * bool(others))
        return ty.ModelError("\n".join(lines))


def survey(graph: Graph, local: Functions) -> Gaps:
    """The gaps that show without knowing any shape or dtype, in branches not taken too."""
    gaps = Gaps()
    for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for port in ports:
            try:
                if port.kind not in ("tensor", "sequence"):
                    raise Unsupported(f"values of the type {port.kind}")
                if port.code:
                    dtype_of(port.code)
            except Unsupported as gap:
                gaps.add(str(gap), f"{role} {port.name!r}")
    pending, seen = [graph], {graph}
    while pending:
        for node in pending.pop().nodes:
            for what in gaps_of(node, node.attributes, local):
                gaps.add(what, node)
            inner = list(node.subgraphs())
            if function := local.get((node.domain, node.operator, node.overload)):
                inner.append(function.body)
            pending += [each for each in inner if each not in seen]
            seen.update(inner)
    return gaps


def gaps_of(node: Node, attributes: Mapping[str, Any], local: Functions) -> list[str]:
    """What keeps one node from being converted, given the values of its attributes."""
    if function := local.get((node.domain, node.operator, node.overload)):
        return list(_unknown(node, attributes, function.attributes))
    if not node.domain and not 0 < node.opset <= defs.onnx_opset_version():
        return [f"opset {node.opset} (the onnx package knows up to {defs.onnx_opset_version()})"]
    try:
        found = table.find(node.domain, node.operator, node.opset)
    except Unsupported as gap:
        return [f"{node.title} in {gap}"]
    schema = table.schema_of(node.domain, node.operator, node.opset)
    if found is None and not (schema and functions.has_body(schema)):
        has_others = (node.domain, node.operator) in table.TABLE
        return [f"the operator {node.title}" + f" as opset {node.opset} has it" * has_others]
    # A converter may serve several versions, and only the schema says which has an attribute.
    gaps = list(_against_schema(node, attributes, schema)) if schema else []
    if found is not None:
        declared = table.declaration_of(found[0]).attributes
        gaps += _unknown(node, attributes, declared)
        for name, value in attributes.items():
            choices = declared.get(name)
            if choices and not isinstance(value, Reference) and value not in choices:
                gaps.append(f"{node.title} with {name}={value!r}")
    return gaps


def _unknown(node: Node, given: Iterable[str], known: Mapping[str, Any]) -> Iterator[str]:
    return (f"{node.title} with the attribute {name!r}" for name in given if name not in known)


def _against_schema(
    node: Node, attributes: Mapping[str, Any], schema: defs.OpSchema
) -> Iterator[str]:
    declared: dict[str, Any] = schema.attributes if attributes else {}
    yield from _unknown(node, attributes, declared)
    for name, value in attributes.items():
        if name in declared and not isinstance(value, Reference):
            kind = declared[name].type.name
            members = value if isinstance(value, list) else [value]
            wanted = _KINDS.get(kind.removesuffix("S"), object)
            is_right = all(isinstance(each, wanted) for each in members)
            if not is_right or isinstance(value, list) != kind.endswith("S"):
                yield f"{node.title} with an attribute {name!r} that is not of the type {kind}"
