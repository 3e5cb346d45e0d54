"""Running a graph's nodes through their converters, which records them as tensor operations."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tarry as ty
from tarry import Tensor
from tarry.onnx import folding, functions, table
from tarry.onnx.graph import Function, Functions, Graph, Node, Reference
from tarry.onnx.precision import Unrounded
from tarry.onnx.survey import Gaps, gaps_of
from tarry.onnx.values import MALFORMED, Known, Operand, Unsupported, Value, tensor_of

# Loops are unrolled and functions inlined, so these bound the time and memory that a model takes.
MAX_INNER_NODES = 50_000
MAX_NESTING = 32

_MISSING: Any = object()


class _Abandoned(Exception):
    """A graph has no results, for want of something that is now among the gaps."""


@dataclass
class Run:
    """One pass over a model."""

    functions: Functions
    gaps: Gaps
    unrounded: Unrounded
    fixes_sizes: bool = False
    """Whether `Shape` gives plain numbers, so that all that depends on them is a constant."""
    checks_indices: bool = False
    """Whether each node that may index is computed at once, to find the one that is at fault."""
    inner_nodes: int = 0
    is_at_limit: bool = False
    decided: dict[int, Tensor] = field(default_factory=dict)
    """By identity, the tensors that depend on nothing but constants and shapes."""

    def admit(self, graph: Graph, depth: int) -> None:
        """Count a subgraph or a function's body. Once a limit is reached, no more are entered."""
        if self.is_at_limit:
            raise _Abandoned
        self.inner_nodes += len(graph.nodes)
        self.is_at_limit = depth > MAX_NESTING or self.inner_nodes > MAX_INNER_NODES
        if depth > MAX_NESTING:
            raise Unsupported(f"functions or subgraphs that nest more than {MAX_NESTING} deep")
        if self.is_at_limit:
            raise Unsupported(f"loops and functions that come to over {MAX_INNER_NODES:,} nodes")

    def results(self, graph: Graph, inputs: Mapping[str, Value]) -> list[Value]:
        try:
            results = Scope(self, ChainMap(), {}, 0).evaluate(graph, inputs)
        except _Abandoned:
            results = []
        except ty.TarryError:
            if not self.gaps:
                raise
        if self.gaps:
            raise self.gaps.error()
        return results


class Subgraph(NamedTuple):
    """A node's attribute, with the values around it."""

    graph: Graph
    scope: Scope

    def __call__(self, *inputs: Value) -> list[Value]:
        names = [port.name for port in self.graph.inputs]
        if len(inputs) != len(names):
            raise ty.ModelError(f"its subgraph takes {len(names)} inputs, not {len(inputs)}")
        scope = self.scope
        inner = Scope(scope.run, scope.values.new_child(), scope.attributes, scope.depth + 1)
        return inner.evaluate(self.graph, dict(zip(names, inputs)))


