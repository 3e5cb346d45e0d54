"""A call's arguments, split into what keys a trace and what a trace takes at run time."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarry.core import tree
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.options import Options
from tarry.core.sizes import Shape, Size, Symbol
from tarry.frontend import arguments, importing, record, symbolic, views
from tarry.frontend.storage import Storage, resolve
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import View, Window
from tarry.ir import build

# Kernels hold sizes in 64 bits. Larger ints key the trace, as strings do.
INT_LIMIT = 1 << 62

_KEYED_BY_VALUE = (type(None), bool, int, str, bytes, complex, range, DType, Device, enum.Enum)

_PLAIN = frozenset({Tensor, np.ndarray, int, float, bool})

_storage = operator.attrgetter("_storage")


class Call:
    """One call's arguments."""

    __slots__ = (
        "arrays",
        "floats",
        "has_keywords",
        "integers",
        "key",
        "leaves",
        "objects",
        "receiver",
        "reshaped",
        "sizes",
        "storages",
        "structure",
    )

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options, receiver: Any = None
    ) -> None:
        self.receiver, self.has_keywords = receiver, bool(kwargs)
        structure: tree.Structure
        if kwargs or not _PLAIN.issuperset(map(type, args)):
            leaves, structure = self.flatten(args, kwargs)
        else:
            leaves, structure = list(args), (tuple, (), (None,) * len(args))
        self.leaves, self.structure = leaves, structure
        self.storages: dict[Storage, int] = {}
        """Each distinct storage, and its position among the inputs."""
        self.sizes: list[Any] = []
        """The shape of each storage where it first appears, and the numbers in each view."""
        self.reshaped: dict[Storage, Shape] = {}
        """Storages that come once, whole, in another shape. The trace sees only that shape."""
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.objects: list[Any] = []
        """Arguments that key the trace by identity."""
        self.arrays: dict[int, tuple[NDArray[Any], Tensor]] = {}
        """Each NumPy argument by identity, and the tensor that reads it in place."""
        key: list[Any] = [structure, self.has_keywords, options]
        tensors = []
        for place, leaf in enumerate(leaves):
            if type(leaf) is not Tensor:
                key.append((place,))
                leaf = leaves[place] = self._admit(leaf, key, options)
                if not isinstance(leaf, Tensor):
                    continue
            tensors.append(leaf)
        storages, sizes = self.storages, self.sizes
        for leaf in tensors:
            storage, view = leaf._storage, leaf._view
            if storage in storages:
                key.append(("again", storages[storage]))
            else:
                if storage.recording is not None:
                    resolve(storage)
                storages[storage] = len(storages)
                node = storage.node
                shape = node.shape
                if view and views.is_reshape(shape, view) and _is_alone(storage, tensors):
                    shape = self.reshaped[storage] = leaf._shape
                    view = ()
                key += (len(shape), storage.dtype, node.dtype, storage.device)
                sizes += shape
            if leaf._names:
                key.append(("names", leaf._names))
            for step in view:
                sizes += step.shape
                if type(step) is Window:
                    sizes += step.starts
                    key.append((Window, step.axes, step.steps, step.is_broadcast))
                else:
                    key.append((type(step), len(step.shape), *step[1:]))
        self.key = tuple(key)

    def tensors(self) -> Iterator[tuple[Storage, Shape | None, View]]:
        """Each tensor as the trace sees it. Its storage's shape comes only the first time."""
        seen = set()
        for leaf in self.leaves:
            if isinstance(leaf, Tensor):
                storage = leaf._storage
                if storage in self.reshaped:
                    yield storage, self.reshaped[storage], ()
                else:
                    yield storage, None if storage in seen else storage.node.shape, leaf._view
                seen.add(storage)

    def reachable(self) -> list[Any]:
        """What leads to state that the key does not hold, such as a dataclass's methods."""
        keyed = [each for each in self.leaves if isinstance(each, _KEYED_BY_VALUE)]
        return [*self.objects, *keyed, *containers(self.structure)]

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tree.Structure]:
        # Modules stay whole: checking that one is unchanged is far cheaper than taking it apart.
        is_leaf = tree.opts_in if self.receiver is None else self._is_whole
        return tree.flatten((args, kwargs) if kwargs else args, is_leaf)

    def _is_whole(self, container: Any) -> bool:
        return container is self.receiver or tree.opts_in(container)

    def _admit(self, leaf: Any, key: list[Any], options: Options) -> Any:
        """Note a leaf that is not a plain tensor, and return it as the function is to see it."""
        if type(leaf) not in _PLAIN and isinstance(leaf, (np.number, np.bool_, symbolic.Symbolic)):
            leaf = symbolic.concrete(importing.weak(leaf))
        kind = type(leaf)
        if is_symbolic_int(leaf):
            self.integers.append(leaf)
            key.append((int, leaf < 0))
        elif kind is float:
            self.floats.append(leaf)
            key.append(float)
        elif isinstance(leaf, np.ndarray):
            key.append(np.ndarray)
            if id(leaf) not in self.arrays:
                self.arrays[id(leaf)] = leaf, _borrowed(leaf, options.device)
            return self.arrays[id(leaf)][1]
        elif isinstance(leaf, _KEYED_BY_VALUE):
            key.append((kind, repr(leaf) if kind is complex else leaf))
        elif kind in (set, frozenset, slice):
            parts = (leaf.start, leaf.stop, leaf.step) if kind is slice else leaf
            key.append((kind, tuple([self._identify(part) for part in parts])))
        elif kind is MethodType:
            # Each mention of a method makes a new object.
            key.append((kind, self._identify(leaf.__self__), self._identify(leaf.__func__)))
        elif not isinstance(leaf, Tensor):
            key.append(self._identify(leaf))
        return leaf

    def _identify(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, (*_KEYED_BY_VALUE, float)):
            return type(value), repr(value)
        self.objects.append(value)
        return id, id(value)


