"""Runs `tarry launch` for real, and finds the processes that it has left."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

# Only a test that is failing waits this long.
PATIENCE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)


@contextmanager
def _interruptible():
    """A test runner in the background has SIGINT ignored, and would pass that on.

    A `preexec_fn` would run Python in a fork of this process, whose threads may hold locks.
    """
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Launch:
    """A launcher. All that it starts inherits a mark in its environment, and is known by that."""

    def __init__(self, folder, *arguments, environment=(), **settings):
        self._mark = uuid.uuid4().hex
        self._files = [folder / f"{self._mark}.{name}" for name in ("out", "err")]
        variables = {"JAX_PLATFORMS": "cpu", "TEST_MARK": self._mark, **dict(environment)}
        out, err = (file.open("wb") for file in self._files)
        with out, err, _interruptible():
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tarry", "launch", *map(str, arguments)],
                cwd=folder,
                env={**os.environ, **variables},
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **settings},
            )

    @property
    def out(self):
        return self._files[0].read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._files[1].read_bytes().decode(errors="replace")

    def lines(self, rank):
        prefix = f"[{rank}] "
        return [line[len(prefix) :] for line in self.out.splitlines() if line.startswith(prefix)]

    def wait_for(self, text, times=1):
        wait_until(lambda: self.process.poll() is not None or self.out.count(text) >= times)
        assert self.out.count(text) >= times, self.err

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def end(self, status=0):
        """Wait for it to end with this status, and for nothing to be left of it."""
        assert self.process.wait(PATIENCE) == status, self.out + self.err
        wait_until(lambda: not self.processes())
        return self

    def kill(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Launcher:
    def __init__(self, folder):
        self.folder, self._launches = folder, []

    def script(self, text):
        path = self.folder / "script.py"
        header = "import os, signal, subprocess, sys, threading, time; import tarry as ty; "
        header += "from tarry.core import processes; rank = processes.process_rank()"
        # The text starts with a line break, so its first line is line 2.
        path.write_text(header + textwrap.dedent(text), encoding="utf-8")
        return path.name

    def start(self, *arguments, **settings):
        self._launches.append(Launch(self.folder, *arguments, **settings))
        return self._launches[-1]

    def host(self, rank, port, *arguments, hosts=2, **settings):
        where = ["--hosts", hosts, "--host-rank", rank, "--coordinator", f"127.0.0.1:{port}"]
        return self.start(*where, *arguments, **settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for launch in self._launches:
            launch.kill()
