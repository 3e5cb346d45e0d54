"""A loaded model: the programs that it compiles to, and which of them serves a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tarry as ty
import tarry.onnx.operators
from tarry import Tensor
from tarry.onnx import files
from tarry.onnx.graph import Functions, Graph, Port
from tarry.onnx.inputs import Inputs, described
from tarry.onnx.interpreter import Run
from tarry.onnx.precision import Unrounded
from tarry.onnx.reading import read_model
from tarry.onnx.survey import Gaps, survey
from tarry.onnx.values import Operand, Unsupported, Value, code_of, tensor_of

Results = dict[str, Any]


class Model:
    """An ONNX model as a function from named inputs to a dict of its outputs.

    It is compiled for all sizes as it is loaded. A call that this does not serve, such as one with
    an empty input, goes to the first of these that can:

    1. a program whose sizes are symbols, with guards on what it assumes of them;
    2. a program for those very sizes, if Python has to see what follows from them;
    3. the graph itself, recorded anew, if a shape depends on the data in a way that those miss.
    """

    def __init__(self, graph: Graph, functions: Functions, device: ty.Device) -> None:
        self._graph, self._device = graph, device
        self._inputs = Inputs(graph, device)
        gaps = survey(graph, functions)
        self._record = record = _recorder(graph, functions, gaps, device)
        self._general = self._compiled_for_all_sizes()
        if gaps:
            raise gaps.error()
        self._guarded: list[Callable[[Mapping[str, Any]], Results]] = [
            ty.compile(lambda given: record(given)),
            ty.compile(lambda given: record(given, fixes_sizes=True)),
        ]
        # For each choice of inputs to give, how many of those have failed to trace.
        self._failures: dict[frozenset[str], int] = {}
        self._last: Any = self._general

    @property
    def inputs(self) -> dict[str, str]:
        """The inputs that have no default, each with its type, such as "int64[batch, 8]"."""
        return {name: described(port) for name, port in self._inputs.free.items()}

    @property
    def defaults(self) -> dict[str, str]:
        """The inputs that a call may leave out, since the model has a value for each."""
        ports = self._graph.inputs
        return {port.name: described(port) for port in ports if port.name not in self._inputs.free}

    @property
    def outputs(self) -> dict[str, str]:
        """The outputs, each with the type that the model declares."""
        return {port.name: described(port) for port in self._graph.outputs}

    def __repr__(self) -> str:
        takes, gives = (
            ", ".join(f"{name}: {text}" for name, text in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"<Model ({takes}) -> {{{gives}}}>"

    def __call__(self, /, *ordered: Any, **named: Any) -> Results:
        given = self._inputs.match(ordered, named)
        try:
            return self._run(given)
        except ty.IndexingError:
            # A program knows no nodes. Going through them one by one finds the one to name, or
            # that it lies in a branch which the program was wrong to assume.
            return self._recorded(given, checks_indices=True)

    def _run(self, given: dict[str, Any]) -> Results:
        if self._general is not None and len(given) == len(self._inputs.free):
            # The inputs are as the model declares, so this means that they break an assumption.
            with contextlib.suppress(ty.ShapeError):
                self._last = self._general
                return self._general(*given.values())
        names = frozenset(given)
        for place in range(self._failures.get(names, 0), len(self._guarded)):
            try:
                self._last = program = self._guarded[place]
                with ty.options(device=self._device):
                    return program(given)
            except ty.TraceError:
                self._failures[names] = place + 1
            except (ty.ArgumentError, ty.ShapeError):
                # No guard covers a size that the program measures. If the fault is not in what
                # was assumed of one, the graph itself raises it again.
                break
        return self._recorded(given)

    def _recorded(self, given: dict[str, Any], **manner: Any) -> Results:
        self._last = None
        results = self._record(given, **manner)
        ty.eval(results)
        return results

    def _last_program(self) -> Any:
        """What `ty.explain` shows."""
        return self._last and self._last._last_program()

    def _compiled_for_all_sizes(self) -> Callable[..., Results] | None:
        try:
            infos = self._inputs.infos()
        except Unsupported:
            return None  # It is among the gaps.
        if infos is None:
            return None
        names, record = list(self._inputs.free), self._record
        try:
            with ty.options(device=self._device):
                return ty.compile(lambda *given: record(dict(zip(names, given))), args=infos)
        except ty.TraceError:
            return None
        except (ty.ArgumentError, ty.IndexingError, ty.ShapeError):
            # The fault may lie in what was assumed of a size, and then a call need not meet it.
            if any(isinstance(axis, ty.Dim) for info in infos for axis in info.shape):
                return None
            raise


def _recorder(
    graph: Graph, functions: Functions, gaps: Gaps, device: ty.Device
) -> Callable[..., Results]:
    """The graph as tensor code. As a method it would tie a model and its programs in a cycle."""

    def record(given: Mapping[str, Any], **manner: Any) -> Results:
        with ty.options(device=device, promotion="standard", default_float=ty.float32):
            inputs = {name: _imported(value) for name, value in given.items()}
            run = Run(functions, gaps.copy(), Unrounded(device), **manner)
            values = run.results(graph, inputs)
            return {port.name: _result(each, port) for port, each in zip(graph.outputs, values)}

    return record


def model_of(source: Path | onnx.ModelProto, device: Any) -> Model:
    place = ty.empty(0, device=device).device
    with ty.options(device=place):
        # The parsed file holds the weights too, and is freed before anything is compiled.
        if isinstance(source, Path):
            graph, functions = read_model(files.parse(source), source)
        else:
            graph, functions = read_model(source, None)
    return Model(graph, functions, place)


def _imported(value: Any) -> Value:
    if isinstance(value, list):
        return list(map(ty.asarray, value))
    return ty.asarray(value) if isinstance(value, np.ndarray) else value


def _result(value: Value, port: Port) -> Tensor | list[Tensor] | None:
    if isinstance(value, list):
        return [_output(each, port) for each in value]
    return None if value is None else _output(value, port)


def _output(value: Operand, port: Port) -> Tensor:
    """A copy, which costs nothing, so that a write to it reaches neither an input nor a weight."""
    try:
        tensor = tensor_of(value)
    except Unsupported as gap:
        raise Gaps().add(str(gap), f"output {port.name!r}").error() from None
    if port.code not in (0, code_of(tensor.dtype)):
        raise ty.ModelError(
            f"output {port.name!r} is declared as {described(port)}, and the graph gives "
            f"{tensor.dtype}"
        )
    return tensor.copy()
