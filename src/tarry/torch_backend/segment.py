"""A stretch of an ATen graph, as one compiled Tarry function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

import tarry as ty
from tarry.torch_backend import nodes, notices
from tarry.torch_backend.exchange import Entrance, Exit
from tarry.torch_backend.nodes import Node
from tarry.torch_backend.table import DTYPES


class Segment:
    """`body` reads `inputs` and makes `outputs`. It writes nothing, so it can be run again."""

    def __init__(
        self, body: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self._body, self._inputs, self._outputs = body, inputs, outputs
        examples = [nodes.example(node) for node in inputs]
        self._tensors = [k for k, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self._entrances = [Entrance(examples[place]) for place in self._tensors]
        self._exits = [Exit(nodes.example(node)) for node in outputs]
        # A number that is the size of an axis is read from that axis, so Tarry knows them equal.
        axes = {
            size.node.expr: (inputs[place], axis)
            for place in self._tensors
            for axis, size in enumerate(examples[place].shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = {
            node: axes[x.node.expr]
            for node, x in zip(inputs, examples)
            if isinstance(x, torch.SymInt) and x.node.expr in axes
        }
        self._numbers = [
            place
            for place, node in enumerate(inputs)
            if node not in self._sizes and not isinstance(examples[place], torch.Tensor)
        ]
        self._default_float = DTYPES[torch.get_default_dtype()]
        # Behind a function of Tarry's own, the graph is not searched for state at every call.
        self._compiled: Callable[..., Any] = ty.compile(lambda *given: self._record(given))

    def run(self, inputs: list[Any]) -> list[Any]:
        with ty.options(
            promotion="torch",
            default_float=self._default_float,
            device="cpu",
            threads=torch.get_num_threads(),
            capture_source=False,
        ):
            given = [each.lend(inputs[k]) for each, k in zip(self._entrances, self._tensors)]
            given += [inputs[place] for place in self._numbers]
            try:
                results, is_faulty = self._compiled(*given)
                if is_faulty is None or not is_faulty:
                    return [each.given(x) for each, x in zip(self._exits, results)]
                reason = "Tarry found a fault in the values"
            except ty.TarryError as error:
                reason = error.message
        return self._run_in_pytorch(inputs, reason)

    def _record(self, given: Sequence[Any]) -> tuple[list[ty.Tensor], ty.Tensor | None]:
        values = {self._inputs[k]: x for k, x in zip(self._tensors + self._numbers, given)}
        values |= {node: values[tensor].shape[axis] for node, (tensor, axis) in self._sizes.items()}
        faults: list[ty.Tensor] = []
        for node in self._body:
            try:
                values[node] = nodes.lowered(node, values, faults)
            except ty.TarryError as error:
                raise ty.TraceError(f"{nodes.name_of(node)}: {error.message}") from error
        results = [each.arranged(values[node]) for each, node in zip(self._exits, self._outputs)]
        return results, functools.reduce(ty.logical_or, faults) if faults else None

    def _run_in_pytorch(self, inputs: list[Any], reason: str) -> list[Any]:
        """After a bad index or the like, so that the caller gets the error that PyTorch gives."""
        values = dict(zip(self._inputs, inputs))
        for node in self._body:
            positional, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = node.target(*positional, **keywords)
            except Exception as error:
                if line := notices.line_of(node):
                    error.add_note(f"{line[0]}:{line[1]} made this call of {nodes.name_of(node)}")
                raise
        notices.warn_of_graph(reason, self._body[0])
        return [values[node] for node in self._outputs]
