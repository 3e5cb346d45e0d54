"""Time the workloads in Tarry, compiled and lazy, beside NumPy, PyTorch and JAX.

For each workload every library gets a fresh process, which is stopped while another is timed, and
inputs that are already its own arrays. The libraries take turns, round by round. A time is the
median over the rounds of each round's median call. The first and last results are checked against
NumPy in float64; a library that gets one wrong has no time, and the exit status is 1.
"""

import statistics
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import report, workloads
from benchmarks.libraries import LIBRARIES, OURS, PEERS, Library, Program, Trial, as_arrays
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import Worker, WorkerError, interleave, scratch_folder

ROUND_SECONDS = 0.1
# Relative to the largest value of a result. The float32 bound leaves room for a sum of 20,000
# terms added one after another, as NumPy adds a column.
TOLERANCES = {"float32": 2e-5, "float64": 1e-12}
FASTEST = "fastest peer"


class WrongResultError(Exception):
    pass


@dataclass
class Measurement:
    """One workload in one library. Times are in seconds."""

    start_up: float
    first_call: float
    error: float
    median: float | None = None
    kernels: int | None = None
    rounds: list[float] = field(default_factory=list)


def check(results: Sequence[np.ndarray], expected: Sequence[np.ndarray], dtype: str) -> float:
    """The largest error of any result, relative to that result's largest value."""
    found = [f"{x.dtype}{list(x.shape)}" for x in results]
    wanted = [f"{dtype}{list(x.shape)}" for x in expected]
    if found != wanted:
        raise WrongResultError(f"returned {', '.join(found)}, not {', '.join(wanted)}")
    error = np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in zip(results, expected)])
    if not error <= TOLERANCES[dtype]:  # Written this way round so that NaN fails.
        raise WrongResultError(f"wrong by {error:.1e}, where {TOLERANCES[dtype]:.0e} is allowed")
    return float(error)


def measure(
    program: Program,
    inputs: Sequence[np.ndarray],
    libraries: dict[str, type[Library]],
    rounds: int,
    caches: dict[str, Path],
) -> tuple[dict[str, Measurement], dict[str, str]]:
    """The measurements of the libraries that got the program right, and why the others failed."""
    dtype = inputs[0].dtype.name
    expected = as_arrays(program(np, *(array.astype(np.float64) for array in inputs)))
    workers: dict[str, Worker] = {}
    measured: dict[str, Measurement] = {}
    failures: dict[str, str] = {}

    def begin(name: str) -> None:
        worker = workers[name] = stack.enter_context(Worker(caches[name]))
        worker.start(Trial, libraries[name], program, inputs)
        seconds, results = worker.call("first_call")
        error = check(results, expected, dtype)
        measured[name] = Measurement(worker.call("start_up"), seconds, error)

    def take_turn(name: str) -> None:
        measured[name].rounds.append(workers[name].call("round", ROUND_SECONDS))

    def finish(name: str) -> None:
        measurement = measured[name]
        measurement.kernels, results = workers[name].call("last_call")
        measurement.error = max(measurement.error, check(results, expected, dtype))
        measurement.median = statistics.median(measurement.rounds)

    names = list(libraries)
    with ExitStack() as stack:
        for step, turns in (begin, names), (take_turn, interleave(names, rounds)), (finish, names):
            for name in turns:
                try:
                    if name not in failures:
                        step(name)
                except (WorkerError, WrongResultError) as error:
                    failures[name] = str(error)
                    measured.pop(name, None)
    return measured, failures


def speed_ups(seconds: dict[str, float]) -> dict[str, dict[str, float]]:
    """How many times as fast each form of Tarry is as each peer, and as the fastest of them."""
    peers = {name: time for name, time in seconds.items() if name in PEERS}
    if peers:
        peers[FASTEST] = min(peers.values())
    return {
        ours: {name: time / seconds[ours] for name, time in peers.items()}
        for ours in OURS
        if ours in seconds
    }


