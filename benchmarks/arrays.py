"""Time the workloads in Tarry, compiled and lazy, beside NumPy, PyTorch and JAX.

Every library has a process of its own, which is stopped while another is timed, and inputs that
are already its own arrays. The process is fresh for each workload, except PyTorch's, which takes
too long to start. The libraries take turns, round by round. A time is the median over the rounds
of each round's median call.

The first and last results are checked against NumPy in float64. A library that gets one wrong has
no time, and the exit status is 1. A peer that cannot run a workload is shown as such.
"""

import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks import chart, floors, imports, report, workloads
from benchmarks.applications import CORE, WORKLOADS, Input, Workload
from benchmarks.libraries import LIBRARIES, PEERS, Library, Runner, as_arrays
from benchmarks.report import Report
from benchmarks.tables import render
from benchmarks.workers import Worker, WorkerError, interleave, scratch_folder

ROUNDS = 7
ROUND_SECONDS = 0.06
# Relative to the largest value of a result. The float32 bound leaves room for a sum of 20,000
# terms added one after another, as NumPy adds a column, and the bfloat16 one for two roundings.
TOLERANCES = {"bfloat16": 2 * 2**-8, "float32": 2e-5, "float64": 1e-12}
# So little work that its time is the cost of the call.
TINY = Workload(workloads.bias_gelu, [Input((16,))] * 2)
CANNOT_RUN, FAILED, WRONG = "cannot run", "failed", "wrong"


class WrongResultError(Exception):
    pass


@dataclass
class Measurement:
    """One workload in one library. Times are in seconds."""

    start_up: float
    first_call: float
    peak_bytes: int | None
    error: float
    median: float | None = None
    kernels: int | None = None
    rounds: list[float] = field(default_factory=list)


class Runners:
    """The worker of each library, started when it is first needed."""

    def __init__(self, libraries: dict[str, type[Library]], caches: Path) -> None:
        self.libraries, self._caches = libraries, caches
        self._workers: dict[str, Worker] = {}
        self._stack = ExitStack()
        self._started = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def __getitem__(self, name: str) -> Worker:
        if name not in self._workers or self._workers[name].is_closed:
            # Tarry reuses kernels from one program in another, so no two workers share a cache.
            self._started += 1
            worker = self._stack.enter_context(Worker(self._caches / str(self._started)))
            self._workers[name] = worker
            worker.start(Runner, self.libraries[name])
        return self._workers[name]

    def end_workload(self) -> None:
        for name, worker in self._workers.items():
            if not self.libraries[name].is_slow_to_start:
                worker.close()


