"""A GPU's memory, while another library can reach it too."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.backends.cuda import buffers
from tarry.backends.cuda.buffers import CudaBuffer
from tarry.backends.cuda.devices import gpu_of
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.errors import ExchangeError
from tarry.frontend import views
from tarry.frontend.views import View
from tarry.ir import build
from tarry.ir.node import Node
from tarry.runtime.evaluate import evaluate
from tarry.runtime.host import concrete

# As DLPack numbers them. A greater number is a stream's handle.
_NO_STREAM, _LEGACY_STREAM = -1, 1


class GpuArray(np.ndarray[Any, Any]):
    """An array at a GPU's addresses, so that NumPy can work out views, overlaps and capsules.

    The host must never read its elements, as a debugger or a traceback would to show it.
    """

    def __repr__(self) -> str:
        return f"GpuArray(shape={self.shape}, dtype={self.dtype})"

    __str__ = __repr__


class Export(Buffer):
    """What the consumers of Tarry's own memory hold."""

    __slots__ = ("__weakref__", "_gpu")

    def __init__(self, memory: NDArray[Any], device: Device) -> None:
        self._gpu = gpu_of(device)
        super().__init__(memory.ctypes.data, memory.nbytes, memory)

    def __del__(self) -> None:  # type: ignore[override]
        # A consumer lets go when its work is in its streams, not when that work is done.
        self._gpu.note_foreign_work()


def holds(node: Node, device: Device) -> bool:
    return isinstance(node.payload, CudaBuffer) and node.payload.device is device


def opened(node: Node) -> NDArray[Any]:
    """The memory of data on a GPU that nothing else holds."""
    node.payload.arrive()
    # In a new buffer, since a copy that the host has kept is about to go stale.
    buffer = node.payload = node.payload.hand_over()
    whole = Buffer(buffer.pointer, buffer.nbytes, buffer)
    return whole.array(concrete(node.shape, {}), node.dtype).view(GpuArray)


def loan(memory: NDArray[Any], device: Device) -> CudaBuffer:
    return CudaBuffer.at(memory.ctypes.data, memory.nbytes, device, memory)


def overwrite(memory: NDArray[Any], view: View, value: Node, device: Device) -> None:
    """Store data in a view of shared memory, and wait, so that any stream can see it."""
    gpu, address = gpu_of(device), memory.ctypes.data
    if not value.payload.is_owned:  # It may overlap the target.
        value = build.data(value.payload.copy(), value.shape, value.dtype)
    if view:
        value = views.write(_donated(memory, value, device), view, value)
        evaluate([value], device)
    if getattr(value.payload, "pointer", None) != address:
        buffers.write(gpu, address, value.payload)
        gpu.wait()


def _donated(memory: NDArray[Any], like: Node, device: Device) -> Node:
    """Data that an update may overwrite, and that so moves only the elements that it changes."""
    buffer = loan(memory, device)
    buffer.is_owned = True
    return build.data(buffer, memory.shape, like.dtype)


def capsule_from(producer: Any, device: Device, **request: Any) -> Any:
    """The producer makes Tarry's stream wait until the elements are ready."""
    gpu = gpu_of(device)
    with gpu:  # PyTorch exports only from the current device.
        try:
            return producer.__dlpack__(stream=int(gpu.stream), **request)
        except TypeError:  # It predates the other keywords.
            return producer.__dlpack__(stream=int(gpu.stream))


def check_stream(stream: Any) -> None:
    is_number = isinstance(stream, int) and not isinstance(stream, bool)
    if stream is not None and not (is_number and (stream == _NO_STREAM or 0 < stream < 1 << 64)):
        raise ExchangeError(
            f"{stream!r} is no CUDA stream: pass its handle as an int, 1 or None for the legacy "
            "default stream, 2 for the thread's own, or -1 for no synchronisation"
        )


def hand_over(device: Device, stream: int | None) -> None:
    """Make a consumer's stream wait until the elements are ready."""
    if stream != _NO_STREAM:
        gpu_of(device).hold_back(stream or _LEGACY_STREAM)
