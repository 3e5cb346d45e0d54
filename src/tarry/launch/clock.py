"""The time that a watcher was there to see."""

from __future__ import annotations

import time

MAX_STEP_SECONDS = 1.0


class Clock:
    """Seconds since it was made, less any long gap between readings.

    A launcher that was suspended has heard from nobody meanwhile, which is no sign of a stall.
    """

    def __init__(self) -> None:
        self._read_at, self._elapsed = time.monotonic(), 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._elapsed += min(self._read_at - before, MAX_STEP_SECONDS)
        return self._elapsed
