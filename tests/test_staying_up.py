"""Other processes, damaged caches, no memory and Ctrl-C: answers stay right and Tarry stays up."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cpu.pool import Pool
from tarry.runtime.disk_cache import DiskCache

WORK = """
import json, numpy as np, tarry as ty
a = np.arange(40_000, dtype=np.float32).reshape(200, 200) % 5
x = ty.asarray(a, device="cpu")
assert np.array_equal(ty.sum(x @ x + 1, axis=1).numpy(), (a @ a + 1).sum(axis=1))
for n in (20, 30, 40):
    assert np.array_equal((x[:n] * 2).numpy(), a[:n] * 2)
assert np.array_equal(ty.compile(lambda x: x - x.T)(x).numpy(), a - a.T)
print(json.dumps([ty.metrics().kernels_compiled, ty.metrics().kernels_loaded]))
"""


def start(script, folder=None):
    environment = os.environ | ({"TARRY_CACHE_DIR": str(folder)} if folder else {})
    return subprocess.Popen(
        [sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True
    )


def finish(process, timeout=120):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output)


def test_four_processes_fill_one_cache_and_the_next_compiles_nothing(tmp_path):
    (kernels,) = {sum(finish(each)) for each in [start(WORK, tmp_path) for _ in range(4)]}
    assert finish(start(WORK, tmp_path)) == [0, kernels]

    for entry in tmp_path.glob("kernels/*/*"):
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert finish(start(WORK, tmp_path)) == [kernels, 0]


def test_clearing_the_cache_removes_only_its_own_files(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("ab" * 32, bytes(100))
    notes = [tmp_path / "notes.txt", tmp_path / "kernels" / "ab" / "about.txt"]
    for each in notes:
        each.write_text("mine")
    assert (cache.clear(), cache.usage()) == ((1, 132), (0, 0))
    assert all(each.exists() for each in notes)


FORKED = """
import json, os, threading, numpy as np, tarry as ty
ty.configure(device="cpu", threads=2)
x = ty.asarray(np.ones(1 << 20, np.float32))
total = ty.compile(lambda x, scale: ty.sum(x * scale))
assert total(x, 1.0).item() == 1 << 20
pending, stop = x + 1, threading.Event()

def keep_busy():
    while not stop.is_set():
        ty.max(x * 3).item()

thread = threading.Thread(target=keep_busy)
thread.start()
statuses = []
for _ in range(3):
    if (child := os.fork()) == 0:
        found = [total(x, 2.0).item(), ty.sum(pending).item(), ty.min(x - 4).item()]
        os._exit(found != [2 << 20, 2 << 20, -3])
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
thread.join()
print(json.dumps(statuses))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_computes():
    assert finish(start("import warnings; warnings.simplefilter('ignore')" + FORKED)) == [0, 0, 0]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("is_temporary", [False, True])
def test_an_allocation_that_cannot_succeed_names_the_shape(device, is_temporary):
    x = ty.arange(1 << 16, dtype=ty.float32, device=device).eval()
    other = x + 1
    huge = ty.exp(ty.broadcast_to(x, (1 << 16,) * 3))
    if is_temporary:
        huge = ty.sum(ty.cumulative_sum(huge, axis=0))
    with pytest.raises(MemoryError, match=r"shape \(65536, 65536, 65536\)") as caught:
        huge.eval()
    assert isinstance(caught.value, ty.TarryError)
    assert caught.value.source.file == __file__
    assert (x[5].item(), other[5].item()) == (5, 6)


def test_a_failed_allocation_takes_no_input_with_it():
    x = ty.arange(1 << 16, dtype=ty.float32, device="cpu").eval()
    x += 1
    with pytest.raises(MemoryError):
        ty.eval(x, ty.exp(ty.broadcast_to(x, (1 << 16,) * 3)))
    assert x[:2].tolist() == [1, 2]


def test_an_index_error_leaves_other_tensors_alone():
    x = ty.asarray([1.0, 2.0], device="cpu")
    x += 1
    wrong, right = x[ty.arange(3, device="cpu") * 2], x * 2
    ty.eval(wrong, right, x)
    with pytest.raises(IndexError):
        wrong.tolist()
    assert (x.tolist(), right.tolist()) == ([2, 3], [4, 6])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interrupt_is_seen_between_kernels():
    def chain():
        result = x
        for _ in range(12):
            result = result @ x
        return result

    def interrupt(_, frame):
        # Only once the driver has come back with launches still to run.
        if frame.f_code is Pool.run.__code__ and frame.f_locals.get("position", 0) > 0:
            raise KeyboardInterrupt

    x = ty.eye(1000, device="cpu").eval()
    other = x * 2
    chain().eval()
    result, before = chain(), ty.metrics()
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            result.eval()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert (ty.metrics() - before).programs_run == 0
    assert np.array_equal(other.numpy(), 2 * np.eye(1000))
    assert np.array_equal(x.numpy(), np.eye(1000))


def test_too_high_a_rank_is_refused():
    assert (ty.ones((1,) * 64) + 1).item() == 2
    for make in (ty.ones, lambda shape: ty.reshape(ty.ones(1), shape)):
        with pytest.raises(ty.ShapeError, match="64"):
            make((1,) * 100_000)


DISTINCT = """
import json, numpy as np, tarry as ty
x, resident = ty.asarray(np.arange(100), device="cpu"), []
steps = [lambda y, k=k: getattr(y, k)(x) for k in ("__add__", "__sub__", "__xor__", "__or__")]
for number in range(10_000):
    y = x
    for place in range(7):
        y = steps[number >> 2 * place & 3](y * 3)
    y.eval()
    if number % 2500 == 2499:
        resident.append(int(open("/proc/self/statm").read().split()[1]))
print(json.dumps([ty.metrics().kernels_compiled, resident]))
"""


@pytest.mark.slow
@pytest.mark.minutes
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_over_10000_distinct_kernels(tmp_path):
    compiled, resident = finish(start(DISTINCT, tmp_path), timeout=1800)
    assert compiled == 10_000
    assert resident[-1] < 1.1 * resident[1], resident
