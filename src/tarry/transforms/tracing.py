"""Tracing: running a function once on stand-ins, and turning what it recorded into a `Trace`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tarry.core import guards, sizes, tree
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.errors import DeviceError, TraceError
from tarry.core.metrics import counters
from tarry.core.options import current
from tarry.core.sizes import Expression, Size, Symbol
from tarry.frontend import record, symbolic
from tarry.frontend.storage import HostNumber, Recording, Storage, depends_on_call, resolve
from tarry.frontend.symbolic import Symbolic, SymbolicFloat, SymbolicInt
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import is_static
from tarry.ir import build
from tarry.ir.graph import Graph, in_order
from tarry.ir.node import Node
from tarry.ir.primitives import CHECK_INDEX, CONVERT, DATA, PARAMETER, RESHAPE, SCALAR, SLICE
from tarry.runtime.evaluate import graph_lock
from tarry.transforms import signature, snapshot
from tarry.transforms.reach import ATOMS, Reach
from tarry.transforms.signature import Call
from tarry.transforms.snapshot import Bindings, Snapshot
from tarry.transforms.trace import (
    EarlyCheck,
    FixedResult,
    Fresh,
    NumberResult,
    SizePattern,
    TensorResult,
    Trace,
)


class Outcome(NamedTuple):
    trace: Trace
    is_repeatable: bool
    """False if the function changed state that it also reads, so the next call may go otherwise."""
    left_constants: bool
    """Whether it stored tensors that it made. A later trace would capture them instead."""


def trace(
    function: Callable[..., Any], call: Call, general: Sequence[Size], has_keywords: bool
) -> Outcome:
    """Trace `function` for `call`, with `general` in place of the call's sizes."""
    counters.traces += 1
    before = Reach(function, call.objects)
    bindings = Bindings(before)
    array_device = _device_for_arrays(call, before)
    recording = Recording()
    try:
        with guards.noting(recording):
            leaves, integers = _stand_ins(call, general, recording, array_device)
            passed = tree.unflatten(call.structure, leaves)
            args, kwargs = passed if has_keywords else (passed, {})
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
        recording.is_open = False
    if leaked := _undo_leaks(bindings, recording):
        name, tensor = leaked[0]
        raise TraceError(
            f"the function sets {name!r} to a tensor that depends on its inputs, which a compiled "
            f"call cannot repeat: write in place, as in `{name}[...] = value`, or return it",
            origins=record.origins(("that tensor", tensor)),
        )

    after = Reach(function, call.objects)
    stored = [x for x in after.tensors if x._storage.recording is recording]
    is_repeatable = not any(depends_on_call(x._storage.node) for x in stored) and not any(
        slot.name in after.consulted for slot, _ in bindings.rebound()
    )
    _settle_doubts(recording, outputs.storages)
    inputs = list(recording.shadows)
    dirty = set(recording.writes)
    written = [place for place, each in enumerate(inputs) if recording.shadows[each] in dirty]
    computed = [*outputs.fresh, *(recording.shadows[inputs[place]] for place in written)]
    program = _Program([each.node for each in computed], len(inputs), recording.solved())
    made = Trace(
        pattern=SizePattern(general),
        integers=integers,
        guards=recording.detached(),
        snapshot=Snapshot(after),
        captured=inputs[len(call.storages) :],
        also_captured=[
            (k, each) for each, k in call.storages.items() if each in recording.captured
        ],
        constants=program.constants,
        scalars=program.scalars,
        computed_scalars=program.computed_scalars,
        graph=program.graph,
        device=_one_device(computed),
        array_device=array_device,
        fresh=[Fresh(each.node.shape, each.node.dtype, each.dtype) for each in outputs.fresh],
        written=written,
        early_checks=_early_checks(program.graph, len(inputs)),
        structure=outputs.structure,
        results=outputs.results,
    )
    return Outcome(made, is_repeatable, bool(stored))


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
    call: Call, general: Sequence[Size], recording: Recording, array_device: Device
) -> tuple[list[Any], list[Symbol]]:
    """What the function is passed for each leaf, and the symbols of its int arguments."""
    shapes, views = signature.resized(call, general)
    for storage, shape in shapes.items():
        recording.shadow(storage, shape)
    for _, tensor in call.arrays.values():
        recording.shadows[tensor._storage].device = array_device
    supply = iter(views)
    leaves, integers = [], list[Symbol]()
    for leaf in call.leaves:
        if isinstance(leaf, Tensor):
            stand_in = record.tensor_on(recording.shadows[leaf._storage], next(supply))
            stand_in.name, stand_in._source = leaf.name, leaf._source
            leaf = stand_in
        elif signature.is_symbolic_int(leaf):
            # The sign is part of the key.
            low, high = (-math.inf, -1) if leaf < 0 else (0, math.inf)
            integers.append(Symbol(f"i{len(integers)}", low, high, hint=leaf))
            leaf = SymbolicInt(integers[-1], recording)
        elif type(leaf) is float:
            leaf = SymbolicFloat(recording.argument(), leaf, recording)
        leaves.append(leaf)
    return leaves, integers


