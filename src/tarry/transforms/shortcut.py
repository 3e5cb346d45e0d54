"""The commonest calls, recognised without taking their arguments apart.

They pass distinct tensors, numbers, flags and modules, by position. The forms of the tensors settle
all that a `Call` would find out about them, and with that the sizes that a trace is run at.
"""

from __future__ import annotations

from types import NoneType
from typing import Any, TypeAlias

from tarry.core import tree
from tarry.core.options import Options
from tarry.core.source import Source
from tarry.frontend.replay import form_of
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.transforms.signature import Call, is_symbolic_int
from tarry.transforms.trace import Symbols, TensorResult, Trace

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

    @staticmethod
    def suits(key: Key, trace: Trace, call: Call) -> bool:
        returns_argument = any(
            type(each) is TensorResult and each.is_of_argument for each in trace.results
        )
        return not (
            trace.also_captured or call.arrays or (call.reshaped and returns_argument)
        ) and [part for part in key[1:] if type(part) is int] == list(map(id, call.objects))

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
