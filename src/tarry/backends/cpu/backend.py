"""The CPU back end's entry point, and its cache of loaded kernels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache

from tarry.backends.cpu import chains, jit, kernels, microkernel
from tarry.backends.cpu.calls import Call, Slots
from tarry.backends.cpu.describe import describe
from tarry.backends.cpu.loader import LOADED_LIBRARIES, Loader, Unit
from tarry.backends.cpu.plan import Plan, Sized, plan_kernel
from tarry.backends.cpu.pool import Pool
from tarry.backends.cpu.prepacked import PrepackedProgram
from tarry.backends.cpu.program import CpuProgram
from tarry.backends.cpu.target import Target, host_target
from tarry.backends.cpu.tiling import Tile, flattened
from tarry.backends.facts import ProgramFacts
from tarry.backends.protocol import CodeStore, Program
from tarry.core.dtypes import DType
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.schedule.launch import Launch
from tarry.schedule.memory import MemoryPlan, lay_out_strip
from tarry.schedule.scheduler import Schedule, schedule, schedule_packing


class CpuBackend:
    def __init__(self, store: CodeStore, target: Target | None = None) -> None:
        self._store, self._target = store, target or host_target()
        self._loader = Loader(store, self._target)
        self._packer = lru_cache(LOADED_LIBRARIES)(
            lambda *each: self._program(schedule_packing(*each))
        )

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self._store)

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> Program:
        scheduled = self._schedule(graph, donated, fuse)
        scalars = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}
        program = self._program(scheduled, scalars)
        packers = [
            (scheduled.memory.places[source].number, self._packer(packing, target.count))
            for packing, target, source in scheduled.packings
        ]
        return PrepackedProgram(packers, program) if packers else program

    def describe(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ProgramFacts:
        return describe(self._schedule(graph, donated, fuse), self._target)

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str:
        scheduled = self._schedule(graph, donated, fuse)
        plans = {self._plan(each).plan: None for each in scheduled.launches}
        tiles = {plan.product.tile: None for plan in plans if plan.product}
        modules = [
            *(kernels.generate(plan, self._target) for plan in plans),
            *(microkernel.generate(tile, self._target) for tile in tiles),
        ]
        texts = map(str, modules)
        return "\n".join(
            texts if stage == "llvm" else (jit.assembly(t, self._target) for t in texts)
        )

    def _schedule(self, graph: Graph, donated: frozenset[int], fuse: bool) -> Schedule:
        return schedule(graph, donated, fuse, Tile.panel_bytes(self._target))

    def _program(
        self, scheduled: Schedule, scalars: Mapping[int, DType] | None = None
    ) -> CpuProgram:
        slots = Slots()
        # All together first, so that the new ones are compiled side by side.
        plans = {self._plan(launch).plan: None for launch in scheduled.launches}
        self._loader.load(unit for plan in plans for unit in _units(plan))
        calls = [self._call(step, scheduled.memory, slots) for step in scheduled.steps]
        return CpuProgram(scheduled, calls, slots, scalars or {}, self._pool)

    def _call(self, step: list[Launch], memory: MemoryPlan, slots: Slots) -> Call:
        members = [self._launch(launch, memory, slots) for launch in step]
        if step[0].part is None:
            return members[0]
        strip = step[0].part.strip
        common = slots("arena") + memory.arena
        plan, call = chains.plan_chain(strip, members, lay_out_strip(strip)[1], common)
        (library,) = self._loader.load([Unit(chains.generate, plan, kernels.KERNEL)]).values()
        return call._replace(libraries=(library, *call.libraries))

    def _launch(self, launch: Launch, memory: MemoryPlan, slots: Slots) -> Call:
        plan, arguments, tasks, work, scratch = self._plan(launch)
        kernel, *routines = self._loader.load(_units(plan)).values()
        places = [memory.places[launch.arrays[slot]] for slot in plan.slots]
        arguments = (
            *(slots(space, number) + offset for space, number, offset in places),
            *(slots("scalar", launch.scalars[slot]) for slot in plan.scalars),
            *arguments,
            *(routine.addresses[microkernel.MULTIPLY] for routine in routines),
        )
        return Call((kernel, *routines), tasks, work, scratch, arguments)

    def _plan(self, launch: Launch) -> Sized:
        return plan_kernel(flattened((launch.part or launch).kernel), self._target)


def _units(plan: Plan) -> list[Unit]:
    """The kernel, and then any routine that it calls."""
    units = [Unit(kernels.generate, plan, kernels.KERNEL)]
    if plan.product is not None:
        units.append(Unit(microkernel.generate, plan.product.tile, microkernel.MULTIPLY, False))
    return units
