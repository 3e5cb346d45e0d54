"""A compiled function: traced at a call, and run as a program whenever a trace still holds."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np

from tarry.core import tree
from tarry.core.mesh import mapped_mesh
from tarry.core.options import Options, current
from tarry.core.source import here
from tarry.frontend import importing
from tarry.frontend.storage import active_recording
from tarry.frontend.tensor import Tensor
from tarry.ir.tape import is_differentiating, tapes
from tarry.runtime import log
from tarry.runtime.programs import Prepared
from tarry.transforms import changes, tracing
from tarry.transforms.batches import batch_of
from tarry.transforms.reach import Slot, search
from tarry.transforms.rollback import Rollback
from tarry.transforms.shortcut import MISSED, Shortcut, glance, shortcut_for
from tarry.transforms.signature import Batch, Call, SizeHistory
from tarry.transforms.snapshot import Snapshot
from tarry.transforms.trace import Symbols, Trace

# Beyond these the oldest are forgotten, so that a function that never settles stays bounded.
MAX_SIGNATURES = 256
MAX_TRACES = 64

Match = tuple[Trace, Symbols, list[Any]]


class _Entry:
    """The traces for one key, newest first."""

    def __init__(self, call: Call, forget: Callable[[object], object]) -> None:
        self.history = SizeHistory(call)
        self.traces: list[Trace] = []
        self.is_new = True
        self.left_constants = False
        self.advanced: list[str] = []
        """Why the last trace was not kept."""
        # The key has these objects' ids, which must not be reused while it lasts. Holding them
        # weakly lets a model that was passed as an argument be freed.
        self._objects = [
            weakref.ref(each, forget) if type(each).__weakrefoffset__ else each
            for each in call.objects
        ]

    def match(self, call: Call) -> Match | None:
        for trace in self.traces:
            if bound := trace.bind(call):
                return trace, *bound
        return None


class Compiled:
    """A function, method or callable object, and the traces made of it so far."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._entries: dict[Hashable, _Entry] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._ignored: set[str] = set()
        self._traced: Hashable = None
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

    def _last_program(self) -> Prepared | None:
        entry = self._entries.get(self._traced)
        programs = entry.traces[0].programs if entry and entry.traces else {}
        return next(reversed(programs.values()), None)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], receiver: Any) -> Any:
        options = current()
        is_inlined = options.eager or active_recording() is not None or mapped_mesh.get()
        if is_inlined or (tapes and is_differentiating()):
            return call_directly(self.__wrapped__, args, kwargs, receiver)
        seen = None if kwargs else glance(args, options, receiver)
        if seen is not None and (shortcut := self._shortcuts.get(seen[0])) is not None:
            result = shortcut.run(seen, here(3) if options.capture_source else None)
            if result is not MISSED:
                return result
        call = Call(args, kwargs, options, receiver)
        entry = self._entries.get(call.key)
        if entry is not None and (match := entry.match(call)):
            if seen and (shortcut := shortcut_for(seen[0], call, *match, kept=(entry, options))):
                if len(self._shortcuts) >= MAX_SIGNATURES:
                    self._shortcuts.clear()
                self._shortcuts[seen[0]] = shortcut
        else:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                match = self._find_or_trace(call, options)
        trace, symbols, numbers = match
        return trace.run(call, symbols, numbers)

    def _find_or_trace(self, call: Call, options: Options) -> Match:
        self._shortcuts.clear()  # They would keep outworn traces, and their tensors, alive.
        function, entry = self.__wrapped__, self._entry_for(call)
        if match := entry.match(call):  # Another thread has traced it meanwhile.
            return match
        earlier = entry.traces
        if any(each.snapshot.read() is None for each in earlier):
            fresh = Snapshot(search(function, call.reachable(), self._ignored))
            entry.traces = [moved for each in earlier if (moved := each.moved_to(fresh))]
            if match := entry.match(call):
                return match
        description = self._log(call, options, entry, entry.traces or earlier)
        variables: list[Slot] = entry.traces[0].snapshot.varying() if entry.traces else []
        trace, advanced, left_constants, _ = self._trace(call, entry, variables)
        trace.description, self._traced = description, call.key
        if not advanced and (entry.left_constants or not left_constants):
            entry.traces = [trace, *entry.traces][:MAX_TRACES]
        entry.left_constants, entry.advanced = left_constants, advanced
        # The function may have moved on from the state that this call is to see.
        symbols = trace.pattern.bind(call.sizes) or {}
        symbols.update((each, each.hint) for each in trace.integers)
        floats = call.floats + [slot.value for slot in variables if type(slot.value) is float]
        return trace, symbols, trace.guards.numbers(symbols, floats)

    def _trace(self, call: Call, entry: _Entry, variables: list[Slot]) -> tracing.Outcome:
        function, history, ignored = self.__wrapped__, entry.history, self._ignored
        reach = search(function, call.reachable(), ignored)
        if entry.is_new:
            history.batch = batch_of(call, reach)
        entry.is_new = False
        if history.batch.lengths:
            rollback, general = Rollback(reach), history.generalise(call.sizes)
            # Code that needs a plain int may raise anything. A real mistake is raised again below.
            with suppress(Exception):
                outcome = tracing.trace(function, call, general, ignored, variables, before=reach)
                if not outcome.left_stand_ins:
                    return outcome
            history.batch = Batch()
            rollback.restore()
            reach = search(function, call.reachable(), ignored)
        general = history.generalise(call.sizes)
        return tracing.trace(function, call, general, ignored, variables, before=reach)

    def _log(
        self, call: Call, options: Options, entry: _Entry, same_key: Sequence[Trace]
    ) -> dict[str, Any]:
        if not log.is_enabled():
            return {}
        function = self.__wrapped__
        now = changes.describe(function, call, options)
        if entry.advanced:
            cause = f"it changes {', '.join(entry.advanced)}, which it also reads"
        elif entry.left_constants and not same_key:
            cause = "the last trace stored tensors, which this one captures"
        else:
            others = [trace for each in list(self._entries.values()) for trace in each.traces]
            cause = changes.cause(function, call, now, same_key, others)
        log.note(f"tracing {changes.title(function)}: {cause}", here())
        return now

    def _entry_for(self, call: Call) -> _Entry:
        entries, shortcuts, key = self._entries, self._shortcuts, call.key

        def forget(_: object) -> None:
            entries.pop(key, None)
            shortcuts.clear()

        if key not in entries:
            for oldest in list(entries)[: -MAX_SIGNATURES + 1]:
                entries.pop(oldest, None)
            entries[key] = _Entry(call, forget)
        return entries[key]


def call_directly(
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
