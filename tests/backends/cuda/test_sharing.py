"""DLPack on a GPU. The other side is a small library with streams of its own, or a real peer."""

import gc
import weakref

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import devices, driver
from tarry.core.buffer import Buffer
from tarry.frontend import sharing
from tarry.frontend.gpu_memory import GpuArray
from tests.support.gpu.machine import IS_REAL, needs_emulator

VALUES = np.arange(1, 41, dtype=np.float32)


class Library:
    """Its work happens late, in a stream that is ordered with no other."""

    def __init__(self, emulated):
        self.emulated, self.gpu = emulated, devices.gpu_of(ty.Device("cuda"))
        with self.gpu:
            self.stream = driver.create_stream(follows_legacy=False)

    def later(self, action):
        with self.gpu:
            self.emulated.enqueue(int(self.stream), action)

    def wait(self):
        with self.gpu:
            driver.wait_for_stream(self.stream)

    def array(self, values):
        """An array at the address of new memory. The host must not read it."""
        with self.gpu:
            address = driver.allocate(values.nbytes)
        memory = self.emulated.memory_at(address, values.nbytes)
        self.later(lambda: memory.write(values))
        return np.asarray(Buffer(address, values.nbytes, None)).view(values.dtype).view(GpuArray)

    def offer(self, array):
        return Offer(self, array)

    def take(self, x, **request):
        capsule = x.__dlpack__(stream=int(self.stream), max_version=(1, 0), **request)
        header = sharing._header(capsule)
        assert tuple(header.device) == x.__dlpack_device__() == (2, 0)
        header.device[:] = sharing.HOST
        return np.from_dlpack(sharing._Producer(capsule)).view(GpuArray)

    def read(self, array):
        """A list that gains the elements when the stream gets there."""
        seen, address = [], np.lib.array_utils.byte_bounds(array)[0]
        offset = array.ctypes.data - address
        nbytes = np.lib.array_utils.byte_bounds(array)[1] - address
        layout = array.shape, array.dtype, offset, array.strides

        def action():
            memory = self.emulated.memory_at(address, nbytes).read(np.uint8).copy()
            seen.extend(np.ndarray(*layout[:2], memory, *layout[2:]).tolist())

        self.later(action)
        return seen


class Offer:
    def __init__(self, library, array):
        self.library, self.array = library, array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version=None, copy=None):
        with self.library.gpu, driver.event(self.library.stream) as mark:
            driver.hold_until(driver.stream_at(stream), mark)
        capsule = self.array.__dlpack__(max_version=max_version)
        sharing._header(capsule).device[:] = 2, 0
        return capsule


@pytest.fixture
def other(gpu):
    if IS_REAL:
        pytest.skip("it looks inside the emulated driver")
    return Library(gpu)


