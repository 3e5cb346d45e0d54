"""The process's worker threads. They are started when first needed, and never hold the GIL."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from tarry.backends.cpu import driver, jit
from tarry.backends.cpu.driver import Shared, Worker
from tarry.backends.cpu.target import host_target
from tarry.backends.protocol import CodeStore

MOST_THREADS = 1024
# Instructions after which the driver returns, so that Python sees signals: about 50 ms.
UNINTERRUPTED_WORK = 1 << 29

_Word = ctypes.c_int64
_START, _BUDGET = _Word(1), _Word(UNINTERRUPTED_WORK)


def _python_function(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t, *parameters)((name, ctypes.pythonapi))


def _address_of(name: str) -> int:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    assert address is not None
    return address


def _held_lock() -> int:
    lock: int = _python_function("PyThread_allocate_lock")()
    _python_function("PyThread_acquire_lock", ctypes.c_size_t, ctypes.c_int)(lock, 1)
    return lock


class Pool:
    def __init__(self, store: CodeStore) -> None:
        target = host_target()
        code = jit.cached_object_code(str(driver.generate(target)), target, store, counted=False)
        self._library = jit.Library(code, driver.RUN, driver.WORKER)
        # Workers outlive everything, the interpreter included, so their code must as well.
        _python_function("Py_IncRef", ctypes.py_object)(self._library)
        # Undeclared arguments pass fastest: bytes as pointers, and words as what they are.
        self._run = ctypes.CFUNCTYPE(_Word)(self._library.addresses[driver.RUN])
        self._run.argtypes = None  # type: ignore[assignment]
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers. A forked child has none, whatever its parent was doing."""
        count = Shared.WORKERS + (MOST_THREADS + 1) * Worker.SIZE
        memory = _python_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)(count, 8)
        self._address = -(-memory // 128) * 128
        self._word = _Word(self._address)
        self._fields = ctypes.cast(self._address, ctypes.POINTER(ctypes.c_int64))
        self._fields[Shared.ACQUIRE] = _address_of("PyThread_acquire_lock_timed")
        self._fields[Shared.RELEASE] = _address_of("PyThread_release_lock")
        self._fields[Shared.HELD_LOCK] = _held_lock()
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int) -> None:
        """Have workers for `threads`, counting the caller."""
        start = _python_function("PyThread_start_new_thread", ctypes.c_size_t, ctypes.c_size_t)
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
        position = self._run(self._word, table, frame, _START, _BUDGET)
        while position != driver.FINISHED:
            position = self._run(self._word, table, frame, _Word(position), _BUDGET)

    def run_timed(self, table: bytes, frame: bytes) -> Iterator[tuple[int, int]]:
        """Make one call at a time, and yield when each started and ended."""
        position = _START.value
        while position != driver.FINISHED:
            start = time.perf_counter_ns()
            position = self._run(self._word, table, frame, _Word(position), _Word(0))
            yield start, time.perf_counter_ns()
