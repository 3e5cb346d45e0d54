"""Run the CUDA tests, compute-sanitizer and the benchmark on this machine's GPU, in ten minutes.

It installs nothing and needs no network. It never emulates: without a GPU it stops at once.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SECONDS, SECONDS_FOR_TESTS = 570, 200
# For a command that has been interrupted to say what it found.
GRACE = 15
# For the last workload that the benchmark starts, and for its report.
MARGIN = 30
SHOWN_LINES, SHOWN_OF_BENCHMARK = 40, 90

# If one kernel cannot run, a thousand failed tests would say no more than this traceback does.
PROBE = """
import sys, tarry
from tarry.backends.cuda import devices
try:
    for name, facts in devices.describe().items():
        print(f"{name}: {facts}", flush=True)
    assert (tarry.asarray([1.0, 2.0], device="cuda") * 2).tolist() == [2, 4]
except tarry.DeviceError as error:
    sys.exit(error.args[0])
"""
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--disable-warnings"]
TESTS = [*PYTEST, "tests/backends/cuda", "--ignore=tests/backends/cuda/test_emulator.py"]
TESTS += ["--numprocesses=auto", "--dist=worksteal"]
# Apart, so that the quick ones finish whether or not the others do.
SUITES = {
    "quick-tests": [*TESTS, "-m", "not slow", "--maxprocesses=4"],
    "slow-tests": [*TESTS, "-m", "slow", "--maxprocesses=8"],
}
SANITIZED = [*PYTEST, "-m", "not slow"]
SANITIZED += [f"tests/backends/cuda/test_{name}.py" for name in ("workloads", "replay")]
# On a busy machine pytest may take longer to reach the GPU than the sanitizer would wait.
SANITIZING = ["--error-exitcode", "1", "--launch-timeout", "0"]
# Memory is checked in cuBLASLt's kernels too, which must be seen to write their results.
SANITIZERS = {
    # Tarry checks every status itself, and the libraries' probing would be reported.
    "memcheck": ["--report-api-errors", "no"],
    "initcheck": [],
    "racecheck": ["--kernel-name", "kne=kernel"],
    "synccheck": ["--kernel-name", "kne=kernel"],
}

Processes = Mapping[str, subprocess.Popen[bytes]]


def environment(*paths: str, **variables: str) -> dict[str, str]:
    """`paths` are searched for modules last."""
    searched = filter(None, [str(CHECKOUT / "src"), os.environ.get("PYTHONPATH"), *paths])
    ours = {"TARRY_TEST_GPU": "real", "PYTHONUNBUFFERED": "1"}
    return os.environ | ours | {"PYTHONPATH": os.pathsep.join(searched)} | variables


def borrow_array_api_compat(folder: str) -> None:
    """The benchmark's PyTorch needs it, and a machine may have only the copy in scikit-learn.

    It cannot be imported from there, since torch.compile traces nothing in that package.
    """
    if not find_spec("array_api_compat") and (holder := find_spec("sklearn")):
        copy = Path(holder.origin).parent / "externals" / "array_api_compat"
        if copy.is_dir():
            shutil.copytree(copy, Path(folder, copy.name))


def has_working_gpu() -> bool:
    with tempfile.TemporaryDirectory() as cache:
        probe = subprocess.run(
            [sys.executable, "-c", PROBE], env=environment(TARRY_CACHE_DIR=cache)
        )
    return probe.returncode == 0


def commands_for_tests() -> dict[str, list[str]]:
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        print("compute-sanitizer is not on the PATH, so it is not run.", flush=True)
        return SUITES
    return SUITES | {
        tool: [sanitizer, "--tool", tool, *SANITIZING, *settings, *SANITIZED]
        for tool, settings in SANITIZERS.items()
    }


@contextlib.contextmanager
def started(
    commands: Mapping[str, Sequence[str]], logs: Path, variables: Mapping[str, str]
) -> Iterator[Processes]:
    """Each command's output is in `logs`, under its name. None outlives the block."""
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    processes = {}
    try:
        for name, command in commands.items():
            with (logs / f"{name}.log").open("w") as log:
                processes[name] = subprocess.Popen(
                    command,
                    cwd=CHECKOUT,
                    env=variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        yield processes
    finally:
        send(processes, signal.SIGKILL)
        for process in processes.values():
            process.wait()


def send(processes: Processes, number: signal.Signals) -> None:
    for process in processes.values():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def unfinished(processes: Processes, deadline: float) -> Processes:
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
    return {name: process for name, process in processes.items() if process.poll() is None}


def outcomes_of(processes: Processes, deadline: float) -> dict[str, str]:
    """Those that are late get a Ctrl-C, since pytest lists its failures only as it ends."""
    late = unfinished(processes, deadline)
    send(late, signal.SIGINT)
    unfinished(late, time.monotonic() + GRACE)
    return {
        name: "OUT OF TIME" if name in late else "FAILED" if process.returncode else "passed"
        for name, process in processes.items()
    }


def tail(logs: Path, name: str, lines: int) -> str:
    text = (logs / f"{name}.log").read_text(errors="replace")
    return "\n".join(text.splitlines()[-lines:])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other argument goes to `python -m benchmarks.gpu`."
    )
    parser.add_argument("--logs", type=Path, default=CHECKOUT / "build" / "gpu", metavar="FOLDER")
    parser.add_argument("--only", choices=["tests", "benchmark"], help="it then has all the time")
    flags, rest = parser.parse_known_args()
    start, logs = time.monotonic(), flags.logs.resolve()

    if not has_working_gpu():
        sys.exit("This needs a working NVIDIA GPU. `make test` runs the same tests in an emulator.")
    logs.mkdir(parents=True, exist_ok=True)

    outcomes, counts = {}, {}
    if flags.only != "benchmark":
        with started(commands_for_tests(), logs, environment(OMP_NUM_THREADS="1")) as processes:
            outcomes = outcomes_of(
                processes, start + (SECONDS if flags.only else SECONDS_FOR_TESTS)
            )
        for name, outcome in outcomes.items():
            counts[name] = f" ({tail(logs, name, 1).strip('= ')})"
            if outcome != "passed":
                print(f"\n--- {name}\n{tail(logs, name, SHOWN_LINES)}", flush=True)
    if flags.only != "tests":
        left = int(start + SECONDS - MARGIN - time.monotonic())
        benchmark = [sys.executable, "-m", "benchmarks.gpu", "--seconds", str(left)]
        benchmark += ["--save", str(logs / "benchmark.json"), *rest]
        with tempfile.TemporaryDirectory() as borrowed:
            borrow_array_api_compat(borrowed)
            with started({"benchmark": benchmark}, logs, environment(borrowed)) as processes:
                outcomes |= outcomes_of(processes, start + SECONDS)
        print(f"\n--- benchmark\n{tail(logs, 'benchmark', SHOWN_OF_BENCHMARK)}")
    print()
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}{counts.get(name, '')}")
    print(f"It took {time.monotonic() - start:.0f} s. The logs are in {logs}.")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
