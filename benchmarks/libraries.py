"""How each library runs an array program. A library is imported only in its own worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.memory import Peak
from benchmarks.workers import median_call

Program = Callable[..., Any]


class Library(ABC):
    is_slow_to_start = False
    """Whether one process serves every workload, to keep the run short."""

    @abstractmethod
    def place(self, array: np.ndarray) -> Any:
        """A finished copy in the library's own memory."""

    @abstractmethod
    def prepare(self, program: Program) -> Program:
        """The program as a function of arrays, which returns only when its results are computed."""

    def fetch(self, result: Any) -> np.ndarray:
        return np.asarray(result)

    def forget(self) -> None:  # noqa: B027
        """Drop what was compiled for earlier programs."""

    def kernels_run(self) -> int | None:
        """Kernels run so far, if the library counts them."""
        return None


class TarryLazy(Library):
    def __init__(self) -> None:
        import tarry

        self.ty = tarry

    def place(self, array: np.ndarray) -> Any:
        return self.ty.asarray(array).eval()

    def prepare(self, program: Program) -> Program:
        ty = self.ty
        return self._evaluating(lambda *arrays: program(ty, *arrays))

    def kernels_run(self) -> int:
        return self.ty.metrics().kernels_run

    def _evaluating(self, function: Program) -> Program:
        evaluate = self.ty.eval

        def run(*arrays: Any) -> Any:
            results = function(*arrays)
            evaluate(results)
            return results

        return run


class TarryCompiled(TarryLazy):
    def prepare(self, program: Program) -> Program:
        ty = self.ty
        return self._evaluating(ty.compile(lambda *arrays: program(ty, *arrays)))


class NumPy(Library):
    def place(self, array: np.ndarray) -> Any:
        return array.copy()

    def prepare(self, program: Program) -> Program:
        return lambda *arrays: program(np, *arrays)


class TorchEager(Library):
    is_slow_to_start = True

    def __init__(self) -> None:
        import array_api_compat.torch
        import torch

        self.torch, self.xp = torch, array_api_compat.torch
        torch.set_grad_enabled(False)

    def place(self, array: np.ndarray) -> Any:
        # PyTorch exchanges bfloat16 with NumPy only as bits.
        if array.dtype.name == "bfloat16":
            return self.place(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array).clone()

    def fetch(self, result: Any) -> np.ndarray:
        if result.dtype == self.torch.bfloat16:
            return result.view(self.torch.int16).numpy().view("bfloat16")
        return result.numpy()

    def prepare(self, program: Program) -> Program:
        xp = self.xp
        return lambda *arrays: program(xp, *arrays)


class TorchCompiled(TorchEager):
    def forget(self) -> None:
        self.torch.compiler.reset()

    def prepare(self, program: Program) -> Program:
        # A graph break would quietly time eager PyTorch under this name.
        return self.torch.compile(super().prepare(program), fullgraph=True, dynamic=False)


class JaxJit(Library):
    def __init__(self) -> None:
        import jax

        self.jax = jax

    def place(self, array: np.ndarray) -> Any:
        if self.jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            self.jax.config.update("jax_enable_x64", True)
        return self.jax.numpy.array(array).block_until_ready()

    def prepare(self, program: Program) -> Program:
        jax = self.jax
        jitted = jax.jit(lambda *arrays: program(jax.numpy, *arrays))

        def run(*arrays: Any) -> Any:
            results = jitted(*arrays)
            # `jax.block_until_ready` walks a tree, which would add to the cost of a small call.
            for result in results if isinstance(results, tuple) else (results,):
                result.block_until_ready()
            return results

        return run


COMPILED, LAZY = "ty.compile", "ty.lazy"
OURS = {COMPILED: TarryCompiled, LAZY: TarryLazy}
PEERS = {"numpy": NumPy, "torch": TorchEager, "torch.compile": TorchCompiled, "jax.jit": JaxJit}
LIBRARIES = OURS | PEERS


def as_arrays(results: Any, fetch: Callable[[Any], np.ndarray] = np.asarray) -> list[np.ndarray]:
    return [fetch(x) for x in (results if isinstance(results, tuple) else [results])]


class Runner:
    """One library, in a worker. Each program goes through the methods from `load` on, in order."""

    def __init__(self, library: type[Library]) -> None:
        start = time.perf_counter()
        self.library = library()
        # A program that shares no kernel with any workload loads the library's compiler, so that
        # the first call measures compiling and not importing.
        self.library.prepare(lambda xp, x: x ^ 5)(self.library.place(np.arange(3, dtype=np.int32)))
        self._start_up = time.perf_counter() - start

    def start_up(self) -> float:
        """Seconds that it took to import the library and run a trivial program."""
        return self._start_up

    def load(self, program: Program, inputs: Sequence[np.ndarray]) -> None:
        self.library.forget()
        self.program = program
        self.arrays = [self.library.place(array) for array in inputs]

    def first_call(self) -> tuple[float, int | None, list[np.ndarray]]:
        """Seconds to trace, compile and run, the most bytes that it took, and the results."""
        peak = Peak()
        start = time.perf_counter()
        self.run = self.library.prepare(self.program)
        results = self.run(*self.arrays)
        return time.perf_counter() - start, peak.growth(), as_arrays(results, self.library.fetch)

    def round(self, duration: float) -> float:
        return median_call(self.run, self.arrays, duration)

    def last_call(self) -> tuple[int | None, list[np.ndarray]]:
        """The kernels that a warm call runs, and its results."""
        before = self.library.kernels_run()
        results = self.run(*self.arrays)
        kernels = None if before is None else self.library.kernels_run() - before
        return kernels, as_arrays(results, self.library.fetch)
