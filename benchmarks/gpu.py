"""Time the workloads on an NVIDIA GPU, in Tarry beside PyTorch, torch.compile and jax.jit.

A round makes calls back to back on inputs that are already on the GPU, and then waits for the last.
The libraries take turns in one process, and a time is the median round's time for a call. Nobody
uses TensorFloat-32. The first and last results are checked against NumPy in float64.

The ceiling for memory is a measured copy, counting the bytes read and the bytes written. A
workload's share of it counts each input and each result once.
"""

import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tarry as ty
from benchmarks import arrays, gpu_workloads, report
from benchmarks.applications import Workload
from benchmarks.gpu_libraries import LIBRARIES, OURS, PEERS, OnGpu
from benchmarks.libraries import COMPILED, as_arrays
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import interleave, scratch_folder
from tarry.backends.cuda import devices

ROUNDS = 5
ROUND_SECONDS = 0.02
COPIED_BYTES, SMALL_COPIED_BYTES = 1 << 29, 1 << 16
SECONDS = 400
# NVRTC keeps what it has compiled in the driver's cache, which is the last of these.
CACHES = "TARRY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


@dataclass
class Timer:
    run: Callable[[], Any]
    wait: Callable[[Any], None]
    calls: int = 1
    rounds: list[float] = field(default_factory=list)

    def warm_up(self) -> None:
        """Find how many calls fill a round, so that the one wait at its end is lost among them."""
        while self._seconds() < ROUND_SECONDS:
            self.calls *= 2
        self.calls = max(self.calls, 2)

    def take_turn(self) -> None:
        self.rounds.append(self._seconds() / self.calls)

    def _seconds(self) -> float:
        start = time.perf_counter()
        for _ in range(self.calls):
            results = self.run()
        self.wait(results)
        return time.perf_counter() - start


def the_gpu() -> Any:
    return devices.gpu_of(ty.zeros(0, device="cuda").device)


