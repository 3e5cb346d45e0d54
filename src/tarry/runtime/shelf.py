"""A cache that is limited by weight."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar


class Keyed(Protocol):
    key: Hashable


T = TypeVar("T", bound=Keyed)


class Shelf(Generic[T]):
    """The least recently used items go first. The newest stays, whatever it weighs."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: dict[Hashable, T] = {}
        # Ordered by use. It is keyed by item because hashing a graph's key takes time.
        self._weights: OrderedDict[T, int] = OrderedDict()
        self.weight = 0

    def get(self, key: Hashable) -> T | None:
        item = self._items.get(key)
        if item is not None and item in self._weights:
            self._weights.move_to_end(item)
        return item

    def put(self, item: T, weight: int) -> None:
        self.weight += weight - self._weights.pop(item, 0)
        self._weights[item] = weight
        self._items[item.key] = item
        while self.weight > self._limit and len(self._weights) > 1:
            self.discard(next(iter(self._weights)))

    def discard(self, item: T) -> None:
        if item in self._weights:
            self._items.pop(item.key, None)
            self.weight -= self._weights.pop(item)

    def __iter__(self) -> Iterator[T]:
        return iter(self._weights)
