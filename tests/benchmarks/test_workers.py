import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.workers import Worker, WorkerError, interleave

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CHECKOUT = Path(__file__).resolve().parents[2]
# A benchmark whose one worker has a child of its own, and which then waits for a line.
PARENT = """
import subprocess
from benchmarks.workers import Worker, scratch_folder
with scratch_folder() as cache, Worker(cache) as worker:
    worker.start(subprocess.Popen, ["sleep", "60"])
    print(worker.pid, worker.call("__getattribute__", "pid"), flush=True)
    input()
"""


def reaches(pid, states):
    """Whether a process comes to be in one of /proc's `states`, where "-" means gone."""
    for _ in range(2000):
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            state = "-"
        if state in states:
            return True
        time.sleep(0.01)
    return False


def test_a_worker_keeps_its_object_and_is_stopped_between_calls(tmp_path):
    with Worker(tmp_path) as worker:
        worker.start(list, [1, 2])
        assert reaches(worker.pid, "T")
        assert [worker.call("pop"), worker.call("pop")] == [2, 1]
        assert reaches(worker.pid, "T")
        with pytest.raises(WorkerError, match="IndexError: pop from empty list"):
            worker.call("pop")
    assert reaches(worker.pid, "-")


def test_a_worker_that_dies_is_reported(tmp_path):
    with Worker(tmp_path) as worker, pytest.raises(WorkerError, match="status 3"):
        worker.start(os._exit, 3)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_benchmark(ending, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT],
        cwd=CHECKOUT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # A shell makes its background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        try:
            assert reaches(worker, "T") and reaches(child, "T")
            parent.send_signal(ending)
            assert reaches(worker, "-Z") and reaches(child, "-Z")
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGKILL)
            raise


def test_each_round_starts_with_another_library():
    assert "".join(interleave("abc", 4)) == "abc" + "bca" + "cab" + "abc"
