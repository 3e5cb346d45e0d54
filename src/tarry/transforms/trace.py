"""A finished trace: which calls it serves, and how one of them is run."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarry.core import sizes, tree
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, Origin, ShapeError, TraceError
from tarry.core.guards import Condition, Guards
from tarry.core.options import current
from tarry.core.picking import picker
from tarry.core.sizes import Shape, Size, Symbol
from tarry.core.source import Source, here
from tarry.frontend import record, views
from tarry.frontend.storage import SharedStorage, Storage, refuse_if_differentiated, settle, static
from tarry.frontend.views import View
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import CHECK_INDEX, CONVERT, DATA, PARAMETER, RESHAPE
from tarry.ir.tape import tapes
from tarry.runtime.failures import index_error
from tarry.runtime.holders import sole_holders
from tarry.runtime.placement import keeping_shardings
from tarry.runtime.programs import Prepared, prepare
from tarry.transforms.preflight import preflight
from tarry.transforms.signature import BatchLength, Call
from tarry.transforms.snapshot import Snapshot

# Programs for different sets of donated inputs that one trace keeps.
MAX_PROGRAMS = 8

_NONE: frozenset[int] = frozenset()

Symbols = dict[Symbol, int]


class RequirementError(ShapeError, IndexError):
    """Sizes that were not known while tracing turn out not to suit an operation."""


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
        self._bounded = [
            (place, *symbol.bounds)
            for symbol, place in self._first.items()
            if isinstance(symbol, BatchLength)
        ]
        self._checked = picker(fixed + [place for place, _ in pairs])
        self._constants = [general[place] for place in fixed]
        # Where each checked size's rightful value is, among the constants and then the sizes.
        self._expected = picker([*range(len(fixed)), *(len(fixed) + first for _, first in pairs)])

    def bind(self, values: list[int]) -> Symbols | None:
        if not self._first:
            return {} if values == self._constants else None
        if self._checked(values) != self._expected([*self._constants, *values]):
            return None
        for place, low, high in self._bounded:
            if not low <= values[place] <= high:
                return None
        return {symbol: values[place] for symbol, place in self._first.items()}


@dataclass(slots=True)
class Fresh:
    """A storage that the function makes and returns."""

    shape: Shape
    stored_dtype: DType
    dtype: DType


@dataclass(slots=True)
class TensorResult:
    storage: int
    """Its position among the inputs and then the fresh storages."""
    view: View
    is_of_argument: bool
    """Whether the function reached its storage through an argument, rather than captured it."""
    names: Any = None


class NumberResult(NamedTuple):
    place: int


class FixedResult(NamedTuple):
    value: Any
    is_copied: bool = False
    """Whether each call gets its own, because the function made it and a caller may change it."""


class EarlyCheck(NamedTuple):
    """An input that is used whole as indices, and so can be checked before anything is written."""

    position: int
    check: Node


@dataclass(slots=True, eq=False)
class Trace:
    """The graph's inputs are the arguments' storages, the captured ones, and then the constants.

    Its outputs are the fresh storages, the new values of the inputs that it writes, and then the
    sizes that it measures.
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
    description: dict[str, Any] = field(default_factory=dict)
    """The call that it was made from, if that was logged."""
    audit: Callable[[Symbols], None] | None = None
    """What a graph from a file must pass before it is run at these sizes."""
    is_final: bool = False
    """Whether it has one program for every call: see `finalise`."""
    programs: dict[frozenset[int], Prepared] = field(default_factory=dict)
    """By the inputs that they overwrite."""
    _captured_set: frozenset[Storage] = field(init=False)
    _overwritable: list[int] = field(init=False)
    _all_overwritable: frozenset[int] = field(init=False)
    _preflight: Graph | Prepared | None = field(init=False)

    def __post_init__(self) -> None:
        self._captured_set = frozenset(self.captured)
        # A call that can fail on what it measures must leave its inputs as they were.
        can_fail = self.guards.late or any(
            each.size.symbols & self.guards.measured for each in self.guards.conditions
        )
        self._overwritable = [] if can_fail else self.written
        self._all_overwritable = frozenset(self._overwritable)
        written = self.graph.outputs[len(self.fresh) :][: len(self._overwritable)]
        checked = [each.check for each in self.early_checks]
        self._preflight = preflight(self.graph, written, checked, self.guards.measured)

    def moved_to(self, fresh: Snapshot) -> Trace | None:
        """This trace on the tensors that the function reaches now, if they are laid out alike."""
        moved = self.snapshot.moved_to(fresh)
        if moved is None:
            return None
        snapshot, successors = moved
        captured = [successors.get(each, each) for each in self.captured]
        also_captured = [(k, successors.get(each, each)) for k, each in self.also_captured]
        if len(set(captured)) < len(captured):
            return None
        return dataclasses.replace(
            self, snapshot=snapshot, captured=captured, also_captured=also_captured
        )

    def finalise(self) -> None:
        """Compile the one program. It overwrites what it writes, or else a copy made for it."""
        settle(self.captured)
        self.is_final = True
        if self.graph.outputs:
            self._prepare(self._all_overwritable)
        if self._preflight is not None:
            self._prepared_preflight()

    def bind(self, call: Call) -> tuple[Symbols, list[Any]] | None:
        """The values of the symbols and the host's numbers, if this trace serves the call."""
        symbols = self.pattern.bind(call.sizes)
        if symbols is None:
            return None
        for position, storage in self.also_captured:
            if call.storages.get(storage) != position:
                return None
        variables = self.variables(call.storages)
        if variables is None:
            return None
        numbers = self.numbers(symbols, call.integers, call.floats, variables)
        return None if numbers is None else (symbols, numbers)

    def variables(self, arguments: Iterable[Storage]) -> Sequence[Any] | None:
        """The numbers that the function finds for itself, if all else that it reaches holds."""
        if self.written and not self._captured_set.isdisjoint(arguments):
            return None
        return self.snapshot.read()

    def numbers(
        self, symbols: Symbols, integers: list[int], floats: list[float], variables: Sequence[Any]
    ) -> list[Any] | None:
        """The host's numbers, if the guards hold. `symbols` has the sizes, and gains the ints."""
        if variables:
            integers = integers + [each for each in variables if type(each) is int]
            floats = floats + [each for each in variables if type(each) is float]
        if integers:
            symbols.update(zip(self.integers, integers))
        return self.guards.check(symbols, floats)

    def require(self, symbols: Symbols) -> None:
        """Raise if open sizes have values that the trace does not hold for."""
        if condition := self.guards.broken(symbols):
            involved = sorted(condition.size.symbols, key=repr)
            values = " and ".join(f"{each} is {symbols[each]}" for each in involved)
            counted = " (a count of selected elements)" * bool(self.guards.measured & {*involved})
            source, advice = self.guards.conditions[condition], _advice(condition)
            raise RequirementError(
                f"the compiled function needs {condition}, and {values}{counted}{advice}",
                origins=[Origin("that requirement", source)] if source else [],
            )
        if self.audit is not None:
            self.audit(symbols)

    def run(self, call: Call, symbols: Symbols, numbers: list[Any]) -> Any:
        source = here() if current().capture_source else None
        return self.run_on([*call.storages], symbols, numbers, source, call)

    def run_on(
        self,
        storages: list[Storage],
        symbols: Symbols,
        numbers: list[Any],
        source: Source | None,
        call: Call | None = None,
    ) -> Any:
        """Run on the arguments' storages, to which it adds all others.

        The `call` is needed only if it has NumPy arrays, or is given back a reshaped argument.
        """
        storages += self.captured
        if tapes:
            for each in storages:
                refuse_if_differentiated(each.node, "give a tensor to an already compiled program")
        if self.written:
            self._check_foreign_memory(call, storages)
        if self.guards.measured:
            symbols = _Measuring(symbols, self.require)
        if self.graph.outputs:
            self._compute(call, storages, symbols, numbers)
            if self.guards.late:
                numbers = self.guards.numbers(symbols, numbers[: self.guards.floats])
        leaves: list[Any] = []
        for result in self.results:
            if type(result) is TensorResult:
                storage, view = storages[result.storage], result.view
                if view and symbols:
                    view = views.with_sizes(view, _evaluator(symbols))
                if call is not None and result.is_of_argument:
                    self._detach(call, storage)
                    if storage in call.reshaped:
                        view = _after_reshape(storage, call.reshaped[storage], view)
                tensor = record.tensor_from(source, storage, view)
                tensor._names = result.names
                leaves.append(tensor)
            elif type(result) is FixedResult:
                leaves.append(shallow_copy(result.value) if result.is_copied else result.value)
            elif type(result) is NumberResult:
                leaves.append(numbers[result.place])
        return leaves[0] if self.structure is None else tree.unflatten(self.structure, leaves)

    def scalars_for(self, numbers: Sequence[Any]) -> list[Any]:
        scalars = self.scalars.copy() if self.computed_scalars else self.scalars
        for position, place in self.computed_scalars:
            scalars[position] = numbers[place]
        return scalars

    def _compute(
        self, call: Call | None, storages: list[Storage], symbols: Symbols, numbers: list[Any]
    ) -> None:
        """Run the program, store what it writes, and add the fresh storages to `storages`."""
        donated = self._donated(storages, symbols) if self._overwritable else _NONE
        inputs = buffers_of(storages)
        inputs += self.constants
        overwritten = donated
        if self.is_final and len(donated) < len(self._overwritable):
            overwritten = self._all_overwritable
            for position in overwritten - donated:
                inputs[position] = copied(inputs[position])
        scalars = self.scalars_for(numbers)
        if donated and self._preflight is not None:
            for buffer in self._prepared_preflight().run(inputs, scalars, symbols):
                if buffer.error is not None:
                    raise buffer.error.with_traceback(None)
        program = self.programs.get(overwritten) or self._prepare(overwritten)
        buffers = program.run(inputs, scalars, symbols)
        error = None
        for buffer in buffers:
            if buffer.error is not None or not buffer.is_owned:
                error = next(filter(None, [each.error for each in buffers]), None)
                # A result may be the very memory of an argument, which its owner can change.
                buffers = [each if each.is_owned else copied(each) for each in buffers]
                break
        if self.written:
            self._store(call, storages, buffers[len(self.fresh) :], donated)
        if error is not None:
            raise error.with_traceback(None)
        for fresh, buffer in zip(self.fresh, buffers):
            shape = _evaluated(fresh.shape, symbols) if symbols else fresh.shape
            node = Node(DATA, (), (), shape, fresh.stored_dtype, buffer)
            storages.append(Storage(node, fresh.dtype, self.device, None))

    def _prepared_preflight(self) -> Prepared:
        if isinstance(self._preflight, Graph):
            self._preflight = prepare(self._preflight, self.device)
        assert self._preflight is not None
        return self._preflight

    def _donated(self, storages: list[Storage], symbols: Symbols) -> frozenset[int]:
        """The written inputs that nothing else can read, once they cannot be lost to an index."""
        written = [storages[position] for position in self._overwritable]
        is_alone = sole_holders(written)
        if not all(is_alone):
            settle(storages)  # A pending input may be all that holds an old value.
            is_alone = sole_holders(written)
        if any(is_alone):
            for position, check in self.early_checks:
                settle([storages[position]])
                _check_indices(storages[position].node, check, symbols)
        if all(is_alone):
            return self._all_overwritable
        return frozenset(itertools.compress(self._overwritable, is_alone))

    def _store(
        self,
        call: Call | None,
        storages: list[Storage],
        buffers: list[Buffer],
        donated: frozenset[int],
    ) -> None:
        """Give each written input its new value. Where that failed, keep the old if it is left."""
        for position, buffer in zip(self.written, buffers):
            storage = storages[position]
            if position in donated:
                storage.node.payload = buffer
            elif buffer.error is None:
                storage.node = build.data(buffer, storage.node.shape, storage.node.dtype)
        for array, tensor in call.arrays.values() if call else ():
            if storages.index(tensor._storage) in self.written:
                array[...] = tensor.numpy()

    def _prepare(self, donated: frozenset[int]) -> Prepared:
        graph = self.graph
        if self.written and self.device.kind == "xla":
            graph = keeping_shardings(graph, len(self.fresh), self.written)
        program = prepare(graph, self.device, donated)
        self.programs = dict([*self.programs.items(), (donated, program)][-MAX_PROGRAMS:])
        return program

    def _check_foreign_memory(self, call: Call | None, storages: list[Storage]) -> None:
        """Refuse, before anything is written, a write that could not reach memory from outside."""
        written = map(storages.__getitem__, self.written)
        if not (call and call.arrays) and SharedStorage not in map(type, written):
            return
        arrays = {k: each.memory for k, each in enumerate(storages) if each.memory is not None}
        if call is not None:
            arrays |= {call.storages[x._storage]: array for array, x in call.arrays.values()}
        check_foreign_writes(arrays, self.written)

    def _detach(self, call: Call, storage: Storage) -> None:
        """Give a NumPy argument's storage memory of its own, since a result outlives the call."""
        if any(tensor._storage is storage for _, tensor in call.arrays.values()):
            node = storage.node
            storage.node = build.data(
                node.payload if node.payload.is_owned else copied(node.payload),
                node.shape,
                node.dtype,
            )
            storage.device = self.array_device


