"""An executable as StableHLO, for other compilers and runtimes to take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tarry.core.device import XLA
from tarry.core.errors import TraceError
from tarry.core.guards import Place
from tarry.core.sizes import Expression, Size, Symbol
from tarry.frontend import views
from tarry.frontend.storage import raise_error_of, settle
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER, Family
from tarry.passes.index_checks import expose_index_ranges
from tarry.runtime.backends import lower, xla_backend
from tarry.transforms.declared import Declaration
from tarry.transforms.trace import NumberResult, TensorResult, Trace

# What the host does to numbers, and can be done to arrays as it stands.
_ARITHMETIC = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
    *(operator.mod, operator.pow, operator.neg, abs),
}
_REFUSED = {
    Family.HOST: "runs on the host, as ty.linalg, ty.fft and sizes that depend on values do",
    Family.PLACEMENT: "shards tensors: see ty.explain for the program of one mesh",
}


def exported(declared: Declaration, trace: Trace) -> Any:
    """jax's form of the module. It returns the tensors, and then the arguments that it writes."""
    device = trace.device if trace.device.kind == "xla" else XLA
    backend = xla_backend(device)
    for node in trace.graph.nodes:
        if reason := _REFUSED.get(node.primitive.family):
            raise TraceError(f"cannot export a function that {reason}", source=node.source or ...)
    settle(trace.captured)
    for storage in trace.captured:
        raise_error_of(storage)
    outputs = _outputs(declared, trace)
    unchecked = expose_index_ranges(Graph.of(outputs)).outputs[: len(outputs)]
    return backend.export(
        lower(Graph.of(unchecked), device),
        [
            each if isinstance(each, Symbol) else (each.shape, each.dtype)
            for each in declared.leaves
        ],
        [*(storage.node.payload for storage in trace.captured), *trace.constants],
        functools.partial(_scalars, trace),
    )


def _outputs(declared: Declaration, trace: Trace) -> list[Node]:
    if any(position >= len(declared.tensors) for position in trace.written):
        raise TraceError(
            "cannot export a function that writes to a tensor that it captures, since a module "
            "has no state: pass that tensor as an argument"
        )
    if any(type(result) is NumberResult for result in trace.results):
        raise TraceError("cannot export a function that returns a size: make it a tensor")
    parameters = {node.payload: node for node in trace.graph.nodes if node.primitive is PARAMETER}
    inputs = [*declared.tensors, *((x.node.shape, x.node.dtype) for x in trace.captured)]
    values = [parameters.get(k) or build.parameter(k, *each) for k, each in enumerate(inputs)]
    count = len(trace.fresh)
    for position, node in zip(trace.written, trace.graph.outputs[count:]):
        values[position] = node
    values += trace.graph.outputs[:count]
    holders: list[Any] = [*declared.tensors, *trace.captured, *trace.fresh]
    results = [
        build.convert(views.read(values[each.storage], each.view), holders[each.storage].dtype)
        for each in trace.results
        if type(each) is TensorResult
    ]
    return results + [values[position] for position in trace.written]


def _scalars(trace: Trace, size: Callable[[Size], Any]) -> list[Any]:
    """The graph's scalars. Those that the host would work out from sizes are left to the module."""
    numbers: list[Any] = []
    for function, operands, _ in trace.guards.steps:
        given = [
            numbers[x.number] if type(x) is Place else size(x) if isinstance(x, Expression) else x
            for x in operands
        ]
        if function is int or isinstance(function, functools.partial):
            numbers.append(given[0])  # A size, or the fitting of a number to a dtype.
        elif function in _ARITHMETIC:
            numbers.append(function(*given))
        else:
            raise TraceError(f"cannot export a function that takes {function.__name__} of a size")
    scalars = trace.scalars.copy()
    for position, place in trace.computed_scalars:
        scalars[position] = numbers[place]
    return scalars
