"""From a graph to the steps that compute it on a GPU, and the memory that they use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from tarry.backends.cuda.claims import join_chains, lower
from tarry.backends.cuda.scatters import in_parallel
from tarry.backends.cuda.steps import WORKSPACE, Step, Target
from tarry.core import sizes
from tarry.ir.graph import Graph
from tarry.schedule.launch import Array, Launch
from tarry.schedule.memory import MemoryPlan, Place, plan_memory
from tarry.schedule.scheduler import draft

# What cuBLASLt asks for.
WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Planned:
    steps: tuple[Step, ...]
    memory: MemoryPlan
    """It places every array of every step among the inputs, the results and the arena."""
    outputs: tuple[Array, ...]


def plan_program(graph: Graph, donated: frozenset[int], fuse: bool, target: Target) -> Planned:
    """Steps that compute `graph`, and may overwrite the inputs in `donated` as they do."""
    launches, inputs, outputs, kept = draft(graph, donated, fuse, has_strips=False)
    steps: list[Step] = []
    for whole in join_chains(launches, kept, target) if fuse else launches:
        if isinstance(whole, Launch):
            steps += [step for launch in in_parallel(whole) for step in lower(launch, target)]
        else:
            steps.append(whole)
    memory = plan_memory([step.launch for step in steps], inputs, outputs, kept)
    workspace = reduce(sizes.maximum, dict.fromkeys([0, *(step.workspace for step in steps)]))
    start = sizes.ceil_divide(memory.arena, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    places = memory.places | {WORKSPACE: Place("arena", 0, start)}
    memory = replace(memory, places=places, arena=start + workspace)
    return Planned(tuple(steps), memory, outputs)