def _traced_in(value: Any, recording: Recording) -> list[Tensor]:
    """The tensors within `value` that have no meaning outside the trace."""
    return [
        x
        for x in Reach(None, [value], takes_all=True).tensors
        if (x._storage.recording is recording and depends_on_call(x._storage.node))
        or not is_static(x._view)
    ]


def _undo_leaks(bindings: Bindings, recording: Recording) -> list[tuple[Any, Tensor]]:
    """Put back whatever was replaced by a stand-in, and say what those places were."""
    leaked = []
    for slot, value in bindings.rebound():
        if tensors := _traced_in(value, recording):
            snapshot.restore(slot)
            leaked.append((slot.name, tensors[0]))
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
                self.results.append(
                    TensorResult(
                        positions[cell], leaf._view, leaf._storage is cell and cell in shadows
                    )
                )
            elif isinstance(leaf, Symbolic):
                self.results.append(NumberResult(leaf.place))
            else:
                if not (isinstance(leaf, ATOMS) or outside.has_seen(leaf)):
                    _require_fixed(leaf, recording)
                self.results.append(FixedResult(leaf))


def _require_fixed(value: Any, recording: Recording) -> None:
    """Refuse an object that the function made and that would be wrong for another call."""
    reach = Reach(None, [value], takes_all=True)
    is_lazy = hasattr(value, "__next__")
    if is_lazy or reach.numbers or any(x._storage.recording is recording for x in reach.tensors):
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


class _Program:
    """Recorded nodes as a graph: data becomes further inputs, and scalars get their positions."""

    def __init__(self, outputs: Sequence[Node], inputs: int, known: Mapping[Symbol, Size]) -> None:
        self.constants: list[Buffer] = []
        self.scalars: list[Any] = []
        self.computed_scalars: list[tuple[int, int]] = []
        copies: dict[Node, Node] = {}
        with graph_lock():
            for node in in_order(outputs):
                copy = node.with_operands(tuple([copies[each] for each in node.operands]))
                if known:
                    copy.shape = _substituted(node.shape, known)
                    copy.attributes = _substituted(node.attributes, known)
                if node.primitive is DATA:
                    copy = build.parameter(inputs + len(self.constants), node.shape, node.dtype)
                    self.constants.append(node.payload)
                elif node.primitive is SCALAR:
                    copy.payload = len(self.scalars)
                    self.scalars.append(node.payload)
                    if isinstance(node.payload, HostNumber):
                        self.computed_scalars.append((copy.payload, node.payload.place))
                elif node.primitive is SLICE:
                    # One that only respelled a shape has nothing left to do.
                    starts, steps = copy.attributes
                    copy = build.slice_(copy.operands[0], starts, steps, copy.shape)
                    copy.source = copy.source or node.source
                copies[node] = copy
        self.graph = Graph.of(copies[node] for node in outputs)


def _substituted(value: Any, known: Mapping[Symbol, Size]) -> Any:
    if type(value) is tuple:
        return tuple([_substituted(part, known) for part in value])
    return sizes.substitute(value, known) if isinstance(value, Expression) else value


def _early_checks(graph: Graph, inputs: int) -> list[EarlyCheck]:
    found = []
    for check in graph.nodes:
        if check.primitive is CHECK_INDEX:
            (node,) = check.operands
            while node.primitive is RESHAPE or (
                node.primitive is CONVERT and node.operands[0].dtype.bits < node.dtype.bits == 64
            ):
                (node,) = node.operands
            if node.primitive is PARAMETER and node.payload < inputs and node.dtype.is_integer:
                found.append(EarlyCheck(node.payload, check))
    return found
