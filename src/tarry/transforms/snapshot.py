"""Snapshots of what a function can reach, made to be rechecked at every call."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.frontend.storage import Storage
from tarry.frontend.symbolic import Symbolic
from tarry.frontend.tensor import Tensor
from tarry.runtime.backends import identity_checker
from tarry.transforms.reach import ATOMS, MISSING, Reach, Slot, read_item
from tarry.transforms.signature import is_symbolic_int

# So many modules, read so often, repay the milliseconds that a native test takes to make.
NATIVE_MODULES = 16
READS_BEFORE_NATIVE = 8

_chain = itertools.chain.from_iterable
_axis_names = operator.attrgetter("_names")
_DEFAULTS = itertools.repeat(MISSING)
_PLAIN_CONTAINERS = (list, dict, collections.OrderedDict, collections.deque, MappingProxyType)


def is_same(old: Any, new: Any) -> bool:
    """Whether no code could tell two values apart, short of asking for their identity."""
    if old is new:
        return True
    old, new = (each.value if isinstance(each, Symbolic) else each for each in (old, new))
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, (float, complex, np.generic)):
        return repr(old) == repr(new)
    return isinstance(old, ATOMS) and bool(old == new)


def is_inert(value: Any) -> bool:
    """Whether a value is only flags, numbers and text."""
    if type(value) is tuple:
        return all(map(is_inert, value))
    return value is MISSING or isinstance(value, ATOMS)


def _is_number(value: Any) -> bool:
    return type(value) is float or is_symbolic_int(value)


def _contents(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _resizable(tensors: Sequence[Tensor]) -> list[Slot]:
    """The shapes of the empty tensors. `out=` moves such a one to a storage of another shape."""
    empty = [x for x in tensors if 0 in x._shape]
    return [Slot(getattr, x, "_shape", "the shape of a tensor", x._shape) for x in empty]


class Snapshot:
    """The values at one moment. Checking containers loops in C alone, over flat lists.

    `variables` are places whose numbers the trace takes at run time.
    """

    def __init__(self, reach: Reach, variables: Sequence[Slot] = ()) -> None:
        groups: dict[Callable[..., Any], dict[tuple[int, Any], Slot]] = {}
        for slot in [*reach.slots, *_resizable(reach.tensors)]:
            groups.setdefault(slot.read, {})[id(slot.holder), slot.key] = slot
        self._names = [slot.name for slots in groups.values() for slot in slots.values()]
        self._groups = [
            (read, [slot.holder for slot in slots.values()], [slot.key for slot in slots.values()])
            for read, slots in groups.items()
        ]
        self._reads = [(read, *place) for read, *places in self._groups for place in zip(*places)]
        self._collections, self._keyed = reach.collections, reach.mappings
        self._valued = [*reach.mappings, *reach.attributes]
        # Views of dicts stay live, so these show later changes.
        self._wholes = [
            *self._collections,
            *(mapping.keys() for mapping in self._keyed),
            *(mapping.values() for mapping in self._valued),
        ]
        self._sized = [*self._collections, *self._valued, *reach.counted]
        self._lengths = list(map(len, self._sized))
        self._values = list(self._current())
        self._arrays = reach.arrays
        self._contents = list(map(_contents, reach.arrays))
        self._tensors, self._is_movable = reach.tensors, not reach.has_hidden_state
        self._axis_names = list(map(_axis_names, self._tensors))
        self._attribute_names = list(map(tuple, reach.attributes))
        self._modules = reach.attributes
        self._modules_hold: Callable[[], bool] | None = None
        self._reads_left = READS_BEFORE_NATIVE if len(self._modules) >= NATIVE_MODULES else -1
        self._variables: list[int] = []
        self._unchecked: list[int] = []
        if variables or reach.skipped:
            places = [slot.identity for slot in self._places()]
            unchecked = reach.skipped | {slot.identity for slot in variables}
            self._variables = [places.index(slot.identity) for slot in variables]
            self._unchecked = [k for k, place in enumerate(places) if place in unchecked]

    def _current(self) -> Iterator[Any]:
        slots = [map(read, holders, keys, _DEFAULTS) for read, holders, keys in self._groups]
        return _chain(slots + self._wholes)

    def _places(self) -> Iterator[Slot]:
        """Where each of the values is, while the lengths are as they were."""
        names, values = iter(self._names), iter(self._values)
        for read, holders, keys in self._groups:
            for holder, key in zip(holders, keys):
                yield Slot(read, holder, key, next(names), next(values))
        for collection in self._collections:
            for k in range(len(collection)):
                yield Slot(read_item, collection, k, f"item {k}", next(values))
        for mapping in self._keyed:
            for _ in mapping:
                yield Slot(read_item, (), None, "a key", next(values))
        for mapping in self._valued:
            for key in mapping:
                yield Slot(type(mapping).get, mapping, key, key, next(values))

    def _check_modules_natively(self) -> None:
        """Leave the modules' attributes, which come last among the values, to a native test."""
        count = len(self._modules)
        lengths = self._lengths[len(self._collections) + len(self._keyed) :][:count]
        values = iter(self._values[len(self._values) - sum(lengths) :])
        expected = [list(itertools.islice(values, length)) for length in lengths]
        modules = set(map(id, self._modules))
        others = [pair for pair in zip(self._sized, self._lengths) if id(pair[0]) not in modules]
        self._other_wholes = self._wholes[:-count]
        self._other_sized = [each for each, _ in others]
        self._other_lengths = [length for _, length in others]
        self._modules_hold = identity_checker(
            list(zip(self._modules, expected)), "_names", list(zip(self._tensors, self._axis_names))
        )

    def _is_untouched(self) -> bool:
        """Whether every place, but for arrays, has the very object that it had."""
        if self._modules_hold is not None:
            if not self._modules_hold():
                return False
            wholes, sized, lengths = self._other_wholes, self._other_sized, self._other_lengths
        else:
            if self._tensors and list(map(_axis_names, self._tensors)) != self._axis_names:
                return False
            if self._reads_left > 0:
                self._reads_left -= 1
            elif self._reads_left == 0:
                self._check_modules_natively()
            wholes, sized, lengths = self._wholes, self._sized, self._lengths
        if sized and list(map(len, sized)) != lengths:
            return False
        values = iter(self._values)
        for read, holder, key in self._reads:
            if read(holder, key, MISSING) is not next(values):
                return False
        return not wholes or all(map(operator.is_, _chain(wholes), values))

    def read(self) -> Sequence[Any] | None:
        """The numbers of the variables, if everything else is as it was."""
        if self._arrays and list(map(_contents, self._arrays)) != self._contents:
            return None
        if not self._unchecked and self._is_untouched():
            return ()
        if list(map(len, self._sized)) != self._lengths:
            return None
        if list(map(_axis_names, self._tensors)) != self._axis_names:
            return None
        values = self._values
        current = list(self._current())
        numbers = [current[k] for k in self._variables]
        for k, number in zip(self._variables, numbers):
            if type(number) is not type(values[k]) or not _is_number(number):
                return None
        for k in self._unchecked:
            current[k] = values[k]
        differing = itertools.compress(zip(values, current), map(operator.is_not, values, current))
        return numbers if all(itertools.starmap(is_same, differing)) else None

    def changes(self) -> list[tuple[Slot, Any]] | None:
        """Each place that has another value now, and that value. None if they do not line up."""
        if list(map(len, self._sized)) != self._lengths:
            return None
        pairs = enumerate(zip(self._places(), self._current()))
        return [
            (slot, new)
            for k, (slot, new) in pairs
            if k not in self._unchecked and not is_same(slot.value, new)
        ]

    def varying(self) -> list[Slot]:
        """The variables, and the other places where one number has given way to another."""
        changes = self.changes()
        if changes is None:
            return []
        places = list(self._places())
        slots = [places[k] for k in self._variables] + [slot for slot, _ in changes]
        found = {
            slot.identity: slot._replace(value=now)
            for slot in slots
            if slot.is_writable
            and _is_number(now := slot.read(slot.holder, slot.key, MISSING))
            and type(now) is type(slot.value)
        }
        return list(found.values())

    def moved_to(self, fresh: Snapshot) -> tuple[Snapshot, dict[Storage, Storage]] | None:
        """This snapshot on the tensors and containers of a fresh one, if they are laid out alike.

        It keeps its flags and numbers, so it holds only once they are as they were.
        """
        if self._outline() != fresh._outline() or self._contents != fresh._contents:
            return None
        pairing = _Pairing(self._is_movable and fresh._is_movable)
        values = list(fresh._values)
        for k, (old, new) in enumerate(zip(self._values, fresh._values)):
            if k in self._unchecked or (is_inert(old) and is_inert(new)):
                values[k] = old
            elif not pairing.admits(old, new):
                return None
        if not all(map(pairing.admits, self._objects(), fresh._objects())):
            return None
        moved = copy.copy(fresh)
        moved._modules_hold = None  # It would be for the values that are replaced here.
        moved._values, moved._variables, moved._unchecked = values, self._variables, self._unchecked
        return moved, pairing.storages

    def _outline(self) -> tuple[Any, ...]:
        keys = [(read, keys) for read, _, keys in self._groups]
        return keys, self._lengths, len(self._values), self._axis_names, self._attribute_names

    def _objects(self) -> list[Any]:
        return [*_chain(holders for _, holders, _ in self._groups), *self._sized, *self._tensors]