class _Measuring(dict[Symbol, int]):
    """The symbols of a call. A program adds each size that it measures before using it."""

    def __init__(self, symbols: Symbols, require: Callable[[Symbols], None]) -> None:
        super().__init__(symbols)
        self._require = require

    def __setitem__(self, symbol: Symbol, value: int) -> None:
        super().__setitem__(symbol, value)
        self._require(self)


def check_foreign_writes(arrays: Mapping[int, NDArray[Any]], written: Sequence[int]) -> None:
    """Raise unless each written input among `arrays` can be written, and is seen by no other."""
    for position in arrays.keys() & written:
        array = arrays[position]
        if not array.flags.writeable:
            raise ArgumentError("the function writes to a NumPy array that is read-only")
        if any(np.shares_memory(array, other) for k, other in arrays.items() if k != position):
            raise TraceError(
                "the function writes to a NumPy array that overlaps another: pass views of one "
                "tensor instead, or a copy"
            )


def _after_reshape(storage: Storage, shape: Shape, view: View) -> View:
    whole: View = ()
    for step in (views.Reshape(shape), *view):
        whole = views.extended(storage.node.shape, whole, step)
    return whole


def buffers_of(storages: list[Storage]) -> list[Buffer]:
    """The value of each storage, which is computed if need be."""
    buffers: list[Buffer] = []
    for storage in storages:
        node = storage.node
        if node.primitive is not DATA:
            del node, buffers  # They would count as holders.
            settle(storages)
            return [each.node.payload for each in storages]
        buffers.append(node.payload)
    return buffers


