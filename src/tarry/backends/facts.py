"""What a back end can tell of a program, for explanations and profiles to show."""

from collections.abc import Hashable
from typing import NamedTuple

from tarry.core.dtypes import DType
from tarry.core.sizes import Shape, Size
from tarry.ir.node import Node


class LoopFacts(NamedTuple):
    extent: Size
    merged: Shape = ()
    """The axes that it runs through as one, if there are several."""
    lanes: int = 1
    copies: int = 1


class StageFacts(NamedTuple):
    action: str
    loops: tuple[LoopFacts, ...]


class ProductFacts(NamedTuple):
    rows: Size
    depth: Size
    columns: Size
    tile: tuple[int, int]
    lanes: int


class Traffic(NamedTuple):
    """A kernel's use of one array."""

    array: Hashable
    """The same for every use of that array."""
    dtype: DType
    length: Size
    touched: Size
    """The elements that it reads or writes, each counted once."""
    is_in_place: bool = False
    is_cached: bool = False
    """Whether the array exists only a strip at a time, and so never reaches memory."""


class KernelFacts(NamedTuple):
    nodes: tuple[Node, ...]
    operations: tuple[str, ...]
    reads: tuple[Traffic, ...]
    writes: tuple[Traffic, ...]
    loops: tuple[LoopFacts, ...] = ()
    """Outermost first."""
    stages: tuple[StageFacts, ...] = ()
    product: ProductFacts | None = None
    tasks: Size = 1
    threads: Size = 1
    strip: tuple[Size, Size] | None = None
    """If it takes turns with its neighbours on a strip of rows: the strip's rows, and all rows."""
    flops: Size = 0
    """Floating-point operations. A function such as `exp` counts as one."""
    code: Hashable = None
    """Equal for kernels that share their machine code, and None for a call of NumPy."""
    launches: tuple[str, ...] = ()
    """On a GPU: each grid that it runs on and each library that it calls, in words."""


class ProgramFacts(NamedTuple):
    kernels: tuple[KernelFacts, ...] = ()
    """In the order that they run."""
    inputs: tuple[tuple[int, Hashable], ...] = ()
    """The position and the array of each input that is used."""
    outputs: tuple[Hashable, ...] = ()
    temporaries: Size = 0
    """In bytes."""
