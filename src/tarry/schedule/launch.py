"""Kernels bound to the arrays and scalars of one graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tarry.core.dtypes import DType
from tarry.core.sizes import Size
from tarry.core.source import Source
from tarry.ir.node import Node
from tarry.schedule.kernel import Kernel, Load


@dataclass(frozen=True, eq=False)
class Array:
    """A value in memory. Arrays come to share memory only in the memory plan."""

    count: Size
    dtype: DType

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize


class Launch(NamedTuple):
    kernel: Kernel
    arrays: tuple[Array, ...]
    """The array in each of the kernel's slots."""
    scalars: tuple[int, ...] = ()
    """The position among the graph's scalars of each of the kernel's arguments."""
    nodes: tuple[Node, ...] = ()
    """Those that it computes, in whole or in part."""
    base: Array | None = None
    """For an update: the array whose elements the first store's target has to start with."""

    @property
    def sources(self) -> list[Source]:
        return [node.source for node in self.nodes if node.source is not None]

    @property
    def reads(self) -> list[Array]:
        return [self.arrays[load.slot] for load in self.kernel.find(Load)]

    @property
    def writes(self) -> list[Array]:
        return [self.arrays[store.slot] for store in self.kernel.stores]
