"""Snapshots of what a function can reach, made to be rechecked at every call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.frontend.symbolic import Symbolic
from tarry.transforms.reach import ATOMS, MISSING, Reach, Slot, read_cell

_chain = itertools.chain.from_iterable
_DEFAULTS = itertools.repeat(MISSING)


def _is_same(old: Any, new: Any) -> bool:
    """Whether no code could tell two values apart, short of asking for their identity."""
    if old is new:
        return True
    old, new = (each.value if isinstance(each, Symbolic) else each for each in (old, new))
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, (float, complex, np.generic)):
        return repr(old) == repr(new)
    return isinstance(old, ATOMS) and bool(old == new)


def _contents(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class Snapshot:
    """The values at one moment. Checking them loops in C alone, over flat lists."""

    def __init__(self, reach: Reach) -> None:
        groups: dict[Callable[..., Any], dict[tuple[int, Any], Slot]] = {}
        for slot in reach.slots:
            groups.setdefault(slot.read, {})[id(slot.holder), slot.key] = slot
        self._groups = [
            (read, [slot.holder for slot in slots.values()], [slot.key for slot in slots.values()])
            for read, slots in groups.items()
        ]
        # Views of dicts stay live, so these show later changes.
        self._wholes = [
            *reach.collections,
            *(mapping.keys() for mapping in reach.mappings),
            *(mapping.values() for mapping in (*reach.mappings, *reach.attributes)),
        ]
        self._sized = [*self._wholes, *reach.counted]
        self._lengths = list(map(len, self._sized))
        self._values = list(self._current())
        self._arrays = reach.arrays
        self._contents = list(map(_contents, reach.arrays))

    def _current(self) -> Iterator[Any]:
        slots = [map(read, holders, keys, _DEFAULTS) for read, holders, keys in self._groups]
        return _chain(slots + self._wholes)

    def holds(self) -> bool:
        """Whether everything is as it was."""
        if self._sized and list(map(len, self._sized)) != self._lengths:
            return False
        if self._values and not (
            all(map(operator.is_, self._current(), self._values))
            or all(map(_is_same, self._values, self._current()))
        ):
            return False
        return not self._arrays or list(map(_contents, self._arrays)) == self._contents

    def may_hold_again(self) -> bool:
        """Whether at most flags and numbers have changed, as between `train()` and `eval()`."""
        if list(map(len, self._sized)) != self._lengths:
            return False
        pairs = zip(self._values, self._current())
        return list(map(_contents, self._arrays)) == self._contents and all(
            old is new or isinstance(old, ATOMS) for old, new in pairs
        )


class Bindings:
    """What each variable, attribute and dict item was before a trace, to tell what it rebound."""

    def __init__(self, reach: Reach) -> None:
        self._slots = reach.slots
        namespaces = [*reach.mappings, *reach.attributes, *reach.counted]
        self._copies = [(each, dict(each)) for each in namespaces if isinstance(each, dict)]

    def rebound(self) -> list[tuple[Slot, Any]]:
        """Each place that has changed, with its old value, and its new one."""
        slots = self._slots + [
            Slot(dict.get, namespace, key, key, copy.get(key, MISSING))
            for namespace, copy in self._copies
            for key in namespace
        ]
        values = [(slot, slot.read(slot.holder, slot.key, MISSING)) for slot in slots]
        return [(slot, new) for slot, new in values if not _is_same(slot.value, new)]


def restore(slot: Slot) -> None:
    """Put a slot's old value back."""
    if slot.read is dict.get:
        if slot.value is MISSING:
            slot.holder.pop(slot.key, None)
        else:
            slot.holder[slot.key] = slot.value
    elif slot.value is not MISSING and slot.read in (read_cell, getattr):
        setattr(slot.holder, slot.key or "cell_contents", slot.value)
