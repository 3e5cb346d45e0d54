import gc

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import devices, memory
from tarry.runtime import backends
from tests.support.gpu.machine import IS_REAL, needs_emulator

MEBIBYTE = 1 << 20


@pytest.fixture
def first(gpu):
    """The first GPU, with an empty pool and room for eight mebibytes more."""
    if IS_REAL:
        pytest.skip("it sets the size of the emulated GPU")
    first = devices.gpu_of(ty.Device("cuda"))
    with first:
        first.make_room()
    gpu.memory_limit = gpu.used_bytes() + 8 * MEBIBYTE
    return first


def resident(mebibytes):
    x = ty.asarray(np.zeros(int(mebibytes * MEBIBYTE), np.uint8), device="cuda")
    x._storage.node.payload.arrive()
    return x


@pytest.mark.parametrize("nbytes", [0, 1, 256, 257, 4096, 4097, 10**6, 10**11 + 1])
def test_capacities_are_aligned_and_waste_little(nbytes):
    capacity = memory.capacity_for(nbytes)
    assert capacity % 256 == 0 and max(nbytes, 1) <= capacity <= max(nbytes * 9 / 8, nbytes + 256)


def test_a_loop_allocates_only_at_first(gpu):
    x = ty.asarray(np.ones(40, np.float32), device="cuda")
    for step in range(10):
        if step == 3:
            gpu.calls.clear()
        y = (x * 2).eval()
    assert not gpu.calls["cuMemAlloc"] + gpu.calls["cuMemFree"] + gpu.calls["cuStreamSynchronize"]
    assert y.tolist() == [2] * 40


def test_idle_memory_and_cycles_are_freed_before_giving_up(gpu, first):
    gc.disable()
    try:
        cycle = [resident(3)]
        cycle.append(cycle)
        del cycle
        resident(4)
        assert resident(7).shape == (7 * MEBIBYTE,)
    finally:
        gc.enable()


def test_rounding_up_never_causes_a_failure(gpu, first):
    gpu.memory_limit = gpu.used_bytes() + 8 * MEBIBYTE + 512
    assert resident(8 + 1 / 4096).size == 8 * MEBIBYTE + 256


def test_running_out_says_how_much_and_loses_nothing(gpu, first):
    x = (ty.asarray(np.ones(40, np.float32), device="cuda") * 2).eval()

    @ty.compile
    def step(x):
        x *= 2
        return ty.broadcast_to(x, (100_000, 40)) * 2

    with pytest.raises(
        MemoryError, match=r"\(100000, 40\).*cuda:0 is out of memory: 15.3 MiB"
    ) as e:
        step(x)
    assert isinstance(e.value, ty.TarryError) and "step(x)" in str(e.value)
    assert x.tolist() == [2] * 40
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        ty.ones((1 << 30, 1 << 20), device="cuda").eval()


def updates(monkeypatch):
    """Four calls of a new program that overwrites its input. The last two use a graph."""

    @ty.compile
    def step(x):
        x *= x * x * x * x

    monkeypatch.setattr(backends, "_made", {})
    x = ty.asarray(np.full(40, -1, np.float32), device="cuda")
    with ty.options(fuse=False):
        for _ in range(4):
            step(x)
    return x.tolist()


@needs_emulator
@pytest.mark.parametrize(
    "call",
    [
        *("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel"),
        *("cuGraphInstantiateWithFlags", "cuGraphLaunch"),
    ],
)
def test_the_pool_gives_way_to_the_driver_s_own_needs(gpu, call, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)  # It is slow among so many tests.
    resident(1)
    gpu.inject(call, "OUT_OF_MEMORY")
    assert updates(monkeypatch) == [-1] * 40
    assert gpu.calls["cuMemFree"] and gpu.calls["cuGraphLaunch"]


@needs_emulator
def test_no_memory_for_a_graph_loses_no_value(gpu, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: None)
    gpu.inject("cuGraphInstantiateWithFlags", "OUT_OF_MEMORY", times=100)
    assert updates(monkeypatch) == [-1] * 40
    assert gpu.calls["cuGraphInstantiateWithFlags"] and not gpu.calls["cuGraphLaunch"]


def test_a_host_tensor_does_not_keep_its_copy_alive(gpu, first):
    batches = [ty.asarray(np.full(MEBIBYTE, k, np.uint8)) for k in range(20)]
    for batch in batches:
        assert batch.to_device("cuda")[:4].astype(ty.float32).tolist() == batch[:4].tolist()
    assert first.pool.idle_bytes < 3 * MEBIBYTE


def test_outgrown_sizes_are_given_back_and_a_loop_s_are_not(gpu, first, monkeypatch):
    monkeypatch.setattr(memory, "IDLE_SHARE", MEBIBYTE / first.facts.memory)
    gpu.memory_limit, before = 1 << 30, gpu.used_bytes()
    for step in range(16):
        resident(1.125**step)
    assert gpu.used_bytes() - before < 8 * MEBIBYTE
    for step in range(8):
        if step == 4:
            gpu.calls.clear()
        for size in (2, 3, 4):
            resident(size)
    assert not gpu.calls["cuMemAlloc"]
