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
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SECONDS, SECONDS_FOR_TESTS = 580, 200
# For the last workload that the benchmark starts, and for its report.
MARGIN = 45
SHOWN_LINES = 60

NEEDED = {
    "llvmlite": "llvmlite",
    "ml_dtypes": "ml_dtypes",
    "platformdirs": "platformdirs",
    "rich": "rich",
    "safetensors": "safetensors",
    "tokenizers": "tokenizers",
    "cuda": "cuda-bindings",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "torch": "torch",
    "array_api_compat": "array-api-compat",
    "jax": "jax",
}
PROBE = """
import sys, tarry
from tarry.backends.cuda import devices
try:
    print(devices.gpu_of(tarry.Device("cuda")).facts.name)
except tarry.DeviceError as error:
    sys.exit(error.args[0])
"""
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--disable-warnings"]
TESTS = [*PYTEST, "tests/backends/cuda", "-n", "auto", "--maxprocesses=12", "--dist=worksteal"]
SANITIZED = [*PYTEST, "tests/backends/cuda/test_workloads.py", "-m", "not slow"]
# Memory is checked in cuBLASLt's kernels too, which must be seen to write their results.
SANITIZERS = {
    # Tarry checks every status itself, and the libraries' probing would be reported.
    "memcheck": ["--report-api-errors", "no"],
    "initcheck": [],
    "racecheck": ["--kernel-name", "kne=kernel"],
    "synccheck": ["--kernel-name", "kne=kernel"],
}


def environment() -> dict[str, str]:
    path = os.pathsep.join([str(CHECKOUT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "TARRY_TEST_GPU": "real", "PYTHONUNBUFFERED": "1"}


def run_together(
    commands: Mapping[str, Sequence[str]], logs: Path, deadline: float, **variables: str
) -> dict[str, str]:
    """How each command ended. Its output is in `logs`, under its name."""
    outcomes, processes = {}, {}
    try:
        for name, command in commands.items():
            with (logs / f"{name}.log").open("w") as log:
                processes[name] = subprocess.Popen(
                    command,
                    cwd=CHECKOUT,
                    env=environment() | variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        for name, process in processes.items():
            try:
                outcomes[name] = "FAILED" if process.wait(deadline - time.monotonic()) else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "OUT OF TIME"
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return outcomes


def show(logs: Path, name: str, lines: int) -> None:
    text = (logs / f"{name}.log").read_text(errors="replace")
    print(f"\n--- {name}", *text.splitlines()[-lines:], sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other argument goes to `python -m benchmarks.gpu`."
    )
    parser.add_argument("--logs", type=Path, default=CHECKOUT / "build" / "gpu", metavar="FOLDER")
    parser.add_argument("--only", choices=["tests", "benchmark"], help="it then has all the time")
    flags, rest = parser.parse_known_args()
    start, logs = time.monotonic(), flags.logs.resolve()

    probe = [sys.executable, "-c", PROBE]
    if missing := [name for module, name in NEEDED.items() if not find_spec(module)]:
        print(f"{sys.executable} lacks {', '.join(missing)}", file=sys.stderr)
    if subprocess.run(probe, env=environment()).returncode:
        sys.exit("This needs a working NVIDIA GPU. `make test` runs the same tests in an emulator.")
    logs.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    if flags.only != "benchmark":
        commands = {"tests": TESTS}
        if sanitizer := shutil.which("compute-sanitizer"):
            for tool, settings in SANITIZERS.items():
                commands[tool] = [sanitizer, "--tool", tool, "--error-exitcode", "1", *settings]
                commands[tool] += SANITIZED
        else:
            print("compute-sanitizer is not on the PATH, so it is not run.", flush=True)
        deadline = start + (SECONDS if flags.only else SECONDS_FOR_TESTS)
        outcomes |= run_together(commands, logs, deadline, OMP_NUM_THREADS="1")
        for name, outcome in outcomes.items():
            show(logs, name, 2 if outcome == "passed" else SHOWN_LINES)
    if flags.only != "tests":
        left = int(start + SECONDS - MARGIN - time.monotonic())
        benchmark = [sys.executable, "-m", "benchmarks.gpu", "--seconds", str(left)]
        benchmark += ["--save", str(logs / "benchmark.json"), *rest]
        outcomes |= run_together({"benchmark": benchmark}, logs, start + SECONDS)
        show(logs, "benchmark", 2 * SHOWN_LINES)
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    print(f"It took {time.monotonic() - start:.0f} s. The logs are in {logs}.")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
