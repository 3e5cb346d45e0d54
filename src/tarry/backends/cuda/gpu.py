"""One GPU: its context, the stream that all its work goes in, and its memory."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from tarry.backends.cuda import devices, driver, nvrtc
from tarry.backends.cuda.driver import Handle
from tarry.backends.cuda.memory import Block, Pool
from tarry.core.buffer import Buffer
from tarry.core.device import Device, ordinal_of
from tarry.core.errors import TarryError
from tarry.core.metrics import counters

# Host memory is kept alive for this many small uploads, so that none of them has to wait.
MOST_UPLOADS = 256
SMALL_UPLOAD_BYTES = 1 << 18

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class GpuMemoryError(TarryError, MemoryError):
    """A GPU's memory is full."""


class Gpu:
    """Inside `with gpu:` its context is current. The thread gets back the one that it had before.

    All threads share one stream. So memory can be reused as soon as its last use is in that
    stream, and no finaliser has to call the driver.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.ordinal = device, ordinal_of(device)
        self.facts = driver.facts_of(self.ordinal)
        nvrtc.check_architecture(self.facts.architecture, self.facts.name)
        self.context = driver.primary_context(self.ordinal)
        self.lock = threading.RLock()
        """Held while a program goes into the stream, so that all programs can share an arena."""
        self.pool = Pool(self.facts.memory)
        self._foreign_work = self._finished_foreign_work = object()
        self._in_transit: dict[object, Buffer] = {}
        """Host memory that the driver may use until a wait for the stream has succeeded."""
        self._retired: list[tuple[Callable[[Handle], None], Handle]] = []
        with self:
            # PyTorch works in the legacy stream by default, and so takes turns with this one.
            self.stream = driver.create_stream(follows_legacy=True)

    def __enter__(self) -> None:
        if devices.is_inherited:
            raise devices.fork_error()
        driver.push_context(self.context)

    def __exit__(self, *_: object) -> None:
        driver.pop_context()

    def wait(self) -> None:
        copies = list(self._in_transit)
        with self:
            driver.wait_for_stream(self.stream)
        for copy in copies:
            self._in_transit.pop(copy, None)

    def hold_back(self, stream: int) -> None:
        """Make another library's stream wait for the work that is now in this one."""
        with self, driver.event(self.stream) as mark:
            driver.hold_until(driver.stream_at(stream), mark)

    def upload(self, target: int, source: Buffer) -> None:
        with self:
            if source.nbytes:
                driver.upload(target, source.address, source.nbytes, self.stream)
        self._in_transit[object()] = source
        if source.nbytes > SMALL_UPLOAD_BYTES or len(self._in_transit) > MOST_UPLOADS:
            self.wait()

    def download(self, source: int, nbytes: int) -> Buffer:
        target = Buffer.allocate(nbytes)
        with self:
            self.wait_for_foreign_work()
            if nbytes:
                driver.download(target.address, source, nbytes, self.stream)
        self._in_transit[object()] = target
        self.wait()
        return target

    def copy(self, target: int, origin: Gpu, source: int, nbytes: int) -> None:
        """From the memory of `origin`, which may be this GPU."""
        with origin:
            origin.wait_for_foreign_work()
        if nbytes and origin is self:
            with self:
                driver.copy(target, source, nbytes, self.stream)
        elif nbytes:
            # Each pool reuses memory in the order of its own stream alone.
            origin.wait()
            with self:
                ends = (target, self.context), (source, origin.context)
                driver.copy_between(*ends, nbytes, self.stream)
                driver.wait_for_stream(self.stream)

    def note_foreign_work(self) -> None:
        """Another library has given memory back, and its streams may still be using it."""
        self._foreign_work = object()

    def wait_for_foreign_work(self) -> None:
        """Call it between getting hold of memory and using it."""
        if (latest := self._foreign_work) is not self._finished_foreign_work:
            driver.wait_for_context()
            self._finished_foreign_work = latest

    def allocate(self, nbytes: int, *, is_arena: bool = False) -> Block:
        take = self.pool.take_arena if is_arena else self.pool.take
        try:
            block = self.insist(take, nbytes)
        except MemoryError:
            raise self.shortage(nbytes) from None
        counters.bytes_allocated += nbytes
        return block

    def insist(self, action: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `action`, and if it runs out of memory, make room and call it once more.

        The driver needs memory of its own for code, for graphs and for a kernel's stack.
        """
        try:
            return action(*arguments)
        except MemoryError:
            pass  # The traceback must be gone before the pool is emptied: it may hold memory.
        self.make_room()
        return action(*arguments)

    def shortage(self, wanted: int) -> GpuMemoryError:
        return GpuMemoryError(
            f"{self.device} is out of memory: {_in_mebibytes(wanted)} are wanted, and "
            f"{_in_mebibytes(driver.free_memory())} of its {_in_mebibytes(self.facts.memory)} "
            f"are free. Tarry holds {_in_mebibytes(self.pool.held_bytes)}"
        )

    def make_room(self) -> None:
        """Give the driver back all that is not in use."""
        self.wait()
        gc.collect()  # A cycle may be all that holds a tensor.
        self.destroy_retired()
        self.pool.free_idle()

    def retire(self, destroy: Callable[[Handle], None], handle: Handle) -> None:
        """Have a module or a graph destroyed at some later time. It is safe in a finaliser."""
        self._retired.append((destroy, handle))

    def destroy_retired(self) -> None:
        with self.lock:
            due = self._retired[:]
            if due:
                del self._retired[: len(due)]
                driver.wait_for_stream(self.stream)
            for destroy, handle in due:
                destroy(handle)


def _in_mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
