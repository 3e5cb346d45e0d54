"""Values on their way to a GPU."""

from __future__ import annotations

from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.ir.tape import successor
from tarry.runtime.evaluate import graph_lock


def buffer_for(device: Device, buffer: Buffer) -> Buffer:
    """A buffer for a tensor on `device`. On a GPU it will not keep the original alive for long."""
    if device.kind != "cuda" or buffer.error is not None:
        return buffer
    from tarry.backends.cuda.buffers import CudaBuffer  # Deferred: `import tarry` must be quick.

    is_there = isinstance(buffer, CudaBuffer) and buffer.device is device and buffer.is_owned
    return buffer if is_there else CudaBuffer.bound_for(device, buffer)


def require(device: Device) -> None:
    """Raise if `device` is a GPU that cannot be used."""
    if device.kind == "cuda":
        from tarry.backends.cuda.devices import gpu_of  # Deferred, as above.

        gpu_of(device)


def node_for(device: Device, node: Node) -> Node:
    """Data with its `buffer_for` the device. Any other node is unchanged."""
    if device.kind != "cuda" or node.primitive is not DATA:
        return node
    with graph_lock():
        return successor(node, buffer_for(device, node.payload))
