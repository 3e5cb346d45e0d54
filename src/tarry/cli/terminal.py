"""Results go to standard output. Notes and progress go to standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tarry.models.checkpoint import Progress

# Control characters other than tab and newline: a terminal would obey them.
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def write(text: str) -> None:
    """Put a piece of the result out at once."""
    _put(sys.stdout, text)


def note(message: str) -> None:
    _put(sys.stderr, f"{message}\n")


def _put(stream: TextIO, text: str) -> None:
    stream.write(text.translate(_CONTROLS) if stream.isatty() else text)
    stream.flush()


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(description: str) -> Iterator[Progress]:
    """On a terminal, a bar that is gone afterwards. It pulses until it is told a total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import console
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(description, total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)
