"""Kernels bound to the arrays and scalars of one graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Symbol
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
        size: Size = self.dtype.nbytes(self.count)
        return size


# Which strip a chain of launches is at.
BATCH, FIRST_ROW = Symbol("batch", hint=0), Symbol("first_row", hint=0)


@dataclass(frozen=True, eq=False)
class Strip:
    """How a chain of launches runs together: `height` of the `rows` of one batch at a time."""

    batches: Size
    rows: Size
    height: Size
    private: dict[Array, Size]
    """The arrays that exist only a strip at a time, and their elements in one."""


class StripPart(NamedTuple):
    strip: Strip
    kernel: Kernel
    """What the launch does for one strip."""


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
    part: StripPart | None = None

    @property
    def sources(self) -> list[Source]:
        return [node.source for node in self.nodes if node.source is not None]

    @property
    def reads(self) -> list[Array]:
        kernels = [self.kernel, self.part.kernel] if self.part else [self.kernel]
        return [self.arrays[load.slot] for kernel in kernels for load in kernel.find(Load)]

    @property
    def writes(self) -> list[Array]:
        return [self.arrays[store.slot] for store in self.kernel.stores]


def steps_of(launches: Sequence[Launch]) -> list[list[Launch]]:
    """What runs as one: the launches of a strip together, and every other one alone."""
    groups = groupby(
        enumerate(launches), lambda each: each[1].part.strip if each[1].part else each[0]
    )
    return [[launch for _, launch in group] for _, group in groups]
