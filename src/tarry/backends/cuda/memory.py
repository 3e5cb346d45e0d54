"""The pool that recycles a GPU's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tarry.backends.cuda import driver

# What cuMemAlloc guarantees, and cuBLASLt asks of its workspace.
ALIGNMENT = 256
# The share of a GPU's memory that may lie idle before other libraries get some of it back.
IDLE_SHARE = 1 / 16


class Block(NamedTuple):
    address: int
    capacity: int


def capacity_for(nbytes: int) -> int:
    """Eight capacities to an octave: at most an eighth is wasted, and near sizes share blocks."""
    step = 1 << nbytes.bit_length() >> 4 if nbytes > 16 * ALIGNMENT else ALIGNMENT
    return -(-nbytes // step) * step or ALIGNMENT


class Pool:
    """Idle blocks by capacity. Work in the stream may still be using them.

    It takes no lock: finalisers call it at any moment, and each list operation is atomic.
    """

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._idle: defaultdict[int, list[Block]] = defaultdict(list)
        self._arenas: list[Block] = []
        self._given_up: set[int] = set()
        self._held: set[Block] = set()

    @property
    def held_bytes(self) -> int:
        """Idle or not."""
        return sum(block.capacity for block in self._held.copy())

    @property
    def idle_bytes(self) -> int:
        return sum(capacity * len(blocks) for capacity, blocks in self._idle.copy().items())

    def take(self, nbytes: int) -> Block:
        try:
            return self._idle[capacity_for(nbytes)].pop()
        except IndexError:
            return self._fresh(nbytes)

    def give_back(self, block: Block) -> None:
        self._idle[block.capacity].append(block)

    def take_arena(self, nbytes: int) -> Block:
        """The same block as last time if that is large enough, so that graphs need no change."""
        try:
            block = self._arenas.pop()
        except IndexError:
            return self.take(nbytes)
        if block.capacity >= nbytes:
            return block
        self.give_back(block)
        return self.take(nbytes)

    def give_back_arena(self, block: Block) -> None:
        self._arenas.append(block)

    def free_idle(self) -> None:
        self._free([*self._idle.copy().values(), self._arenas])

    def _fresh(self, nbytes: int) -> Block:
        if self.idle_bytes > IDLE_SHARE * self._memory:
            # A capacity that comes back after being given up is part of a loop, and so it stays.
            idle = {each: blocks for each, blocks in self._idle.copy().items() if blocks}
            self._free([blocks for each, blocks in idle.items() if each not in self._given_up])
            self._given_up.update(idle)
        capacity = capacity_for(nbytes)
        try:
            block = Block(driver.allocate(capacity), capacity)
        except MemoryError:
            if self.idle_bytes or self._arenas:
                raise
            # The eighth that rounding wastes may be all that is in the way.
            capacity = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
            block = Block(driver.allocate(capacity), capacity)
        self._held.add(block)
        return block

    def _free(self, shelves: Iterable[list[Block]]) -> None:
        doomed = []
        for shelf in shelves:
            try:
                while True:
                    doomed.append(shelf.pop())
            except IndexError:
                continue
        if doomed:
            # The driver does not promise to wait for the kernels that still use them.
            driver.wait_for_context()
        for block in doomed:
            self._held.discard(block)
            driver.free(block.address)