def summarise(results: dict[str, dict[str, Measurement]], time: str) -> Report:
    """Speed-ups by workload, and their geometric means over the workloads that both sides ran."""
    by_workload = {
        workload: speed_ups({name: getattr(found, time) for name, found in measured.items()})
        for workload, measured in results.items()
    }
    means: Report = {}
    for ours in OURS:
        for peer in [*PEERS, FASTEST]:
            ratios = [x[ours][peer] for x in by_workload.values() if peer in x.get(ours, {})]
            if ratios:
                means.setdefault(ours, {})[peer] = {
                    "mean": statistics.geometric_mean(ratios),
                    "worst": min(ratios),
                    "workloads": len(ratios),
                }
    return {"by_workload": by_workload, "geometric_means": means}


def run(selected: Iterable[str], names: Iterable[str], rounds: int) -> Report:
    libraries = {name: LIBRARIES[name] for name in names}
    results, failures = {}, []
    with scratch_folder() as scratch:
        for workload in dict.fromkeys(selected):
            report.progress.print(f"timing {workload}")
            program, shapes, dtype = workloads.WORKLOADS[workload]
            # Tarry reuses kernels from one program in another, so each workload has its own cache.
            # torch.compile builds each program's code apart, and one folder for the run spares it
            # only its slow probes of the C++ compiler.
            caches = {name: scratch / name / (workload if name in OURS else "") for name in names}
            inputs = workloads.inputs(shapes, dtype)
            results[workload], failed = measure(program, inputs, libraries, rounds, caches)
            failures += [f"{workload} in {name}: {reason}" for name, reason in failed.items()]
    return {
        "libraries": list(libraries),
        "rounds": rounds,
        "workloads": {
            workload: {name: asdict(found) for name, found in measured.items()}
            for workload, measured in results.items()
        },
        "speed_ups": {time: summarise(results, time) for time in ("median", "first_call")},
        "failures": failures,
    }


def render(results: Report) -> list[str]:
    names, measured, speed = results["libraries"], results["workloads"], results["speed_ups"]

    def milliseconds(time: str, workload: str) -> list[str]:
        found = measured[workload]
        return [figure(found[name][time], 1e3) if name in found else "failed" for name in names]

    def ratios(workload: str, ours: str) -> list[str]:
        against = speed["median"]["by_workload"][workload].get(ours, {})
        kernels = measured[workload].get(ours, {}).get("kernels", "-")
        return [ratio(against.get("jax.jit")), ratio(against.get(FASTEST)), str(kernels)]

    def means(time: str, ours: str) -> list[str]:
        found = speed[time]["geometric_means"][ours]
        cells = [ratio(found[peer]["mean"]) if peer in found else "-" for peer in peers]
        label = f"{ours}, {'warm' if time == 'median' else 'first'} call"
        counts = sorted({against["workloads"] for against in found.values()})
        covered = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        return [label, *cells, ratio(found[FASTEST]["worst"]) if time == "median" else "-", covered]

    def times(title: str, time: str) -> str:
        return table(title, ["workload", *names], ([x, *milliseconds(time, x)] for x in measured))

    forms = [name for name in names if name in OURS]
    peers = [*(name for name in names if name in PEERS), FASTEST]
    first = next(iter(measured))
    sections = [
        times(f"Warm call, ms (median of {results['rounds']} rounds)", "median"),
        times("First call with empty caches, ms", "first_call"),
        table(
            "Start-up, which the first call leaves out: the import and a trivial program, ms",
            ["", *names],
            [["start-up", *milliseconds("start_up", first)]],
        ),
    ]
    if forms:
        columns = [x for ours in forms for x in (f"{ours}: vs jax.jit", "vs fastest", "kernels")]
        rows = ([x, *(cell for ours in forms for cell in ratios(x, ours))] for x in measured)
        title = "Times as fast as jax.jit and as the fastest peer, and kernels per call"
        sections.append(table(title, ["workload", *columns], rows))
    summary = [means(time, ours) for time in speed for ours in speed[time]["geometric_means"]]
    if summary:
        header = ["", *(f"vs {peer}" for peer in peers), "worst", "workloads"]
        sections.append(table("Times as fast, geometric mean", header, summary))
    return sections


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("arrays", __doc__, LIBRARIES, rounds=7)
    report.add_selection(parser, "-w", "--workloads", workloads.WORKLOADS)
    flags = parser.parse_args(argv)
    return report.publish(
        lambda: run(flags.workloads, flags.libraries, flags.rounds), render, flags.json
    )


if __name__ == "__main__":
    sys.exit(main())
