"""From plans and routines to code that one GPU can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache

from tarry.backends.cuda import driver, nvrtc
from tarry.backends.cuda.gpu import Gpu
from tarry.backends.cuda.library import Enqueue, Routine
from tarry.backends.cuda.steps import KERNEL, Plan
from tarry.backends.protocol import CodeStore

# Kernels, and routines, kept with no program to hold them.
LOADED_KERNELS = 1024


class Kernel:
    """A loaded cubin, which is unloaded some time after this object dies."""

    __slots__ = ("_gpu", "_module", "function")

    def __init__(self, gpu: Gpu, cubin: bytes) -> None:
        self._gpu, self._module = gpu, None
        self._module = gpu.insist(driver.load_module, cubin)
        self.function = gpu.insist(driver.function_of, self._module, KERNEL)

    # The default outlives the module's globals, which are cleared as the interpreter exits.
    def __del__(self, unload: Callable[[driver.Handle], None] = driver.unload_module) -> None:
        if self._module is not None:
            self._gpu.retire(unload, self._module)


class Loader:
    """Its methods need the GPU's context and its lock."""

    def __init__(self, gpu: Gpu, store: CodeStore) -> None:
        self.gpu, self._store = gpu, store
        # A plan's list is empty until it holds the kernel.
        self._holder: Callable[[Plan], list[Kernel]] = lru_cache(LOADED_KERNELS)(lambda _: [])
        self.prepared: Callable[[Routine], Enqueue] = lru_cache(LOADED_KERNELS)(self._prepare)

    def load(self, plans: Iterable[Plan]) -> list[Kernel]:
        """Give all of a program's plans at once: those that are new are compiled side by side."""
        holders = [(plan, self._holder(plan)) for plan in plans]
        if missing := {plan: holder for plan, holder in holders if not holder}:
            self.gpu.destroy_retired()
            sources = [plan.source() for plan in missing]
            cubins = nvrtc.cubins(sources, self.gpu.facts.architecture, self._store)
            for holder, cubin in zip(missing.values(), cubins):
                holder.append(Kernel(self.gpu, cubin))
        return [(holder or missing[plan])[0] for plan, holder in holders]

    def _prepare(self, routine: Routine) -> Enqueue:
        return self.gpu.insist(routine.prepare, self.gpu.ordinal)
