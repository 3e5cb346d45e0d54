"""Undoing an abandoned trace's side effects, so that the next one does not repeat them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tarry.transforms.reach import MISSING, Reach


class Rollback:
    """All that a function reaches and could change, as it is now. A trace writes to no tensor."""

    def __init__(self, reach: Reach) -> None:
        namespaces = [*reach.mappings, *reach.attributes, *reach.counted]
        self._slots = reach.slots
        self._dicts = [(each, dict(each)) for each in namespaces if isinstance(each, dict)]
        self._classes = [(kind, dict(vars(kind))) for kind in reach.classes]
        self._collections = [(each, list(each)) for each in reach.collections]
        self._arrays = [(each, each.copy()) for each in reach.arrays if each.flags.writeable]

    def restore(self) -> None:
        """Only what has changed is written to, since other threads may be reading the rest."""
        for slot in self._slots:
            if slot.read(slot.holder, slot.key, MISSING) is not slot.value:
                slot.put(slot.value)
        for namespace, before in self._dicts:
            for key in _changed(before, namespace):
                if key in before:
                    namespace[key] = before[key]
                elif not isinstance(namespace[key], ModuleType):  # An import happens only once.
                    del namespace[key]
        for kind, before in self._classes:
            for name in _changed(before, vars(kind)):
                if name in before:
                    setattr(kind, name, before[name])
                else:
                    delattr(kind, name)
        for collection, items in self._collections:
            if len(collection) != len(items) or not all(map(operator.is_, collection, items)):
                while collection:  # An `array` has no `clear`.
                    collection.pop()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for array, copy in self._arrays:
            if array.shape == copy.shape and array.tobytes() != copy.tobytes():
                array[...] = copy


def _changed(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    return [
        key for key in {**before, **now} if before.get(key, MISSING) is not now.get(key, MISSING)
    ]
