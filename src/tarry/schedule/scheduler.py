"""The whole schedule of a graph."""

from __future__ import annotations

from dataclasses import dataclass

from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.schedule.blocking import cut_reductions
from tarry.schedule.fusion import fuse
from tarry.schedule.launch import Array, Launch, steps_of
from tarry.schedule.lowering import Arrays, lower
from tarry.schedule.memory import MemoryPlan, plan_memory, resolve_updates
from tarry.schedule.strips import form_strips


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    memory: MemoryPlan
    outputs: tuple[Array, ...]

    @property
    def steps(self) -> list[list[Launch]]:
        return steps_of(self.launches)


def schedule(graph: Graph, donated: frozenset[int] = frozenset(), fused: bool = True) -> Schedule:
    """Kernels that compute `graph`, and may overwrite the inputs in `donated` as they do."""
    arrays = Arrays()
    inputs = {
        arrays[node]: node.payload for node in graph.nodes if node.primitive is primitives.PARAMETER
    }
    outputs = tuple(arrays[node] for node in graph.outputs)
    kept = frozenset([*outputs, *(array for array in inputs if inputs[array] not in donated)])

    launches = [each for group in fuse(graph, enabled=fused) for each in lower(group, arrays)]
    launches = resolve_updates(launches, kept)
    if fused:
        launches = form_strips(launches, kept)
    launches = [piece for launch in launches for piece in cut_reductions(launch)]
    return Schedule(tuple(launches), plan_memory(launches, inputs, outputs, kept), outputs)
