"""Storage: the cell that a tensor and its views share, and when its pending value is computed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, cast

from tarry.core import guards, sizes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.errors import Origin, TraceError
from tarry.core.guards import Guards
from tarry.core.sizes import Expression, Shape
from tarry.ir import build
from tarry.ir.graph import in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER, RESHAPE, SLICE
from tarry.runtime.evaluate import evaluate, graph_lock

# A chain this long is evaluated unasked, so that a loop that never reads stays bounded.
MAX_DEPTH = 2000
# Once this much data has come in with nothing evaluated, a far shorter chain is: each of its
# steps may be all that holds an array.
MAX_IMPORTED_BYTES = 256 << 20
MAX_LADEN_DEPTH = 32


class Storage:
    """A value that writes replace. The node's dtype may be narrower than the one the user sees."""

    __slots__ = ("__weakref__", "device", "dtype", "node", "recording")

    def __init__(
        self, node: Node, dtype: DType, device: Device, recording: Recording | None
    ) -> None:
        self.node, self.dtype, self.device, self.recording = node, dtype, device, recording


class HostNumber(NamedTuple):
    """The payload of a `scalar` node whose value is worked out anew for each compiled call."""

    place: int


class Doubt(NamedTuple):
    """A choice between a view and a copy that depended on symbolic sizes.

    Both read the same, so its conditions join the guards only if the difference could be seen.
    """

    guards: Guards
    source: Storage
    result: Storage
    writes_before: int


class Recording(Guards):
    """The trace in progress. It stands a parameter in for each storage from outside.

    The outside storages are left alone, since other threads may be using them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self.shadows: dict[Storage, Storage] = {}
        """In the order of their parameters."""
        self.captured: set[Storage] = set()
        """The outside storages that the function reached other than through its arguments."""
        self.writes: list[Storage] = []
        self.doubts: list[Doubt] = []

    def shadow(self, storage: Storage, shape: Shape) -> Storage:
        node = build.parameter(len(self.shadows), shape, storage.node.dtype)
        shadow = self.shadows[storage] = Storage(node, storage.dtype, storage.device, self)
        return shadow


active_recording = cast("Callable[[], Recording | None]", guards.active)


def sizes_in(attribute: Any) -> Iterator[Expression]:
    if isinstance(attribute, Expression):
        yield attribute
    elif type(attribute) is tuple:
        for part in attribute:
            yield from sizes_in(part)


def depends_on_call(node: Node) -> bool:
    """Whether the value needs something that only a call of a compiled function supplies."""
    with graph_lock():
        return any(
            each.primitive is PARAMETER
            or type(each.payload) is HostNumber
            or next(sizes_in((each.shape, each.attributes)), None) is not None
            for each in in_order([node])
        )


def resolve(storage: Storage) -> Storage:
    """The cell that this thread reads and writes in place of `storage`."""
    recording = active_recording()
    if storage.recording is recording:
        return storage
    if storage.recording is not None:
        if storage.recording.is_open or depends_on_call(storage.node):
            source = storage.node.source
            raise TraceError(
                "this tensor stands for a value inside a compiled function and has none outside "
                "it: return it from the function, or write it into a tensor made beforehand",
                origins=[Origin("it", source)] if source else [],
            )
        storage.recording = None
    if recording is None:
        return storage
    recording.captured.add(storage)
    shadow = recording.shadows.get(storage) or recording.shadow(storage, storage.node.shape)
    # An argument that is also captured: whoever captured it knows only this shape.
    for size in shadow.node.shape:
        guards.pin(size)
    return shadow


def fit(node: Node, shape: Shape) -> Node:
    """`node` under another spelling of its shape, which a guard makes equal."""
    if node.shape == shape:
        return node
    return build.slice_(node, (0,) * len(shape), (1,) * len(shape), shape)


class _Pending(threading.local):
    """The storages that this thread has left unevaluated, held weakly."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[Storage]] = []
        self.limit = 1024
        self.imported_bytes = 0

    def prune(self) -> list[Storage]:
        """Forget those that are gone or have their value, and return the others."""
        alive = dict.fromkeys([reference() for reference in self.references])
        kept = [each for each in alive if each and (is_pending(each) or each.node.payload.error)]
        self.references = list(map(weakref.ref, kept))
        self.limit = 1024 + 2 * len(kept)
        return kept


