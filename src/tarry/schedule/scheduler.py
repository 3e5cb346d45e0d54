"""The whole schedule of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tarry.core.sizes import Size
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.schedule.blocking import cut_reductions
from tarry.schedule.fusion import fuse
from tarry.schedule.kernel import Kernel
from tarry.schedule.launch import Array, Launch, steps_of
from tarry.schedule.loops import plan_loops
from tarry.schedule.lowering import Arrays, lower
from tarry.schedule.memory import MemoryPlan, plan_memory, resolve_updates
from tarry.schedule.order import finish_early
from tarry.schedule.panels import Packing, lay_out_factors
from tarry.schedule.recomputing import recompute
from tarry.schedule.strips import form_strips


@dataclass(frozen=True)
class Schedule:
    launches: tuple[Launch, ...]
    memory: MemoryPlan
    outputs: tuple[Array, ...]
    packings: Sequence[Packing] = ()
    """What makes the inputs that are numbered -1, -2 and so on."""

    @property
    def steps(self) -> list[list[Launch]]:
        return steps_of(self.launches)


class Draft(NamedTuple):
    """The part of a schedule that suits any machine: what each launch computes, and their order."""

    launches: list[Launch]
    inputs: dict[Array, int]
    outputs: tuple[Array, ...]
    kept: frozenset[Array]
    """The arrays that are never overwritten."""


def draft(graph: Graph, donated: frozenset[int], fused: bool, *, has_strips: bool) -> Draft:
    """Launches that compute `graph`, and may overwrite the inputs in `donated` as they do.

    Strips are for a machine whose threads each have a cache that holds one.
    """
    arrays = Arrays()
    inputs = {
        arrays[node]: node.payload for node in graph.nodes if node.primitive is primitives.PARAMETER
    }
    outputs = tuple(arrays[node] for node in graph.outputs)
    launches = [each for group in fuse(graph, enabled=fused) for each in lower(group, arrays)]
    kept = frozenset([*outputs, *(array for array in inputs if inputs[array] not in donated)])

    launches = resolve_updates(launches, kept)
    if fused:
        launches = form_strips(launches, kept) if has_strips else launches
        launches = recompute(finish_early(launches, kept), kept)
    return Draft(launches, inputs, outputs, kept)


def schedule(
    graph: Graph, donated: frozenset[int] = frozenset(), fused: bool = True, panel_bytes: int = 64
) -> Schedule:
    """The draft, finished for a CPU whose register tile is `panel_bytes` wide."""
    launches, inputs, outputs, kept = draft(graph, donated, fused, has_strips=True)
    packings, launches = lay_out_factors(launches, inputs, panel_bytes)
    packed = {packing.target: ~number for number, packing in enumerate(packings)}
    launches = [piece for launch in launches for piece in cut_reductions(launch)]
    memory = plan_memory(launches, inputs | packed, outputs, kept.union(packed))
    return Schedule(tuple(launches), memory, outputs, packings)


def schedule_packing(kernels: Sequence[Kernel], count: Size) -> Schedule:
    """The kernels of one of a schedule's packings, as a program with one input and one output."""
    dtype = kernels[0].stores[0].value.dtype
    source, target = Array(0, dtype), Array(count, dtype)
    launches = tuple(Launch(plan_loops(kernel), (target, source)) for kernel in kernels)
    memory = plan_memory(launches, {source: 0}, [target], frozenset([source, target]))
    return Schedule(launches, memory, (target,))
