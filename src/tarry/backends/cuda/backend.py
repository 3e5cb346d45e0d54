"""The CUDA back end's entry point. Only `compile` needs a GPU, or any of CUDA's libraries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from tarry.backends.cuda import describe, devices
from tarry.backends.cuda.planning import Planned, plan_program
from tarry.backends.cuda.steps import Target
from tarry.backends.facts import ProgramFacts
from tarry.backends.protocol import CodeStore, Program
from tarry.core import options
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.sizes import Symbol
from tarry.ir.graph import Graph

if TYPE_CHECKING:
    from tarry.backends.cuda.loader import Loader


class CudaBackend:
    def __init__(self, device: Device, store: CodeStore) -> None:
        self._device, self._store = device, store
        self._loader: Loader | None = None
        self.target = Target()
        """What it plans for, apart from the GPU's architecture and the option `tf32`."""

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> Program:
        gpu = devices.gpu_of(self._device)
        # Deferred: these import cuda.bindings.
        from tarry.backends.cuda.loader import Loader
        from tarry.backends.cuda.program import CudaProgram

        loader = self._loader = self._loader or Loader(gpu, self._store)
        return _AtEitherPrecision(
            lambda tf32: CudaProgram(graph, self._plan(graph, donated, fuse, tf32), loader)
        )

    def describe(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ProgramFacts:
        return describe.facts(graph, self._plan(graph, donated, fuse, options.current().tf32))

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str:
        return describe.code(graph, self._plan(graph, donated, fuse, options.current().tf32))

    def _plan(self, graph: Graph, donated: frozenset[int], fuse: bool, tf32: bool) -> Planned:
        target = self.target._replace(tf32=tf32)
        if gpu := devices.started.get(self._device):
            target = target._replace(architecture=gpu.facts.architecture)
        return plan_program(graph, donated, fuse, target)


class _AtEitherPrecision:
    """It goes by the option `tf32` at each run, so no cache above it can serve the wrong one."""

    def __init__(self, build: Callable[[bool], Program]) -> None:
        self._program = cache(build)
        self._program(options.current().tf32)

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        return self._program(options.current().tf32).run(inputs, scalars, sizes, timings)