_pending = _Pending()


def is_pending(storage: Storage) -> bool:
    return storage.node.primitive is not DATA


def imported(nbytes: int) -> None:
    """Note that host data has been copied in, which pending work may come to hold."""
    _pending.imported_bytes += nbytes


def changed(storage: Storage, eager: bool) -> None:
    """Note that a storage outside any trace has a new node."""
    references = _pending.references
    references.append(weakref.ref(storage))
    if len(references) > _pending.limit:
        _pending.prune()
    depth = storage.node.depth
    if eager or (
        depth > MAX_LADEN_DEPTH
        and (depth > MAX_DEPTH or _pending.imported_bytes > MAX_IMPORTED_BYTES)
    ):
        settle([storage])
        if eager:
            raise_error_of(storage)


def element_of(node: Node, index: Shape) -> Node:
    """One element as a 0-d value. That of evaluated data is copied at once, with no kernel."""
    if node.primitive is DATA and node.payload.error is None and is_static(index):
        return build.data(_copy_element(node, index), (), node.dtype)
    ones = (1,) * len(index)
    return build.reshape(build.slice_(node, index, ones, ones), ())


def _copy_element(node: Node, index: Shape) -> Buffer:
    if node.payload.error is not None:
        buffer = Buffer.allocate(node.dtype.itemsize)
        buffer.error = node.payload.error
        return buffer
    array = node.payload.array(node.shape, node.dtype)
    return Buffer.copy_of(array[(*index, ...)], node.dtype)


def _element_source(node: Node) -> tuple[Node, Shape] | None:
    """The value and the index that `element_of` made `node` from, if it did."""
    if node.shape != () or node.primitive is not RESHAPE:
        return None
    (whole,) = node.operands
    if whole.primitive is SLICE:
        return whole.operands[0], whole.attributes[0]
    return whole, (0,) * len(whole.shape)


def settle(storages: Iterable[Storage]) -> None:
    """Give each storage its value. None may depend on a compiled function's inputs."""
    _pending.imported_bytes = 0
    with graph_lock():
        _settle(storages)


def _settle(storages: Iterable[Storage]) -> None:
    by_device: dict[Device, dict[Node, None]] = {}
    elements = []
    for storage in storages:
        if not is_pending(storage):
            continue
        # Whoever reads one element is likely to read the next, so all of them are computed.
        source = _element_source(storage.node)
        if source is not None:
            elements.append((storage.node, *source))
        by_device.setdefault(storage.device, {})[source[0] if source else storage.node] = None
    for device, nodes in by_device.items():
        if waiting := [node for node in nodes if node.primitive is not DATA]:
            evaluate(waiting, device)
    for node, whole, index in elements:
        if node.primitive is not DATA:
            node.settle(_copy_element(whole, index))


def raise_error_of(storage: Storage) -> None:
    """Raise what went wrong in computing a settled storage, if anything did."""
    if storage.node.payload.error is not None:
        _report(storage.node.payload.error)


def _report(error: Exception) -> NoReturn:
    # Once it has been heard, `sync` need not raise it again.
    _pending.references = [
        weakref.ref(each)
        for each in _pending.prune()
        if is_pending(each) or each.node.payload.error is not error
    ]
    raise error.with_traceback(None)


def settle_pending() -> None:
    """Evaluate all that this thread has pending, and raise the first late error."""
    storages = _pending.prune()
    settle(storages)
    _pending.references = []
    for storage in storages:
        if not is_pending(storage):
            raise_error_of(storage)


def static(shape: Shape) -> tuple[int, ...]:
    """A shape as it is in the call at hand, for messages and for shapes that have no symbols."""
    return tuple(map(sizes.hint, shape))


def is_static(shape: Shape) -> bool:
    return all(type(size) is int for size in shape)
