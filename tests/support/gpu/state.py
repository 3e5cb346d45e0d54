"""What the emulated driver keeps, how a call reaches it, and how a test steers it."""

import bisect
import gc
import itertools
import threading
from collections import Counter
from types import SimpleNamespace

from cuda.bindings.driver import CUresult

from tests.support.gpu.libcuda import VERSION
from tests.support.gpu.streams import finish

LEGACY, PER_THREAD = (0, 1), 2
# What a device address has over the host's address of the same bytes. No process can map so high,
# so a host that reads through a device pointer crashes, as it would beside a real GPU.
DEVICE_SPACE = 1 << 52


class RefusalError(Exception):
    """The name of a status without its prefix, and the reason for it."""


def require(condition, status, reason):
    if not condition:
        raise RefusalError(status, reason)


class DriverState:
    def __init__(self):
        self.objects, self.allocations, self._starts = {}, {}, []
        self._handles, self._lock = itertools.count(1 << 12, 16), threading.RLock()
        self._thread, self._texts, self._primary = threading.local(), {}, {}
        self._is_started = False
        self.reset()

    def reset(self):
        """Restore the settings, which a test may change, and empty the records."""
        self.version, self.device_count, self.architecture = VERSION, 2, 90
        self.memory_limit = 1 << 30
        self.is_reversed = False
        self.calls, self.launches, self.faults = Counter(), [], []
        self._injected, self._reasons = {}, {}

    # For tests.

    def orders(self):
        """Go round once for each order of blocks, warps and lanes."""
        for is_reversed in (False, True):
            self.is_reversed = is_reversed
            yield is_reversed
            self.finish()

    def inject(self, name, status, after=0, times=1):
        """Make `name` fail with a status such as "OUT_OF_MEMORY", after some calls that do not."""
        self._injected[name] = itertools.chain([None] * after, itertools.repeat(status, times))

    def live(self, kind):
        """Count each "allocation", "module", "stream", "event", "graph" or "executable"."""
        if kind == "allocation":
            return len(self.allocations)
        return sum(each.kind == kind for each in self.objects.values())

    def used_bytes(self, ordinal=0):
        return sum(
            len(each.data) for each, owner in self.allocations.values() if owner.ordinal == ordinal
        )

    def finish(self):
        with self._lock:
            finish(*(each.last for context in self._contexts() for each in context.streams))

    def allocation_at(self, address, context=None):
        if place := bisect.bisect(self._starts, address):
            memory, owner = self.allocations[self._starts[place - 1]]
            if address - self._starts[place - 1] <= len(memory.data) and context in (None, owner):
                return memory
        return None

    def memory_at(self, address, nbytes, context=None):
        memory = self.allocation_at(address, context)
        require(memory is not None, "INVALID_VALUE", f"{address:#x} is not in this GPU's memory")
        return memory.part(address - DEVICE_SPACE - memory.address, nbytes)

    def enqueue(self, stream, action):
        """Put the work of a library, or of another framework, in the stream with that handle."""
        with self._lock:
            self._stream(stream).put(action)

    # Dispatch.

    def call(self, name, *arguments):
        with self._lock:
            # A finaliser must not call the driver from inside it, which it never could really.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                return self._status_of(name, arguments)
            finally:
                if was_collecting:
                    gc.enable()

    def _status_of(self, name, arguments):
        self.calls[name] += 1
        if status := next(self._injected.get(name, iter(())), None):
            return int(getattr(CUresult, f"CUDA_ERROR_{status}"))
        try:
            is_early = name in ("cuInit", "cuDriverGetVersion", "cuGetErrorString")
            require(self._is_started or is_early, "NOT_INITIALIZED", "cuInit has not been called")
            getattr(self, name)(*arguments)
            return 0
        except RefusalError as refusal:
            status, reason = refusal.args
        except BaseException as fault:
            status, reason = "LAUNCH_FAILED", f"{type(fault).__name__}: {fault}"
        # Any other is a mistake of the caller's, even if it goes on to ignore it.
        if status not in ("OUT_OF_MEMORY", "NO_DEVICE", "NOT_READY"):
            self.faults.append(f"{name}: {reason}")
        self._reasons[code := int(getattr(CUresult, f"CUDA_ERROR_{status}"))] = reason
        return code

    def _make(self, made, kind, **fields):
        made[0] = handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(kind=kind, is_alive=True, **fields)
        return self.objects[handle]

    def _find(self, kind, handle):
        found = self.objects.get(handle)
        require(found and found.kind == kind, "INVALID_HANDLE", f"{handle:#x} is no live {kind}")
        return found

    def _destroy(self, kind, handle):
        self._find(kind, handle).is_alive = False
        del self.objects[handle]

    def _contexts(self):
        return [self.objects[handle].context for handle in self._primary.values()]

    @property
    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    @property
    def _context(self):
        require(self._stack, "INVALID_CONTEXT", "no context is current")
        return self.objects[self._stack[-1]].context

    def _own(self, thing):
        require(
            thing.context is self._context, "INVALID_HANDLE", "another GPU's context is current"
        )
        return thing

    def _stream(self, handle):
        context = self._context
        if handle in LEGACY:
            return context.legacy
        if handle != PER_THREAD:
            return self._own(self._find("stream", handle).stream)
        if threading.get_ident() not in context.per_thread:
            context.per_thread[threading.get_ident()] = context.new_stream(True)
        return context.per_thread[threading.get_ident()]

    def _running_stream(self, handle):
        stream = self._stream(handle)
        require(stream.captured is None, "STREAM_CAPTURE_UNSUPPORTED", "the stream is capturing")
        return stream
