"""A finished trace: which calls it serves, and how one of them is run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tarry.core import sizes, tree
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, IndexingError, TraceError
from tarry.core.guards import Guards
from tarry.core.sizes import Shape, Size, Symbol
from tarry.frontend import record, views
from tarry.frontend.storage import Storage, settle
from tarry.frontend.views import View
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.runtime.holders import is_sole_holder
from tarry.runtime.programs import Prepared, prepare
from tarry.transforms.signature import Call
from tarry.transforms.snapshot import Snapshot

# Programs for different sets of donated inputs that one trace keeps.
MAX_PROGRAMS = 8

_error = operator.attrgetter("error")

Symbols = dict[Symbol, int]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Size]], Any]:
    return operator.itemgetter(*positions) if positions else lambda _: ()


class SizePattern:
    """The sizes that a trace takes: some fixed, the others symbols that may come up repeatedly."""

    def __init__(self, general: Sequence[Size]) -> None:
        fixed = [place for place, size in enumerate(general) if isinstance(size, int)]
        self._first: dict[Symbol, int] = {}
        pairs = [
            (place, self._first.setdefault(size, place))
            for place, size in enumerate(general)
            if isinstance(size, Symbol)
        ]
        self._checked = _picker(fixed + [place for place, _ in pairs])
        self._constants = [general[place] for place in fixed]
        # Where each checked size's rightful value is, among the constants and then the sizes.
        self._expected = _picker([*range(len(fixed)), *(len(fixed) + first for _, first in pairs)])

    def bind(self, values: list[int]) -> Symbols | None:
        if not self._first:
            return {} if values == self._constants else None
        if self._checked(values) != self._expected([*self._constants, *values]):
            return None
        return {symbol: values[place] for symbol, place in self._first.items()}


class Fresh(NamedTuple):
    """A storage that the function makes and returns."""

    shape: Shape
    stored_dtype: DType
    dtype: DType


class TensorResult(NamedTuple):
    storage: int
    """Its position among the inputs and then the fresh storages."""
    view: View
    is_of_argument: bool
    """Whether the function reached its storage through an argument, rather than captured it."""


class NumberResult(NamedTuple):
    place: int


class FixedResult(NamedTuple):
    value: Any


class EarlyCheck(NamedTuple):
    """An input that is used whole as indices, and so can be checked before anything is written."""

    position: int
    check: Node


@dataclass(slots=True, eq=False)
class Trace:
    """The graph's inputs are the arguments' storages, the captured ones, and then the constants.

    Its outputs are the fresh storages, and then the new values of the inputs that it writes.
    """

    pattern: SizePattern
    integers: list[Symbol]
    guards: Guards
    snapshot: Snapshot
    captured: list[Storage]
    also_captured: list[tuple[int, Storage]]
    """Arguments that the function reached in another way as well."""
    constants: list[Buffer]
    scalars: list[Any]
    computed_scalars: list[tuple[int, int]]
    """Positions among the scalars, and the places of the host's numbers that go there."""
    graph: Graph
    device: Device
    array_device: Device
    fresh: list[Fresh]
    written: list[int]
    early_checks: list[EarlyCheck]
    structure: tree.Structure
    results: list[TensorResult | NumberResult | FixedResult]
    _captured_set: frozenset[Storage] = field(init=False)
    _programs: dict[frozenset[int], Prepared] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self._captured_set = frozenset(self.captured)

    def bind(self, call: Call) -> tuple[Symbols, list[Any]] | None:
        """The values of the symbols and the host's numbers, if the arguments suit this trace."""
        symbols = self.pattern.bind(call.sizes)
        if symbols is None:
            return None
        if self.integers:
            symbols.update(zip(self.integers, call.integers))
        if self.written and not self._captured_set.isdisjoint(call.storages):
            return None
        for position, storage in self.also_captured:
            if call.storages.get(storage) != position:
                return None
        numbers = self.guards.check(symbols, call.floats)
        return None if numbers is None else (symbols, numbers)

    def run(self, call: Call, symbols: Symbols, numbers: list[Any]) -> Any:
        storages = [*call.storages, *self.captured]
        if call.arrays and self.written:
            self._check_arrays(call)
        if self.graph.outputs:
            storages += self._compute(call, storages, symbols, numbers)
        leaves: list[Any] = []
        for result in self.results:
            if type(result) is TensorResult:
                storage, view = storages[result.storage], result.view
                if call.arrays and result.is_of_argument:
                    self._detach(call, storage)
                if view and symbols:
                    view = views.with_sizes(view, lambda size: sizes.evaluate(size, symbols))
                if result.is_of_argument and storage in call.reshaped:
                    view = _after_reshape(storage, call.reshaped[storage], view)
                leaves.append(record.tensor_on(storage, view))
            else:
                leaves.append(numbers[result.place] if type(result) is NumberResult else result[0])
        return leaves[0] if self.structure is None else tree.unflatten(self.structure, leaves)

    def _compute(
        self, call: Call, storages: list[Storage], symbols: Symbols, numbers: list[Any]
    ) -> list[Storage]:
        """Run the program, store what it writes, and return the fresh storages."""
        if pending := [each for each in storages if each.node.primitive is not DATA]:
            settle(pending)
        donated = frozenset([each for each in self.written if is_sole_holder(storages[each].node)])
        program = self._programs.get(donated) or self._prepare(donated)
        if donated:
            for position, check in self.early_checks:
                _check_indices(storages[position].node, check, symbols)
        scalars = self.scalars
        if self.computed_scalars:
            scalars = scalars.copy()
            for position, place in self.computed_scalars:
                scalars[position] = numbers[place]

        inputs = [each.node.payload for each in storages] + self.constants
        buffers = program.run(inputs, scalars, symbols)

        if call.arrays:
            # A result may be the very memory of a NumPy argument, which its owner can change.
            buffers = [each if each.is_owned else _owned(each) for each in buffers]
        if self.written:
            self._store(call, storages, buffers[len(self.fresh) :], donated)
        for error in filter(None, map(_error, buffers)):
            raise error.with_traceback(None)
        return [
            Storage(
                build.data(buffer, _evaluated(shape, symbols) if symbols else shape, stored_dtype),
                dtype,
                self.device,
                None,
            )
            for (shape, stored_dtype, dtype), buffer in zip(self.fresh, buffers)
        ]

    def _store(
        self, call: Call, storages: list[Storage], buffers: list[Buffer], donated: frozenset[int]
    ) -> None:
        """Give each written input its new value. Where that failed, keep the old if it is left."""
        for position, buffer in zip(self.written, buffers):
            storage = storages[position]
            if position in donated:
                storage.node.payload = buffer
            elif buffer.error is None:
                storage.node = build.data(buffer, storage.node.shape, storage.node.dtype)
        for array, tensor in call.arrays.values():
            if call.storages[tensor._storage] in self.written:
                array[...] = tensor.numpy()

    def _prepare(self, donated: frozenset[int]) -> Prepared:
        program = prepare(self.graph, self.device, donated)
        self._programs = dict([*self._programs.items(), (donated, program)][-MAX_PROGRAMS:])
        return program

    def _check_arrays(self, call: Call) -> None:
        """Refuse, before anything is written, a write that could not reach its NumPy array."""
        for array, tensor in call.arrays.values():
            if call.storages[tensor._storage] not in self.written:
                continue
            if not array.flags.writeable:
                raise ArgumentError("the function writes to a NumPy argument that is read-only")
            others = [other for other, _ in call.arrays.values() if other is not array]
            if any(np.shares_memory(array, other) for other in others):
                raise TraceError(
                    "the function writes to a NumPy argument that overlaps another: pass views of "
                    "one tensor instead, or a copy"
                )

    def _detach(self, call: Call, storage: Storage) -> None:
        """Give a NumPy argument's storage memory of its own, since a result outlives the call."""
        if any(tensor._storage is storage for _, tensor in call.arrays.values()):
            node = storage.node
            storage.node = build.data(_owned(node.payload), node.shape, node.dtype)
            storage.device = self.array_device


def _after_reshape(storage: Storage, shape: Shape, view: View) -> View:
    whole: View = ()
    for step in (views.Reshape(shape), *view):
        whole = views.extended(storage.node.shape, whole, step)
    return whole


def _evaluated(shape: Shape, symbols: Mapping[Symbol, int]) -> Shape:
    return tuple([size if isinstance(size, int) else size.evaluate(symbols) for size in shape])


def _owned(buffer: Buffer) -> Buffer:
    if buffer.is_owned or buffer.error is not None:
        return buffer
    copy = Buffer.allocate(buffer.nbytes)
    np.asarray(copy)[...] = np.asarray(buffer)
    return copy


def _check_indices(indices: Node, check: Node, symbols: Symbols) -> None:
    if indices.payload.error is not None or not indices.payload.nbytes:
        return
    values = indices.payload.array((-1,), indices.dtype)
    extent, axis = sizes.evaluate(check.attributes[0], symbols), check.attributes[1]
    for index in (values.item(),) if values.size == 1 else (int(values.max()), int(values.min())):
        if not -extent <= index < extent:
            raise IndexingError(
                f"index {index} is out of bounds for axis {axis} with size {extent}",
                source=check.source,
            )
