"""The whole schedule of a graph."""

from __future__ import annotations

from dataclasses import dataclass

from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.schedule.blocking import cut_reductions
from tarry.schedule.fusion import fuse
from tarry.schedule.indexing import trips
from tarry.schedule.kernel import Kernel
from tarry.schedule.launch import Array, Launch, steps_of
from tarry.schedule.loops import plan_loops
from tarry.schedule.lowering import Arrays, lower
from tarry.schedule.memory import MemoryPlan, plan_memory, resolve_updates
from tarry.schedule.strips import form_strips
from tarry.schedule.weights import lay_out_weights


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    memory: MemoryPlan
    outputs: tuple[Array, ...]
    packings: tuple[Launch, ...] = ()
    """Launches that each read one input, to make the inputs with the numbers -1, -2 and so on."""

    @property
    def steps(self) -> list[list[Launch]]:
        return steps_of(self.launches)


def schedule(
    graph: Graph, donated: frozenset[int] = frozenset(), fused: bool = True, panel_bytes: int = 64
) -> Schedule:
    """Kernels that compute `graph`, and may overwrite the inputs in `donated` as they do.

    `panel_bytes` is the width of the back end's register tile.
    """
    arrays = Arrays()
    inputs = {
        arrays[node]: node.payload for node in graph.nodes if node.primitive is primitives.PARAMETER
    }
    outputs = tuple(arrays[node] for node in graph.outputs)
    launches = [each for group in fuse(graph, enabled=fused) for each in lower(group, arrays)]
    packings, launches = lay_out_weights(launches, inputs, panel_bytes)
    inputs |= {packing.writes[0]: ~number for number, packing in enumerate(packings)}
    kept = frozenset([*outputs, *(array for array in inputs if inputs[array] not in donated)])

    launches = resolve_updates(launches, kept)
    if fused:
        launches = form_strips(launches, kept)
    launches = [piece for launch in launches for piece in cut_reductions(launch)]
    memory = plan_memory(launches, inputs, outputs, kept)
    return Schedule(tuple(launches), memory, outputs, tuple(packings))


def schedule_packing(kernel: Kernel) -> Schedule:
    """The kernel of one of a schedule's packings, as a program with one input and one output."""
    count, dtype = trips(kernel.loops), kernel.stores[0].value.dtype
    source, target = Array(0, dtype), Array(count, dtype)
    launches = (Launch(plan_loops(kernel), (source, target)),)
    memory = plan_memory(launches, {source: 0}, [target], frozenset([source, target]))
    return Schedule(launches, memory, (target,))
