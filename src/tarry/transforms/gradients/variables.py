"""The arguments being differentiated, and the seeds that stand for them on a tape."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tarry.core import guards, sizes, tree
from tarry.core.errors import ArgumentError, DTypeError, TraceError
from tarry.frontend import datatypes, importing, record, sharing, views
from tarry.frontend.storage import Storage, active_recording, resolve
from tarry.frontend.tensor import Tensor
from tarry.ir import build, tape
from tarry.ir.node import Node
from tarry.ir.primitives import CONVERT, DATA, PARAMETER
from tarry.transforms.reach import Reach
from tarry.transforms.signature import BatchLength


def is_module(value: Any) -> bool:
    """A compiled module counts as the module."""
    value = inspect.unwrap(value) if callable(value) else value
    return tree.opts_in(value) and hasattr(value, "named_parameters")


def varies(value: Any) -> bool:
    """Whether this is a tensor that can have a gradient."""
    return isinstance(value, Tensor) and value.dtype.is_inexact


class _Copy(NamedTuple):
    """A tensor among the arguments, and the copy that the function gets in its place."""

    original: Tensor
    stand_in: Tensor


class Variables:
    """A tensor is replaced by a copy, so that other ways to the same tensor lead to a constant.

    A module is passed as it is, since its layers may refer to it. However the function reaches
    one of its parameters, that counts.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        leaves, self._structure = tree.flatten(tuple(arguments), is_module)
        self._copies: list[_Copy] = []
        self._layout: list[Tensor | dict[str, Tensor] | None] = []
        for place, leaf in enumerate(leaves):
            if is_module(leaf):
                self._layout.append(_parameters(inspect.unwrap(leaf)))
            elif (x := _as_variable(leaf)) is None:
                self._layout.append(None)
            else:
                _rule_out_batch(x)
                leaves[place] = datatypes.copy_of(x, x.dtype, x.storage_dtype, x.device)
                leaves[place].name, leaves[place]._source = x.name, x._source
                self._copies.append(_Copy(x, leaves[place]))
                self._layout.append(leaves[place])
        self.arguments: tuple[Any, ...] = tree.unflatten(self._structure, leaves)
        self._storages = list(dict.fromkeys(x._storage for x in self._tensors()))
        if not self._storages:
            kinds = " or ".join(dict.fromkeys(type(each).__name__ for each in arguments))
            raise DTypeError(
                f"there is nothing to differentiate by in this {kinds or 'call'}: that takes "
                "floats, tensors of them, or a module with a parameter that is not frozen"
            )
        self.device = self._storages[0].device
        # A trace works on stand-ins for a module's weights, which no other thread can see.
        self.is_shared = active_recording() is None and dict in map(type, self._layout)
        self.seeds: list[Node] = []
        self._as_passed: list[tuple[Node | None, Node]] = []

    def _tensors(self) -> Iterator[Tensor]:
        for entry in self._layout:
            if entry is not None:
                yield from entry.values() if isinstance(entry, dict) else [entry]

    def sow(self) -> None:
        """Give each variable a node of its own, which no copy made earlier shares."""
        for storage in map(resolve, self._storages):
            node = storage.node
            if node.primitive is DATA:
                storage.node = tape.successor(node, node.payload)
            else:
                storage.node = Node(CONVERT, (node,), (), node.shape, node.dtype)
            self.seeds.append(storage.node)
        self._as_passed = [(_state(x), stand_in._storage.node) for x, stand_in in self._copies]

    def write_back(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Repeat the function's writes to the copies, unless they hid one from an alias."""
        written = []
        for copy, (outer, inner) in zip(self._copies, self._as_passed):
            is_written = copy.stand_in._storage.node is not inner
            if is_written or _state(copy.original) is not outer:
                others = Reach(function, arguments).tensors
                others += [each.original for each in self._copies if each is not copy]
                if any(_overlap(copy.original, other) for other in others):
                    raise TraceError(
                        "the function writes to an argument that is being differentiated, and also "
                        "reaches its memory in another way: pass a .copy()",
                        origins=record.origins(("the argument", copy.original)),
                    )
            written += [copy] * is_written
        for original, stand_in in written:
            original[...] = stand_in
        self._as_passed = []

    def gradients(self, cotangents: Sequence[Node]) -> tuple[Any, ...]:
        """The arguments over again, with the cotangents of the seeds in place of their values."""
        made = {
            storage: record.result(build.convert(node, storage.dtype), storage.device)._storage
            for storage, node in zip(self._storages, cotangents)
        }
        # A parameter that two modules share has one gradient, which clipping then counts once.
        found: dict[int, Tensor] = {}
        for x in self._tensors():
            found[id(x)] = record.tensor_on(made[x._storage], x._view)
            found[id(x)]._names = x._names
        leaves = [
            {name: found[id(x)] for name, x in entry.items()}
            if isinstance(entry, dict)
            else found.get(id(entry))
            for entry in self._layout
        ]
        return tuple(tree.unflatten(self._structure, leaves))


def _rule_out_batch(x: Tensor) -> None:
    """A compiled function's argument that is differentiated by is a weight, and keeps its size."""
    if x._shape and type(x._shape[0]) is BatchLength and x._storage.node.primitive is PARAMETER:
        guards.pin(x._shape[0])


def _state(x: Tensor) -> Node | None:
    """What a write to `x` replaces. Nothing tells of a write to shared memory."""
    return resolve(x._storage).node if x._storage.memory is None else None


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first._storage is second._storage and sharing.shares_memory(first, second)


def _as_variable(leaf: Any) -> Tensor | None:
    if isinstance(leaf, (np.ndarray, np.inexact, float, complex)):
        leaf = importing.as_tensor(leaf)
    if isinstance(leaf, Tensor) and not varies(leaf):
        raise DTypeError(
            f"cannot differentiate by {record.describe(leaf)}: convert it to a float with astype, "
            "or leave it out of the arguments that argnums names",
            origins=record.origins(("the tensor", leaf)),
        )
    return leaf if varies(leaf) else None


def _parameters(module: Any) -> dict[str, Tensor]:
    """Those that have a gradient. One that is a view of all of another is tied to it."""
    by_storage: dict[Storage, dict[str, Tensor]] = {}
    for name, x in module.named_parameters(frozen=False):
        if not varies(x):
            continue
        if x._storage.memory is not None or views.is_broadcast(x._view) or views.overlaps(x._view):
            raise ArgumentError(
                f"cannot differentiate by the parameter {name!r}, whose memory is shared or "
                "repeated: replace it by a .copy(), or freeze it"
            )
        by_storage.setdefault(x._storage, {})[name] = x
    found: dict[str, Tensor] = {}
    for storage, named in by_storage.items():
        found |= named if len(named) == 1 else _untied(storage, named)
    return found


def _untied(storage: Storage, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of some parameters on one storage, those that cover each element once."""
    for name, x in named.items():
        if guards.equal(sizes.product(x._shape), sizes.product(storage.node.shape)):
            return {name: x}
    names = list(named)
    for place, name in enumerate(names):
        for other in names[:place]:
            if _overlap(named[name], named[other]):
                raise ArgumentError(
                    f"the parameters {other!r} and {name!r} overlap in part, so a step would move "
                    "some elements twice: keep one tensor, and slice it in forward"
                )
    return named
