"""Storage: the cell that a tensor and its views share, and when its pending value is computed."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, sizes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, Origin, TraceError
from tarry.core.guards import Guards
from tarry.core.options import current
from tarry.core.sizes import Expression, Shape
from tarry.core.source import Source
from tarry.frontend.views import View
from tarry.frontend.views import fit as fit
from tarry.ir import build
from tarry.ir.graph import in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER, RESHAPE, SLICE
from tarry.ir.tape import is_differentiated, successor, tapes
from tarry.runtime.evaluate import evaluate, graph_lock
from tarry.runtime.transfers import buffer_for

# A chain this long is evaluated unasked, so that a loop that never reads stays bounded.
MAX_DEPTH = 2000
# XLA takes up to 10 ms to compile a step, so its loops are cut into shorter pieces.
MAX_XLA_DEPTH = 300
# Nor may its steps be so wide that this many results come with nothing evaluated.
MAX_RESULTS = 4000
# How far past a limit to wait for the instruction at which the last flush came.
MAX_OVERLOAD = 1.5
# Once this much data has come in with nothing evaluated, a far shorter chain is: each of its
# steps may be all that holds an array.
MAX_IMPORTED_BYTES = 256 << 20
MAX_LADEN_DEPTH = 32
# No operation makes this many results. A loan that outlasts them is held by something else, such
# as a traceback, and is given a copy so that it stops hurrying other work.
MAX_RESULTS_ON_LOAN = 32

# Dead entries that a thread's list of pending storages may gain. Being few, they stay in the
# processor's cache and set off no garbage collection.
SLACK = 128


class Storage:
    """A value that writes replace. The node's dtype may be narrower than the one the user sees."""

    __slots__ = ("__weakref__", "device", "dtype", "node", "recording", "sharing")
    sharing: Sharing
    """Set only once it is a `SharedStorage`."""

    def __init__(
        self, node: Node, dtype: DType, device: Device, recording: Recording | None
    ) -> None:
        self.node, self.dtype, self.device, self.recording = node, dtype, device, recording

    @property
    def memory(self) -> NDArray[Any] | None:
        """The elements, if another library can reach them too."""
        return None


class Loan(Buffer):
    """Shared memory in someone's hands. A weak reference to it tells when they let go."""

    __slots__ = ("__weakref__",)

    def stop_sharing(self) -> None:
        """Keep the present contents in memory of its own."""
        copy = self.copy()
        self.address, self._owner = copy.address, np.asarray(copy)


class Sharing(NamedTuple):
    memory: NDArray[Any]
    """C-contiguous, in the storage's shape. On a GPU it is a `gpu_memory.GpuArray`."""
    export: weakref.ref[Buffer] | None
    """What the consumers of our own memory hold. Foreign memory is shared for good."""


_own_node: Any = vars(Storage)["node"]


class SharedStorage(Storage):
    """Memory that can change unseen, so that nothing which reads it may be left pending.

    Each read of `node` is a loan, and `changed` computes whatever is made while one is out.
    A storage takes this class when it is exported, and drops it when the consumers have let go, so
    ordinary ones pay nothing for any of this.
    """

    __slots__ = ()

    @property
    def memory(self) -> NDArray[Any] | None:
        with graph_lock():
            if type(self) is not SharedStorage:
                return None
            if self.sharing.export is None or self.sharing.export() is not None:
                return self.sharing.memory
            self.__class__ = Storage  # type: ignore[assignment]
            del self.sharing
            return None

    @property
    def node(self) -> Node:
        memory = self.memory
        if memory is None:
            return cast(Node, _own_node.__get__(self))
        loan: Any
        if self.device.kind == "cuda":
            from tarry.frontend import gpu_memory  # Deferred: `import tarry` must be quick.

            loan = gpu_memory.loan(memory, self.device)
        else:
            loan = Loan(memory.ctypes.data, memory.nbytes, memory)
        loans = _thread.pending.loans
        loans[weakref.ref(loan, loans.pop)] = 0
        return build.data(loan, memory.shape, self.dtype)

    @node.setter
    def node(self, node: Node) -> None:
        memory = self.memory
        if memory is None:
            _own_node.__set__(self, node)
        else:
            overwrite(memory, node, self.device)


