"""What planning hands to the runtime: pure records, which need no driver to make or to read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tarry.core.dtypes import uint8
from tarry.core.sizes import Size, Symbol
from tarry.schedule.launch import Array, Launch

if TYPE_CHECKING:
    from tarry.backends.cuda.library import LibraryCall

# The name of the one `extern "C" __global__` function in each plan's source.
KERNEL = "kernel"
WARP = 32
# The widest access, in bytes. Every array starts at a multiple of it.
VECTOR_BYTES = 16


class Target(NamedTuple):
    """All that planning may depend on. It omits the GPU's size, so that results do too."""

    architecture: int = 90
    tf32: bool = False
    """Whether float32 matrix products may round their factors to TensorFloat-32."""
    index_limit: int = (1 << 31) - 1
    """The greatest magnitude that 32-bit index arithmetic may reach. Tests lower it."""


class Plan(Hashable, Protocol):
    """A kernel's code is a function of this record alone."""

    def source(self) -> str:
        """CUDA C++ that needs no header, to be compiled with `--fmad=false`."""


class Address(NamedTuple):
    array: Array
    offset: int = 0
    """In bytes. It may lead outside the array, if the kernel's indices lead back in."""


class Call(NamedTuple):
    """One launch of a kernel, on a grid that is never empty.

    Every parameter is eight bytes: the addresses, then the scalars, then the numbers.
    """

    plan: Plan
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    """Of dynamic shared memory. With the static, at most the 48 KiB that need no opt-in."""
    addresses: tuple[Address, ...]
    scalars: tuple[int, ...]
    """Positions among the graph's scalars. Floats go as float64, and the rest as int64."""
    numbers: tuple[int, ...]
    """Each is an int64."""


class Step(Protocol):
    """One launch of the schedule."""

    @property
    def launch(self) -> Launch:
        """What it computes, reads and writes, for the memory plan and for explanations."""

    @property
    def workspace(self) -> Size:
        """The bytes that it needs of `WORKSPACE`, whose contents last only as long as the step."""


class KernelStep(Step, Protocol):
    """A step that generated kernels carry out."""

    @property
    def plans(self) -> Sequence[Plan]:
        """Those that it is likely to call. Unusual sizes or addresses may call for others."""

    def calls(self, sizes: Mapping[Symbol, int]) -> Sequence[Call | LibraryCall]:
        """What to run, in order. It depends only on the sizes that it looks up."""


WORKSPACE = Array(0, uint8)
"""Stands for the end of the arena, which is as long as any one step needs."""
