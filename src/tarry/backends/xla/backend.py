"""The back end itself, and what it offers beyond programs: placing shards and reading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.backends.facts import KernelFacts, ProgramFacts
from tarry.backends.xla import buffers, export
from tarry.backends.xla.buffers import Extents, Index, Layout, XlaBuffer
from tarry.backends.xla.devices import platform_of
from tarry.backends.xla.program import XlaProgram
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.mesh import Mesh, Sharding
from tarry.core.sizes import Shape, Size, Symbol
from tarry.ir.attributes import symbols_in
from tarry.ir.graph import Graph


class XlaBackend:
    """Fusion is XLA's own affair, so `fuse` changes nothing, and a program counts as one kernel."""

    def __init__(self, device: Device) -> None:
        self.platform = platform_of(device)

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> XlaProgram:
        return XlaProgram(graph, donated, self.platform)

    def describe(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ProgramFacts:
        return ProgramFacts((KernelFacts(graph.nodes, ("xla",), (), (), code=graph),))

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str:
        typical = {symbol: symbol.hint for node in graph.nodes for symbol in symbols_in(node)}
        return self.compile(graph, donated, fuse).text(stage, typical)

    def export(
        self,
        graph: Graph,
        arguments: Sequence[Symbol | tuple[Shape, DType]],
        constants: Sequence[Buffer],
        scalars: Callable[[Callable[[Size], Any]], Sequence[Any]],
    ) -> Any:
        """A module for every size, as `jax.export` gives it: see `export.Module`."""
        return export.exported(export.Module(graph, arguments, constants, scalars), self.platform)

    def local_devices(self, mesh: Mesh) -> list[int]:
        """The numbers of this process's devices in a mesh. It raises if there are too few."""
        self.platform.mesh(mesh)
        return self.platform.local_devices(mesh)

    def place(
        self,
        shape: Extents,
        dtype: DType,
        sharding: Sharding,
        read: Callable[[Index], NDArray[Any]],
    ) -> Buffer:
        """A sharded value. `read` is asked once for each part that this process holds."""
        return buffers.upload(Layout.of(self.platform, shape, dtype, sharding), read)

    def shape_of(self, buffer: Buffer) -> Extents:
        assert isinstance(buffer, XlaBuffer)
        return buffer.layout.shape

    def local_tiles(self, buffer: Buffer) -> list[tuple[int, Index, NDArray[Any]]]:
        """Each of this process's devices, its part of a sharded value, and a copy of that part."""
        assert isinstance(buffer, XlaBuffer)
        dtype = buffer.layout.dtype.numpy
        return [
            (number, index, np.array(buffers.unpadded(tile, index), dtype))
            for number, index, tile in buffer.local_tiles()
        ]
