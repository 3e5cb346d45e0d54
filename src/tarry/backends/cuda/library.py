"""What a step asks for when a library, and no generated kernel, does its work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from tarry.backends.cuda.steps import Address

Enqueue: TypeAlias = Callable[[int, Sequence[int]], None]
"""Puts the work in a stream, given that and the addresses.

The stream may be capturing a graph, so it must neither allocate nor wait.
"""


class Routine(Hashable, Protocol):
    """A library's operation with all but its addresses decided. Equal routines are one."""

    def prepare(self, ordinal: int) -> Enqueue:
        """It is called with that GPU's context current, and never during a capture."""


class LibraryCall(NamedTuple):
    """A step's `calls` may give these among the calls of kernels."""

    routine: Routine
    addresses: tuple[Address, ...]
