"""Naming a GPU, each reason that one cannot be used, and what works without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tarry as ty
from tarry.backends.cuda import devices, nvrtc
from tarry.cli import main
from tarry.runtime import backends
from tarry.runtime.disk_cache import DiskCache
from tests.models import tiny, tiny_resnet
from tests.support.gpu.machine import needs_emulator


@pytest.fixture
def unstarted(gpu, monkeypatch):
    monkeypatch.setattr(devices, "started", {})
    monkeypatch.setattr(backends, "_made", {})
    return gpu


def doubled(device="cuda"):
    return (ty.asarray(np.ones(40, np.float32), device=device) * 2).tolist()


def output_of(script):
    finished = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


def test_names():
    assert len({ty.Device(name) for name in ("cuda", "gpu", "cuda:0", "gpu:00")}) == 1
    assert (
        ty.Device("gpu:1") is ty.Device("cuda:1") and repr(ty.Device("gpu")) == "Device('cuda:0')"
    )
    for name in ("cuda:", "cuda:-1", "cuda:x", "cuda:0:0", "cuda0", "cuda:" + "9" * 5000):
        with pytest.raises(ty.DeviceError, match="as in 'cuda:1'"):
            ty.Device(name)


ATTEMPTS = """
import tarry as ty
x = ty.asarray([1.0, 2.0])
assert "__global__" in ty.explain(x * 2, "cuda")
for attempt in (
    lambda: x.to_device("cuda"),
    lambda: ty.asarray([1.0], device="cuda").tolist(),
    lambda: ty.ones(2, device="cuda").eval(),
):
    try:
        attempt()
    except ty.DeviceError as error:
        print(error.source.file, error.message)
"""


def test_without_the_extra():
    lines = output_of("import sys; sys.modules['cuda'] = None" + ATTEMPTS).splitlines()
    assert len(lines) == 3
    assert all(x.startswith("<string>") and x.endswith("pip install 'tarry[cuda]'") for x in lines)


def test_without_a_driver_or_a_gpu():
    lines = output_of(ATTEMPTS).splitlines()
    assert len(lines) == 3
    assert all("no driver is installed" in x or "finds no GPU" in x for x in lines)


@needs_emulator
@pytest.mark.parametrize(
    ("setting", "value", "device", "message"),
    [
        ("version", 12080, "cuda", "too old: it supports CUDA 12.8, and Tarry needs 13.0"),
        ("device_count", 0, "cuda", "finds no GPU"),
        ("device_count", 1, "cuda:1", "no device cuda:1: this process sees one GPU, cuda:0"),
        ("device_count", 2, "gpu:7", "sees 2 GPUs, cuda:0 to cuda:1"),
        ("architecture", 70, "cuda", "capability is 7.0: the oldest that it supports is 7.5"),
        ("architecture", 990, "cuda", "install a newer nvidia-cuda-nvrtc"),
    ],
)
def test_a_gpu_that_cannot_be_used(unstarted, setting, value, device, message):
    setattr(unstarted, setting, value)
    with pytest.raises(ty.DeviceError, match=message) as raised:
        doubled(device)
    assert raised.value.source.function == "doubled"


@needs_emulator
def test_a_failed_kernel_says_what_to_do(gpu):
    gpu.inject("cuStreamSynchronize", "ILLEGAL_ADDRESS")
    with pytest.raises(ty.EvaluationError, match=r"ILLEGAL_ADDRESS.*restart the process"):
        doubled()


@needs_emulator
@pytest.mark.parametrize(
    "call",
    [
        *("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuStreamCreate"),
        *("cuModuleLoadData", "cuModuleGetFunction", "cuMemAlloc", "cuMemcpyHtoDAsync"),
        *("cuLaunchKernel", "cuMemcpyDtoHAsync", "cuStreamSynchronize"),
    ],
)
def test_a_refused_call_is_named_and_can_be_tried_again(unstarted, call):
    unstarted.inject(call, "UNKNOWN")
    with pytest.raises(ty.EvaluationError, match=f"{call} failed"):
        doubled()
    assert doubled() == [2] * 40


@needs_emulator
def test_a_forked_child_is_refused_and_its_parent_goes_on():
    script = """
