"""What can go wrong in a run, and which of its results each failure belongs to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.errors import ArgumentError, EvaluationError, IndexingError, Origin, TarryError
from tarry.core.sizes import Symbol
from tarry.core.source import Source
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.runtime.outline import Job, outline, value_of
from tarry.runtime.wording import in_bytes


class HostError(EvaluationError, np.linalg.LinAlgError):
    """A decomposition, a solver or a transform refused its operands."""


class AllocationError(TarryError, MemoryError):
    """There is not enough memory for a value."""


def index_error(check: Node, index: int, extent: int, source: Source | None) -> Exception:
    """What a `check_index` node fails with."""
    axis = check.attributes[1]
    if isinstance(axis, str):
        return ArgumentError(axis, source=source)
    message = f"index {index} is out of bounds for axis {axis} with size {extent}"
    return IndexingError(message, source=source)


def allocation_error(
    job: Job, symbols: Mapping[Symbol, int], cause: MemoryError
) -> AllocationError:
    """Blames the largest value that the program stores."""

    def nbytes(node: Node) -> int:
        return value_of(node.dtype.nbytes(sizes.product(node.shape)), symbols)

    kernels = outline(job).kernels
    stored = [node for node in job.graph.outputs if node.primitive.family is not Family.INPUT]
    for kernel in kernels:
        lengths = {use.length for use in kernel.writes if not use.is_in_place}
        stored += [node for node in kernel.nodes[::-1] if sizes.product(node.shape) in lengths][:1]
    # A back end that names no kernels stores everything.
    largest = max(stored if kernels and stored else job.graph.nodes, key=nbytes)
    shape = tuple(value_of(extent, symbols) for extent in largest.shape)
    details = f". {cause.message}" if isinstance(cause, TarryError) else ""
    return AllocationError(
        f"there is not enough memory for a {largest.dtype} tensor of shape {shape}, which needs "
        f"{in_bytes(nbytes(largest))}{details}",
        origins=[Origin("it", largest.source)] if largest.source else [],
    )


def spread(
    graph: Graph, failures: dict[Node, Exception], outputs: Sequence[Buffer]
) -> list[Buffer]:
    """The outputs, with an error on each that depends on one of the `failures`."""
    for node in graph.nodes:
        for operand in node.operands:
            # This replaces a node's own failure: what is made from a failure means nothing.
            if operand in failures:
                failures[node] = failures[operand]
                break
    return [
        _failed(buffer, failures[node]) if node in failures else buffer
        for node, buffer in zip(graph.outputs, outputs)
    ]


def _failed(buffer: Buffer, error: Exception) -> Buffer:
    """A buffer of its own for the error, since `buffer` may also belong to a sound value."""
    is_remote = isinstance(buffer, DeviceBuffer)
    failed = Buffer(0, buffer.nbytes, None) if is_remote else Buffer.borrow(np.asarray(buffer))
    failed.error = error
    return failed