def containers(structure: tree.Structure) -> list[Any]:
    """The class and the keys of each container in a structure."""
    found: list[Any] = []
    pending = [structure]
    while pending:
        if part := pending.pop():
            kind, keys, children = part
            found += [kind, *keys]
            pending += children
    return found


def _is_alone(storage: Storage, tensors: Sequence[Tensor]) -> bool:
    return list(map(_storage, tensors)).count(storage) == 1


def is_symbolic_int(leaf: Any) -> bool:
    return type(leaf) is int and -INT_LIMIT < leaf < INT_LIMIT


def _borrowed(array: NDArray[Any], device: Device) -> Tensor:
    """A tensor on an array's own memory, or on a copy if kernels could not read that."""
    dtype = arguments.dtype(array.dtype)
    view: View = ()
    if not array.flags.c_contiguous:
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        array = array.transpose(order)
        view = views.extended(array.shape, (), views.rearranging(array.shape, views.inverse(order)))
    flags = array.flags
    is_readable = flags.c_contiguous and flags.aligned and array.dtype.isnative
    if type(array) is np.ndarray and is_readable and not dtype.is_packed:
        node = build.data(Buffer.borrow(array), array.shape, dtype)
    else:
        node = importing.from_array(array, None)
    return record.tensor_on(Storage(node, dtype, device, None), view)


class Batch(NamedTuple):
    """The positions among a call's sizes of those that are expected to vary: see `batches`."""

    lengths: frozenset[int] = frozenset()
    starts: frozenset[int] = frozenset()
    """Where it begins, if it is a slice of the whole data set."""


class BatchLength(Symbol):
    """A size that has yet to vary, and is expected only to be less."""


class SizeHistory:
    """Which of a signature's sizes have varied, and which have always been equal to each other."""

    def __init__(self, call: Call) -> None:
        self.batch = Batch()
        self._first = tuple(call.sizes)
        self._varies = [False] * len(call.sizes)
        # An offset that equals a size does so by chance, so each is in a class of its own.
        self._classes = [
            position if is_offset else -1 for position, is_offset in enumerate(_offsets(call))
        ]

    def generalise(self, values: Sequence[int]) -> list[Size]:
        """Take in another call's sizes, and give them with a symbol for each that may vary."""
        numbering: dict[tuple[int, int], int] = {}
        self._classes = [
            numbering.setdefault(pair, len(numbering)) for pair in zip(self._classes, values)
        ]
        symbols: dict[int, Symbol] = {}
        general: list[Size] = list(values)
        for position, (value, group) in enumerate(zip(values, self._classes)):
            self._varies[position] |= value != self._first[position]
            name = f"s{len(symbols)}"
            if self._varies[position] or position in self.batch.starts:
                general[position] = symbols.setdefault(group, Symbol(name, hint=value))
            elif position in self.batch.lengths:
                general[position] = symbols.setdefault(group, BatchLength(name, 1, value, value))
        return general


def _offsets(call: Call) -> list[bool]:
    """Whether each of a call's sizes is where a view starts."""
    found: list[bool] = []
    for _, shape, view in call.tensors():
        found += [False] * len(shape or ())
        for step in view:
            found += [False] * len(step.shape)
            found += [True] * len(step.starts) if isinstance(step, Window) else []
    return found


def resized(call: Call, general: Sequence[Size]) -> tuple[dict[Storage, Shape], list[View]]:
    """The shape of each storage and the view of each tensor, with other sizes in their places."""
    supply = iter(general)
    shapes: dict[Storage, Shape] = {}
    found = []
    for storage, shape, view in call.tensors():
        if shape is not None:
            shapes[storage] = tuple([next(supply) for _ in shape])
        found.append(views.with_sizes(view, lambda _: next(supply)))
    return shapes, found
