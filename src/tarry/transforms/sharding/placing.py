"""`shard` and `unshard`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import processes
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from tarry.core.mesh import Entry, Mesh, Sharding, mapped_mesh
from tarry.frontend import importing, reading, record, storage
from tarry.frontend.storage import static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, placement
from tarry.ir.graph import in_order
from tarry.ir.node import Node
from tarry.ir.tape import is_differentiated
from tarry.runtime.backends import xla_backend
from tarry.runtime.evaluate import graph_lock
from tarry.runtime.placement import known_sharding

Reader = Callable[[tuple[slice, ...]], NDArray[Any]]


def refuse_in_shard_map(name: str) -> None:
    if mapped_mesh.get() is not None:
        raise TraceError(
            f"cannot call ty.{name} inside a function for ty.shard_map, whose tensors are single "
            "shards: call it outside, or use ty.all_gather"
        )


def sharding_for(x: Tensor, mesh: Mesh, spec: Sequence[Entry]) -> Sharding:
    sharding = Sharding(mesh, spec)
    if len(spec) != x.ndim:
        raise ShapeError(
            f"the spec {tuple(spec)} needs one entry for each axis of {record.describe(x)}: "
            "write None for an axis that is not split",
            origins=record.origins(("the tensor", x)),
        )
    xla_backend(mesh.device).local_devices(mesh)
    return sharding


def like(x: Tensor, value: Node, beside: Mesh | Tensor) -> Tensor:
    """A tensor of `value` on the device of `beside`, with the dtype and the names of `x`."""
    made = record.result(value, beside.device, x.dtype)
    made._names = x._names
    return made


def from_shards(shape: Sequence[int], dtype: DType, sharding: Sharding, read: Reader) -> Tensor:
    """A sharded tensor. `read` is asked once for each part that this process holds."""
    return record.result(_placed(tuple(shape), dtype, sharding, read), sharding.mesh.device)


def _placed(shape: tuple[int, ...], dtype: DType, sharding: Sharding, read: Reader) -> Node:
    buffer = xla_backend(sharding.mesh.device).place(shape, dtype, sharding, read)
    storage.imported(buffer.nbytes)
    return build.data(buffer, shape, dtype)


def _is_followed(x: Tensor) -> bool:
    """Whether a trace or a gradient has to see what is done to `x`."""
    with graph_lock():
        return storage.active_recording() is not None or is_differentiated(x._storage.node)


def _is_spread(value: Node) -> bool:
    """Whether anything that a value is made from is sharded."""
    with graph_lock():
        return any(known_sharding(node) or placement.place_of(node) for node in in_order([value]))


def _on_host(x: Tensor) -> NDArray[Any]:
    """The elements in the dtype that they are stored as."""
    cell = reading.settled(x, "shard a tensor")
    storage.raise_error_of(cell)
    return record.array_on(cell.node.payload.array(static(cell.node.shape), cell.node.dtype), x)


def shard(x: Any, mesh: Mesh, spec: Sequence[Entry], minibatch: bool = False) -> Tensor:
    """A copy of `x` that is spread over a mesh, and stays so when it is written to.

    `spec` has an entry for each axis: None, the axis of the mesh that splits it, or a tuple of
    those. The tensor is repeated along the mesh's other axes. Sizes need not divide evenly. Data
    is placed at once, and for a pending value this tells the partitioner where to compute it.

    Every process passes the same `x`. With `minibatch`, each passes its own rows instead, and the
    result has those of all, in the order of their ranks.

    >>> mesh = ty.Mesh({"data": 4})
    >>> x = ty.shard(ty.arange(6), mesh, ("data",))  # doctest: +SKIP
    >>> [part.data.tolist() for part in x.local_shards]  # doctest: +SKIP
    [[0, 1], [2, 3], [4, 5], []]
    """
    refuse_in_shard_map("shard")
    x = importing.as_tensor(x)
    sharding = sharding_for(x, mesh, spec)
    if not isinstance(minibatch, bool):
        raise DTypeError(f"minibatch is True or False, not {minibatch!r}")
    if minibatch and not (spec and sharding.spec[0]):
        raise ArgumentError(
            f"with minibatch=True the first axis must be split, and the spec is {sharding.spec}"
        )
    if minibatch and processes.process_count() > 1:
        return like(x, _global_batch(x, sharding), mesh)
    if _is_followed(x):
        return like(x, placement.shard(record.stored(x), sharding), mesh)
    cell = storage.resolve(x._storage)
    before, is_pending = known_sharding(cell.node), storage.is_pending(cell)
    if before == sharding and not x._view:
        return like(x, cell.node, mesh)
    is_on_devices = is_pending or isinstance(cell.node.payload, DeviceBuffer)
    # What one process has computed alone goes by way of the host, to be compared with the others'.
    is_alone = processes.process_count() > 1 and not _is_spread(cell.node)
    can_move = x.device is mesh.device and (not before or before.mesh.size == mesh.size)
    if is_on_devices and can_move and not is_alone:
        made = like(x, placement.shard(record.stored(x), sharding), mesh)
        return made if is_pending else made.eval()
    whole = _on_host(x)
    if is_alone:
        _require_agreement(whole)
    value = _placed(whole.shape, x.storage_dtype, sharding, whole.__getitem__)
    return like(x, value, mesh)


def _require_agreement(whole: NDArray[Any]) -> None:
    elements = np.ascontiguousarray(whole).reshape(-1).view(np.uint8)
    summary = f"{whole.dtype}{whole.shape} {zlib.crc32(elements.data)}"
    summaries = processes.exchange("ty.shard", summary)
    if other := next((rank for rank, each in enumerate(summaries) if each != summaries[0]), None):
        raise ArgumentError(
            f"every process must pass the same tensor to ty.shard, and ranks 0 and {other} pass "
            "different ones: call ty.random.seed with one seed in all of them, or, for each "
            "process's own rows, pass minibatch=True"
        )


def _global_batch(x: Tensor, sharding: Sharding) -> Node:
    if _is_followed(x):
        raise TraceError(
            "minibatch=True places data, which a compiled function or a gradient cannot follow: "
            "shard the batch first, and pass the result"
        )
    own, count, mesh = _on_host(x), processes.process_count(), sharding.mesh
    kinds = processes.exchange("ty.shard(minibatch=True)", f"{x.storage_dtype}{list(own.shape)}")
    if other := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), None):
        raise ShapeError(
            f"with minibatch=True every process must pass the same shape and dtype, and rank 0 "
            f"passes {kinds[0]} where rank {other} passes {kinds[other]}"
        )
    rows = len(own)
    shape = (rows * count, *own.shape[1:])
    for device in range(mesh.size):
        part, rank = sharding.index(device, shape)[0], device * count // mesh.size
        if (
            part.start < part.stop
            and not rank * rows <= part.start < part.stop <= (rank + 1) * rows
        ):
            raise ShapeError(
                f"with minibatch=True each device must hold rows of its own process alone, and "
                f"device {device} of rank {rank} would hold rows {part.start} to {part.stop - 1} "
                f"of {count} times {rows}: split the first axis along the first axes of the mesh, "
                "and pass a number of rows that divides evenly among a process's devices"
            )
    first = processes.process_rank() * rows

    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        return own[index[0].start - first : index[0].stop - first, *index[1:]]

    return _placed(shape, x.storage_dtype, sharding, read)


def unshard(x: Tensor) -> Tensor:
    """A copy of `x` that is whole, on one device of each process. Every process must call it.

    >>> ty.unshard(ty.arange(3)).sharding is None
    True
    """
    refuse_in_shard_map("unshard")
    x = importing.as_tensor(x)
    if x.device.kind != "xla":
        return x.copy()
    is_data = not (_is_followed(x) or storage.is_pending(x._storage))
    made = like(x, placement.shard(record.stored(x), x.device), x)
    return made.eval() if is_data else made
