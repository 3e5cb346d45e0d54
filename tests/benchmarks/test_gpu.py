import compileall
import itertools
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import applications, gpu_libraries, gpu_workloads
from benchmarks import gpu as benchmark
from benchmarks.libraries import COMPILED, NumPy
from tests.support.gpu.machine import gpu, needs_emulator  # noqa: F401

CHECKOUT = Path(__file__).resolve().parents[2]


class Peer(NumPy):
    def wait(self, results):
        pass


@pytest.fixture(autouse=True)
def _quick_and_without_trace(monkeypatch):
    monkeypatch.setattr(benchmark, "ROUND_SECONDS", 0)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(compileall, "compile_dir", lambda *_, **__: None)


def test_every_workload_has_a_size_and_those_bound_by_memory_overflow_the_cache():
    assert applications.WORKLOADS.keys() <= gpu_workloads.LARGE.keys()
    for name in gpu_workloads.MEMORY_BOUND:
        inputs = gpu_workloads.LARGE[name].arguments
        assert sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in inputs) > 32 << 20, name


@needs_emulator
def test_the_command_reports_every_library(gpu, tmp_path, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setitem(benchmark.LIBRARIES, "torch", Peer)
    saved, names = tmp_path / "run.json", [*gpu_libraries.OURS, "torch"]
    flags = ["--small", "-w", "softmax", "matmul", "-l", *names, "-r", "2", "--save", str(saved)]
    assert benchmark.main(flags) == 0
    text, report = capsys.readouterr().out, json.loads(saved.read_text())
    assert [list(each["measured"]) for each in report["workloads"]] == [names] * 2
    assert report["workloads"][1]["bytes"] == 3 * 40 * 40 * 4
    assert "ty.compile over torch" in text and "Emulated GPU" in text
    assert benchmark.main(["--from-json", str(saved)]) == 0
    assert capsys.readouterr().out == text


@needs_emulator
@pytest.mark.parametrize("mishap", ["interrupted", "a kernel has failed"])
def test_a_run_that_is_cut_short_reports_what_it_has(mishap, gpu, monkeypatch):  # noqa: F811
    def measure(*arguments, original=benchmark.measure):
        if next(calls) == 2:
            raise KeyboardInterrupt
        found = original(*arguments)
        if mishap != "interrupted":
            gpu.inject("cuStreamSynchronize", "ILLEGAL_ADDRESS")
        return found

    calls = itertools.count(1)
    monkeypatch.setattr(benchmark, "measure", measure)
    found = benchmark.run(["matmul", "softmax", "mlp"], [COMPILED], 1, 100, is_small=True)
    assert [each["name"] for each in found["workloads"]] == ["matmul"]
    (failure,) = found["failures"]
    assert mishap in failure and failure.endswith("--workloads softmax mlp")


@needs_emulator
def test_a_round_ends_only_when_the_gpu_has_done_its_work(gpu):  # noqa: F811
    workload, library = gpu_workloads.SMALL["softmax"], gpu_libraries.TarryCompiled()
    run, placed = library.prepare(workload.program), list(map(library.place, workload.inputs()))
    timer = benchmark.Timer(lambda: run(*placed), library.wait, calls=3)
    timer.take_turn()
    assert len(gpu.launches) == 3


@pytest.mark.parametrize("factors", [[2], [1, 2]], ids=["first", "last"])
def test_a_wrong_result_has_no_time(factors):
    class Wrong(Peer):
        scales = iter(factors)

        def fetch(self, result):
            return result * next(self.scales)

    found = benchmark.measure(
        gpu_workloads.SMALL["matmul"], {COMPILED: Wrong(), "torch": Peer()}, 1
    )
    assert (list(found["measured"]), found["problems"][COMPILED]["kind"]) == (["torch"], "wrong")


@pytest.mark.peers
@pytest.mark.parametrize("name", ["torch", "jax.jit"])
def test_the_peers_code_runs_with_the_cpu_in_place_of_a_gpu(name, monkeypatch):
    if name == "torch":
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
        monkeypatch.setattr(torch, "set_grad_enabled", lambda _: None)
        for each in ("init", "synchronize"):
            monkeypatch.setattr(torch.cuda, each, lambda: None)
    else:
        jax = pytest.importorskip("jax")
        processors = jax.devices("cpu")
        monkeypatch.setattr(jax, "devices", lambda _: processors)
        monkeypatch.setattr(jax.config, "update", lambda *_: None)
    libraries = {name: gpu_libraries.LIBRARIES[name]()}
    for workload in ("adam_step", "rms_norm_bf16"):
        assert not benchmark.measure(gpu_workloads.SMALL[workload], libraries, 1)["problems"]


def test_a_command_that_is_out_of_time_still_gets_to_report(tmp_path):
    script = runpy.run_path(str(CHECKOUT / "scripts" / "check_gpu.py"))
    slow = "import time\ntry: print('ready', flush=True); time.sleep(99)\nfinally: print('summary')"
    with script["started"](
        {"slow": [sys.executable, "-c", slow]}, tmp_path, os.environ
    ) as processes:
        while "ready" not in (tmp_path / "slow.log").read_text():
            time.sleep(0.01)
        assert script["outcomes_of"](processes, deadline=0) == {"slow": "OUT OF TIME"}
    assert "summary\n" in (tmp_path / "slow.log").read_text()


def test_make_gpu_stops_at_once_without_one(tmp_path):
    command = [sys.executable, "scripts/check_gpu.py", "--logs", tmp_path / "logs"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=CHECKOUT, env=hidden, capture_output=True, text=True)
    assert done.returncode and "needs a working NVIDIA GPU" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "logs").exists()
