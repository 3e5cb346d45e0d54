"""One host's worker processes, each leading a process group that ends when it does."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from tarry.launch import guard
from tarry.launch.link import Link, Message
from tarry.launch.output import Pump, Stream


class Children:
    """`post` gets each worker's messages with its "rank" added, and "exited" with its status."""

    def __init__(
        self, post: Callable[[Message], None], on_output_error: Callable[[OSError], None]
    ) -> None:
        self._post = post
        self._streams = [Stream(descriptor, on_output_error) for descriptor in (1, 2)]
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._links: list[Link] = []
        self._pumps: dict[int, list[Pump]] = {}
        # In a session of its own, it is out of reach of whatever kills the launcher's group.
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(
        self, rank: int, arguments: Sequence[str], environment: Mapping[str, str], prefix: str
    ) -> None:
        ours, theirs = socket.socketpair()
        worker = [sys.executable, "-u", "-P", "-m", "tarry.launch.worker", str(theirs.fileno())]
        with theirs:
            process = self.running[rank] = subprocess.Popen(
                [*worker, *arguments],
                env=environment,
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._tell_guard(process.pid)
        assert process.stdout and process.stderr
        pipes = zip((process.stdout, process.stderr), self._streams)
        self._pumps[rank] = [Pump(pipe, prefix, stream) for pipe, stream in pipes]
        self._links.append(Link(ours, lambda _, message: self._post({**message, "rank": rank})))
        threading.Thread(target=self._await, args=(rank, process), daemon=True).start()

    def _await(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        self._post({"kind": "exited", "rank": rank, "status": process.wait()})

    def _tell_guard(self, group: int) -> None:
        assert self._guard.stdin
        with suppress(BrokenPipeError):
            self._guard.stdin.write(b"%d\n" % group)

    def broadcast(self, message: Message) -> None:
        for link in self._links:
            link.send(**message)

    def has_written(self, rank: int) -> bool:
        """Whether it has put anything out since this was last asked."""
        found = False
        for pump in self._pumps[rank]:
            found, pump.has_written = found or pump.has_written, False
        return found

    def signal(self, ranks: Iterable[int], number: int) -> None:
        for rank in ranks:
            with suppress(OSError):
                os.killpg(self.running[rank].pid, number)
                os.killpg(self.running[rank].pid, signal.SIGCONT)

    def sweep(self, rank: int) -> None:
        """Kill what is left of its group, and then forget a number that others may be given."""
        self.signal([rank], signal.SIGKILL)
        process = self.running.pop(rank)
        process.wait()
        self._tell_guard(-process.pid)

    def close(self) -> None:
        for rank in list(self.running):
            self.sweep(rank)
        self._guard.communicate()
        for pumps in self._pumps.values():
            for pump in pumps:
                pump.finish()
        for stream in self._streams:
            stream.end_line()
