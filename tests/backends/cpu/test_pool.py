import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty
from benchmarks import workloads
from tests.support.counting import arrays


@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (lambda xp, x: xp.sum(x), [(1_000_003,)]),
        (workloads.column_zscore, [(5001, 77)]),
        (workloads.layer_norm, [(701, 301), (301,), (301,)]),
        (workloads.matmul, [(301, 523), (523, 277)]),
    ],
)
def test_bits_do_not_depend_on_the_number_of_threads(program, shapes):
    inputs = [ty.asarray(array) for array in arrays(*shapes)]
    results = set()
    for threads in (1, 2, 7):
        with ty.options(threads=threads):
            results.add(program(ty, *inputs).numpy().tobytes())
    assert len(results) == 1


def test_eight_threads_at_once():
    def total(seed):
        values = np.random.default_rng(seed).integers(0, 100, 400_000)
        with ty.options(threads=3):
            return all(
                ty.sum(ty.asarray(values) + k).item() == (values + k).sum() for k in range(20)
            )

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(total, range(8)))


FORKING = """
import os, tarry as ty
ty.configure(threads=3)
x = ty.arange(2_000_000).eval()
assert ty.sum(x).item() == 1999999000000
if os.fork() == 0:
    os._exit(0 if ty.sum(x * 2).item() == 2 * 1999999000000 else 1)
assert os.wait()[1] == 0 and ty.sum(x).item() == 1999999000000
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_parallel_sum_before_and_after_fork_and_a_clean_exit():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


def test_python_exits_cleanly_while_a_daemon_thread_is_in_a_kernel():
    program = (
        "import threading, tarry as ty\n"
        "x, ran = ty.ones(1 << 20), threading.Event()\n"
        "def spin():\n"
        "    while True: ty.eval(x + 1); ran.set()\n"
        "threading.Thread(target=spin, daemon=True).start()\n"
        "ran.wait()"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
