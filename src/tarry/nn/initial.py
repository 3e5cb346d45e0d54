"""The weights that a layer starts with.

They are lazy functions of each element's place in one stream, so the same program gets the same
weights in every run, and weights that are overwritten before they are read are never computed.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tarry as ty

PERIOD = 1 << 32

_placeholders = ContextVar("tarry.nn.placeholders", default=False)


class _Stream:
    """Hands out consecutive stretches of the counter."""

    def __init__(self) -> None:
        self._next = 1  # The hash leaves zero at zero.
        self._lock = threading.Lock()

    def take(self, count: int) -> int:
        with self._lock:
            start, self._next = self._next, (self._next + count) % PERIOD
        return start


_stream = _Stream()


@contextmanager
def placeholders() -> Iterator[None]:
    """For layers that will be given a checkpoint: they do not even record their draws."""
    token = _placeholders.set(True)
    try:
        with ty.options(eager=False):
            yield
    finally:
        _placeholders.reset(token)


def uniform(shape: tuple[int, ...], bound: float) -> ty.Tensor:
    """Values spread evenly between `-bound` and `bound`."""
    if _placeholders.get():
        return ty.zeros(shape)
    return _cast((_unit(shape) - 0.5) * (2 * bound))


def normal(shape: tuple[int, ...], deviation: float = 1.0) -> ty.Tensor:
    """Normal values about zero, by the Box-Muller transform."""
    if _placeholders.get():
        return ty.zeros(shape)
    radius = ty.sqrt(-2.0 * ty.log(_unit(shape)))
    return _cast(radius * ty.cos(2 * math.pi * _unit(shape)) * deviation)


def _unit(shape: tuple[int, ...]) -> ty.Tensor:
    """float32 values strictly between 0 and 1: a Weyl sequence through MurmurHash3's mixer."""
    count = math.prod(shape)
    bits = (
        ty.reshape(ty.iota((count,), dtype=ty.uint32), shape) + _stream.take(count)
    ) * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return ((bits >> 9).astype(ty.float32) + 0.5) * 2.0**-23


def _cast(values: ty.Tensor) -> ty.Tensor:
    """To the default float, which an option can change."""
    return values.astype(ty.zeros(()).dtype, copy=False)
