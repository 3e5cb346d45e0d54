"""The CPU back end's entry point, and its cache of loaded kernels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache

from tarry.backends.cpu import jit, kernels, microkernel
from tarry.backends.cpu.calls import Call, Slots, StripPlan, generate_strip, plan_strip
from tarry.backends.cpu.describe import describe
from tarry.backends.cpu.llvm import Module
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

# Kernels kept loaded with no program to hold them. Each takes a few pages.
LOADED_KERNELS = 1024


class CpuBackend:
    def __init__(self, store: CodeStore, target: Target | None = None) -> None:
        self._store, self._target = store, target or host_target()
        self._kernel = lru_cache(LOADED_KERNELS)(self._load_kernel)
        self._packer = lru_cache(LOADED_KERNELS)(lambda each: self._program(schedule_packing(each)))
        self._routine = lru_cache(None)(self._load_routine)

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self._store)

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> Program:
        scheduled = self._schedule(graph, donated, fuse)
        scalars = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}
        program = self._program(scheduled, scalars)
        packers = [
            (scheduled.memory.places[each.reads[0]].number, self._packer(each.kernel))
            for each in scheduled.packings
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
        calls = [self._call(step, scheduled.memory, slots) for step in scheduled.steps]
        return CpuProgram(scheduled, calls, slots, scalars or {}, self._pool)

    def _call(self, step: list[Launch], memory: MemoryPlan, slots: Slots) -> Call:
        members = [self._launch(launch, memory, slots) for launch in step]
        if step[0].part is None:
            return members[0]
        strip = step[0].part.strip
        plan, call = plan_strip(strip, members, lay_out_strip(strip)[1])
        return call._replace(libraries=(self._kernel(plan), *call.libraries))

    def _launch(self, launch: Launch, memory: MemoryPlan, slots: Slots) -> Call:
        plan, arguments, tasks, work, scratch = self._plan(launch)
        routines = [] if plan.product is None else [self._routine(plan.product.tile)]
        places = [memory.places[launch.arrays[slot]] for slot in plan.slots]
        arguments = (
            *(slots(space, number) + offset for space, number, offset in places),
            *(slots("scalar", launch.scalars[slot]) for slot in plan.scalars),
            *arguments,
            *(routine.addresses[microkernel.MULTIPLY] for routine in routines),
        )
        return Call((self._kernel(plan), *routines), tasks, work, scratch, arguments)

    def _plan(self, launch: Launch) -> Sized:
        return plan_kernel(flattened((launch.part or launch).kernel), self._target)

    def _load_kernel(self, plan: Plan | StripPlan) -> jit.Library:
        if isinstance(plan, StripPlan):
            return self._link(generate_strip(plan, self._target), kernels.KERNEL, counted=True)
        return self._link(kernels.generate(plan, self._target), kernels.KERNEL, counted=True)

    def _load_routine(self, tile: Tile) -> jit.Library:
        return self._link(
            microkernel.generate(tile, self._target), microkernel.MULTIPLY, counted=False
        )

    def _link(self, module: Module, name: str, *, counted: bool) -> jit.Library:
        code = jit.cached_object_code(str(module), self._target, self._store, counted=counted)
        return jit.Library(code, name)
