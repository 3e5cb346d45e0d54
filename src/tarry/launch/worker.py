"""The program of each launched process: it runs the script, and reports to the supervisor."""

from __future__ import annotations

import atexit
import os
import signal
import socket
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from types import FrameType, ModuleType
from typing import Any

from tarry.core import processes
from tarry.core.source import PACKAGE_FOLDER, Source, here
from tarry.launch.link import TICK_SECONDS, Link, Message

# Threads that only keep connections alive take about a hundredth of a core.
ACTIVE_SHARE = 0.05
_LIBRARIES = ("<", PACKAGE_FOLDER, *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))


@lru_cache(maxsize=1024)
def _text(source: Source | None) -> str:
    return str(source or "")


def _main_place() -> str:
    """The line of the user's own code that the main thread is in."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return _text(frame and Source(frame.f_code, frame.f_lasti))


class Worker:
    """See `processes.Member`."""

    def __init__(self, descriptor: int, address: str, local_rank: int, local_count: int) -> None:
        self.address, self.local_rank, self.local_count = address, local_rank, local_count
        self._pid = os.getpid()
        self._has_left = self._has_failed = False
        self._lock, self._waiting = threading.Lock(), threading.RLock()
        self._arrivals: list[tuple[str, Source | None, bool, Any]] = []
        self._count = 0
        self._known: set[tuple[str, Source | None]] = set()
        self._awaited = 0
        self._answers: SimpleQueue[Message] = SimpleQueue()
        self._release = threading.Event()
        os.set_inheritable(descriptor, False)
        self._link = Link(socket.socket(fileno=descriptor), self._receive)
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def _receive(self, _: Link, message: Message) -> None:
        if message["kind"] == "closed":
            os.killpg(self._pid, signal.SIGKILL)
        elif message["kind"] == "release":
            self._release.set()
        elif message["number"] == self._awaited:
            self._answers.put(message)

    def _keep_reporting(self) -> None:
        used, place = 0.0, ""
        while True:
            used_before, used = used, time.process_time() - time.thread_time()
            place_before, place = place, _main_place()
            is_busy = used - used_before > ACTIVE_SHARE * TICK_SECONDS
            self._report(place, is_busy or place != place_before)
            time.sleep(TICK_SECONDS)

    def _report(self, place: str, is_active: bool) -> None:
        with self._lock:
            arrivals = [(label, _text(source), *rest) for label, source, *rest in self._arrivals]
            self._arrivals.clear()
            self._link.send("report", place=place, is_active=is_active, arrivals=arrivals)

    def arrive(self, label: str) -> None:
        # The first time at a line it waits: that is where ranks part, and where XLA opens
        # connections, giving up on a late peer after 30 s. After that the next report will do.
        key = (label, here())
        if key in self._known:
            with self._lock:
                self._count += 1
                self._arrivals.append((*key, False, None))
        else:
            self.exchange(label, None)
            self._known.add(key)

    def exchange(self, label: str, value: Any) -> list[Any]:
        source = here()
        with self._waiting:
            with self._lock:
                self._awaited = self._count = self._count + 1
                self._arrivals.append((label, source, True, value))
            self._report(_text(source), True)
            # An earlier wait may have been interrupted, and left its answer behind.
            while (answer := self._answers.get())["number"] != self._awaited:
                pass
        return list(answer["values"])

    def fail(self, status: int) -> None:
        if os.getpid() == self._pid:
            self._has_failed = True
            self._report("", True)
            self._link.send("finished", status=status)

    def leave(self) -> bool:
        if os.getpid() != self._pid:
            return False
        if not (self._has_left or self._has_failed):
            self._has_left = True
            self._report("", True)
            self._link.send("finished", status=0)
            with suppress(KeyboardInterrupt):
                self._release.wait()
        return self._release.is_set()


def _run(script: str) -> int:
    """Run it as Python itself would, and give the exit status."""
    # `runpy` would take the module away afterwards, from threads and exit handlers that need it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = script
    try:
        exec(compile(Path(script).read_bytes(), script, "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def main() -> int:
    descriptor, address, local_rank, local_count, *sys.argv = sys.argv[1:]
    worker = Worker(int(descriptor), address, int(local_rank), int(local_count))
    processes.enrol(worker)
    os.register_at_fork(after_in_child=lambda: processes.enrol(None))
    atexit.register(worker.leave)
    script = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    if status := _run(script):
        worker.fail(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
