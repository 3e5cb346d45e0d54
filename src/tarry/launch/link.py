"""Messages between the parts of a launch: JSON objects, one on each line of a socket."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

PROTOCOL = 1
TICK_SECONDS = 0.25
"""How often everyone says that they are still there."""
MAX_MESSAGE_BYTES = 1 << 30
FLUSH_SECONDS = 2


class Link:
    """Sending never waits, so a peer that has stalled cannot stall whoever is watching it.

    `receive` is called on the link's own thread with each message, and last with the kind "closed".
    """

    def __init__(
        self,
        connection: socket.socket,
        receive: Callable[[Link, Message], None],
        first_limit: int = MAX_MESSAGE_BYTES,
    ) -> None:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self._connection, self._receive = connection, receive
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=(first_limit,), daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        self._outgoing.put(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def close(self) -> None:
        """Send what is waiting, if the peer will take it, and then hang up."""
        self._outgoing.put(None)
        self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):
            while (line := self._outgoing.get()) is not None:
                self._connection.sendall(line)
            # Closing outright with input unread would reset the connection, and lose the last word.
            self._connection.shutdown(socket.SHUT_WR)

    def _read(self, limit: int) -> None:
        with suppress(OSError, ValueError, RecursionError), self._connection.makefile("rb") as file:
            while type(message := json.loads(file.readline(limit))) is dict and "kind" in message:
                self._receive(self, message)
                limit = MAX_MESSAGE_BYTES
        self._receive(self, {"kind": "closed"})
        self.close()
        self._connection.close()
