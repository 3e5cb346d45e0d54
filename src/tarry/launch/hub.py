"""The thread on host 0 that gathers the hosts, hears every rank, and says when the job is over."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from itertools import accumulate
from queue import Empty, SimpleQueue

from tarry.launch.clock import Clock
from tarry.launch.link import PROTOCOL, TICK_SECONDS, Link, Message
from tarry.launch.referee import STALLED, Arrival, Referee, Verdict, listing

# Anything can connect to a port, so little is read before it has said what it is.
MAX_GREETING_BYTES = 4096


class Hub(threading.Thread):
    def __init__(self, hosts: int, timeout: float, listener: socket.socket | None) -> None:
        super().__init__(daemon=True)
        self._expected, self._timeout, self._listener = hosts, timeout, listener
        self._events: SimpleQueue[tuple[Link, Message]] = SimpleQueue()
        self._hosts: dict[Link, int] = {}
        self._counts: dict[int, int] = {}
        self._clock = Clock()
        self._pulsed_at = 0.0

    def admit(self, connection: socket.socket) -> None:
        Link(connection, lambda *event: self._events.put(event), MAX_GREETING_BYTES)

    def run(self) -> None:
        verdict = Verdict(1, "the launcher of host 0 failed")
        try:
            verdict = self._gather() or self._watch()
        finally:
            self._broadcast("stop", **verdict._asdict())
            for link in self._hosts:
                link.close()

    def _broadcast(self, kind: str, **fields: object) -> None:
        for link in self._hosts:
            link.send(kind, **fields)

    def _next(self) -> tuple[Link, Message] | None:
        if self._clock() - self._pulsed_at >= TICK_SECONDS:
            self._pulsed_at = self._clock()
            self._broadcast("pulse")
        try:
            return self._events.get(timeout=TICK_SECONDS)
        except Empty:
            return None

    def _gather(self) -> Verdict | None:
        """Wait for every host. The port is open for no longer than that."""
        try:
            while len(self._hosts) < self._expected:
                # Host 0 would wait for ever for a verdict that came before its own greeting.
                if 0 in self._counts and self._clock() > self._timeout:
                    missing = [k for k in range(self._expected) if k not in self._counts]
                    reason = f"{listing('host', missing)} did not join within {self._timeout:g} s"
                    return Verdict(STALLED, reason)
                if self._listener:
                    self._listener.setblocking(False)
                    with suppress(OSError):
                        while True:
                            self.admit(self._listener.accept()[0])
                if event := self._next():
                    self._greet(*event)
        finally:
            if self._listener:
                self._listener.close()
        return None

    def _greet(self, link: Link, message: Message) -> None:
        host, count = message.get("host"), message.get("processes")
        if link in self._hosts:  # It has given up waiting, and may come again.
            del self._counts[self._hosts.pop(link)]
        elif message["kind"] == "hello" and type(host) is int and type(count) is int:
            if message.get("protocol") != PROTOCOL:
                refusal = "host 0 runs another version of Tarry"
            elif message.get("hosts") != self._expected or not 0 <= host < self._expected:
                refusal = f"host 0 was given --hosts {self._expected}, and all must agree"
            elif host in self._counts:
                refusal = f"another launcher has already joined with --host-rank {host}"
            else:
                self._hosts[link], self._counts[host] = host, count
                return
            link.send("stop", status=1, reason=refusal)
        link.close()

    def _watch(self) -> Verdict:
        firsts = [0, *accumulate(self._counts[host] for host in range(self._expected))]
        for link, host in self._hosts.items():
            link.send("start", first=firsts[host], count=firsts[-1])
        referee = Referee(firsts[-1], self._timeout, self._clock)
        is_released, judged_at = False, 0.0
        while True:
            event = self._next()
            if event and event[0] in self._hosts:
                host = self._hosts[event[0]]
                self._hear(referee, host, range(firsts[host], firsts[host + 1]), event[1])
            elif event:
                event[0].close()
            # Judging looks at every rank, so it is not done for each one's every report.
            if event and event[1]["kind"] == "report" and self._pulsed_at == judged_at:
                continue
            judged_at = self._pulsed_at
            if verdict := referee.verdict():
                return verdict
            if not is_released and referee.all_finished:
                is_released = True
                self._broadcast("release")

    def _hear(self, referee: Referee, host: int, ranks: range, message: Message) -> None:
        kind, owner = message["kind"], f"host {host}, which runs {listing('rank', ranks)}"
        if kind == "report":
            arrivals = [Arrival(*each) for each in message["arrivals"]]
            rank, place, is_active = message["rank"], message["place"], message["is_active"]
            for meeting in referee.report(rank, place, is_active, arrivals):
                self._broadcast("meeting", **meeting._asdict())
        elif kind == "finished":
            referee.finished(message["rank"], message["status"])
        elif kind == "exited":
            referee.exited(message["rank"], message["status"])
        elif kind == "stop":
            referee.lost(ranks, message["status"], f"{owner}, gave up: {message['reason']}")
        elif kind == "closed":
            referee.lost(ranks, 1, f"lost the connection to {owner}")