def share(storage: Storage, memory: NDArray[Any], export: Buffer | None) -> None:
    """From now on, read and write `storage` in `memory`."""
    storage.sharing = Sharing(memory, None if export is None else weakref.ref(export))
    storage.__class__ = SharedStorage


def overwrite(memory: NDArray[Any], value: Node, device: Device, view: View = ()) -> None:
    """Compute `value` in full, and then copy it into shared memory, or on a GPU a view of that."""
    if not memory.flags.writeable:
        raise ArgumentError("cannot write into memory that is shared read-only: write to a .copy()")
    refuse_if_differentiated(value, "write a value into shared memory")
    evaluate([value], device)
    if value.payload.error is not None:
        raise value.payload.error.with_traceback(None)
    if device.kind == "cuda":
        from tarry.frontend import gpu_memory  # Deferred: `import tarry` must be quick.

        gpu_memory.overwrite(memory, view, value, device)
    else:
        memory[...] = value.payload.array(memory.shape, value.dtype)


def refuse_if_differentiated(value: Node, action: str) -> None:
    """Raise rather than let a value pass unnoticed to where its gradient cannot follow."""
    if tapes:
        with graph_lock():
            if is_differentiated(value):
                raise TraceError(
                    f"cannot {action} while it is being differentiated, since no gradient would "
                    "come back. If none should, take ty.stop_gradient of it first"
                )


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


class _Pending:
    """The storages that one thread has left unevaluated, held weakly."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[Storage]] = []
        self.limit = SLACK
        self.imported_bytes = 0
        self.results = 0
        self.flushed_at: Source | None = None
        self.loans: dict[weakref.ref[Loan], int] = {}
        """The loans that are out, and how many results each has seen made."""
        self.is_paused = False
        self.improvisations = 0
        self.made: list[Storage] | None = None

    def prune(self) -> list[Storage]:
        """Forget those that are gone or have their value, and return the others."""
        alive = dict.fromkeys(filter(None, map(operator.call, self.references)))
        kept = [each for each in alive if is_pending(each) or each.node.payload.error]
        self.references = list(map(weakref.ref, kept))
        self.limit = SLACK + 2 * len(kept)
        return kept


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending = _Pending()


_thread = _Thread()


def is_pending(storage: Storage) -> bool:
    return storage.node.primitive is not DATA


def imported(nbytes: int) -> None:
    """Note that host data has been copied in, which pending work may come to hold."""
    _thread.pending.imported_bytes += nbytes


@contextmanager
def paused() -> Iterator[None]:
    """Compute nothing unasked, while a user's scalar function runs on stand-ins."""
    before, _thread.pending.is_paused = _thread.pending.is_paused, True
    try:
        yield
    finally:
        _thread.pending.is_paused = before


def improvise() -> None:
    """Note that the operation in progress does what no rehearsal on stand-ins would show."""
    _thread.pending.improvisations += 1


def rehearse(operation: Callable[[], Any]) -> tuple[Any, bool]:
    """What an operation on stand-ins gives, and whether it has kept from improvising.

    It does without `paused`, which Ctrl-C can leave open for as long as a traceback is kept.
    """
    pending = _thread.pending
    before, was_paused = pending.improvisations, pending.is_paused
    try:
        pending.is_paused = True
        return operation(), pending.improvisations == before
    finally:
        pending.is_paused = was_paused


_companions: weakref.WeakKeyDictionary[Storage, tuple[weakref.ref[Storage], ...]] = (
    weakref.WeakKeyDictionary()
)


@contextmanager
def together() -> Iterator[None]:
    """Whenever one of the results made in this block is computed, compute them all at once."""
    improvise()
    if _thread.pending.is_paused:
        yield
        return
    with paused():
        _thread.pending.made = made = list[Storage]()
        try:
            yield
        finally:
            _thread.pending.made = None
    if len(made) > 1:
        _companions.update(dict.fromkeys(made, tuple(map(weakref.ref, made))))
    for storage in made:
        changed(storage, current().eager)


def _with_companions(storages: Iterable[Storage]) -> Iterator[Storage]:
    for storage in storages:
        yield storage
        yield from filter(None, [reference() for reference in _companions.pop(storage, ())])


def is_paused() -> bool:
    return _thread.pending.is_paused