def _layout(x: Tensor) -> tuple[Any, ...]:
    storage = x._storage
    node = storage.node
    return node.shape, node.dtype, storage.dtype, storage.device, repr(x._view)


class _Pairing:
    """A one-to-one match between old objects and new ones that a trace could not tell apart."""

    def __init__(self, is_movable: bool) -> None:
        self._is_movable = is_movable
        self._forwards: dict[int, int] = {}
        self._backwards: dict[int, int] = {}
        self.storages: dict[Storage, Storage] = {}

    def _pairs(self, old: Any, new: Any) -> bool:
        if type(old) is MappingProxyType:  # Each look at a class makes a new one.
            return True
        return (
            (old is new or self._is_movable)
            and self._forwards.setdefault(id(old), id(new)) == id(new)
            and self._backwards.setdefault(id(new), id(old)) == id(old)
        )

    def admits(self, old: Any, new: Any) -> bool:
        kind = type(old)
        if kind is not type(new):
            return False
        if isinstance(old, ATOMS):
            return is_same(old, new)
        if isinstance(old, tuple) and not getattr(old, "__dict__", None):
            return len(old) == len(new) and all(map(self.admits, old, new))
        if isinstance(old, Tensor):
            self.storages[old._storage] = new._storage
            if old is not new and (_layout(old) != _layout(new) or new._storage.recording):
                return False
            return self._pairs(old, new) and self._pairs(old._storage, new._storage)
        # An object that can be a dict's key could be told from its like by looking it up.
        is_record = dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__
        return (old is new or is_record or kind in _PLAIN_CONTAINERS) and self._pairs(old, new)


