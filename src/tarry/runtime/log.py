"""What `TARRY_LOG=compile` prints: each trace, program and kernel, with its cause."""

from __future__ import annotations

import os
import sys

from tarry.core.source import Source


def is_enabled() -> bool:
    """Whether notes are printed. Ask before working out a costly message."""
    return "compile" in os.environ.get("TARRY_LOG", "").lower().replace(",", " ").split()


def note(message: str, source: Source | None) -> None:
    if is_enabled():
        place = "" if source is None else f"{source}: "
        # One write, so that the lines of different threads do not mix.
        sys.stderr.write(f"tarry: {place}{message}\n")