def changed(storage: Storage, eager: bool) -> None:
    """Note that a storage outside any trace has a new node."""
    pending = _thread.pending
    if pending.is_paused:
        if pending.made is not None:
            pending.made.append(storage)
        return
    references = pending.references
    references.append(weakref.ref(storage))
    if len(references) > pending.limit:
        pending.prune()
    if pending.loans:
        _end_dependence(storage)
    pending.results += 1
    if eager:
        settle([storage])
        raise_error_of(storage)
    elif storage.node.depth > MAX_LADEN_DEPTH and _is_due(storage):
        pending.flushed_at = storage.node.source
        settle([storage])


def _is_due(storage: Storage) -> bool:
    """Whether to flush here. A loop is cut at one instruction, so its pieces are one program."""
    load = max(
        storage.node.depth / (MAX_XLA_DEPTH if storage.device.kind == "xla" else MAX_DEPTH),
        _thread.pending.results / MAX_RESULTS,
        _thread.pending.imported_bytes / MAX_IMPORTED_BYTES,
    )
    return load > 1 and (
        load > MAX_OVERLOAD or _thread.pending.flushed_at in (None, storage.node.source)
    )


def detach(storage: Storage) -> None:
    """Move an evaluated storage to memory that nothing else holds, and that can be shared."""
    node = storage.node
    buffer = node.payload
    with graph_lock():
        is_copied = storage.device.kind == "cuda" or not isinstance(buffer, DeviceBuffer)
        copy = buffer.copy() if is_copied else buffer.download()
        storage.node = successor(node, buffer_for(storage.device, copy))


def _end_dependence(storage: Storage) -> None:
    """Make sure that a storage's value does not rest on shared memory."""
    settle([storage])
    buffer = storage.node.payload
    if not buffer.is_owned and buffer.error is None:
        detach(storage)
    loans = _thread.pending.loans
    for reference, results in list(loans.items()):
        if (loan := reference()) is None:
            continue
        loans[reference] = results + 1
        if results >= MAX_RESULTS_ON_LOAN or tapes:  # A tape reads its operands again later.
            loan.stop_sharing()
            del loans[reference]


def element_of(node: Node, index: Shape) -> Node:
    """One element as a 0-d value. That of evaluated data is copied at once, with no kernel."""
    improvise()
    if node.primitive is DATA and node.payload.error is None and is_static(index) and not tapes:
        return build.data(_copy_element(node, index), (), node.dtype)
    ones = (1,) * len(index)
    return build.reshape(build.slice_(node, index, ones, ones), ())


def _copy_element(node: Node, index: Shape) -> Buffer:
    if node.payload.error is not None:
        buffer = Buffer.allocate(node.dtype.nbytes(1))
        buffer.error = node.payload.error
        return buffer
    element: Buffer = node.payload.element(node.shape, node.dtype, index)
    return element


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
    _thread.pending.imported_bytes = _thread.pending.results = 0
    with graph_lock():
        _settle(_with_companions(storages) if _companions else storages)


def settle_one(storage: Storage) -> None:
    """`settle` for the usual case, which needs no sorting out. It does nothing while paused."""
    pending = _thread.pending
    if pending.is_paused:
        return
    if _companions or not storage.node.shape:
        settle([storage])
    else:
        pending.imported_bytes = pending.results = 0
        evaluate([storage.node], storage.device)


def _settle(storages: Iterable[Storage]) -> None:
    by_device: dict[Device, dict[Node, None]] = {}
    elements = []
    for storage in storages:
        if not is_pending(storage):
            continue
        # Whoever reads one element is likely to read the next, so all of them are computed.
        source = None if tapes else _element_source(storage.node)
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
    _thread.pending.references = [
        weakref.ref(each)
        for each in _thread.pending.prune()
        if is_pending(each) or each.node.payload.error is not error
    ]
    raise error.with_traceback(None)


def settle_pending() -> None:
    """Evaluate all that this thread has pending, and raise the first late error."""
    storages = _thread.pending.prune()
    settle(storages)
    _thread.pending.references = []
    for storage in storages:
        if not is_pending(storage):
            raise_error_of(storage)


def static(shape: Shape) -> tuple[int, ...]:
    """A shape as it is in the call at hand, for messages and for shapes that have no symbols."""
    return tuple(map(sizes.hint, shape))


def is_static(shape: Shape) -> bool:
    return all(type(size) is int for size in shape)
