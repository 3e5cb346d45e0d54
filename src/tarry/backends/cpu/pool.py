"""The process's worker threads. They are started when first needed, and never hold the GIL."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Iterator

from tarry.backends.cpu import driver, entry, jit
from tarry.backends.cpu.driver import Shared, Worker
from tarry.backends.cpu.entry import address_of, python_function
from tarry.backends.cpu.target import host_target
from tarry.backends.protocol import CodeStore

MOST_THREADS = 1024
# Instructions after which the driver returns, so that Python sees signals: about 50 ms.
UNINTERRUPTED_WORK = 1 << 29

_START = 1


def _held_lock() -> int:
    lock: int = python_function("PyThread_allocate_lock")()
    python_function("PyThread_acquire_lock", ctypes.c_size_t, ctypes.c_int)(lock, 1)
    return lock


class Pool:
    def __init__(self, store: CodeStore) -> None:
        target = host_target()
        module = entry.add_to(driver.generate(target))
        code = jit.cached_object_code(str(module), target, store, counted=False)
        self._library = jit.Library(code, entry.ENTER, driver.WORKER, imports=entry.imports())
        # Workers outlive everything, the interpreter included, so their code must as well.
        entry.keep_for_ever(self._library)
        self._run = entry.as_builtin(self._library.addresses[entry.ENTER])
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers. A forked child has none, whatever its parent was doing."""
        count = Shared.WORKERS + (MOST_THREADS + 1) * Worker.SIZE
        memory = python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(count, 8)
        self._address = -(-memory // 128) * 128
        self._fields = ctypes.cast(self._address, ctypes.POINTER(ctypes.c_int64))
        self._fields[Shared.ACQUIRE] = address_of("PyThread_acquire_lock_timed")
        self._fields[Shared.RELEASE] = address_of("PyThread_release_lock")
        self._fields[Shared.HELD_LOCK] = _held_lock()
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int) -> None:
        """Have workers for `threads`, counting the caller."""
        start = python_function("PyThread_start_new_thread", ctypes.c_size_t, ctypes.c_size_t)
        with self._lock:
            while self.threads < threads:
                record = Shared.WORKERS + self.threads * Worker.SIZE
                self._fields[record + Worker.POOL] = self._address
                self._fields[record + Worker.NUMBER] = self.threads
                self._fields[record + Worker.LOCK] = _held_lock()
                # If the system refuses a thread, the others claim its tasks.
                start(self._library.addresses[driver.WORKER], self._address + 8 * record)
                self.threads += 1

    def run(self, table: bytes, frame: bytes) -> None:
        position = self._run(self._address, table, frame, _START, UNINTERRUPTED_WORK)
        while position != driver.FINISHED:
            position = self._run(self._address, table, frame, position, UNINTERRUPTED_WORK)

    def run_timed(self, table: bytes, frame: bytes) -> Iterator[tuple[int, int]]:
        """Make one call at a time, and yield when each started and ended."""
        position = _START
        while position != driver.FINISHED:
            start = time.perf_counter_ns()
            position = self._run(self._address, table, frame, position, 0)
            yield start, time.perf_counter_ns()
