"""Each library in a process of its own, which runs only while it is being asked something.

Thread pools spin for a while after their work is done. In one process, that would take cores from
whichever library is timed next, so a worker is stopped with SIGSTOP between requests.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")

NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """A worker raised or died. It is closed by the time this is raised."""


class Worker:
    """A fresh process that builds one object with `start` and runs its methods with `call`."""

    def __init__(self, cache: Path) -> None:
        """`cache` is the folder for whatever the library compiles."""
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, cache))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, factory: Callable[..., object], *arguments: object) -> None:
        self._ask(factory, arguments)

    def call(self, method: str, *arguments: object) -> Any:
        return self._ask(method, arguments)

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        if self.is_closed:
            return
        # SIGKILL is the one signal that ends a process without its having to run again.
        self._signal_group(signal.SIGKILL)
        self._process.kill()  # It has no group of its own while it is starting.
        self._process.join()
        self._connection.close()

    def _ask(self, target: object, arguments: tuple[object, ...]) -> Any:
        self._signal_group(signal.SIGCONT)
        try:
            self._connection.send((target, arguments))
            failure, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            failure = f"the process ended with status {self._process.exitcode}"
        if failure:
            self.close()
            raise WorkerError(failure)
        self._signal_group(signal.SIGSTOP)
        # Returns once every thread has stopped.
        os.waitpid(self.pid, os.WUNTRACED)
        return answer

    def _signal_group(self, number: signal.Signals) -> None:
        # The group takes in the worker's own children, such as torch.compile's compilers.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)


class Rivals(contextlib.ExitStack):
    """Workers by name. One that fails is out of the running, and the others go on."""

    def __init__(self, caches: Path) -> None:
        super().__init__()
        self._caches = caches
        self._workers: dict[str, Worker] = {}
        self.failures: dict[str, str] = {}

    def __getitem__(self, name: str) -> Worker:
        return self._workers[name]

    def start(self, name: str, factory: Callable[..., object], *arguments: object) -> None:
        # Tarry reuses kernels from one program in another, so no two workers share a cache.
        cache = Path(tempfile.mkdtemp(dir=self._caches))
        worker = self._workers[name] = self.enter_context(Worker(cache))
        try:
            worker.start(factory, *arguments)
        except WorkerError as error:
            self.fail(name, str(error))

    def fail(self, name: str, reason: str) -> None:
        self._workers[name].close()
        self.failures[name] = reason

    def ask(self, method: str, *arguments: object, rounds: int = 1) -> dict[str, list[Any]]:
        """The answers of every worker that has not failed, taking turns for `rounds`."""
        answers: dict[str, list[Any]] = {name: [] for name in self._workers}
        for name in interleave(list(answers), rounds):
            try:
                if name not in self.failures:
                    answers[name].append(self._workers[name].call(method, *arguments))
            except WorkerError as error:
                self.fail(name, str(error))
        return {name: found for name, found in answers.items() if name not in self.failures}


def _serve(connection: Connection, cache: Path) -> None:
    os.setpgid(0, 0)
    # If the parent is killed outright, a stopped worker must wake to find its pipe closed. POSIX
    # wakes an orphaned group, but in a container the adopting process may share our session, and
    # then the group does not count as orphaned.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    # Back to the default: under "spawn" a library's locks have names, and leak when we are killed.
    multiprocessing.set_start_method(None, force=True)
    os.dup2(2, 1)  # Standard output is for the report alone.
    os.environ.update(
        TARRY_CACHE_DIR=str(cache),
        TORCHINDUCTOR_CACHE_DIR=str(cache),
        TORCHINDUCTOR_FX_GRAPH_CACHE="0",
        TORCHINDUCTOR_AUTOGRAD_CACHE="0",
        JAX_ENABLE_COMPILATION_CACHE="false",
        JAX_PLATFORMS="cpu",
        TRANSFORMERS_VERBOSITY="error",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        **NO_TELEMETRY,
    )
    subject = None
    try:
        while True:
            target, arguments = connection.recv()
            try:
                if callable(target):
                    subject, answer = target(*arguments), None
                else:
                    answer = getattr(subject, target)(*arguments)
            except Exception as error:
                traceback.print_exc()
                connection.send((f"{type(error).__name__}: {error}".splitlines()[0], None))
            else:
                connection.send((None, answer))
            # Large arrays would otherwise be freed in the middle of the next measurement.
            arguments = answer = None
    except (EOFError, ConnectionError):
        os.killpg(os.getpid(), signal.SIGKILL)


def with_bytecode() -> dict[str, str]:
    """This environment, but with Python's bytecode cached.

    Some installations lack it even for the standard library, and would compile in every process.
    """
    settings = {
        "PYTHONPYCACHEPREFIX": str(kept_folder() / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return os.environ | settings


def kept_folder() -> Path:
    """For what one run leaves to the next."""
    import platformdirs  # Deferred: `make gpu` keeps nothing, and runs where it is not installed.

    return platformdirs.user_cache_path("tarry-benchmarks", appauthor=False)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder for a run's caches. While it is open, SIGTERM unwinds as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="tarry-bench-") as folder:
            yield Path(folder)
    finally:
        signal.signal(signal.SIGTERM, previous)


def interleave(names: Sequence[T], rounds: int) -> Iterator[T]:
    """Every name once a round, each round starting one further on, so that drift is shared."""
    for start in range(rounds):
        for offset in range(len(names)):
            yield names[(start + offset) % len(names)]


def median_call(run: Callable[..., object], arguments: Sequence[object], duration: float) -> float:
    """A worker's turn: the median seconds a call, over as many calls as fill `duration`."""
    clock = time.perf_counter
    # The process was stopped: one call wakes its threads and refills the processor's caches.
    start = clock()
    run(*arguments)
    if (seconds := clock() - start) > 2 * duration:
        return seconds  # Waking up is lost in a call this long.
    times = []
    deadline = clock() + duration
    while not times or clock() < deadline:
        start = clock()
        run(*arguments)
        times.append(clock() - start)
    return statistics.median(times)
