"""The CPU back end's entry point, and its cache of loaded kernels."""

from __future__ import annotations

from functools import cached_property, lru_cache

from tarry.backends.cpu import jit, kernels, microkernel
from tarry.backends.cpu.describe import describe
from tarry.backends.cpu.llvm import Module
from tarry.backends.cpu.plan import Plan, Sized, plan_kernel
from tarry.backends.cpu.pool import Pool
from tarry.backends.cpu.program import CpuProgram, Loaded
from tarry.backends.cpu.target import Target, host_target
from tarry.backends.cpu.tiling import Tile
from tarry.backends.protocol import CodeStore
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.schedule.scheduler import schedule

# Kernels kept loaded with no program to hold them. Each takes a few pages.
LOADED_KERNELS = 1024


class CpuBackend:
    def __init__(self, store: CodeStore, target: Target | None = None) -> None:
        self._store, self._target = store, target or host_target()
        self._kernel = lru_cache(LOADED_KERNELS)(self._load_kernel)
        self._routine = lru_cache(None)(self._load_routine)

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self._store)

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> CpuProgram:
        scheduled = schedule(graph, donated, fuse)
        loaded = [self._load(plan_kernel(each.kernel, self._target)) for each in scheduled.launches]
        scalars = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}
        return CpuProgram(scheduled, loaded, scalars, self._pool)

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str | None:
        if stage not in ("kernels", "llvm", "asm"):
            return None
        scheduled = schedule(graph, donated, fuse)
        if stage == "kernels":
            return describe(scheduled, self._target)
        plans = {plan_kernel(each.kernel, self._target).plan: None for each in scheduled.launches}
        tiles = {plan.product.tile: None for plan in plans if plan.product}
        modules = [
            *(kernels.generate(plan, self._target) for plan in plans),
            *(microkernel.generate(tile, self._target) for tile in tiles),
        ]
        texts = map(str, modules)
        return "\n".join(
            texts if stage == "llvm" else (jit.assembly(t, self._target) for t in texts)
        )

    def _load(self, sized: Sized) -> Loaded:
        libraries = {kernels.KERNEL: self._kernel(sized.plan)}
        if sized.plan.product is not None:
            libraries[microkernel.MULTIPLY] = self._routine(sized.plan.product.tile)
        addresses = tuple(library.addresses[name] for name, library in libraries.items())
        return Loaded(sized, addresses, tuple(libraries.values()))

    def _load_kernel(self, plan: Plan) -> jit.Library:
        return self._link(kernels.generate(plan, self._target), kernels.KERNEL, counted=True)

    def _load_routine(self, tile: Tile) -> jit.Library:
        return self._link(
            microkernel.generate(tile, self._target), microkernel.MULTIPLY, counted=False
        )

    def _link(self, module: Module, name: str, *, counted: bool) -> jit.Library:
        code = jit.cached_object_code(str(module), self._target, self._store, counted=counted)
        return jit.Library(code, name)
