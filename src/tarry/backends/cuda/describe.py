"""What can be told of planned steps without a GPU: their facts, and their code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from tarry.backends.cuda.library import LibraryCall
from tarry.backends.cuda.planning import Planned
from tarry.backends.cuda.steps import Call, KernelStep, Plan
from tarry.backends.facts import KernelFacts, LoopFacts, ProgramFacts, StageFacts, Traffic
from tarry.core import sizes
from tarry.ir.attributes import symbols_in
from tarry.ir.graph import Graph
from tarry.schedule import accounting
from tarry.schedule.kernel import Loops, Stage
from tarry.schedule.launch import Launch
from tarry.schedule.memory import MemoryPlan


def _typical_calls(graph: Graph, planned: Planned) -> list[Sequence[Call | LibraryCall]]:
    typical = {symbol: symbol.hint for node in graph.nodes for symbol in symbols_in(node)}
    return [cast(KernelStep, step).calls(typical) for step in planned.steps]


def facts(graph: Graph, planned: Planned) -> ProgramFacts:
    memory = planned.memory
    written = {array for step in planned.steps for array in step.launch.writes}
    inputs = tuple(
        (place.number, array)
        for array, place in memory.places.items()
        if place.space == "input" and array not in written
    )
    kernels = tuple(
        _kernel(step.launch, calls, memory)
        for step, calls in zip(planned.steps, _typical_calls(graph, planned))
    )
    return ProgramFacts(kernels, inputs, planned.outputs, memory.arena)


def _kernel(launch: Launch, calls: Sequence[Call | LibraryCall], memory: MemoryPlan) -> KernelFacts:
    def listed(loops: Loops) -> tuple[LoopFacts, ...]:
        return tuple(LoopFacts(accounting.extent(loop)) for loop in loops)

    kernel = launch.kernel
    read, written = accounting.accesses(launch)
    occupied = [memory.places[array] for array in read]
    reads, writes = (
        tuple(
            Traffic(
                array,
                array.dtype,
                array.count,
                sizes.minimum(count, array.count),
                is_in_place=uses is written and memory.places[array] in occupied,
            )
            for array, count in uses.items()
        )
        for uses in (read, written)
    )
    grids = [call for call in calls if isinstance(call, Call)]
    routines = dict.fromkeys(str(call.routine) for call in calls if isinstance(call, LibraryCall))
    return KernelFacts(
        launch.nodes,
        accounting.operations(kernel),
        reads,
        writes,
        listed(kernel.loops),
        tuple(StageFacts(accounting.action(s), listed(s.loops)) for s in kernel.find(Stage)),
        flops=accounting.flops(kernel),
        code=tuple(call[0] for call in calls),
        launches=(*dict.fromkeys(map(_geometry, grids)), *routines),
    )


def _geometry(call: Call) -> str:
    blocks = math.prod(call.grid)
    return f"{blocks} block{'s' * (blocks != 1)} of {math.prod(call.block)} threads"


def code(graph: Graph, planned: Planned) -> str:
    """Each kernel's source, once, and a comment for each launch and each call of a library."""
    texts = []
    first_uses: dict[Plan, int] = {}
    for number, calls in enumerate(_typical_calls(graph, planned)):
        for call in calls:
            if isinstance(call, LibraryCall):
                texts.append(f"// kernel {number}: {call.routine}")
            elif call.plan in first_uses:
                same = f"with the code of kernel {first_uses[call.plan]}"
                texts.append(f"// kernel {number}: {_geometry(call)}, {same}")
            else:
                first_uses[call.plan] = number
                texts.append(f"// kernel {number}: {_geometry(call)}\n{call.plan.source().strip()}")
    return "\n\n".join(texts)
