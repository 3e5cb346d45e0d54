"""Tracing: running a function once on stand-ins, and turning what it recorded into a `Trace`."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tarry.core import guards, sizes, tree
from tarry.core.device import Device
from tarry.core.errors import DeviceError, TraceError
from tarry.core.metrics import counters
from tarry.core.options import current
from tarry.core.sizes import Size, Symbol
from tarry.frontend import record, symbolic
from tarry.frontend.storage import Recording, Storage, depends_on_call, resolve
from tarry.frontend.symbolic import Symbolic, SymbolicFloat, SymbolicInt
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import is_static
from tarry.transforms import extrema, signature
from tarry.transforms.assembly import Assembly
from tarry.transforms.reach import ATOMS, MISSING, Reach, Slot, search
from tarry.transforms.signature import Call
from tarry.transforms.snapshot import Bindings, Snapshot, is_inert
from tarry.transforms.trace import (
    FixedResult,
    Fresh,
    NumberResult,
    SizePattern,
    TensorResult,
    Trace,
    early_checks,
)

_MUTABLE = (np.ndarray, dict, list, set, bytearray, collections.deque, SimpleNamespace)


class Outcome(NamedTuple):
    trace: Trace
    advanced: list[str]
    """What the function changed and also reads. If anything, the next call may go otherwise."""
    left_constants: bool
    """Whether it stored tensors that it made. A later trace would capture them instead."""
    left_stand_ins: bool
    """Whether it stored a symbolic number, or a tensor that has no meaning outside the trace."""


def trace(
    function: Callable[..., Any],
    call: Call,
    general: Sequence[Size],
    ignored: set[str],
    variables: Sequence[Slot] = (),
    declared: Sequence[Symbol] | None = None,
    before: Reach | None = None,
) -> Outcome:
    """Trace `function` for `call`, with `general` in place of the call's sizes.

    `ignored` has the names of the function's counters and logs, and gains any that turn up. The
    numbers in `variables` become run-time values. `declared` has the symbols of the int arguments,
    and makes those and the sizes open. `before` is what the function reaches, if that is at hand.
    """
    counters.traces += 1
    reachable = call.reachable()
    before = before or search(function, reachable, ignored)
    bindings = Bindings(before)
    array_device = _device_for_arrays(call, before)
    recording = Recording()
    integers: list[Symbol] = []
    try:
        with guards.noting(recording), ExitStack() as stack:
            recording.on_open = lambda: stack.enter_context(extrema.on_open_sizes())
            if declared is not None:
                recording.open.update(declared, *map(sizes.symbols_of, general))
                recording.on_open()
            leaves = _stand_ins(call, general, recording, array_device, integers, declared)
            numbers = [_number(slot.value, recording, integers) for slot in variables]
            replaced = stack.enter_context(_standing_in(variables, numbers))
            passed = tree.unflatten(call.structure, leaves)
            args, kwargs = passed if call.has_keywords else (passed, {})
            returned = function(*args, **kwargs)
            now, structure = call.flatten(args, kwargs)
            if structure != call.structure or not all(map(operator.is_, now, leaves)):
                raise TraceError(
                    "the function changes a list, dict or dataclass that it was passed, which a "
                    "compiled call cannot repeat: write into the tensors in place, as in "
                    "`state[key][...] = value`, or return the new ones"
                )
            outputs = _Outputs(returned, recording, before)
    except BaseException:
        _undo_leaks(bindings, recording)
        raise
    finally:
        recording.is_open, recording.on_open = False, None
    if leaked := _undo_leaks(bindings, recording):
        name, tensor = leaked[0]
        raise TraceError(
            f"the function sets {name!r} to a tensor that depends on its inputs, which a compiled "
            f"call cannot repeat: write in place, as in `{name}[...] = value`, or return it",
            origins=record.origins(("that tensor", tensor)),
        )

    after = search(function, reachable, ignored)
    stored = [x for x in after.tensors if x._storage.recording is recording]
    changed = bindings.altered() + [
        (slot.name, is_inert(slot.value) and is_inert(new)) for slot, new in bindings.rebound()
    ]
    advanced = replaced + [name for name, _ in changed if name in after.consulted]
    advanced += [
        slot.name
        for slot, _ in bindings.rebound()
        if isinstance(slot.value, Tensor) and slot.value._storage in recording.shadows
    ]
    if any(depends_on_call(x._storage.node) for x in stored):
        advanced.append("a collection of tensors")
    left_stand_ins = any(number.guards is recording for number in after.numbers) or any(
        _is_traced(x, recording) for x in after.tensors
    )
    # Left in the snapshot, a count of traces would make each trace the end of all the others.
    noise = {name for name, _ in changed if isinstance(name, str) and not after.may_read(name)}
    noise -= {name for name, was_inert in changed if not was_inert}
    noise -= {slot.name for slot in variables}
    if noise and not (advanced or stored):
        ignored |= noise
        after = search(function, reachable, ignored)

    _settle_doubts(recording, outputs.storages)
    inputs = list(recording.shadows)
    dirty = set(recording.writes)
    written = [place for place, each in enumerate(inputs) if recording.shadows[each] in dirty]
    computed = [*outputs.fresh, *(recording.shadows[inputs[place]] for place in written)]
    measures = [node for _, node in recording.measures.values()]
    program = Assembly([*(each.node for each in computed), *measures], len(inputs), recording)
    made = Trace(
        pattern=SizePattern(general),
        integers=integers,
        guards=recording.detached(),
        snapshot=Snapshot(after, () if advanced else variables),
        captured=inputs[len(call.storages) :],
        also_captured=[
            (k, each) for each, k in call.storages.items() if each in recording.captured
        ],
        constants=program.constants,
        scalars=program.scalars,
        computed_scalars=program.computed_scalars,
        graph=program.graph,
        device=_one_device(computed or (inputs if measures else ())),
        array_device=array_device,
        fresh=[Fresh(each.node.shape, each.node.dtype, each.dtype) for each in outputs.fresh],
        written=written,
        early_checks=early_checks(program.graph, len(inputs), recording.measured),
        structure=outputs.structure,
        results=outputs.results,
    )
    # The recording and its shadows are a cycle, which would hold the arguments until a collection.
    recording.shadows, recording.captured, recording.doubts, recording.writes = {}, set(), [], []
    return Outcome(made, list(dict.fromkeys(map(str, advanced))), bool(stored), left_stand_ins)


@contextmanager
def _standing_in(variables: Sequence[Slot], numbers: Sequence[Any]) -> Iterator[list[str]]:
    """Put symbolic numbers in their places for a while. Gives the names of any it loses."""
    replaced: list[str] = []
    try:
        for slot, number in zip(variables, numbers):
            slot.put(number)
        yield replaced
    finally:
        for slot, number in zip(variables, numbers):
            if slot.read(slot.holder, slot.key, MISSING) is number:
                slot.put(slot.value)
            else:
                replaced.append(slot.name)


def _device_for_arrays(call: Call, reach: Reach) -> Device:
    """NumPy arguments join the tensors that the function is given or holds."""
    borrowed = {tensor._storage for _, tensor in call.arrays.values()}
    devices = {each.device for each in call.storages if each not in borrowed}
    devices = devices or {x.device for x in reach.tensors}
    return devices.pop() if len(devices) == 1 else current().device


def _one_device(storages: Sequence[Storage]) -> Device:
    devices = {storage.device for storage in storages}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise DeviceError(f"a compiled function runs on one device, and this one uses {names}")
    return devices.pop() if devices else current().device


def _stand_ins(
    call: Call,
    general: Sequence[Size],
    recording: Recording,
    array_device: Device,
    integers: list[Symbol],
    declared: Sequence[Symbol] | None,
) -> list[Any]:
    """What the function is passed for each leaf. The symbols of its ints go into `integers`."""
    shapes, views = signature.resized(call, general)
    for storage, shape in shapes.items():
        recording.shadow(storage, shape)
    for _, tensor in call.arrays.values():
        recording.shadows[tensor._storage].device = array_device
    supply = iter(views)
    leaves = []
    for leaf in call.leaves:
        if isinstance(leaf, Tensor):
            stand_in = record.tensor_on(recording.shadows[leaf._storage], next(supply))
            stand_in.name, stand_in._source, stand_in._names = leaf.name, leaf._source, leaf._names
            leaf = stand_in
        elif declared is not None:
            integers.append(declared[len(integers)])
            leaf = SymbolicInt(integers[-1], recording)
        elif signature.is_symbolic_int(leaf):
            # The sign is part of the key.
            low, high = (-math.inf, -1) if leaf < 0 else (0, math.inf)
            leaf = _number(leaf, recording, integers, low, high)
        elif type(leaf) is float:
            leaf = _number(leaf, recording, integers)
        leaves.append(leaf)
    return leaves


def _number(
    value: Any,
    recording: Recording,
    integers: list[Symbol],
    low: float = -math.inf,
    high: float = math.inf,
) -> Symbolic:
    if type(value) is float:
        return SymbolicFloat(recording.argument(), value, recording)
    integers.append(Symbol(f"i{len(integers)}", low, high, hint=value))
    return SymbolicInt(integers[-1], recording)


def _is_traced(x: Tensor, recording: Recording) -> bool:
    """Whether `x` has no meaning outside the trace."""
    cell = x._storage
    return (cell.recording is recording and depends_on_call(cell.node)) or not is_static(x._view)


def _traced_in(value: Any, recording: Recording) -> list[Tensor]:
    return [x for x in Reach(None, [value], takes_all=True).tensors if _is_traced(x, recording)]


def _undo_leaks(bindings: Bindings, recording: Recording) -> list[tuple[Any, Tensor]]:
    """Put back whatever was replaced by a stand-in, and say what those places were."""
    leaked = []
    for slot, value in bindings.rebound():
        if tensors := _traced_in(value, recording):
            slot.put(slot.value)
            leaked.append((slot.name, tensors[0]))
        elif isinstance(value, Symbolic) and not value.is_open:
            slot.put(value.value)
    return leaked


class _Outputs:
    """What a function returned, as a recipe for each call's result."""

    def __init__(self, returned: Any, recording: Recording, outside: Reach) -> None:
        leaves, self.structure = tree.flatten(
            returned, lambda each: tree.opts_in(each) and outside.has_seen(each)
        )
        cells = [resolve(x._storage) if isinstance(x, Tensor) else None for x in leaves]
        self.storages = [cell for cell in cells if cell is not None]
        shadows = {shadow: place for place, shadow in enumerate(recording.shadows.values())}
        self.fresh = [each for each in dict.fromkeys(self.storages) if each not in shadows]
        positions = shadows | {each: place for place, each in enumerate(self.fresh, len(shadows))}
        self.results: list[TensorResult | NumberResult | FixedResult] = []
        for leaf, cell in zip(map(symbolic.current, leaves), cells):
            if cell is not None:
                is_of_argument = leaf._storage is cell and cell in shadows
                self.results.append(
                    TensorResult(positions[cell], leaf._view, is_of_argument, leaf._names)
                )
            elif isinstance(leaf, Symbolic):
                self.results.append(NumberResult(leaf.place))
            else:
                is_made = not (isinstance(leaf, ATOMS) or outside.has_seen(leaf))
                if is_made:
                    _require_fixed(leaf, recording)
                is_view = isinstance(leaf, np.ndarray) and outside.has_seen(leaf.base)
                is_copied = is_made and isinstance(leaf, _MUTABLE) and not is_view
                self.results.append(FixedResult(leaf, is_copied))


