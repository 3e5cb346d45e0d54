"""Threefry-2x32 with 20 rounds: 64 random bits for each 64-bit counter and key.

It is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011). It
needs only 32-bit additions, rotations and exclusive ors, which every vector unit has.
"""

from __future__ import annotations

from tarry.core.dtypes import uint32, uint64
from tarry.frontend.formulas import Term
from tarry.ir.primitives import SHIFT_LEFT, SHIFT_RIGHT, XOR

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA

Words = tuple[Term, Term]
"""The low and the high uint32 of a uint64."""


def words_of(value: Term) -> Words:
    return value.astype(uint32), value.apply(SHIFT_RIGHT, 32).astype(uint32)


def joined(words: Words) -> Term:
    return words[0].astype(uint64) | words[1].astype(uint64).apply(SHIFT_LEFT, 32)


def threefry(key: Words, counter: Words) -> Words:
    schedule = (*key, key[0].apply(XOR, key[1]).apply(XOR, _PARITY))
    low, high = counter[0] + schedule[0], counter[1] + schedule[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            low = low + high
            rotated = high.apply(SHIFT_LEFT, distance) | high.apply(SHIFT_RIGHT, 32 - distance)
            high = rotated.apply(XOR, low)
        low, high = low + schedule[group % 3], high + (schedule[(group + 1) % 3] + group)
    return low, high
