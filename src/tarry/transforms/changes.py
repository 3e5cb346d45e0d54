"""Why a call needs a new trace, in words, for `TARRY_LOG=compile`."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from tarry.core import sizes, tree
from tarry.core.options import Options
from tarry.frontend import record
from tarry.frontend.tensor import Tensor
from tarry.transforms.reach import ATOMS, MISSING
from tarry.transforms.signature import Call, is_symbolic_int
from tarry.transforms.snapshot import Snapshot
from tarry.transforms.trace import Trace

_MOST_SHOWN = 4


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The positional parameters of a function, or of a module's `forward`."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return []
    return [
        each for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]


def title(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _labels(function: Callable[..., Any], call: Call) -> list[str]:
    names = dict(enumerate(each.name for each in parameters(function)))
    labels = []
    for path in tree.paths(call.structure):
        first, *rest = path[1:] if call.has_keywords else path
        name = first if isinstance(first, str) else names.get(first, f"argument {first}")
        labels.append(name + "".join(f"[{key!r}]" for key in rest))
    return labels


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return record.describe(value)
    if isinstance(value, (*ATOMS, slice, range)):
        return reprlib.repr(value)
    return "nothing" if value is MISSING else f"the {type(value).__name__} at {id(value):#x}"


def describe(function: Callable[..., Any], call: Call, options: Options) -> dict[str, Any]:
    """By name, each argument and option as what keys the trace, and as it is shown."""
    found: dict[str, Any] = {
        f"the option {name}": (value, repr(value)) for name, value in options._asdict().items()
    }
    first: dict[object, str] = {}
    for label, leaf in zip(_labels(function, call), call.leaves):
        key: Any = _shown(leaf)
        text = key
        if isinstance(leaf, Tensor):
            traits = [f"on {leaf.device}"]
            traits += [f"stored as {leaf.storage_dtype}"] * (leaf.storage_dtype is not leaf.dtype)
            traits += ["a view"] * bool(leaf._view and leaf._storage not in call.reshaped)
            if first.setdefault(leaf._storage, label) != label:
                traits.append(f"sharing memory with {first[leaf._storage]}")
            key, text = (leaf.dtype, leaf.ndim, traits), f"{text} {', '.join(traits)}"
        elif type(leaf) is float or is_symbolic_int(leaf):
            key = (type(leaf), type(leaf) is int and leaf < 0)
        found[label] = (key, text)
    return found


def of_state(snapshot: Snapshot) -> list[str]:
    changes = snapshot.changes()
    if changes is None:
        return ["a list, dict or object that it reads has gained or lost entries"]
    return [f"{slot.name} was {_shown(slot.value)} and is {_shown(new)}" for slot, new in changes]


def _of_call(now: dict[str, Any], trace: Trace) -> list[str]:
    before, absent = trace.description, (MISSING, "absent")
    return [
        f"{label} was {old[1]} and is {new[1]}"
        for label in {**before, **now}
        if (old := before.get(label, absent))[0] != (new := now.get(label, absent))[0]
    ]


def _of_numbers(labels: list[str], call: Call, now: dict[str, Any], trace: Trace) -> list[str]:
    """Why a trace with the same key does not serve."""
    symbols = trace.pattern.bind(call.sizes)
    if symbols is None:
        return [
            f"{label} was {trace.description[label][1]} and is {now[label][1]}"
            for label, leaf in zip(labels, call.leaves)
            if isinstance(leaf, Tensor) and trace.description.get(label, now[label]) != now[label]
        ] or ["a view starts elsewhere, or is of a tensor of another shape"]
    variables = trace.snapshot.read() or ()
    floats = [*call.floats, *(each for each in variables if type(each) is float)]
    integers = [*call.integers, *(each for each in variables if type(each) is int)]
    symbols.update(zip(trace.integers, integers))
    if condition := trace.guards.broken(symbols):
        names = [label for label, leaf in zip(labels, call.leaves) if is_symbolic_int(leaf)]
        meanings = dict(zip(trace.integers, names))
        meanings = {
            symbol: f"{label}.shape[{axis}]"
            for symbol in symbols
            for label, leaf in zip(labels[::-1], call.leaves[::-1])
            if isinstance(leaf, Tensor) and symbol not in trace.integers
            for axis, size in enumerate(leaf._shape)
            if size == symbols[symbol]
        } | meanings
        values = " and ".join(
            f"{each} ({meanings.get(each, 'a captured int or an offset')}) is {symbols[each]}"
            for each in sorted(sizes.symbols_of(condition.size), key=repr)
        )
        return [f"{trace.guards.conditions[condition]} assumed {condition}, and {values}"]
    if trace.guards.check(symbols, floats) is None:
        return [f"it inspects a float, and the floats are now {reprlib.repr(floats)}"]
    return ["an argument is, or no longer is, a tensor that it also captures"]


def cause(
    function: Callable[..., Any],
    call: Call,
    now: dict[str, Any],
    same_key: Sequence[Trace],
    others: Sequence[Trace],
) -> str:
    """What differs from the nearest trace."""
    labels = _labels(function, call)
    candidates = [
        _of_numbers(labels, call, now, trace)
        if trace.snapshot.read() is not None
        else of_state(trace.snapshot) or ["a NumPy array that it reads has changed"]
        for trace in same_key
    ] or [
        _of_call(now, trace) or ["the containers, views or axis names of the arguments differ"]
        for trace in others
    ]
    return summary(min(candidates, key=len, default=["the first call"]))


def summary(reasons: list[str]) -> str:
    more = [f"and {len(reasons) - _MOST_SHOWN} more"] * (len(reasons) > _MOST_SHOWN)
    return "; ".join(reasons[:_MOST_SHOWN] + more)
