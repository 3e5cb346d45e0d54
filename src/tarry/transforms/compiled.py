"""`compile`: trace a function once, and run its program whenever the trace still holds."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np

from tarry.core import tree
from tarry.core.errors import DTypeError
from tarry.core.options import current
from tarry.frontend import importing
from tarry.frontend.storage import active_recording
from tarry.frontend.tensor import Tensor
from tarry.transforms import tracing
from tarry.transforms.signature import Call, SizeHistory
from tarry.transforms.trace import Symbols, Trace

Function = TypeVar("Function", bound=Callable[..., Any])

# Beyond these the oldest are forgotten, so that a function that never settles stays bounded.
MAX_SIGNATURES = 256
MAX_TRACES = 64

Match = tuple[Trace, Symbols, list[Any]]


class _Entry:
    """The traces for one key, newest first."""

    def __init__(self, call: Call, forget: Callable[[object], object]) -> None:
        self.history = SizeHistory(call)
        self.traces: list[Trace] = []
        self.left_constants = False
        # The key has these objects' ids, which must not be reused while it lasts. Holding them
        # weakly lets a model that was passed as an argument be freed.
        self._objects = [
            weakref.ref(each, forget) if type(each).__weakrefoffset__ else each
            for each in call.objects
        ]

    def match(self, call: Call) -> Match | None:
        for trace in self.traces:
            bound = trace.bind(call)
            if bound is not None and trace.snapshot.holds():
                return trace, *bound
        return None


class Compiled:
    """A function, method or callable object, and the traces made of it so far."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._entries: dict[Hashable, _Entry] = {}
        # By process: a forked child must not wait for a thread that it does not have.
        self._locks: dict[int, threading.RLock] = {}

        @functools.wraps(function, updated=())
        def method(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._call((receiver, *args), kwargs, receiver)

        self._method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        return MethodType(self._method, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy of a model gets a compiled function of its own copy, with no traces.
        return Compiled, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], receiver: Any) -> Any:
        options = current()
        if options.eager or active_recording() is not None:
            return _call_directly(self.__wrapped__, args, kwargs, receiver)
        call = Call(args, kwargs, options, receiver)
        entry = self._entries.get(call.key)
        trace, symbols, numbers = (entry and entry.match(call)) or self._trace(call, bool(kwargs))
        return trace.run(call, symbols, numbers)

    def _trace(self, call: Call, has_keywords: bool) -> Match:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            entry = self._entry_for(call)
            if match := entry.match(call):  # Another thread has traced it meanwhile.
                return match
            general = entry.history.generalise(call.sizes)
            trace, is_repeatable, left_constants = tracing.trace(
                self.__wrapped__, call, general, has_keywords
            )
            kept = [each for each in entry.traces if each.snapshot.may_hold_again()]
            if is_repeatable and (entry.left_constants or not left_constants):
                kept.insert(0, trace)
            entry.traces, entry.left_constants = kept[:MAX_TRACES], left_constants
        bound = trace.bind(call)
        assert bound is not None, "a trace holds for the call that it was made from"
        return trace, *bound

    def _entry_for(self, call: Call) -> _Entry:
        entries, key = self._entries, call.key
        if key not in entries:
            for oldest in list(entries)[: -MAX_SIGNATURES + 1]:
                entries.pop(oldest, None)
            entries[key] = _Entry(call, lambda _: entries.pop(key, None))
        return entries[key]


def _call_directly(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], receiver: Any
) -> Any:
    """Run the function's own code, with NumPy arguments as tensors as they would be in a trace."""
    leaves, structure = tree.flatten(
        (args, kwargs), lambda each: each is receiver or tree.opts_in(each)
    )
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, np.ndarray)}
    if not arrays:
        return function(*args, **kwargs)
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    tensors = {key: importing.as_tensor(array, device) for key, array in arrays.items()}
    unwritten = {key: tensor._storage.node for key, tensor in tensors.items()}
    args, kwargs = tree.unflatten(structure, [tensors.get(id(leaf), leaf) for leaf in leaves])
    returned = function(*args, **kwargs)
    for key, tensor in tensors.items():
        if tensor._storage.node is not unwritten[key]:
            arrays[key][...] = tensor.numpy()
    return returned


def compile(fn: Function) -> Function:
    """`fn` as one program: its Python code runs at the first call, and is skipped after that.

    It takes tensors and NumPy arrays, also in tuples, lists, dicts and dataclasses. Floats and ints
    may change from call to call, and so may sizes once they have been seen to. If `fn` branches on
    one of them, or a variable, global or attribute that it reads has changed, it is traced again.
    Tensors that it reaches are read, and written back, at every call. Its other side effects happen
    only while it is traced. Under `eager=True` it is simply called.

    >>> @ty.compile
    ... def scaled_sum(x, scale):
    ...     return ty.sum(x) * scale
    >>> scaled_sum(ty.ones(4), 0.5).item(), scaled_sum(np.arange(4.0), 2.0).item()
    (2.0, 12.0)
    """
    if not callable(fn):
        raise DTypeError(f"compile takes a function or a callable object, not {type(fn).__name__}")
    return fn if isinstance(fn, Compiled) else cast(Function, Compiled(fn))
