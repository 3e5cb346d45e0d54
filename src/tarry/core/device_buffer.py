"""Values that stay in a device's memory between programs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType

if TYPE_CHECKING:
    from tarry.core.mesh import Sharding


class DeviceBuffer(Buffer):
    """A handle on elements that a back end holds. Making one allocates nothing on the host.

    - **Reading.** The first use of `address` copies the elements to the host, and the copy is kept.
      So whatever reads a `Buffer` can read this one, and host code never asks which kind it has.
    - **Uploading** is the back end's work: its programs take host buffers too, and may keep the
      device's copy of an owned one in `derived`.
    - **Donation.** `is_owned` says, as ever, that a dead value's memory can be reused. A program
      that does so calls `release`.
    - **Errors** are in `error`, which a program sets before it returns.
    - **Sharing.** The host's copy is never written to, so no other library can share it.
    """

    __slots__ = ("_on_host",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.is_owned = nbytes, True
        self.error = self.derived = self._owner = None
        self._on_host: Buffer | None = None

    def download(self) -> Buffer:
        """A new host buffer with all the elements."""
        raise NotImplementedError

    def copy(self) -> Buffer:
        """A new buffer in the same place."""
        raise NotImplementedError

    def release(self, error: Exception) -> None:
        """Let go of the memory. Reading this buffer raises `error` from now on."""
        self.error, self.is_owned = error, False
        self.derived = self._on_host = None

    @property
    def sharding(self) -> Sharding | None:
        """How the elements are spread over several devices, if they are."""
        return None

    @property
    def is_per_shard(self) -> bool:
        """Whether it is a value of per-shard code, which the host cannot read."""
        return False

    def on_each_device(self, dtype: DType) -> NDArray[Any]:
        """For a 0-d value that may differ from one device to the next: all that it is."""
        return self.array((1,), dtype)

    def on_host(self) -> Buffer:
        # Of two threads that race here, both must get the copy that is kept.
        if self._on_host is None:
            downloaded = self.download()
            self._on_host = self._on_host or downloaded
        return self._on_host

    @property
    def address(self) -> int:  # type: ignore[override]
        return self.on_host().address

    def surrender(self, error: Exception) -> Buffer:
        """For a program on the host, which has worked in the host's copy."""
        heir = self.on_host()
        self.release(error)
        return heir

    def __del__(self) -> None:  # type: ignore[override]
        """Nothing here came from the pool."""
