"""How each library runs an array program. A library is imported only in its own worker."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Program = Callable[..., Any]


class Library(ABC):
    @abstractmethod
    def place(self, array: np.ndarray) -> Any:
        """A finished copy in the library's own memory."""

    @abstractmethod
    def prepare(self, program: Program) -> Program:
        """The program as a function of arrays, which returns only when its results are computed."""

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
    def __init__(self) -> None:
        import array_api_compat.torch
        import torch

        self.torch, self.xp = torch, array_api_compat.torch
        torch.set_grad_enabled(False)

    def place(self, array: np.ndarray) -> Any:
        return self.torch.from_numpy(array).clone()

    def prepare(self, program: Program) -> Program:
        xp = self.xp
        return lambda *arrays: program(xp, *arrays)


class TorchCompiled(TorchEager):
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
        return lambda *arrays: jax.block_until_ready(jitted(*arrays))


OURS = {"ty.compile": TarryCompiled, "ty.lazy": TarryLazy}
PEERS = {"numpy": NumPy, "torch": TorchEager, "torch.compile": TorchCompiled, "jax.jit": JaxJit}
LIBRARIES = OURS | PEERS


def as_arrays(results: Any) -> list[np.ndarray]:
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


class Trial:
    """One program in one library. It lives in a worker, and its methods are called in order."""

    def __init__(
        self, library: type[Library], program: Program, inputs: Sequence[np.ndarray]
    ) -> None:
        start = time.perf_counter()
        self.library = library()
        # A program that shares no kernel with any workload loads the library's compiler, so that
        # the first call measures compiling and not importing.
        self.library.prepare(lambda xp, x: x ^ 5)(self.library.place(np.arange(3, dtype=np.int32)))
        self._start_up = time.perf_counter() - start
        self.program = program
        self.arrays = [self.library.place(array) for array in inputs]

    def start_up(self) -> float:
        """Seconds that it took to import the library and run a trivial program."""
        return self._start_up

    def first_call(self) -> tuple[float, list[np.ndarray]]:
        """Seconds to trace, compile and run, and the results."""
        start = time.perf_counter()
        self.run = self.library.prepare(self.program)
        results = self.run(*self.arrays)
        return time.perf_counter() - start, as_arrays(results)

    def round(self, duration: float) -> float:
        """The median seconds a call, over as many calls as fill `duration`."""
        run, arrays, clock = self.run, self.arrays, time.perf_counter
        # The process was stopped: one call wakes its threads and refills the processor's caches.
        run(*arrays)
        times = []
        deadline = clock() + duration
        while not times or clock() < deadline:
            start = clock()
            run(*arrays)
            times.append(clock() - start)
        return statistics.median(times)

    def last_call(self) -> tuple[int | None, list[np.ndarray]]:
        """The kernels that a warm call runs, and its results."""
        before = self.library.kernels_run()
        results = self.run(*self.arrays)
        kernels = None if before is None else self.library.kernels_run() - before
        return kernels, as_arrays(results)
