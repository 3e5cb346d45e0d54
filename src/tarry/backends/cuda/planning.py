"""From a graph to the steps that compute it on a GPU, and the memory that they use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from tarry.backends.cuda.generated import generate
from tarry.backends.cuda.steps import WORKSPACE, Step, Target
from tarry.core import sizes
from tarry.ir.graph import Graph
from tarry.schedule.launch import Array, Launch
from tarry.schedule.memory import MemoryPlan, Place, plan_memory
from tarry.schedule.scheduler import draft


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
    for launch in launches:
        for each in _claim(launch, target):
            steps += generate(each, target) if isinstance(each, Launch) else [each]
    memory = plan_memory([step.launch for step in steps], inputs, outputs, kept)
    workspace = reduce(sizes.maximum, {step.workspace: None for step in steps}, 0)
    places = memory.places | {WORKSPACE: Place("arena", 0, memory.arena)}
    memory = replace(memory, places=places, arena=memory.arena + workspace)
    return Planned(tuple(steps), memory, outputs)


def _claim(launch: Launch, target: Target) -> list[Launch | Step]:
    return [launch]
