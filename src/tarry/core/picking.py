"""Picking the same few items from many sequences, without a loop in Python."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, but giving a sequence for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    if not positions:
        return operator.itemgetter(slice(0))
    return operator.itemgetter(slice(positions[0], positions[0] + 1 or None))
