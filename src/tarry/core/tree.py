"""Trees: nested containers, taken apart into leaves and a hashable structure.

Tuples, named tuples, lists, dicts and dataclasses are containers. So is an object whose class sets
`__tarry_tree__ = True`: its children are the values in its `__dict__`. All else is a leaf.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError

# None for a leaf; for a container its type, its keys and its children's structures.
Structure: TypeAlias = "tuple[type, tuple[Hashable, ...], tuple[Structure, ...]] | None"

MAX_DEPTH = 100


class _Container(NamedTuple):
    open: Callable[[Any], tuple[tuple[Hashable, ...], Iterable[Any]]]
    build: Callable[[Any, tuple[Any, ...], list[Any]], Any]


def _open_dataclass(tree: Any) -> tuple[tuple[str, ...], list[Any]]:
    fields = (field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name))
    names = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
    return names, [getattr(tree, name) for name in names]


def _build_object(kind: Any, names: tuple[str, ...], children: list[Any]) -> Any:
    made = object.__new__(kind)
    for name, child in zip(names, children):
        object.__setattr__(made, name, child)
    return made


_SEQUENCE = _Container(lambda tree: ((), tree), lambda kind, _, children: kind(children))
_NAMED_TUPLE = _Container(_SEQUENCE.open, lambda kind, _, children: kind._make(children))
_MAPPING = _Container(
    lambda tree: (tuple(tree), tree.values()),
    lambda kind, keys, children: kind(zip(keys, children)),
)
_DATACLASS = _Container(_open_dataclass, _build_object)
_OBJECT = _Container(lambda tree: _MAPPING.open(vars(tree)), _build_object)


def opts_in(value: Any) -> bool:
    """Whether `value` is an object, such as a module, whose class declares it a container."""
    return _container(type(value)) is _OBJECT


def _classify(kind: type) -> _Container | None:
    if kind in (DType, Device):  # Dataclasses, but ones that are known by their identity.
        return None
    if kind in (tuple, list):
        return _SEQUENCE
    if kind in (dict, OrderedDict):
        return _MAPPING
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return _NAMED_TUPLE
    if getattr(kind, "__tarry_tree__", False):
        return _OBJECT
    return _DATACLASS if dataclasses.is_dataclass(kind) else None


_container: Callable[[type], _Container | None] = lru_cache(maxsize=1024)(_classify)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves from left to right, and what `unflatten` needs to put others in their places.

    `is_leaf` keeps containers from being opened.
    """
    found: list[Any] = []
    return found, _flatten(tree, is_leaf, found, 0)


def _flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None, found: list[Any], depth: int
) -> Structure:
    kind: type = type(tree)
    container = _container(kind)
    if container is None or (is_leaf is not None and is_leaf(tree)):
        found.append(tree)
        return None
    if depth == MAX_DEPTH:
        raise ArgumentError(
            f"this {kind.__name__} holds itself, or is nested more than {MAX_DEPTH} deep"
        )
    keys, children = container.open(tree)
    parts: list[Structure] = []
    # Compiled functions flatten their arguments at every call, so runs of like leaves, and of like
    # tuples of leaves, take short cuts.
    leaf_type, last_kind, last_types = None, None, None
    flat: Structure = None
    for child in children:
        child_kind = type(child)
        if child_kind is leaf_type or _container(child_kind) is None:
            leaf_type = child_kind
            found.append(child)
            parts.append(None)
        elif (
            child_kind is last_kind
            and [*map(type, child)] == last_types
            and not (is_leaf and is_leaf(child))
        ):
            found += child
            parts.append(flat)
        else:
            parts.append(_flatten(child, is_leaf, found, depth + 1))
            if (
                parts[-1]
                and isinstance(child, tuple)
                and not any(map(_container, map(type, child)))
            ):
                last_kind, last_types, flat = child_kind, [*map(type, child)], parts[-1]
    return kind, keys, tuple(parts)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    if structure is not None and structure[0] is tuple and not any(structure[2]):
        return tuple(itertools.islice(leaves, len(structure[2])))
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    container = _container(kind)
    assert container is not None
    return container.build(kind, keys, [_unflatten(child, leaves) for child in children])


def paths(structure: Structure) -> list[tuple[Any, ...]]:
    """For each leaf, the keys and positions that lead to it."""
    if structure is None:
        return [()]
    _, keys, children = structure
    steps = keys or range(len(children))
    return [(step, *path) for step, child in zip(steps, children) for path in paths(child)]


def leaves(tree: Any) -> list[Any]:
    """The leaves from left to right. A container that is reached twice is opened once."""
    found, pending, opened = [], [tree], {}
    while pending:
        item = pending.pop()
        kind: type = type(item)
        if (container := _container(kind)) is None:
            found.append(item)
        elif id(item) not in opened:
            opened[id(item)] = item
            pending += reversed(list(container.open(item)[1]))
    return found