@dataclass
class Scope:
    """The values that a graph's nodes can see, and the attributes of the function that it is in."""

    run: Run
    values: ChainMap[str, Value]
    attributes: Mapping[str, Any]
    depth: int

    def evaluate(self, graph: Graph, inputs: Mapping[str, Value]) -> list[Value]:
        if self.depth:
            self.run.admit(graph, self.depth)
        values = self.values.maps[0]
        values.update(graph.constants)
        values.update(inputs)
        for node, released in zip(graph.nodes, graph.released):
            values.update(zip(node.outputs, self._outputs_of(node)))
            for name in released:
                values.pop(name, None)
        results = [self._value(port.name) for port in graph.outputs]
        if any(each is _MISSING for each in results):
            raise _Abandoned
        return results

    def decide(self, value: Operand, what: str) -> Any:
        """The one number in a value that steers control flow. It may be symbolic."""
        if not self._is_decided(value):
            raise Unsupported(f"{what} that depends on the data, not only on shapes and constants")
        return _argument(int, value)

    def sizes_of(self, value: Operand) -> list[int]:
        return list(map(int, value.shape) if self.run.fixes_sizes else value.shape)

    def _is_decided(self, value: Value) -> bool:
        if isinstance(value, list):
            return all(map(self._is_decided, value))
        return not isinstance(value, Tensor) or id(value) in self.run.decided

    def _value(self, name: str) -> Value:
        return self.values.get(name, _MISSING) if name else None

    def _outputs_of(self, node: Node) -> Sequence[Value]:
        """Nothing, if the node or an earlier one is refused. The rest may still show more gaps."""
        inputs = list(map(self._value, node.inputs))
        attributes = self._attributes_of(node)
        gaps = gaps_of(node, attributes, self.run.functions) if self.depth or self.run.gaps else []
        for what in gaps:
            self.run.gaps.add(what, node)
        if gaps or any(each is _MISSING for each in inputs):
            return ()
        try:
            outputs = self._convert(node, inputs, attributes)
            if any(node.outputs[len(outputs) :]):
                raise Unsupported(f"{len(node.outputs)} outputs")
            if self.run.checks_indices and any(map(_may_be_indices, inputs)):
                for each in filter(lambda output: isinstance(output, Tensor), outputs):
                    each.numpy()  # type: ignore[union-attr]
        except _Abandoned:
            return ()
        except Unsupported as gap:
            self.run.gaps.add(f"{node.title} with {gap}", node)
            return ()
        except ty.TarryError as error:
            raise type(error)(f"in {node}: {error.message}") from None
        except MALFORMED as error:
            raise ty.ModelError(f"in {node}: its inputs or attributes are not valid") from error
        if all(map(self._is_decided, inputs)) and not any(node.subgraphs()):
            self.run.decided |= {id(each): each for each in outputs if isinstance(each, Tensor)}
        return outputs

    def _attributes_of(self, node: Node) -> dict[str, Any]:
        attributes = {}
        for name, value in node.attributes.items():
            if isinstance(value, Reference):
                value = self.attributes.get(value.name)
            if value is not None:
                attributes[name] = Subgraph(value, self) if isinstance(value, Graph) else value
        return attributes

    def _convert(
        self, node: Node, inputs: list[Value], attributes: dict[str, Any]
    ) -> Sequence[Value]:
        if function := self.run.functions.get((node.domain, node.operator, node.overload)):
            return self._inline(function, inputs, attributes)
        if (folded := folding.fold(node, inputs, attributes)) is not None:
            return [folded]
        if found := table.find(node.domain, node.operator, node.opset):
            context = {"opset": found[1], "outputs": len(node.outputs), "scope": self}
            convert = functools.partial(_call, found[0], attributes=attributes, context=context)
            return self.run.unrounded.through(node, convert, inputs)
        return self._inline(functions.body_for(node, inputs, attributes), inputs, attributes)

    def _inline(
        self, function: Function, inputs: list[Value], attributes: dict[str, Any]
    ) -> list[Value]:
        names = [port.name for port in function.body.inputs]
        if any(each is not None for each in inputs[len(names) :]):
            raise ty.ModelError(f"it takes at most {len(names)} inputs, not {len(inputs)}")
        inner = Scope(self.run, ChainMap(), function.attributes | attributes, self.depth + 1)
        padded = itertools.chain(inputs, itertools.repeat(None))
        return inner.evaluate(function.body, dict(zip(names, padded)))


def _may_be_indices(value: Value) -> bool:
    return isinstance(value, Operand) and ty.isdtype(value.dtype, "integral")


def _call(
    converter: Callable[..., Any],
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    context: Mapping[str, Any],
) -> Sequence[Value]:
    declared = table.declaration_of(converter)
    count = len(declared.inputs)
    if declared.rest is None and any(each is not None for each in inputs[count:]):
        raise ty.ModelError(f"it takes at most {count} inputs, not {len(inputs)}")
    if absent := declared.required_attributes - attributes.keys():
        raise ty.ModelError(f"it needs the attribute {min(absent)!r}")
    arguments = []
    padded = itertools.chain(inputs, itertools.repeat(None))
    for place, (kind, value) in enumerate(zip(declared.inputs, padded)):
        if value is None and declared.required[place]:
            raise ty.ModelError(f"its input {place} is missing")
        arguments.append(None if value is None else _argument(kind, value))
    if declared.rest is not None:
        arguments += [_argument(declared.rest, value) for value in inputs[count:]]
    returned = converter(*arguments, **attributes, **{k: context[k] for k in declared.context})
    return returned if isinstance(returned, tuple) else [returned]


def _argument(kind: Any, value: Value) -> Any:
    """A value as a converter's annotation asks for it."""
    if kind in (Value, Operand | list[Operand]):
        return value
    if isinstance(value, list) != (kind == list[Operand]) or value is None:
        raise ty.ModelError("an input is not the kind of value that it takes, tensor or sequence")
    if isinstance(value, list) or kind == Operand:
        return value
    if kind is Tensor:
        return tensor_of(value)
    # Within a trace this raises TraceError if calls could differ in it.
    known = value if isinstance(value, Known) else Known(value.numpy())
    if kind is Known:
        return known
    numbers = known.numbers()
    if kind not in (int, float):
        return numbers
    if len(numbers) != 1:
        raise ty.ShapeError(f"an input that must be one number has the shape {known.shape}")
    return numbers[0]
