"""ONNX's backend interface, which `onnx.backend.test.BackendTest` and other tools drive.

Its devices are "CPU" and "CUDA", and Tarry's own names serve too. Results are NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper
from onnx.backend import base

import tarry as ty
from tarry.onnx.model import Model, model_of

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: Model, outputs: list[str]) -> None:
        self._model, self._outputs = model, outputs
        self._results = base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or the only input."""
        results = self._model(*inputs) if isinstance(inputs, (list, tuple)) else self._model(inputs)
        return self._results(*(_exported(results[name]) for name in self._outputs))


def _exported(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_exported, value))
    return None if value is None else np.array(value.numpy())


def prepare(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> base.BackendRep:
    """Compile a model. The result's `run(inputs)` gives its outputs, by position and by name.

    >>> import onnx, tarry.onnx
    >>> text = '<opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Abs(x) }'
    >>> prepared = tarry.onnx.backend.prepare(onnx.parser.parse_model(text))
    >>> prepared.run([np.float32([-1, 2])]).y
    array([1., 2.], dtype=float32)
    """
    if not isinstance(model, onnx.ModelProto):
        raise ty.DTypeError(
            f"prepare takes a ModelProto, not {type(model).__name__}: for a file, use load"
        )
    return _Prepared(model_of(model, device.lower()), [each.name for each in model.graph.output])


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **_: Any
) -> tuple[Any, ...]:
    """Compile a model and run it once.

    >>> import onnx, tarry.onnx
    >>> text = '<opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    >>> tarry.onnx.backend.run_model(onnx.parser.parse_model(text), {"x": np.float32([3])}).y
    array([-3.], dtype=float32)
    """
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    """Run one node, as the newest opset defines it unless `opset_version` is given.

    >>> import onnx, tarry.onnx
    >>> node = onnx.helper.make_node("Div", ["a", "b"], ["quotient"])
    >>> tarry.onnx.backend.run_node(node, [np.int64([-7]), np.int64([2])]).quotient
    array([-3])
    """
    names = list(filter(None, node.input))
    given = dict(inputs) if isinstance(inputs, Mapping) else dict(zip(names, inputs))
    ports = [
        helper.make_value_info(name, helper.make_sequence_type_proto(onnx.TypeProto()))
        if isinstance(given.get(name), list)
        else helper.make_empty_tensor_value_info(name)
        for name in dict.fromkeys(names)
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
    newest = 1 if node.domain not in ("", "ai.onnx") else defs.onnx_opset_version()
    opset = helper.make_opsetid(node.domain, opset_version or newest)
    model = helper.make_model(
        helper.make_graph([node], "node", ports, outputs), opset_imports=[opset]
    )
    return run_model(model, given, device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether `prepare` accepts the model.

    >>> import onnx, tarry.onnx
    >>> text = '<opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Swirl(x) }'
    >>> tarry.onnx.backend.is_compatible(onnx.parser.parse_model(text))
    False
    """
    try:
        prepare(model, device)
    except ty.TarryError:
        return False
    return True


def supports_device(device: str) -> bool:
    """Whether this machine can run models on a device.

    >>> import tarry.onnx
    >>> tarry.onnx.backend.supports_device("CPU")
    True
    """
    try:
        ty.ones(1, device=device.lower()).eval()
    except ty.TarryError:
        return False
    return True
