"""Tensors' values in a GPU's memory, and their way there and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tarry.backends.cuda.devices import gpu_of
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import DType
from tarry.core.errors import EvaluationError

if TYPE_CHECKING:
    from tarry.backends.cuda.gpu import Gpu
    from tarry.backends.cuda.memory import Block

_LOST = EvaluationError(
    "this value was lost: an error stopped the update that was reusing its memory", source=None
)


class CudaBuffer(DeviceBuffer):
    """One that is only `bound_for` a device needs no driver until it has to arrive."""

    __slots__ = ("__weakref__", "_block", "_source", "device", "gpu", "pointer")

    def __init__(self, nbytes: int, device: Device) -> None:
        self._block: Block | None = None
        super().__init__(nbytes)
        self.device, self.pointer = device, 0
        self.gpu: Gpu | None = None
        """None until the elements are at `pointer`."""
        self._source: Buffer | None = None

    @staticmethod
    def on(gpu: Gpu, nbytes: int) -> CudaBuffer:
        """With any contents. The GPU's context must be current."""
        buffer = CudaBuffer(nbytes, gpu.device)
        block = buffer._block = gpu.allocate(nbytes)
        buffer.gpu, buffer.pointer = gpu, block.address
        return buffer

    @staticmethod
    def at(pointer: int, nbytes: int, device: Device, owner: Any) -> CudaBuffer:
        """Memory that another library can reach. `owner` keeps it alive."""
        buffer = CudaBuffer(nbytes, device)
        buffer.gpu, buffer.pointer = gpu_of(device), pointer
        buffer._owner, buffer.is_owned = owner, False
        return buffer

    @staticmethod
    def bound_for(device: Device, source: Buffer) -> CudaBuffer:
        """The value of `source`, which it lets go of once it has arrived."""
        buffer = CudaBuffer(source.nbytes, device)
        if isinstance(source, CudaBuffer):
            source = source._source or source
        buffer._source = source if source.is_owned else source.copy()
        return buffer

    @property
    def is_foreign(self) -> bool:
        return self._owner is not None

    def take_over(self, other: CudaBuffer) -> None:
        """Move the memory of `other` here."""
        block, other._block = other._block, None
        self._block, self.pointer, self.gpu = block, other.pointer, other.gpu
        self._owner, self._source = other._owner, other._source

    def arrive(self) -> Gpu:
        """Bring the elements to the GPU, if they are not there yet."""
        gpu = gpu_of(self.device)
        if self.gpu is None:
            with gpu, gpu.lock:
                if self._source is not None:
                    self.take_over(copy_to(gpu, self._source))
        return gpu

    def hand_over(self) -> CudaBuffer:
        """Move the memory to a new buffer. This one is dead, unless what follows goes wrong."""
        heir = CudaBuffer(self.nbytes, self.device)
        heir.take_over(self)
        self.release(_LOST)
        return heir

    def release(self, error: Exception) -> None:
        super().release(error)
        self.__del__()
        self.gpu = self._source = self._owner = None

    def stop_sharing(self) -> None:
        """Keep the present contents in memory of its own."""
        self.take_over(self.copy())

    def download(self) -> Buffer:
        gpu = gpu_of(self.device)  # Reading must not seem to work on a machine that has none.
        if (source := self._source) is not None:
            return source.download() if isinstance(source, DeviceBuffer) else source.copy()
        return gpu.download(self.pointer, self.nbytes)

    def element(self, shape: tuple[int, ...], dtype: DType, index: tuple[int, ...]) -> Buffer:
        if (source := self._source or self._on_host) is not None:
            return CudaBuffer.bound_for(self.device, source.element(shape, dtype, index))
        if dtype.is_packed:
            return super().element(shape, dtype, index)
        start = int(np.ravel_multi_index(index, shape)) * dtype.itemsize if index else 0
        part = CudaBuffer(dtype.itemsize, self.device)
        part.gpu, part.pointer, part.is_owned = self.gpu, self.pointer + start, self.is_owned
        return part.copy()

    def copy(self) -> CudaBuffer:
        if self._source is not None:
            return CudaBuffer.bound_for(self.device, self)
        return copy_to(gpu_of(self.device), self)

    def __del__(self) -> None:  # type: ignore[override]
        block, self._block = getattr(self, "_block", None), None
        if block is not None and self.gpu is not None:
            self.gpu.pool.give_back(block)


def copy_to(gpu: Gpu, source: Buffer) -> CudaBuffer:
    """A copy of a buffer that is anywhere."""
    with gpu:
        buffer = CudaBuffer.on(gpu, source.nbytes)
        gpu.wait_for_foreign_work()
    write(gpu, buffer.pointer, source)
    return buffer


def write(gpu: Gpu, pointer: int, source: Buffer) -> None:
    """Copy a buffer that is anywhere into a GPU's memory."""
    if isinstance(source, CudaBuffer):
        source = source._source or source
    if isinstance(source, CudaBuffer) and source.gpu is not None:
        gpu.copy(pointer, source.gpu, source.pointer, source.nbytes)
    else:
        gpu.upload(pointer, source)
    if not source.is_owned:  # Its owner may change or free it at once.
        gpu.wait()