def _evaluator(symbols: Symbols) -> Callable[[Size], Size]:
    return lambda size: sizes.evaluate(size, symbols)


def _evaluated(shape: Shape, symbols: Mapping[Symbol, int]) -> Shape:
    return tuple([size if isinstance(size, int) else size.evaluate(symbols) for size in shape])


def _advice(condition: Condition) -> str:
    """For `x - x[:1]`, whose right side is not known to have one row while x may have none."""
    atoms = {atom for atoms, _ in condition.size.terms for atom in atoms}
    for symbol in sorted(condition.size.symbols, key=repr):
        if symbol.bounds[0] == 0 and sizes.minimum(symbol, 1) in atoms:
            return f". A slice of one element broadcasts only if {symbol} is known to be at least 1"
    return ""


def copied(buffer: Buffer) -> Buffer:
    return buffer.copy() if buffer.error is None else buffer


def _check_indices(indices: Node, check: Node, symbols: Symbols) -> None:
    if indices.payload.error is not None or not indices.payload.nbytes:
        return
    if math.prod(static(indices.shape)) == 1:
        ends = [indices.payload.number(indices.dtype)]
    else:
        values = indices.payload.array(static(indices.shape), indices.dtype)
        ends = [int(values.max()), int(values.min())]
    extent = sizes.evaluate(check.attributes[0], symbols)
    for index in ends:
        if not -extent <= index < extent:
            raise index_error(check, index, extent, check.source)


def early_checks(graph: Graph, inputs: int, measured: set[Symbol]) -> list[EarlyCheck]:
    found = []
    for check in graph.nodes:
        if check.primitive is CHECK_INDEX and not sizes.symbols_of(check.attributes[0]) & measured:
            (node,) = check.operands
            while node.primitive is RESHAPE or (
                node.primitive is CONVERT and node.operands[0].dtype.bits < node.dtype.bits == 64
            ):
                (node,) = node.operands
            if node.primitive is PARAMETER and node.payload < inputs and node.dtype.is_integer:
                found.append(EarlyCheck(node.payload, check))
    return found