def _require_fixed(value: Any, recording: Recording) -> None:
    """Refuse an object that the function made and that would be wrong for another call."""
    reach = Reach(None, [value], takes_all=True)
    is_lazy = hasattr(value, "__next__")
    is_symbolic = any(number.is_live for number in reach.numbers)
    if is_lazy or is_symbolic or any(x._storage.recording is recording for x in reach.tensors):
        raise TraceError(
            f"a compiled function cannot return its results in a {type(value).__name__}: "
            "use a tuple, list, dict or dataclass"
        )


def _settle_doubts(recording: Recording, returned: Sequence[Storage]) -> None:
    """Guard each choice between a view and a copy that a write or the caller could notice."""
    groups: dict[Storage, set[Storage]] = {}
    for doubt in recording.doubts:
        ends = (doubt.source, doubt.result)
        merged = set(ends).union(*(groups.get(end, ()) for end in ends))
        groups.update(dict.fromkeys(merged, merged))
    inputs = set(recording.shadows.values())
    for doubt in recording.doubts:
        group = groups[doubt.source]
        escapes = sum(storage in group for storage in returned)
        # A returned view needs its strides to exist, even if nothing else can see its storage.
        is_shared = doubt.source is doubt.result or escapes > 1 or not inputs.isdisjoint(group)
        if (escapes and is_shared) or not group.isdisjoint(recording.writes[doubt.writes_before :]):
            recording.conditions |= doubt.guards.conditions
