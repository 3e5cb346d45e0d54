"""One host's part in a launch: it starts workers, speaks for them to the hub, and stops them."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import NamedTuple

from tarry.core.options import current
from tarry.core.processes import PLACE_VARIABLE
from tarry.launch import network
from tarry.launch.children import Children
from tarry.launch.clock import Clock
from tarry.launch.hub import Hub
from tarry.launch.link import FLUSH_SECONDS, PROTOCOL, TICK_SECONDS, Link, Message
from tarry.launch.network import Address
from tarry.launch.referee import STALLED, Verdict, signal_name

GRACE_SECONDS = 5.0
"""From asking a worker to stop until it is killed."""


class Job(NamedTuple):
    command: Sequence[str]
    """The script and its arguments."""
    processes: int
    timeout: float
    coordinator: Address | None = None
    hosts: int = 1
    host: int = 0


def launch(job: Job, note: Callable[[str], None]) -> Verdict:
    """Run this host's processes to the end of the job. None is left when it returns."""
    threads = max(1, current().threads // job.processes)
    environment = dict(os.environ)
    if not environment.get("TARRY_THREADS", "").strip():
        environment["TARRY_THREADS"] = str(threads)
    if job.host != 0:
        assert job.coordinator
        note(f"joining host 0 at {job.coordinator}")
        connection = network.connect(job.coordinator, job.timeout)
        # The interface that reaches host 0 is the one by which the others reach this host.
        return _Supervisor(job, connection, connection.getsockname()[0], environment).run()
    listener, address = None, network.LOOPBACK
    if job.coordinator and job.hosts > 1:
        listener = network.listen(job.coordinator)
        address = listener.getsockname()[0]
        note(f"waiting for the other hosts at {Address(address, job.coordinator.port)}")
    ours, theirs = socket.socketpair()
    hub = Hub(job.hosts, job.timeout, listener)
    hub.admit(theirs)
    hub.start()
    verdict = _Supervisor(job, ours, address, environment).run()
    hub.join(FLUSH_SECONDS)
    return verdict


class _Supervisor:
    def __init__(
        self, job: Job, connection: socket.socket, address: str, environment: dict[str, str]
    ) -> None:
        self._job, self._address, self._environment = job, address, environment
        # A `SimpleQueue` is the one that a signal handler may use.
        self._events: SimpleQueue[tuple[str, Message]] = SimpleQueue()
        self._clock = Clock()
        self._hub = Link(connection, lambda _, message: self._events.put(("hub", message)))
        self._children = Children(
            lambda message: self._events.put(("worker", message)), self._on_output_error
        )
        self._failed: set[int] = set()
        self._farewell = signal.SIGTERM

    def run(self) -> Verdict:
        job = self._job
        self._hub.send(
            "hello", protocol=PROTOCOL, host=job.host, hosts=job.hosts, processes=job.processes
        )
        try:
            with self._catching_signals():
                verdict = self._relay()
                self._stop_workers()
        finally:
            self._children.close()
            self._hub.close()
        # Output that could not be written at the very end is a failure all the same.
        while verdict.status == 0 and not self._events.empty():
            origin, message = self._events.get()
            verdict = Verdict(**message) if origin == "output" else verdict
        return verdict

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def handle(number: int, _: object) -> None:
            if number == signal.SIGINT:
                self._farewell = signal.SIGINT
            reason = f"stopped by {signal_name(number)}"
            self._events.put(("signal", {"status": 128 + number, "reason": reason}))

        # One that `nohup` has had ignored stays so.
        before = {
            number: signal.signal(number, handle)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(number) is not signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_output_error(self, error: OSError) -> None:
        status = 128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
        self._events.put(("output", {"status": status, "reason": f"cannot write output: {error}"}))

    def _next(self) -> tuple[str, Message]:
        try:
            origin, message = self._events.get(timeout=TICK_SECONDS)
        except Empty:
            return "", {}
        if origin == "worker" and message["kind"] == "exited":
            self._children.sweep(message["rank"])
        return origin, message

    def _relay(self) -> Verdict:
        heard_at = self._clock()
        while self._clock() - heard_at <= self._job.timeout or self._job.host == 0:
            origin, message = self._next()
            if origin == "worker":
                self._pass_on(message)
            elif origin == "hub":
                heard_at = self._clock()
                if verdict := self._obey(message):
                    return verdict
            elif origin:
                self._hub.send("stop", **message)
                return Verdict(**message)
        return Verdict(
            STALLED, f"host 0, which runs rank 0, did not answer for {self._job.timeout:g} s"
        )

    def _pass_on(self, message: Message) -> None:
        if message["kind"] == "report":
            message["is_active"] |= self._children.has_written(message["rank"])
        elif message["kind"] == "finished" and message["status"]:
            self._failed.add(message["rank"])
        if message["kind"] != "closed":
            self._hub.send(**message)

    def _obey(self, message: Message) -> Verdict | None:
        if message["kind"] == "stop":
            return Verdict(message["status"], message["reason"])
        if message["kind"] == "closed":
            return Verdict(1, "lost the connection to host 0, which runs rank 0")
        if message["kind"] == "start":
            self._start_workers(message["first"], message["count"])
        elif message["kind"] != "pulse":
            self._children.broadcast(message)
        return None

    def _start_workers(self, first: int, count: int) -> None:
        job = self._job
        for local in range(job.processes):
            rank = first + local
            self._children.start(
                rank,
                [self._address, str(local), str(job.processes), *job.command],
                {**self._environment, PLACE_VARIABLE: f"{rank}/{count}"},
                f"[{rank:{len(str(count - 1))}}] ",
            )

    def _stop_workers(self) -> None:
        """Ask, and wait a while. Another signal cuts the wait short."""
        # One that has failed is on its way out, and may be running its exit handlers.
        self._children.signal(self._children.running.keys() - self._failed, self._farewell)
        deadline = self._clock() + GRACE_SECONDS
        while self._children.running and self._clock() < deadline:
            if self._next()[0] == "signal":
                return
