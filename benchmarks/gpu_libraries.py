"""How each library runs an array program on a GPU: calls return at once, and `wait` ends them."""

import os
from abc import abstractmethod
from typing import Any

import numpy as np

from benchmarks import libraries
from benchmarks.libraries import COMPILED, LAZY, Library, Program


class OnGpu(Library):
    @abstractmethod
    def wait(self, results: Any) -> None:
        """Until the GPU has computed `results`, and all that it was given before them."""


class TarryLazy(libraries.TarryLazy, OnGpu):
    def place(self, array: np.ndarray) -> Any:
        return self.ty.asarray(array, device="cuda").eval()

    def wait(self, results: Any) -> None:
        self.ty.sync()


class TarryCompiled(libraries.TarryCompiled, TarryLazy):
    pass


class TorchEager(libraries.TorchEager, OnGpu):
    def __init__(self) -> None:
        super().__init__()
        self.torch.cuda.init()
        # No library may round float32 factors to TensorFloat-32.
        self.torch.set_float32_matmul_precision("highest")

    def place(self, array: np.ndarray) -> Any:
        return super().place(array).cuda()

    def fetch(self, result: Any) -> np.ndarray:
        return super().fetch(result.cpu())

    def forget(self) -> None:
        self.torch.cuda.empty_cache()

    def wait(self, results: Any) -> None:
        self.torch.cuda.synchronize()


class TorchCompiled(libraries.TorchCompiled, TorchEager):
    pass


class JaxJit(OnGpu):
    def __init__(self) -> None:
        # It would otherwise take three quarters of the memory from the others.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        self.jax, self.device = jax, jax.devices("gpu")[0]
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")

    def place(self, array: np.ndarray) -> Any:
        return self.jax.device_put(array, self.device).block_until_ready()

    def prepare(self, program: Program) -> Program:
        jax = self.jax
        return jax.jit(lambda *arrays: program(jax.numpy, *arrays))

    def wait(self, results: Any) -> None:
        self.jax.block_until_ready(results)


OURS = {COMPILED: TarryCompiled, LAZY: TarryLazy}
PEERS = {"torch": TorchEager, "torch.compile": TorchCompiled, "jax.jit": JaxJit}
LIBRARIES: dict[str, type[OnGpu]] = OURS | PEERS