import os, numpy as np, tarry as ty
from tests.support.gpu.machine import plug_in
plug_in()
x = (ty.asarray(np.ones(40, np.float32), device="cuda") * 2).eval()
if not os.fork():
    for attempt in (x.tolist, (x * 2).eval, lambda: x.to_device("cuda:1")):
        try:
            attempt()
        except ty.DeviceError as error:
            print("spawn" in error.message, flush=True)
    del x
    os._exit(0)
os.wait()
print(x[0].item())
"""
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"
    assert output_of(quiet + script).split() == ["True", "True", "True", "2.0"]


def test_nvrtc_compiles_what_explain_shows_once(tmp_path):
    x = ty.asarray(np.ones((8, 40), np.float32))
    sources = [ty.explain(each, "cuda") for each in (x * 2, ty.softmax(x))]
    for expected in [(2, 0), (0, 2)]:
        before = ty.metrics()
        with ty.options(threads=2):
            cubins = nvrtc.cubins([*sources, sources[0]], 90, DiskCache(tmp_path))
        used = ty.metrics() - before
        assert (used.kernels_compiled, used.kernels_loaded) == expected
        assert cubins[0] == cubins[2] != cubins[1] and cubins[1].startswith(b"\x7fELF")
    assert nvrtc.cubins(sources[:1], 80, DiskCache(tmp_path)) != cubins[:1]
    with pytest.raises(ty.EvaluationError, match=r"(?s)could not compile.*nonsense"):
        nvrtc.compile_source("nonsense", 90)


def test_explaining_kernels_needs_no_gpu():
    x = ty.asarray(np.ones((64, 64), np.float32), device="cuda")
    text = ty.explain(ty.exp(x @ x))
    assert "runs as" in text and "cuBLASLt" in text and "blocks of" in text
    assert "cuBLASLt" in ty.explain(x @ x, "cuda")


@needs_emulator
def test_info_lists_the_gpus_without_starting_one(unstarted, capsys):
    assert main(["info"]) == 0
    lines = [line.split(None, 1) for line in capsys.readouterr().out.splitlines()]
    assert ["cuda:1", "Emulated GPU, sm_90, 1.0 GiB"] in lines
    assert not unstarted.calls["cuDevicePrimaryCtxRetain"]


@pytest.mark.parametrize("command", ["generate", "embed", "classify"])
def test_a_command_refuses_its_device_before_it_looks_for_the_model(gpu, command, capsys):
    assert main([command, "./nowhere", "input", "--device", "cuda:999"]) == 1
    assert "there is no device cuda:999" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "embed", "classify"])
def test_a_command_says_the_same_on_a_gpu(gpu, command, tmp_path, capsys):
    if command == "classify":
        tiny_resnet.write(tmp_path)
        photo = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
        Image.fromarray(photo).save(tmp_path / "photo.png")
        arguments = [str(tmp_path / "photo.png"), "--json"]
    elif command == "embed":
        tiny.write_model(tmp_path, "bert")
        arguments = ["the cat"]
    else:
        tiny.write_model(tmp_path, "llama")
        arguments = ["Hello", "--max-tokens", "8"]

    def said(device):
        assert main([command, str(tmp_path), *arguments, "--device", device]) == 0
        out = capsys.readouterr().out
        if command == "classify":
            return [each["score"] for each in json.loads(out)[0]["labels"]]
        return [float(x) for x in out.split()] if command == "embed" else list(out.encode())

    expected, pool = said("cpu"), devices.gpu_of(ty.Device("cuda")).pool
    pool.give_back = lambda block: given_back.append(block) or type(pool).give_back(pool, block)
    given_back = []
    try:
        np.testing.assert_allclose(said("cuda"), expected, atol=1e-4)
    finally:
        del pool.give_back
    assert given_back
