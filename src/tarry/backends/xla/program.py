"""Running a graph: XLA compiles it anew for each set of extents and shardings that it meets."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from tarry.backends.xla import buffers, partitioning
from tarry.backends.xla.buffers import Layout, XlaBuffer
from tarry.backends.xla.compilation import Compilation
from tarry.backends.xla.devices import Platform, settings_to_run
from tarry.backends.xla.numbers import Numbers
from tarry.core import dtypes, processes, sizes
from tarry.core.buffer import Buffer
from tarry.core.errors import DeviceError, EvaluationError
from tarry.core.metrics import counters
from tarry.core.picking import picker
from tarry.core.sizes import Symbol
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER

# The compilations that one graph keeps.
MOST_COMPILATIONS = 256


class Plan(NamedTuple):
    """Unrelated values may be computed together, and one compilation runs on one set of devices."""

    parts: list[Part]
    refusals: dict[Node, str]
    """The outputs that would need two sets."""
    arrange: Callable[[list[Buffer]], Sequence[Buffer]]
    """From the parts' results and then the refusals, to the graph's outputs."""


class XlaProgram:
    def __init__(self, graph: Graph, donated: frozenset[int], platform: Platform) -> None:
        self._graph, self._donated, self._platform = graph, donated, platform
        self._parameters = {n.payload: n for n in graph.nodes if n.primitive is PARAMETER}
        self._used = picker(list(self._parameters))
        self._numbers = Numbers(graph)
        self._by_arguments: dict[Hashable, tuple[Plan, list[list[int]]]] = {}
        """With each, the places of the inputs that each of its parts has to move."""
        self._by_needs: dict[Hashable, Plan] = {}
        self._last: Plan | None = None

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        layouts = list(map(getattr, self._used(inputs), repeat("layout"), repeat(None)))
        key = (self._numbers.key(sizes), *layouts)
        results: list[Buffer] = []
        try:
            plan, misplaced = self._by_arguments.get(key) or self._plan(key, layouts, sizes)
            self._last, start = plan, time.perf_counter_ns()
            for part, places in zip(plan.parts, misplaced):
                results += part.run(inputs, scalars, sizes, places)
        except jax.errors.JaxRuntimeError as error:
            raise _translated(error) from None
        if timings is not None:
            timings.append((start, time.perf_counter_ns()))
        for node, reason in plan.refusals.items():
            results.append(failed := Buffer(0, self._whole(node, sizes).nbytes, None))
            failed.error = DeviceError(reason, source=node.source or ...)
        return list(plan.arrange(results))

    def last_text(self, stage: str) -> str | None:
        """What the latest run ran, which depends on how its inputs were sharded."""
        return self._last and "\n\n".join(part.compilation.text(stage) for part in self._last.parts)

    def text(self, stage: str, symbols: Mapping[Symbol, int]) -> str:
        """What would run for inputs that are not sharded."""
        inputs = {k: self._whole(node, symbols) for k, node in self._parameters.items()}
        return "\n\n".join(
            part.compilation.text(stage) for part in self._cut(inputs, symbols).parts
        )

    def _whole(self, node: Node, symbols: Mapping[Symbol, int]) -> Layout:
        shape = tuple(sizes.evaluate(extent, symbols) for extent in node.shape)
        return Layout.of(self._platform, shape, node.dtype)

    def _plan(
        self, key: tuple[Any, ...], layouts: Sequence[Layout | None], symbols: Mapping[Symbol, int]
    ) -> tuple[Plan, list[list[int]]]:
        # Whether a whole value is on the host or on some devices makes no other program.
        inputs = {
            position: given
            if given and given.platform is self._platform and given.is_spread
            else self._whole(node, symbols)
            for (position, node), given in zip(self._parameters.items(), layouts)
        }
        needs = (key[0], *inputs.values())
        if (plan := self._by_needs.get(needs)) is None:
            plan = self._cut(inputs, symbols)
            for part in plan.parts:
                part.compilation.compile()
        found = dict(zip(self._parameters, layouts))
        misplaced = [part.misplaced(found) for part in plan.parts]
        _keep(self._by_needs, needs, plan)
        _keep(self._by_arguments, key, (plan, misplaced))
        return plan, misplaced

    def _cut(self, inputs: Mapping[int, Layout], symbols: Mapping[Symbol, int]) -> Plan:
        places = partitioning.places_in(self._graph, inputs)
        groups: dict[int, list[Node]] = {}
        refusals = {}
        for node in dict.fromkeys(self._graph.outputs):
            meshes = sorted(places[node].meshes, key=lambda mesh: mesh.size)
            if meshes and meshes[0].size != meshes[-1].size:
                refusals[node] = (
                    f"this depends on tensors over {meshes[0]} and over {meshes[-1]}, and one "
                    "program runs on one set of devices: evaluate one, and move it with ty.shard"
                )
            else:
                groups.setdefault(meshes[0].size if meshes else 0, []).append(node)
        if len(groups) > 1 and 0 in groups:
            whole = groups.pop(0)
            groups[max(groups)] += whole
        donated = self._donated if len(groups) == 1 else frozenset()
        parts = [
            Part(Compilation(Graph.of(outputs), inputs, symbols, donated, self._platform))
            for outputs in groups.values()
        ]
        places_of = {node: k for k, node in enumerate(chain(*groups.values(), refusals))}
        return Plan(parts, refusals, picker([places_of[node] for node in self._graph.outputs]))


class Part:
    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self._given = compilation, picker(compilation.positions)
        self._last: tuple[Sequence[object] | None, list[Any]] = None, []
        """The very scalars and offsets of the last run, and all their arrays."""
        self._sent: list[tuple[bytes, Any]] = [(b"", None)] * len(compilation.numbers.types())
        """The last numbers, which are often the next, and their arrays on the devices."""

    def misplaced(self, layouts: Mapping[int, Layout | None]) -> list[int]:
        """The places of its inputs that are not where it wants them."""
        wanted = zip(self.compilation.positions, self.compilation.input_layouts)
        return [place for place, (k, layout) in enumerate(wanted) if layouts[k] is not layout]

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        symbols: Mapping[Symbol, int],
        misplaced: Sequence[int],
    ) -> list[XlaBuffer]:
        compilation = self.compilation
        given: list[Any] = list(self._given(inputs))
        for place in misplaced:
            layout = compilation.input_layouts[place]
            given[place] = _placed(given[place], layout, place in compilation.donated)
        arrays = list(map(_array_of, given))
        if self._sent:
            arrays += self._numbers(scalars, symbols)
        if compilation.label:
            processes.arrive(compilation.label)
        try:
            with settings_to_run(), compilation.platform.launching:
                results = compilation.executable(*arrays)
        finally:
            lost = _lost()
            for place in compilation.donated:
                given[place].release(lost)
        del arrays, given  # Whatever needs no result is done while the devices work.
        outputs = list(map(XlaBuffer, results, compilation.output_layouts))
        counters.kernels_run += 1
        counters.bytes_allocated += compilation.allocated_bytes
        if not outputs[0].layout.array_shape:
            outputs[0].one_copy()  # It is likely to be a loss, and about to be read.
        # Waiting puts a failure at the line that caused it, and makes `eval` mean what it says.
        # The results of one run become ready together.
        results[0].block_until_ready()
        return outputs

    def _numbers(self, scalars: Sequence[float], symbols: Mapping[Symbol, int]) -> list[Any]:
        compilation, (last, arrays) = self.compilation, self._last
        # By identity, since 0.0 equals -0.0. A compiled function's constants are the same objects.
        given = (*scalars, *compilation.numbers.offsets(symbols))
        if last is not None and len(last) == len(given) and all(map(operator.is_, given, last)):
            return arrays
        arrays = []
        for place, encoded in enumerate(compilation.numbers.packed(scalars, symbols)):
            sent, array = self._sent[place]
            if sent != encoded:
                numbers = np.frombuffer(encoded, compilation.numbers.types()[place][1])
                dtype = dtypes.named(numbers.dtype.name)
                layout = Layout.of(compilation.platform, numbers.shape, dtype, compilation.mesh)
                array = buffers.upload(layout, numbers.__getitem__).jax_array
                self._sent[place] = encoded, array
            arrays.append(array)
        self._last = given, arrays
        return arrays


_array_of = operator.attrgetter("jax_array")


def _keep(cache: dict[Hashable, Any], key: Hashable, value: object) -> None:
    for oldest in list(cache)[: 1 - MOST_COMPILATIONS]:
        cache.pop(oldest, None)
    cache[key] = value


@functools.cache
def _lost() -> Exception:
    message = "this value was given up to an update that did not finish"
    return EvaluationError(message, source=None)


def _placed(buffer: Buffer, layout: Layout, is_donated: bool) -> XlaBuffer:
    """An input that is elsewhere, where a program wants it. A weight makes the trip once."""
    if not buffer.is_owned:
        return buffers.converted(buffer, layout)
    kept = buffer.derived = buffer.derived or {}
    placed: XlaBuffer = kept.pop(layout, None) or buffers.converted(buffer, layout)
    if not is_donated:
        kept[layout] = placed
    return placed


def _translated(error: Exception) -> Exception:
    if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
        return MemoryError(str(error))
    return EvaluationError(f"XLA could not run this computation: {error}")
