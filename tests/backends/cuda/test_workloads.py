"""Whole programs on the GPU: the benchmarks' workloads, decoders, and training."""

import numpy as np
import pytest

import tarry as ty
from benchmarks import arrays, trainers
from benchmarks.gpu_libraries import TarryCompiled
from benchmarks.gpu_workloads import LARGE, SMALL
from benchmarks.libraries import as_arrays
from tarry import models
from tarry.backends.cuda import nvrtc
from tarry.backends.cuda.backend import CudaBackend
from tarry.backends.cuda.steps import Target
from tarry.runtime import backends, evaluate
from tarry.runtime.disk_cache import DiskCache
from tarry.runtime.program_cache import CACHE_NODES, ProgramCache
from tests.models import tiny
from tests.support.gpu.machine import needs_emulator

PROMPT = [5, 200, 17, 3, 99]
COMPILE_SOURCE = nvrtc.compile_source
ONLY_PRODUCTS = {"matmul", "matmul_bf16", "batched_scores", "skinny_linear"}
# Products and sorts take 64-bit indices instead.
UNSPLIT = {*ONLY_PRODUCTS, "one_token_linear", "top_scores"}


@pytest.mark.parametrize("name", SMALL)
def test_a_workload_is_right_and_has_the_same_bits_in_either_order(name, on_gpu):
    workload, library = SMALL[name], TarryCompiled()
    inputs, run = workload.inputs(), library.prepare(workload.program)
    first, second = (as_arrays(run(*map(library.place, inputs))) for _ in on_gpu.orders())
    arrays.check(first, arrays.answers(workload, inputs), workload.result_dtype, workload.rounding)
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_decoder_generates_what_numpy_does(kind, tmp_path, on_gpu):
    weights = tiny.write_model(tmp_path, kind)
    model, expected = models.load(tmp_path, device="cuda"), tiny.greedy(kind, weights, PROMPT, 6)
    for _ in on_gpu.orders():
        assert list(model.generate(PROMPT, max_tokens=6)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_forward_pass_matches_numpy(kind, tmp_path, on_gpu):
    weights = tiny.write_model(tmp_path, kind)
    model, batch = models.load(tmp_path, device="cuda"), np.arange(38).reshape(2, 19)
    expected = np.stack([getattr(tiny, kind)(weights, ids) for ids in batch])
    for _ in on_gpu.orders():
        found = model(batch)
        assert found.device.kind == "cuda"
        tiny.assert_close(found, expected)


MLP = trainers.Mlp((24, 32, 10), batch_size=16)
TRANSFORMER = trainers.Transformer(1, width=16, heads=2, length=8, batch_size=2, vocabulary=24)


@pytest.mark.parametrize(
    ("trainer", "task"),
    [
        pytest.param(trainers.TarryCompiled, MLP, id="mlp"),
        pytest.param(trainers.TarryLazy, MLP, id="lazy mlp", marks=pytest.mark.slow),
        pytest.param(trainers.TarryCompiled, TRANSFORMER, id="transformer", marks=pytest.mark.slow),
    ],
)
def test_training_follows_the_reference(trainer, task, on_gpu):
    def losses():
        made = trainer(task)
        return [made.step(*map(made.place, task.batch(0))) for _ in range(4)]

    with ty.options(device="reference"):
        expected = losses()
    assert expected[-1] < expected[0] - 0.01
    first, second = (losses() for _ in on_gpu.orders())
    assert first == second
    np.testing.assert_allclose(first, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("stencil", "column_zscore") else pytest.mark.slow)
        for name in SMALL
    ],
)
def test_a_workload_is_right_with_the_index_limit_lowered(name, on_gpu, monkeypatch):
    workload, library = SMALL[name], TarryCompiled()
    inputs = workload.inputs()
    expected, largest = arrays.answers(workload, inputs), max(x.size for x in inputs)

    def launches():
        before = ty.metrics()
        found = as_arrays(library.prepare(workload.program)(*map(library.place, inputs)))
        arrays.check(found, expected, workload.result_dtype, workload.rounding)
        return (ty.metrics() - before).kernels_run

    whole = launches()
    monkeypatch.setattr(
        backends.backend_for(ty.Device("cuda")), "target", Target(index_limit=largest // 3)
    )
    monkeypatch.setattr(evaluate, "cache", ProgramCache(CACHE_NODES))
    for _ in on_gpu.orders():
        assert launches() > whole or name in UNSPLIT


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_nvrtc_compiles_a_workload_at_the_size_of_the_benchmark(name, gpu, monkeypatch, tmp_path):
    def compile_source(source, architecture, emulated=nvrtc.compile_source):
        cubins.append(COMPILE_SOURCE(source, architecture))
        return emulated(source, architecture)

    cubins, workload, device = [], LARGE[name], ty.Device("cuda")
    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    monkeypatch.setitem(backends._made, str(device), CudaBackend(device, DiskCache(tmp_path)))
    declared = [ty.InputInfo(x.shape, getattr(ty, x.dtype)) for x in workload.arguments]
    with ty.options(device=device):
        ty.compile(lambda *tensors: workload.program(ty, *tensors), args=declared)
    assert cubins or name in ONLY_PRODUCTS
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
