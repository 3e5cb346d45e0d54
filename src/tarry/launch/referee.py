"""Decides from the ranks' reports whether a job can go on and, if not, whose fault that is."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STALLED = 124
"""The exit status that `timeout` has made customary."""
# One death brings on others, whose news can travel faster. They are heard before any is blamed.
SETTLE_SECONDS = 0.5
# Python may take this long to start from a slow disk, however short the timeout.
START_SECONDS = 60.0
SILENT_SECONDS = 2.0
RANKS_SHOWN = 4


class Verdict(NamedTuple):
    status: int
    reason: str


class Arrival(NamedTuple):
    """A rank has come to something that all must do."""

    label: str
    place: str
    waits: bool
    value: Any


class Meeting(NamedTuple):
    """One that every rank has come to, and at which some are waiting."""

    number: int
    values: list[Any]


@dataclass
class _Rank:
    heard_at: float
    active_at: float
    place: str = ""
    arrivals: deque[Arrival] = field(default_factory=deque)
    """Those that some other rank has yet to match."""
    has_reported: bool = False
    has_finished: bool = False
    has_exited: bool = False


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def listing(noun: str, numbers: Sequence[int]) -> str:
    words = [str(number) for number in numbers[:RANKS_SHOWN]]
    if len(numbers) > RANKS_SHOWN:
        words.append(f"{len(numbers) - RANKS_SHOWN} more")
    if len(words) == 1:
        return f"{noun} {words[0]}"
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


class Referee:
    def __init__(self, count: int, timeout: float, clock: Callable[[], float]) -> None:
        self._timeout, self._clock = timeout, clock
        self._ranks = [_Rank(clock(), clock()) for _ in range(count)]
        self._meetings = 0
        self._behind_since: float | None = None
        self._mismatch: Verdict | None = None
        self._failures: dict[int, tuple[bool, Verdict]] = {}
        """For each rank that failed: whether another's failure could be the cause, and the news."""
        self._failed_at = 0.0

    @property
    def all_finished(self) -> bool:
        return all(rank.has_finished and not rank.arrivals for rank in self._ranks)

    def report(
        self, number: int, place: str, is_active: bool, arrivals: Iterable[Arrival]
    ) -> list[Meeting]:
        rank, now = self._ranks[number], self._clock()
        rank.heard_at, rank.place, rank.has_reported = now, place, True
        rank.arrivals.extend(arrivals)
        if is_active:
            rank.active_at = now
        meetings = []
        while all(each.arrivals for each in self._ranks):
            heads = [each.arrivals[0] for each in self._ranks]
            if any(head.label != heads[0].label for head in heads):
                self._mismatch = _mismatch(heads)
                break
            for each in self._ranks:
                each.arrivals.popleft()
            self._meetings += 1
            self._behind_since, rank.active_at = None, now
            if any(head.waits for head in heads):
                meetings.append(Meeting(self._meetings, [head.value for head in heads]))
        if self._behind_since is None and any(each.arrivals for each in self._ranks):
            self._behind_since = now
        return meetings

    def finished(self, number: int, status: int) -> None:
        """The script has ended. A negative status is the signal that ended it."""
        if status > 0:
            self._fail([number], True, status, f"rank {number} failed with exit status {status}")
        elif status < 0:
            reason = f"rank {number} was killed by {signal_name(-status)}"
            # XLA aborts when it loses a peer.
            self._fail([number], -status == signal.SIGABRT, 128 - status, reason)
        else:
            self._ranks[number].has_finished = True

    def exited(self, number: int, status: int) -> None:
        self._ranks[number].has_exited = True
        self.finished(number, status)

    def lost(self, numbers: Sequence[int], status: int, reason: str) -> None:
        """Their supervisor has given up, or cannot be reached."""
        self._fail(numbers, False, status, reason)

    def _fail(self, numbers: Sequence[int], is_secondary: bool, status: int, reason: str) -> None:
        if not self._failures:
            self._failed_at = self._clock()
        for number in numbers:
            self._failures.setdefault(number, (is_secondary, Verdict(status, reason)))

    def verdict(self) -> Verdict | None:
        """How the job ends, once that is known."""
        now = self._clock()
        if self._mismatch:
            return self._mismatch
        if self._failures:
            if now - self._failed_at < SETTLE_SECONDS:
                return None
            return min(self._failures.values(), key=lambda failure: failure[0])[1]
        if self._behind_since is not None:
            verdict = self._absence(now - self._behind_since)
        else:
            verdict = self._idleness(now)
        if not verdict and all(rank.has_exited for rank in self._ranks):
            return Verdict(0, "")
        return verdict or self._silence(now)

    def _absence(self, seconds: float) -> Verdict | None:
        missing = [number for number, rank in enumerate(self._ranks) if not rank.arrivals]
        gone = [number for number in missing if self._ranks[number].has_finished]
        is_starting = not all(rank.has_reported for rank in self._ranks)
        if not gone and (seconds <= self._timeout or is_starting):
            return None
        first = next(number for number, rank in enumerate(self._ranks) if rank.arrivals)
        label, place, *_ = self._ranks[first].arrivals[0]
        meeting = f"{label}, where rank {first} is waiting{_at(place)}"
        if gone:
            return Verdict(1, f"{listing('rank', gone)} finished without coming to {meeting}")
        return self._stall(f"{listing('rank', missing)} did not come to {meeting}", missing)

    def _idleness(self, now: float) -> Verdict | None:
        running = [number for number, rank in enumerate(self._ranks) if not rank.has_finished]
        if not running or not all(rank.has_reported for rank in self._ranks):
            return None
        if now - max(rank.active_at for rank in self._ranks) <= self._timeout:
            return None
        return self._stall(f"{listing('rank', running)} did no work", running)

    def _silence(self, now: float) -> Verdict | None:
        silent = [
            number
            for number, rank in enumerate(self._ranks)
            if not rank.has_exited
            and now - rank.heard_at > max(self._timeout, 0 if rank.has_reported else START_SECONDS)
        ]
        return self._stall(f"{listing('rank', silent)} did not answer", silent) if silent else None

    def _stall(self, what: str, suspects: list[int]) -> Verdict:
        lines = [f"{what}, and the timeout of {self._timeout:g} s has passed"]
        for number in suspects[:RANKS_SHOWN]:
            rank = self._ranks[number]
            if self._clock() - rank.heard_at > min(SILENT_SECONDS, self._timeout):
                seen = f". It was last seen{_at(rank.place)}" if rank.place else ""
                lines.append(f"rank {number} is stopped, stuck in native code or cut off{seen}")
            elif rank.place:
                lines.append(f"rank {number} is{_at(rank.place)}")
        return Verdict(STALLED, "\n  ".join([*lines, "If it was only slow, raise --timeout"]))


def _mismatch(heads: Sequence[Arrival]) -> Verdict:
    other = next(number for number, head in enumerate(heads) if head.label != heads[0].label)
    lines = [
        f"ranks 0 and {other} went different ways",
        *(f"rank {k} came to {heads[k].label}{_at(heads[k].place)}" for k in (0, other)),
        "All must compute and save the same sharded values, in the same order. Before just one "
        "reads a value, let all call ty.eval on it",
    ]
    return Verdict(1, "\n  ".join(lines))
