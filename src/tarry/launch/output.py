"""Copies the workers' output to the launcher's, with the rank at the start of each line."""

from __future__ import annotations

import os
import re
import selectors
import threading
from collections.abc import Callable
from typing import IO

from tarry.launch.link import TICK_SECONDS

# No less than a pipe holds, so that one read empties it.
READ_BYTES = 1 << 20
# A progress bar redraws itself after a carriage return, and needs its prefix again.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Stream:
    """One of the launcher's own streams, which all its workers share."""

    def __init__(self, descriptor: int, on_error: Callable[[OSError], None]) -> None:
        self._descriptor, self._on_error = descriptor, on_error
        self._lock = threading.Lock()
        self._unfinished: bytes | None = None
        """The prefix of a line that has been begun."""
        self._is_broken = False

    def put(self, prefix: bytes, text: bytes) -> None:
        with self._lock:
            parts = [] if self._unfinished in (None, prefix) else [b"\n"]
            for line in _LINE.findall(text):
                parts += [line] if self._unfinished == prefix else [prefix, line]
                self._unfinished = None if line.endswith((b"\n", b"\r")) else prefix
            self._write(b"".join(parts))

    def end_line(self) -> None:
        with self._lock:
            if self._unfinished:
                self._unfinished = None
                self._write(b"\n")

    def _write(self, text: bytes) -> None:
        try:
            while text and not self._is_broken:
                text = text[os.write(self._descriptor, text) :]
        except OSError as error:
            self._is_broken = True
            self._on_error(error)


class Pump(threading.Thread):
    """Empties one pipe. It has a thread so that a slow reader holds up no watching."""

    def __init__(self, pipe: IO[bytes], prefix: str, stream: Stream) -> None:
        super().__init__(daemon=True)
        self._pipe, self._prefix, self._stream = pipe, prefix.encode(), stream
        self._is_ending = False
        self.has_written = False
        self.start()

    def run(self) -> None:
        held = b""
        with self._pipe, selectors.DefaultSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            is_last = False
            while not is_last:
                is_last, text = self._is_ending, b""
                if selector.select(0 if is_last else TICK_SECONDS):
                    text = os.read(self._pipe.fileno(), READ_BYTES)
                    is_last, self.has_written = is_last or not text, True
                held += text
                # The start of a line waits a moment for its end, but a prompt has to be shown.
                is_due = is_last or not text or len(held) > READ_BYTES
                end = len(held) if is_due else max(held.rfind(b"\n"), held.rfind(b"\r", 0, -1)) + 1
                if end:
                    self._stream.put(self._prefix, held[:end])
                    held = held[end:]

    def finish(self) -> None:
        """Copy what is left. A daemon that the script started may hold the pipe open for ever."""
        self._is_ending = True
        self.join()
