"""What the rest of Tarry does, with its tensors on a GPU."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty
from tarry import nn, optim
from tarry.backends.cuda import driver
from tarry.backends.cuda.buffers import CudaBuffer
from tarry.runtime import backends
from tests.support.gpu.machine import needs_emulator

pytestmark = pytest.mark.usefixtures("gpu")

VALUES = np.arange(1, 41, dtype=np.float32)


def on(device="cuda", values=VALUES):
    return ty.asarray(values, device=device)


def test_more_blocks_than_a_grid_has_is_an_error(monkeypatch):
    assert driver.LARGEST_GRID == 2**31 - 1
    monkeypatch.setattr(driver, "LARGEST_GRID", 3)
    x = on(values=np.ones(100_003, np.float32))
    with pytest.raises(ty.EvaluationError, match="blocks of threads"):
        ty.compile(lambda x: ty.sinh(x) - x)(x)


def test_a_result_stays_on_its_gpu():
    y = (on() * 2).eval()
    assert y.device is ty.Device("gpu:0") and isinstance(y._storage.node.payload, CudaBuffer)
    assert (y * 2).tolist() == (VALUES * 4).tolist()
    assert y[3].item() == 8 and y[3].device is y.device


@needs_emulator
def test_launches_do_not_wait_and_sync_does(gpu):
    x = (on() * 2).eval()
    ty.sync()
    gpu.reset()
    for _ in range(3):
        x = (x * 2).eval()
    assert (gpu.calls["cuLaunchKernel"], gpu.launches) == (3, [])
    assert not gpu.calls["cuMemcpyHtoDAsync"] + gpu.calls["cuMemcpyDtoHAsync"]
    ty.sync()
    assert len(gpu.launches) == 3


@pytest.mark.parametrize("dtype", [ty.float32, ty.bfloat16, ty.int4, ty.bool, ty.complex128])
@pytest.mark.parametrize("length", [0, 1, 7])
def test_any_dtype_goes_there_and_back(dtype, length):
    x = ty.astype(ty.arange(length), dtype).eval()
    there = x.to_device("cuda")
    there._storage.node.payload.arrive()
    back = there.to_device("cpu")
    assert back.device is ty.Device("cpu") and back.tolist() == x.tolist()
    assert not isinstance(back._storage.node.payload, CudaBuffer)
    assert [there[k].item() for k in range(length)] == x.tolist()


def test_a_moved_tensor_is_a_copy():
    x = on("cpu")
    y = x.to_device("cuda")
    x *= 2
    x.eval()
    y *= 3
    z = y.to_device("cpu")
    y *= 2
    assert [each.tolist() for each in (x, y, z)] == [(VALUES * k).tolist() for k in (2, 6, 3)]


@needs_emulator
def test_between_gpus_nothing_passes_through_the_host(gpu):
    y = (on() * 2).to_device("cuda:1") * 2
    y.eval()
    assert gpu.calls["cuMemcpyPeerAsync"] == 1 and not gpu.calls["cuMemcpyDtoHAsync"]
    assert str(y.device) == "cuda:1" and y.tolist() == (VALUES * 4).tolist()


def test_a_0d_cpu_tensor_joins_a_gpu():
    for _ in range(4):  # An operation that is repeated is replayed.
        total = ty.sum(on("cpu"))
        for y in (on() * total, total * on()):
            assert y.device is ty.Device("cuda") and y.tolist() == (VALUES * 820).tolist()
        assert not isinstance(total._storage.node.payload, CudaBuffer)
    x = on()
    x[:2] = total
    assert x[ty.asarray(1)].item() == 820
    scaled = ty.compile(lambda a, b: a * b)
    assert scaled(on(), total).tolist() == (VALUES * 820).tolist()


@pytest.mark.parametrize("other", ["cpu", "reference", "cuda:1"])
def test_other_mixes_show_both_operands(other):
    left = on()
    right = on(other)
    with pytest.raises(ty.DeviceError, match=f"cuda:0 and {other}") as raised:
        left + right
    roles = [origin.subject for origin in raised.value.origins]
    assert roles == ["the left operand, float32[40],", "the right operand, float32[40],"]


def test_tensors_in_a_list_are_computed_on_their_gpu():
    y = on() * 2
    assert ty.asarray([y, y], device="cpu").tolist() == [(VALUES * 2).tolist()] * 2
    assert isinstance(y._storage.node.payload, CudaBuffer)


def test_a_0d_tensor_joins_only_from_the_cpu_and_is_never_the_target():
    with pytest.raises(ty.DeviceError, match="cuda:0 and cuda:1"):
        on() + on("cuda:1", 1.0)
    with pytest.raises(ty.DeviceError, match="cpu and cuda:0"):
        on("cpu") + on("cuda", 1.0)
    total = on("cpu", 1.0)
    with pytest.raises(ty.DeviceError, match="cpu and cuda:0"):
        total += on("cuda", 1.0)
    assert total.item() == 1


@needs_emulator
def test_an_update_reuses_memory_that_nothing_else_holds(gpu):
    x = (on() * 2).eval()
    pointer, before = x._storage.node.payload.pointer, ty.metrics()
    x *= 2
    assert x.eval()._storage.node.payload.pointer == pointer
    assert (ty.metrics() - before).bytes_allocated == 0
    kept, snapshot = x.copy(), x.numpy()
    x *= 2
    assert x.tolist() == (VALUES * 8).tolist()
    assert kept.tolist() == snapshot.tolist() == (VALUES * 4).tolist()


def test_an_index_error_belongs_to_what_depends_on_it():
    x, indices = on(), on(values=[1, 20]) * 2
    bad, good = x[indices], x * 2
    ty.eval(bad, good)
    assert good.tolist() == (VALUES * 2).tolist()
    for failed in (bad, bad * 2, bad.to_device("cpu"), bad.to_device("cpu").to_device("cuda")):
        with pytest.raises(IndexError, match="index 40 is out of bounds") as raised:
            failed.tolist()
        assert "x[indices]" in str(raised.value)


def test_host_calls_and_sizes_that_depend_on_data():
    matrix = np.array([[4, 1], [2, 3]], np.float32)
    inverse = ty.linalg.inv(on(values=matrix) * 2) * 2
    assert inverse.device is ty.Device("cuda")
    np.testing.assert_allclose(inverse.numpy(), np.linalg.inv(matrix), rtol=1e-6)
    spectrum = ty.fft.rfft(on() * 2)
    np.testing.assert_allclose(spectrum.numpy(), np.fft.rfft(VALUES * 2), rtol=1e-5, atol=1e-4)
    select = ty.compile(lambda x, least: x[x > least] * 2)
    for least in (37.0, 99.0, 3.0):
        assert select(on(), least).tolist() == (VALUES[least < VALUES] * 2).tolist()


def test_numpy_arguments_are_read_during_the_call_and_written_back():
    def double(target, x):
        target *= 2
        return x * 2

    array = VALUES.copy()
    with ty.options(device="cuda"):
        result = ty.compile(double)(array, other := VALUES.copy())
    other[:] = 0
    assert array.tolist() == result.tolist() == (VALUES * 2).tolist()


def test_saved_things_load_onto_a_gpu(tmp_path):
    weight = on("cpu")
    executable = ty.compile(lambda x: x * weight, args=[ty.InputInfo((40,), ty.float32)])
    executable.save(tmp_path / "scale.tarry")
    loaded = ty.Executable.load(tmp_path / "scale.tarry", device="cuda")
    squares = loaded(on())
    loaded.save(tmp_path / "again.tarry")
    ty.save(tmp_path / "x.safetensors", {"x": squares})
    with ty.options(device="cuda"):
        read = ty.load(tmp_path / "x.safetensors")["x"]
    again = ty.Executable.load(tmp_path / "again.tarry")(VALUES)
    assert again.tolist() == (VALUES**2).tolist()
    for x in (read, copy.deepcopy(squares), pickle.loads(pickle.dumps(squares))):
        assert x.device is ty.Device("cuda") and x.tolist() == (VALUES**2).tolist()


def test_random_numbers_are_the_cpu_s():
    def draws(device):
        generator = ty.random.Generator(3)
        draw = ty.compile(lambda: generator.uniform(size=40, device=device))
        first = generator.uniform(size=40, device=device)
        return [x.tolist() for x in (first, draw(), draw(), generator.uniform(size=2))]

    assert draws("cuda") == draws("cpu")


def test_a_gradient_follows_a_move():
    gradient = ty.grad(lambda x: ty.sum(x.to_device("cuda") * on()))(on("cpu"))
    assert gradient.device is ty.Device("cpu") and gradient.tolist() == VALUES.tolist()
    gradient = ty.grad(lambda x: ty.sum((x * 2).to_device("cpu") * on("cpu")))(on())
    assert gradient.device is ty.Device("cuda") and gradient.tolist() == (VALUES * 2).tolist()


@pytest.mark.slow
def test_a_compiled_training_step_follows_the_cpu():
    def losses(device):
        with ty.options(device=device):
            model = nn.LayerNorm(40)
            optimiser = optim.AdamW(model, lr=0.1)

            @ty.compile
            def step(x):
                loss, gradients = ty.value_and_grad(lambda m: ty.sum((m(x) - 1) ** 2))(model)
                optimiser.step(gradients)
                return loss

            return [step(on(device)).item() for _ in range(6)]

    np.testing.assert_allclose(losses("cuda"), losses("cpu"), rtol=1e-5)


def test_any_thread_can_run_a_program():
    double = ty.compile(lambda x: x * 2)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda k: double(on() * float(k)).tolist(), range(16)))
    assert found == [(VALUES * 2 * k).tolist() for k in range(16)]


def test_the_caller_keeps_its_own_context():
    from cuda.bindings import driver

    (on() * 2).tolist()
    before = int(driver.cuCtxGetCurrent()[1])
    (on() * 2).tolist()
    assert int(driver.cuCtxGetCurrent()[1]) == before


def test_a_profile_times_each_kernel():
    x = on()
    with ty.profile() as profile:
        for _ in range(2):
            (x * 2).eval()
    [row] = profile.kernels
    assert (row.operations, row.calls, row.bytes_moved, row.flops) == ("multiply", 2, 640, 80)
    assert row.seconds >= 0 and row.lines[0].startswith("test_program.py:")


def test_kernels_compile_once_and_then_come_from_disk(monkeypatch, tmp_path):
    def work(length):
        before = ty.metrics()
        ty.compile(lambda x: x * 2)(on(values=np.ones(length, np.float32)))
        used = ty.metrics() - before
        return used.kernels_compiled, used.kernels_loaded, used.kernels_run

    monkeypatch.setenv("TARRY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "_made", {})
    assert [work(40), work(40)] == [(1, 0, 1), (0, 0, 1)]
    backends._made.clear()
    assert work(40) == (0, 1, 1)
