"""The time that an import takes in a fresh interpreter."""

import statistics
import subprocess
import sys

from benchmarks.workers import interleave, with_bytecode

MODULES = ["tarry", "numpy"]
_SCRIPT = """
import sys, time
start = time.perf_counter()
__import__(sys.argv[1])
print(time.perf_counter() - start)
"""


def measure(rounds: int) -> dict[str, float]:
    """Median seconds for each module, once its bytecode has been cached."""
    environment = with_bytecode()
    times: dict[str, list[float]] = {module: [] for module in MODULES}
    for module in interleave(MODULES, 1 + rounds):
        command = [sys.executable, "-c", _SCRIPT, module]
        times[module].append(float(subprocess.check_output(command, env=environment)))
    return {module: statistics.median(found[1:]) for module, found in times.items()}
