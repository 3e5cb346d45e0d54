"""Profiles: how long each kernel ran, against the lines that it came from."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import NamedTuple, Self

from tarry.backends.facts import KernelFacts
from tarry.core.errors import ArgumentError, FileError
from tarry.core.sizes import Symbol
from tarry.core.source import Source
from tarry.runtime.outline import Job, bytes_moved, instruction, outline, sources_of, value_of
from tarry.runtime.wording import actions, counted

_active: ContextVar[tuple[Profile, ...]] = ContextVar("tarry.profiles", default=())
active = _active.get


class Run(NamedTuple):
    job: Job
    sources: tuple[Source | None, ...] | None
    """The line of each of the graph's nodes in this run, if they are not its own."""
    symbols: Mapping[Symbol, int]
    timings: Sequence[tuple[int, int]]
    thread: int


@dataclass
class KernelTime:
    """The totals for the runs of one kernel from one set of lines."""

    lines: tuple[str, ...]
    """Each as "file:line"."""
    operations: str
    calls: int = 0
    seconds: float = 0.0
    bytes_moved: int = 0
    flops: int = 0


class Profile:
    """The kernels that one thread or async task runs inside a `with` block."""

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._kernels: dict[Hashable, list[KernelFacts]] = {}
        self._token: Token[tuple[Profile, ...]] | None = None

    def __enter__(self) -> Self:
        if self._token is not None:
            raise ArgumentError("this profile is already running: make another with ty.profile()")
        self._token = _active.set((*active(), self))
        return self

    def __exit__(self, *_: object) -> None:
        assert self._token is not None
        _active.reset(self._token)
        self._token = None

    @property
    def kernels(self) -> list[KernelTime]:
        """The slowest first."""
        totals: dict[Hashable, KernelTime] = {}
        for run, kernel, row, start, end in self._launches():
            total = totals.setdefault(row, KernelTime(*row))
            total.calls += 1
            total.seconds += (end - start) / 1e9
            total.bytes_moved += bytes_moved(kernel, run.symbols)
            total.flops += value_of(kernel.flops, run.symbols)
        return sorted(totals.values(), key=lambda total: -total.seconds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing."""
        import json  # Deferred: `import tarry` must be quick.

        events = [
            {
                "name": " ".join([*lines[:1], operations]),
                "cat": "numpy" if kernel.code is None else "kernel",
                "ph": "X",
                "ts": (start - self._runs[0].timings[0][0]) / 1e3,
                "dur": (end - start) / 1e3,
                "pid": os.getpid(),
                "tid": run.thread,
                "args": {
                    "lines": lines,
                    "bytes_moved": bytes_moved(kernel, run.symbols),
                    "flops": value_of(kernel.flops, run.symbols),
                },
            }
            for run, kernel, (lines, operations), start, end in self._launches()
        ]
        try:
            with open(os.fspath(path), "w", encoding="ascii") as file:
                json.dump({"traceEvents": events}, file)
        except OSError as error:
            raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None

    def __repr__(self) -> str:
        rows = self.kernels
        if not rows:
            return "no kernel ran: tensors are lazy, so read them or call ty.sync() in the block"
        seconds = sum(row.seconds for row in rows)
        lines = [
            f"{counted(sum(row.calls for row in rows), 'kernel')} ran in {seconds * 1e3:.3f} ms",
            f"{'ms':>10} {'share':>6} {'calls':>7} {'GB/s':>7} {'GFLOP/s':>8}  source",
        ]
        for row in rows:
            nanoseconds = max(row.seconds * 1e9, 1)
            more = f" and {len(row.lines) - 3} more" * (len(row.lines) > 3)
            lines.append(
                f"{row.seconds * 1e3:10.3f} {row.seconds / (seconds or 1):6.0%} {row.calls:7} "
                f"{row.bytes_moved / nanoseconds:7.1f} {row.flops / nanoseconds:8.1f}  "
                f"{', '.join(row.lines[:3]) or '?'}{more}: {row.operations}"
            )
        if any(kernel.strip for kernels in self._kernels.values() for kernel in kernels):
            lines.append("Kernels that run together in strips share their time by estimated work.")
        return "\n".join(lines)

    def _launches(self) -> Iterator[tuple[Run, KernelFacts, tuple[tuple[str, ...], str], int, int]]:
        # Programs are scheduled again here, so that they need keep nothing for a profile's sake.
        rows: dict[Hashable, list[tuple[tuple[str, ...], str]]] = {}
        for run in self._runs:
            key = (run.job, *map(instruction, run.sources or ()))
            if key not in self._kernels:
                self._kernels[key] = outline(run.job.with_sources(run.sources)).kernels
            kernels = self._kernels[key]
            if key not in rows:
                rows[key] = [(tuple(map(str, sources_of(each))), actions(each)) for each in kernels]
            for kernel, row, (start, end) in zip(kernels, rows[key], run.timings, strict=True):
                yield run, kernel, row, start, end


def note(
    job: Job,
    sources: tuple[Source | None, ...] | None,
    symbols: Mapping[Symbol, int],
    timings: Sequence[tuple[int, int]],
) -> None:
    """Add a run to every profile in progress."""
    if timings:
        run = Run(job, sources, dict(symbols), timings, threading.get_native_id())
        for profile in active():
            profile._runs.append(run)