def copy_bandwidth(nbytes: int, rounds: int) -> float:
    """Bytes a second, read and written, in the driver's own copy of random data."""
    from tarry.backends.cuda import driver  # Deferred: `--from-json` needs no cuda.bindings.

    gpu, noise = the_gpu(), np.random.default_rng(0).integers(1 << 62, size=nbytes // 8)
    with gpu:
        source, target = driver.allocate(nbytes), driver.allocate(nbytes)
        driver.upload(source, noise.ctypes.data, nbytes, gpu.stream)
        gpu.wait()
        timer = Timer(lambda: driver.copy(target, source, nbytes, gpu.stream), lambda _: gpu.wait())
        timer.warm_up()
        for _ in range(rounds):
            timer.take_turn()
        driver.free(source)
        driver.free(target)
    return 2 * nbytes / statistics.median(timer.rounds)


def measure(workload: Workload, libraries: Mapping[str, OnGpu], rounds: int) -> Report:
    inputs = workload.inputs()
    expected = arrays.answers(workload, inputs)
    timers: dict[str, Timer] = {}
    measured: dict[str, Report] = {}
    problems: dict[str, Report] = {}
    accepted: dict[str, list[np.ndarray]] = {}

    def check(name: str, results: Any) -> None:
        found = as_arrays(results, libraries[name].fetch)
        # At these sizes, seeing that results are the same again saves a good part of the run.
        if name not in accepted or not all(map(np.array_equal, found, accepted[name])):
            arrays.check(found, expected, workload.result_dtype, workload.rounding)
            accepted[name] = [each.copy() for each in found]

    def begin(name: str) -> None:
        (library := libraries[name]).forget()
        placed = [library.place(array) for array in inputs]
        start = time.perf_counter()
        prepared = library.prepare(workload.program)
        library.wait(results := prepared(*placed))
        measured[name] = {"first_call": time.perf_counter() - start}
        check(name, results)
        timers[name] = Timer(lambda: prepared(*placed), library.wait)
        # Later calls may still compile something, or build a graph.
        library.wait([prepared(*placed) for _ in range(3)])
        timers[name].warm_up()

    def take_turn(name: str) -> None:
        timers[name].take_turn()

    def finish(name: str) -> None:
        check(name, timers[name].run())
        times = timers[name].rounds
        measured[name] |= {"rounds": times, "median": statistics.median(times)}

    names = list(libraries)
    for step, turns in (begin, names), (take_turn, interleave(names, rounds)), (finish, names):
        for name in turns:
            try:
                if name not in problems:
                    step(name)
            except arrays.WrongResultError as error:
                problems[name] = {"kind": arrays.WRONG, "reason": str(error)}
            except Exception as error:
                traceback.print_exc()
                kind = arrays.CANNOT_RUN if name in PEERS else arrays.FAILED
                problems[name] = {"kind": kind, "reason": _headline(error)}
    written = sum(x.size for x in expected) * np.dtype(workload.result_dtype).itemsize
    return {
        "bytes": sum(x.nbytes for x in inputs) + written,
        "measured": {name: each for name, each in measured.items() if name not in problems},
        "problems": problems,
    }


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _in_brief(workload: Report) -> str:
    """So that the log has the figures even if the process is killed."""
    times = [f"{name} {figure(x['median'], 1e6)} us" for name, x in workload["measured"].items()]
    problems = [f"{name} {problem['kind']}" for name, problem in workload["problems"].items()]
    return f"{workload['name']}: {', '.join(times + problems)}"


def run(
    selected: Iterable[str], names: Iterable[str], rounds: int, seconds: int, is_small: bool
) -> Report:
    start, failures, libraries, results = time.perf_counter(), [], {}, []
    workloads = gpu_workloads.SMALL if is_small else gpu_workloads.LARGE
    for name in names:
        try:
            libraries[name] = LIBRARIES[name]()
        except Exception as error:
            failures.append(f"{name} does not start on this GPU: {_headline(error)}")
    bandwidth = copy_bandwidth(SMALL_COPIED_BYTES if is_small else COPIED_BYTES, rounds)
    waiting, reason = list(dict.fromkeys(selected)), f"the {seconds} seconds were used up"
    try:
        while waiting and time.perf_counter() - start < seconds:
            found = {"name": waiting[0]} | measure(workloads[waiting[0]], libraries, rounds)
            results.append(found)
            del waiting[0]
            report.progress.print(f"{time.perf_counter() - start:4.0f} s: {_in_brief(found)}")
            failures += [
                f"{found['name']} in {library}: {problem['reason']}"
                for library, problem in found["problems"].items()
                if library in OURS
            ]
            the_gpu().wait()
    except KeyboardInterrupt:
        reason = "it was interrupted"
    except ty.EvaluationError:
        reason = "a kernel has failed, and CUDA needs a new process"
    if waiting:
        failures.append(f"{reason}. To run the rest: --workloads {' '.join(waiting)}")
    return {
        "gpu": the_gpu().facts.name,
        "copy_bandwidth": bandwidth,
        "libraries": list(libraries),
        "workloads": results,
        "failures": failures,
    }


def render(found: Report) -> list[str]:
    names, workloads = found["libraries"], found["workloads"]

    def cell(workload: Report, name: str, field: str, scale: float) -> str:
        if name in workload["problems"]:
            return workload["problems"][name]["kind"]
        return figure(workload["measured"][name][field], scale)

    def share(workload: Report) -> str:
        ours = workload["measured"].get(COMPILED)
        if not ours or workload["name"] not in gpu_workloads.MEMORY_BOUND:
            return "-"
        return f"{workload['bytes'] / ours['median'] / found['copy_bandwidth']:.0%}"

    def speed_ups(ours: str, peer: str) -> list[str]:
        ratios = {
            each["name"]: each["measured"][peer]["median"] / each["measured"][ours]["median"]
            for each in workloads
            if {ours, peer} <= each["measured"].keys()
        }
        if not ratios:
            return ["0", "-", "-"]
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        return [str(len(ratios)), ratio(mean), f"{ratio(ratios[worst])} ({worst})"]

    first = [[x["name"], *(cell(x, name, "first_call", 1e3) for name in names)] for x in workloads]
    warm = [[x["name"], *(cell(x, n, "median", 1e6) for n in names), share(x)] for x in workloads]
    pairs = [(ours, peer) for ours in OURS for peer in PEERS if {ours, peer} <= set(names)]
    means = [[f"{ours} over {peer}", *speed_ups(ours, peer)] for ours, peer in pairs]
    problems = [
        f"{x['name']} in {name}: {problem['reason']}"
        for x in workloads
        for name, problem in x["problems"].items()
        if name in PEERS
    ]
    return [
        table("The first call, in milliseconds", ["workload", *names], first),
        table("A warm call, in microseconds", ["workload", *names, "of a copy"], warm),
        *[table("Speed-ups", ["", "workloads", "geometric mean", "worst"], means)] * bool(means),
        *problems,
        f"{found['gpu']}, which copies at {figure(found['copy_bandwidth'], 1e-9)} GB/s.",
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.gpu", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-w", "--workloads", gpu_workloads.LARGE)
    parser.add_argument(
        "--seconds",
        type=report.positive,
        default=SECONDS,
        metavar="N",
        help=f"start no workload after this long (default: {SECONDS})",
    )
    parser.add_argument("--small", action="store_true", help="tiny inputs, to time a call's cost")
    flags = parser.parse_args(argv)

    def on_cold_caches() -> Report:
        with scratch_folder() as folder:
            os.environ.update(dict.fromkeys(CACHES, str(folder)))
            try:
                the_gpu()
            except ty.DeviceError as error:
                sys.exit(f"{parser.prog}: {error.args[0]}")
            return run(flags.workloads, flags.libraries, flags.rounds, flags.seconds, flags.small)

    return report.publish(parser, flags, on_cold_caches, render)


if __name__ == "__main__":
    sys.exit(main())