def answers(workload: Workload, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    widened = (x if x.dtype.kind in "iu" else x.astype(np.float64) for x in inputs)
    return as_arrays(workload.program(np, *widened))


def check(
    results: Sequence[np.ndarray], expected: Sequence[np.ndarray], dtype: str, rounding: int = 0
) -> float:
    """The largest error of any result: for floats, relative to that result's largest value."""
    found = [f"{x.dtype}{list(x.shape)}" for x in results]
    wanted = [f"{dtype}{list(x.shape)}" for x in expected]
    if found != wanted:
        raise WrongResultError(f"returned {', '.join(found)}, not {', '.join(wanted)}")
    errors = []
    for result, answer in zip(results, expected):
        difference = result.astype(np.float64)
        difference -= answer
        scale = max(answer.max(), -answer.min()) if dtype in TOLERANCES else 1
        errors.append(np.abs(difference, out=difference).max() / scale)
    error, allowed = np.max(errors), TOLERANCES.get(dtype, rounding)
    if not error <= allowed:  # Written this way round so that NaN fails.
        raise WrongResultError(f"wrong by {error:.1e}, where {allowed:.0e} is allowed")
    return float(error)


def measure(
    workload: Workload,
    inputs: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    runners: Runners,
    rounds: int,
) -> Report:
    """The measurements of the libraries that got the program right, and the others' problems."""
    measured: dict[str, Measurement] = {}
    problems: dict[str, dict[str, str]] = {}
    started: set[str] = set()

    def error_of(results: Sequence[np.ndarray]) -> float:
        return check(results, expected, workload.result_dtype, workload.rounding)

    def begin(name: str) -> None:
        start_up = runners[name].call("start_up")
        started.add(name)
        runners[name].call("load", workload.program, inputs)
        seconds, peak, results = runners[name].call("first_call")
        measured[name] = Measurement(start_up, seconds, peak, error_of(results))

    def take_turn(name: str) -> None:
        measured[name].rounds.append(runners[name].call("round", ROUND_SECONDS))

    def finish(name: str) -> None:
        measurement = measured[name]
        measurement.kernels, results = runners[name].call("last_call")
        measurement.error = max(measurement.error, error_of(results))
        measurement.median = statistics.median(measurement.rounds)

    names = list(runners.libraries)
    for step, turns in (begin, names), (take_turn, interleave(names, rounds)), (finish, names):
        for name in turns:
            try:
                if name not in problems:
                    step(name)
            except WrongResultError as error:
                problems[name] = {"kind": WRONG, "reason": str(error)}
            except WorkerError as error:
                # A peer that does not even start is a broken installation, not a limit of its own.
                is_limit = name in PEERS and name in started and step is begin
                problems[name] = {"kind": CANNOT_RUN if is_limit else FAILED, "reason": str(error)}
    runners.end_workload()
    return {
        "inputs": ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs),
        "measured": {name: asdict(x) for name, x in measured.items() if name not in problems},
        "problems": problems,
    }


def run(
    selected: Iterable[str] = WORKLOADS, names: Iterable[str] = LIBRARIES, rounds: int = ROUNDS
) -> Report:
    libraries = {name: LIBRARIES[name] for name in names}
    start = time.perf_counter()

    def announce(name: str) -> None:
        report.progress.print(f"{time.perf_counter() - start:4.0f} s: timing {name}")

    announce("the processor")
    processor = floors.Processor(report.cores())
    peaks = {dtype: processor.multiply_adds(dtype) for dtype in ("float32", "float64")}
    bandwidths = processor.bandwidths(floors.MEMORY_FOOTPRINT)

    def time_workload(name: str, workload: Workload) -> Report:
        announce(name)
        inputs = workload.inputs()
        expected = answers(workload, inputs)
        read = sum(x.nbytes for x in inputs)
        written = sum(x.size for x in expected) * np.dtype(workload.result_dtype).itemsize
        peak = peaks.get(workload.result_dtype, peaks["float32"])
        floor = {
            "bytes": read + written,
            "memory_seconds": floors.memory_seconds(
                read, written, processor.bandwidths(read + written)
            ),
            "arithmetic_seconds": workload.multiply_adds / peak,
        }
        return {"name": name, "floor": floor} | measure(workload, inputs, expected, runners, rounds)

    with scratch_folder() as scratch, Runners(libraries, scratch) as runners:
        announce("imports")
        import_seconds = imports.measure(rounds)
        results = [
            time_workload(name, WORKLOADS[name])
            | {"group": "core" if name in CORE else "applications"}
            for name in dict.fromkeys(selected)
        ]
        overhead = time_workload("a call on 16 elements", TINY)
    return {
        "libraries": list(libraries),
        "rounds": rounds,
        "processor": {
            "footprint": floors.MEMORY_FOOTPRINT,
            "bandwidths": bandwidths,
            "peaks": peaks,
        },
        "imports": import_seconds,
        "overhead": overhead,
        "workloads": results,
        "failures": [
            f"{workload['name']} in {name}: {problem['reason']}"
            for workload in [*results, overhead]
            for name, problem in workload["problems"].items()
            if problem["kind"] != CANNOT_RUN
        ],
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.arrays", __doc__, has_chart=True)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-w", "--workloads", WORKLOADS)
    flags = parser.parse_args(argv)
    return report.publish(
        parser,
        flags,
        lambda: run(flags.workloads, flags.libraries, flags.rounds),
        render,
        chart.draw,
    )


if __name__ == "__main__":
    sys.exit(main())
