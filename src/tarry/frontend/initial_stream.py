"""The stream that layers take their first weights from.

It is apart from the user's, so that making a layer changes no other draw. Its values are lazy
functions of their places, so weights that are overwritten before they are read are never computed.
"""

from __future__ import annotations

import math
import threading

from tarry.core.dtypes import float32, uint32
from tarry.frontend import creation, manipulation
from tarry.frontend.tensor import Tensor

_PERIOD = 1 << 32


class InitialStream:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.restart(0)

    def restart(self, seed: int) -> None:
        with self._lock:
            # The hash leaves zero at zero, so the count starts from one.
            self._key, self._next = (seed ^ seed >> 32) * 0x2545F491 % _PERIOD, 1

    def take(self, shape: tuple[int, ...]) -> Tensor:
        """float32 strictly between 0 and 1: a Weyl sequence through MurmurHash3's mixer."""
        count = math.prod(shape)
        with self._lock:
            key, start, self._next = self._key, self._next, (self._next + count) % _PERIOD
        places = manipulation.reshape(creation.iota((count,), dtype=uint32), shape)
        bits = (places + start) * 0x9E3779B9
        bits = (bits ^ (bits >> 16) ^ key) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        return ((bits >> 9).astype(float32) + 0.5) * 2.0**-23