VIEWS = {
    "whole": lambda a: a,
    "unaligned": lambda a: a[1:],
    "gaps": lambda a: a[3::2],
    "backwards": lambda a: a[::-1],
    "transposed": lambda a: a.reshape(5, 8).T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_import_waits_for_its_producer_and_shares_both_ways(other, view):
    array, expected = other.array(VALUES), VALUES.copy()
    x = ty.from_dlpack(other.offer(view(array)))
    before = x * 2
    assert x.device is ty.Device("cuda")
    x *= 3
    view(expected)[...] *= 3
    seen = other.read(array)
    other.wait()
    assert seen == expected.tolist() and x.tolist() == view(expected).tolist()
    other.later(lambda: other.emulated.memory_at(array.ctypes.data, 160).write(-VALUES))
    other.wait()
    assert x.tolist() == view(-VALUES).tolist() and before.tolist() == view(VALUES * 2).tolist()


def test_a_write_moves_only_its_own_elements(other, gpu):
    x = ty.from_dlpack(other.offer(other.array(VALUES)))
    x[4:8] = 0.0
    assert not gpu.calls["cuMemcpyDtoDAsync"]
    x[1:] = x[:-1]
    assert x.tolist() == [1, 1, 2, 3, 4, 0, 0, 0, 0, *range(9, 40)]


def test_a_producer_is_let_go_only_once_its_memory_has_been_read(other, gpu):
    array = other.array(VALUES)
    address, alive = array.ctypes.data, weakref.ref(array.base)
    x = ty.from_dlpack(other.offer(array))
    del array
    results = x * 2, x.copy(), ty.compile(lambda x: x * 2)(x), ty.compile(lambda x: x[:])(x).copy()
    assert alive() is not None
    del x
    gc.collect()
    assert alive() is None
    with other.gpu:
        driver.free(address)
    assert [each.tolist() for each in results] == [(VALUES * k).tolist() for k in (2, 1, 2, 1)]


def test_copies_and_refusals_of_an_import(other):
    array = other.array(VALUES)
    offer = other.offer(array)
    x = ty.asarray(offer, copy=False)
    copies = [
        ty.from_dlpack(offer, copy=True),
        ty.from_dlpack(offer, device="cuda:1"),
        ty.asarray(offer, device="cuda"),
        x.to_device("cpu"),
    ]
    assert ty.shares_memory(x, ty.from_dlpack(offer)) and not ty.shares_memory(x, copies[0])
    ty.compile(lambda x: x.__imul__(2))(x)
    assert x.tolist() == (VALUES * 2).tolist()
    assert [each.tolist() for each in copies] == [VALUES.tolist()] * 4
    assert ty.from_dlpack(other.offer(array[:0])).tolist() == []
    with pytest.raises(BufferError, match="change of device needs a copy"):
        ty.from_dlpack(offer, device="cuda:1", copy=False)
    with pytest.raises(BufferError, match="not aligned"):
        ty.from_dlpack(other.offer(array.view(np.uint8)[1:9].view(np.float32)))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ty.from_dlpack(offer)[0] = 1


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_consumer_waits_for_an_export_and_the_host_does_not(other, gpu, view):
    x = ty.asarray(VALUES, device="cuda") * 2
    seen = other.read(other.take(view(x)))
    assert not gpu.launches
    other.wait()
    assert seen == view(VALUES * 2).tolist()


def test_an_export_is_shared_until_the_consumer_lets_go(other):
    x = (ty.asarray(VALUES, device="cuda") * 2).eval()
    x.tolist()
    pending, array = x * 2, other.take(x)
    memory = other.emulated.memory_at(array.ctypes.data, array.nbytes)
    other.later(lambda: memory.write(VALUES))
    other.wait()
    assert x.tolist() == VALUES.tolist() and pending.tolist() == (VALUES * 4).tolist()
    other.later(lambda: memory.write(-VALUES))
    del array
    assert x._storage.memory is None and x.tolist() == (-VALUES).tolist()


def test_memory_is_not_reused_while_a_consumer_s_work_is_in_its_stream(other):
    x = ty.asarray(VALUES, device="cuda") * 2
    seen = other.read(other.take(x))
    del x
    for _ in range(3):
        (ty.asarray(-VALUES, device="cuda") * 2).tolist()
    other.wait()
    assert seen == (VALUES * 2).tolist()


def test_an_exported_copy_shares_nothing(other):
    x = ty.asarray(VALUES, device="cuda")
    array = other.take(x[::2], copy=True)
    x *= 2
    x.eval()
    seen = other.read(array)
    other.wait()
    assert seen == VALUES[::2].tolist() and x._storage.memory is None


def test_to_and_from_the_host(gpu):
    x = ty.from_dlpack(array := VALUES.copy(), device="cuda")
    array[:] = 0
    assert np.from_dlpack(x * 2, device="cpu").tolist() == (VALUES * 2).tolist()
    with pytest.raises(BufferError, match="needs a copy: it is on cuda:0"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(BufferError, match="it is in the CPU's memory"):
        ty.from_dlpack(array, device="cuda", copy=False)
    with pytest.raises(BufferError, match=r"or its own GPU, \(2, 0\)"):
        x.__dlpack__(dl_device=(2, 1))
    for stream in (0, -2, True, "1", 1 << 64):
        with pytest.raises(BufferError, match="is no CUDA stream"):
            x.__dlpack__(stream=stream)


@needs_emulator
@pytest.mark.parametrize(("stream", "waits"), [(None, 1), (1, 1), (2, 1), (-1, 0)])
def test_the_numbered_streams(gpu, stream, waits):
    events = gpu.live("event")
    ty.asarray(VALUES, device="cuda").__dlpack__(stream=stream)
    assert gpu.calls["cuStreamWaitEvent"] == waits and gpu.live("event") == events


@pytest.mark.peers
@pytest.mark.skipif(not IS_REAL, reason="PyTorch and JAX need a real GPU")
class TestWithPeers:
    def test_pytorch(self):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            theirs = torch.arange(1 << 24, device="cuda").to(torch.bfloat16)
            x = ty.from_dlpack(theirs[1::2])
            assert torch.equal(torch.from_dlpack(x * 2), theirs[1::2] * 2)
            torch.cuda.current_stream().synchronize()
            x[...] = 0
            assert not theirs[1::2].any()

    def test_jax(self):
        import jax.numpy as jnp

        x = ty.from_dlpack(jnp.asarray(VALUES) * 2)
        assert x.device is ty.Device("cuda")
        assert jnp.from_dlpack(x * 2).tolist() == (VALUES * 4).tolist()
