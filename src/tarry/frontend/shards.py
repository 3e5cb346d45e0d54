"""Where a tensor's elements are, and the parts of them that this process holds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from tarry.core.device import Device
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.errors import TraceError
from tarry.core.mesh import Sharding
from tarry.frontend import reading, record, storage
from tarry.frontend.storage import Storage, static
from tarry.frontend.views import Window
from tarry.ir import placement, primitives
from tarry.ir.node import Node
from tarry.ir.tape import successor
from tarry.runtime import transfers
from tarry.runtime.backends import xla_backend
from tarry.runtime.evaluate import graph_lock
from tarry.runtime.placement import known_sharding

if TYPE_CHECKING:
    from tarry.frontend.tensor import Tensor


class Shard(NamedTuple):
    """The part of a tensor that one device holds: see `Tensor.local_shards`.

    >>> (shard,) = ty.arange(3).local_shards
    >>> shard.data.tolist(), shard.index
    ([0, 1, 2], (slice(0, 3, None),))
    """

    data: NDArray[Any]
    """A read-only copy of its elements."""
    index: tuple[slice, ...]  # type: ignore[assignment]
    """Where they are in the tensor."""
    device: int
    """The number of the device in the mesh."""
    replica: int
    """Where that device comes among those that hold the same part. Just one has 0."""


def moving_to(device: Device, x: Tensor, cell: Storage) -> Tensor:
    """The evaluated `x`, or a tensor like it whose buffer suits another device."""
    copy = buffer = cell.node.payload
    if device.kind == "cuda":
        transfers.require(device)
        copy = transfers.buffer_for(device, buffer)
    elif isinstance(buffer, DeviceBuffer) and buffer.error is None:
        # A copy of its own: a program on the host may yet overwrite the one that the buffer keeps.
        copy = buffer.download()
    if copy is buffer:
        return x
    with graph_lock():
        node = successor(cell.node, copy)
    made = record.tensor_on(Storage(node, cell.dtype, cell.device, cell.recording), x._view)
    made._names = x._names
    return made


def _sharded_value(x: Tensor) -> Node | None:
    """The evaluated value of `x`, in a buffer of its own shape, if it is sharded."""
    if x.device.kind != "xla":
        return None
    if reading.has_no_value(x):
        raise TraceError(
            "cannot ask for a sharding inside a compiled function: one trace serves every "
            "sharding of its inputs. Ask outside, or say what it is to be with ty.shard",
            origins=record.origins(("the tensor", x)),
        )
    cell = reading.settled(x, "ask for a sharding")
    storage.raise_error_of(cell)
    node = cell.node
    if not isinstance(node.payload, DeviceBuffer) or node.payload.sharding is None:
        return None
    is_as_held = xla_backend(x.device).shape_of(node.payload) == node.shape
    if is_as_held and not x._view:
        return node
    # How a view is sharded is the partitioner's choice, unless it only reorders the axes.
    value = record.stored(x)
    if is_as_held and (reordered := _reordered(node.payload.sharding, node, x)):
        value = placement.shard(value, reordered)
    elif value is node:
        value = Node(primitives.RESHAPE, (node,), (), node.shape, node.dtype)
    made = reading.settled(record.result(value, x.device), "ask for a sharding").node
    return made if known_sharding(made) else None


def _reordered(sharding: Sharding, base: Node, x: Tensor) -> Sharding | None:
    window, *others = x._view
    if others or not isinstance(window, Window) or set(window.steps) - {1}:
        return None
    axes = [axis for axis in window.axes if axis is not None]
    if len(window.axes) != len(base.shape) or window.shape != tuple(base.shape[k] for k in axes):
        return None
    return Sharding(sharding.mesh, [sharding.spec[axis] for axis in axes])


def sharding_of(x: Tensor) -> Sharding | None:
    if x.device.kind == "xla" and not reading.has_no_value(x):
        node = x._storage.node
        # One that was asked for needs no evaluation.
        if node.primitive is primitives.SHARD and not x._view:
            return known_sharding(node)
        del node
    value = _sharded_value(x)
    return None if value is None else known_sharding(value)


def local_shards(x: Tensor) -> list[Shard]:
    value = _sharded_value(x)
    if value is None:
        return [Shard(x.numpy(), tuple(slice(0, extent) for extent in static(x._shape)), 0, 0)]
    shards = []
    for device, index, tile in xla_backend(x.device).local_tiles(value.payload):
        data = tile.astype(x.dtype.numpy, copy=False)
        data.flags.writeable = False
        shards.append(Shard(data, index, device, value.payload.sharding.replica(device)))
    return shards