class Bindings:
    """What each variable, attribute and item was before a trace, to tell what it changed."""

    def __init__(self, reach: Reach) -> None:
        self._slots = reach.slots
        namespaces = [*reach.mappings, *reach.attributes, *reach.counted]
        self._copies = [(each, dict(each)) for each in namespaces if isinstance(each, dict)]
        self._items = [(each, list(each)) for each in reach.collections]
        self._mappings = {id(each) for each in reach.mappings}
        self._arrays = [(each, _contents(each)) for each in reach.arrays]

    def _named(self) -> list[Slot]:
        return self._slots + [
            Slot(dict.get, namespace, key, key, before.get(key, MISSING))
            for namespace, before in self._copies
            for key in namespace
        ]

    def rebound(self) -> list[tuple[Slot, Any]]:
        """Each place that has changed, with its old value, and its new one."""
        slots = self._named()
        names = {id(slot.value): slot.name for slot in slots}
        slots += [
            Slot(read_item, items, k, f"{names.get(id(items), 'items')}[{k}]", value)
            for items, before in self._items
            if type(items) is list
            for k, value in enumerate(before)
        ]
        values = [(slot, slot.read(slot.holder, slot.key, MISSING)) for slot in slots]
        return [(slot, new) for slot, new in values if not is_same(slot.value, new)]

    def altered(self) -> list[tuple[Any, bool]]:
        """The names that lead to changed containers and arrays, and whether each was inert."""
        pairs = [(each, before, list(each)) for each, before in self._items] + [
            (each, [*before, *before.values()], [*each, *each.values()])
            for each, before in self._copies
            if id(each) in self._mappings
        ]
        changed = {
            id(each): all(map(is_inert, before))
            for each, before, now in pairs
            if len(before) != len(now) or not all(map(is_same, before, now))
        }
        changed |= {id(each): False for each, before in self._arrays if _contents(each) != before}
        return [
            (slot.name, changed.get(id(slot.value), False))
            for slot in (self._named() if changed else ())
            if not changed.keys().isdisjoint(_within(slot.value))
        ]


def _within(value: Any) -> set[int]:
    """The ids of a value and of all that can be had from it by indexing, which names nothing."""
    found, pending = set(), [value]
    while pending:
        if id(item := pending.pop()) not in found:
            found.add(id(item))
            if isinstance(item, (dict, list, tuple, collections.deque)):
                pending += item.values() if isinstance(item, dict) else item
    return found
