"""The commonest calls, recognised without taking their arguments apart.

They pass distinct tensors, numbers, flags and modules, by position. The forms of the tensors settle
all that a `Call` would find out about them, and with that the sizes that a trace is run at.
"""

from __future__ import annotations

from types import NoneType
from typing import Any, TypeAlias

from tarry.core import sizes, tree
from tarry.core.device import Device
from tarry.core.options import Options
from tarry.core.source import Source
from tarry.frontend.recipes import Recipe, of_data
from tarry.frontend.record import tensor_from
from tarry.frontend.replay import form_of
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.ir.tape import tapes
from tarry.transforms.signature import Call, is_symbolic_int
from tarry.transforms.trace import Fresh, Symbols, TensorResult, Trace, buffers_of, copied

MISSED: Any = object()

Key: TypeAlias = tuple[Any, ...]
Glance: TypeAlias = tuple[Key, list[Storage], list[int], list[float]]

_FLAGS = frozenset({bool, NoneType, str})
# Telling whether tensors are distinct takes time that grows with the square of their number.
_MOST_ARGUMENTS = 64


def glance(args: tuple[Any, ...], options: Options, receiver: Any) -> Glance | None:
    """A key for calls like this one, and what varies among them. None if it is not so simple."""
    if len(args) > _MOST_ARGUMENTS:
        return None
    key: list[Any] = [id(options)]
    storages: list[Storage] = []
    integers, floats = [], []
    for value in args:
        kind = type(value)
        if kind is Tensor:
            form, storage = value._form or form_of(value), value._storage
            if form is None or value._names or storage in storages:
                return None
            key.append(form)
            storages.append(storage)
        elif kind is float:
            key.append(float)
            floats.append(value)
        elif is_symbolic_int(value):
            key.append((int, value < 0))
            integers.append(value)
        elif kind in _FLAGS:
            key.append((kind, value))
        elif value is receiver or tree.opts_in(value):
            key.append(id(value))
        else:
            return None
    return tuple(key), storages, integers, floats


class Shortcut:
    """A trace, for calls with the key of one that it has just served."""

    __slots__ = ("_kept", "_numbers", "_symbols", "_trace")

    def __init__(self, trace: Trace, symbols: Symbols, numbers: list[Any], kept: object) -> None:
        """`kept` must hold or watch the objects whose ids are in the key."""
        self._trace, self._symbols, self._numbers, self._kept = trace, symbols, numbers, kept

    def run(self, seen: Glance, source: Source | None) -> Any:
        """The function's result, or `MISSED` if the trace does not hold for this call."""
        _, storages, integers, floats = seen
        trace, symbols = self._trace, self._symbols
        variables = trace.variables(storages)
        if variables is None:
            return MISSED
        if not (integers or floats or variables):
            return trace.run_on(storages, symbols, self._numbers, source)
        symbols = symbols.copy()
        numbers = trace.numbers(symbols, integers, floats, variables)
        return MISSED if numbers is None else trace.run_on(storages, symbols, numbers, source)


class _PureShortcut(Shortcut):
    """For a function that takes no numbers, writes nothing and returns whole new tensors.

    All but its buffers is worked out once: on small tensors that costs more than the kernels do.
    """

    __slots__ = ("_program", "_results", "_scalars")

    def __init__(self, trace: Trace, symbols: Symbols, numbers: list[Any], kept: object) -> None:
        super().__init__(trace, symbols, numbers, kept)
        self._program, self._scalars = trace.programs[frozenset()], trace.scalars_for(numbers)
        self._results = [_recipe_for(each, symbols, trace.device) for each in trace.fresh]

    def run(self, seen: Glance, source: Source | None) -> Any:
        trace = self._trace
        if tapes or trace.snapshot.read() is None:
            return MISSED
        storages = seen[1]
        storages += trace.captured
        inputs = buffers_of(storages)
        inputs += trace.constants
        leaves: list[Tensor] = []
        for buffer in self._program.run(inputs, self._scalars, self._symbols):
            if buffer.error is not None:
                raise buffer.error.with_traceback(None)
            recipe = self._results[len(leaves)]
            leaves.append(recipe(source, buffer if buffer.is_owned else copied(buffer)))
        return leaves[0] if trace.structure is None else tree.unflatten(trace.structure, leaves)


def _recipe_for(fresh: Fresh, symbols: Symbols, device: Device) -> Recipe:
    shape = tuple([sizes.evaluate(size, symbols) for size in fresh.shape])
    node = Node(DATA, (), (), shape, fresh.stored_dtype)
    like = tensor_from(None, Storage(node, fresh.dtype, device, None), ())
    # With its form known, the result is quick to pass to the next call or operation.
    return of_data(like, form_of(like))


def shortcut_for(
    key: Key, call: Call, trace: Trace, symbols: Symbols, numbers: list[Any], kept: object
) -> Shortcut | None:
    """One for calls with the same key as `call`, which `trace` serves, unless they could differ."""
    is_argument = [type(each) is TensorResult and each.is_of_argument for each in trace.results]
    if trace.also_captured or call.arrays or (call.reshaped and any(is_argument)):
        return None
    if [part for part in key[1:] if type(part) is int] != list(map(id, call.objects)):
        return None
    first = len(call.storages) + len(trace.captured)
    is_pure = (
        not (trace.integers or trace.guards.floats or trace.written or trace.guards.measured)
        and frozenset() in trace.programs
        and trace.results == [TensorResult(first + k, (), False) for k in range(len(trace.fresh))]
    )
    return (_PureShortcut if is_pure else Shortcut)(trace, symbols, numbers, kept)
