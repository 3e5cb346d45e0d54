"""What the driver calls, with every argument written as a size.

Addresses and scalars are symbols like any other, whose values a run supplies.
"""

from __future__ import annotations

from typing import NamedTuple

from tarry.backends.cpu.jit import Library
from tarry.core.sizes import Size, Symbol, Variable

UNBOUNDED = Symbol("unbounded")
SCRATCH = Variable("scratch", UNBOUNDED)


class Slots:
    """The symbols for the words that a run puts in its frame."""

    def __init__(self) -> None:
        self.symbols: dict[tuple[str, int], Symbol] = {}

    def __call__(self, space: str, number: int = 0) -> Symbol:
        if space == "scratch":
            return SCRATCH
        if (space, number) not in self.symbols:
            self.symbols[space, number] = Symbol(f"{space}{number}")
        return self.symbols[space, number]


class Call(NamedTuple):
    libraries: tuple[Library, ...]
    """The code that must stay loaded. The first one's kernel is called."""
    tasks: Size
    work: Size
    """Rough instructions in all the tasks together."""
    scratch: Size
    """The bytes that each thread needs."""
    arguments: tuple[Size, ...]
    shares: tuple[int, ...] = (1,)
    """How the work is likely to divide among the launches that the call makes."""
    barriers: tuple[Size, ...] = ()
    """Tasks that start only when all before them have finished."""
    common: Size = 0
    """The bytes that its tasks share, which lie past the arena's arrays."""
