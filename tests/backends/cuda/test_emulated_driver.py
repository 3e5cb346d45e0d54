"""The emulated driver, through the real cuda.bindings: it is as late and as strict as it says."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from tests.support.gpu.driver import image_of
from tests.support.gpu.machine import needs_emulator

pytestmark = needs_emulator

ADD = 'extern "C" __global__ void kernel(long long* x, long long by) { x[threadIdx.x] += by; }'
TYPES = (ctypes.c_void_p, ctypes.c_int64)
COUNT, BLOCKING, NON_BLOCKING = 4, 0, 1


def call(name, *arguments):
    status, *results = getattr(cuda, name)(*arguments)
    assert not status, cuda.cuGetErrorString(status)
    return results[-1] if results else None


class Bench:
    """A current context, a kernel, and four zeros on the GPU."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.module = call("cuModuleLoadData", image_of(ADD, 90))
        self.function = call("cuModuleGetFunction", self.module, b"kernel")
        self.x = int(call("cuMemAlloc", 8 * COUNT))
        call("cuMemcpyHtoDAsync", self.x, zeros := np.zeros(COUNT, np.int64), zeros.nbytes, 0)
        call("cuCtxSynchronize")

    def add(self, by, stream=0, threads=COUNT):
        arguments = (self.x, by), TYPES
        return cuda.cuLaunchKernel(self.function, 1, 1, 1, threads, 1, 1, 0, stream, arguments, 0)

    def settings(self, by):
        settings = cuda.CUDA_KERNEL_NODE_PARAMS()
        settings.func, settings.kernelParams = self.function, ((self.x, by), TYPES)
        settings.gridDimX = settings.gridDimY = settings.gridDimZ = 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = COUNT, 1, 1
        return settings

    def read(self, stream=0):
        call("cuMemcpyDtoHAsync", found := np.zeros(COUNT, np.int64), self.x, 8 * COUNT, stream)
        call("cuStreamSynchronize", stream)
        (value,) = set(found.tolist())
        return value

    def refusal(self, returned):
        """The status of a call that was a mistake, which then does not fail the test."""
        assert len(self.gpu.faults) == 1
        self.gpu.faults.clear()
        return returned[0].name.removeprefix("CUDA_ERROR_")


@pytest.fixture
def bench(gpu):
    call("cuInit", 0)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", 0))
    yield Bench(gpu)
    call("cuCtxPopCurrent")


def test_streams_are_ordered_only_by_events(bench):
    first, second = (call("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    bench.add(1, first)
    call("cuEventRecord", event := call("cuEventCreate", 0), first)
    bench.add(10, first)
    assert bench.read(second) == bench.read() == 0
    call("cuStreamWaitEvent", second, event, 0)
    assert (bench.read(second), bench.read(first)) == (1, 11)


def test_a_blocking_stream_and_the_legacy_one_follow_each_other(bench):
    bench.add(1, stream := call("cuStreamCreate", BLOCKING))
    assert bench.read() == 1
    bench.add(-3)
    assert bench.read(stream) == -2


def test_an_upload_reads_late_and_a_download_writes_late(bench):
    source, target = np.zeros((2, COUNT), np.int64)
    call("cuMemcpyHtoDAsync", bench.x, source, 8 * COUNT, 0)
    call("cuMemcpyDtoHAsync", target, bench.x, 8 * COUNT, 0)
    source[:] = 7
    assert not target.any()
    call("cuCtxSynchronize")
    assert (target == 7).all()


def test_a_graph_is_captured_changed_and_replayed(bench):
    call(
        "cuStreamBeginCapture",
        stream := call("cuStreamCreate", NON_BLOCKING),
        cuda.CUstreamCaptureMode(0),
    )
    bench.add(1, stream)
    assert bench.refusal(cuda.cuStreamSynchronize(stream)) == "STREAM_CAPTURE_UNSUPPORTED"
    child, graph = call("cuStreamEndCapture", stream), call("cuGraphCreate", 0)
    first = call("cuGraphAddChildGraphNode", graph, [], 0, child)
    node = call("cuGraphAddKernelNode", graph, [first], 1, bench.settings(10))
    call("cuGraphLaunch", executable := call("cuGraphInstantiate", graph, 0), 0)
    call("cuGraphExecKernelNodeSetParams", executable, node, bench.settings(100))
    call("cuGraphLaunch", executable, 0)
    assert bench.read() == 112


def test_a_call_needs_its_own_context_on_its_own_thread(bench):
    with ThreadPoolExecutor(1) as executor:
        assert bench.refusal(executor.submit(bench.add, 1).result()) == "INVALID_CONTEXT"
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", 1))
    assert bench.refusal(bench.add(1)) == "INVALID_HANDLE"
    assert bench.refusal(cuda.cuMemFree(bench.x)) == "INVALID_VALUE"
    call("cuCtxPopCurrent")


@pytest.mark.parametrize("mistake", ["overrun", "freed", "unloaded"])
def test_a_kernel_fails_when_it_is_waited_for(bench, mistake):
    if mistake == "freed":
        call("cuMemFree", bench.x)
    assert not bench.add(1, threads=COUNT + (mistake == "overrun"))[0]
    if mistake == "unloaded":
        call("cuModuleUnload", bench.module)
    assert bench.refusal(cuda.cuCtxSynchronize()) == "LAUNCH_FAILED"


def test_memory_runs_out_and_failures_are_injected(bench, gpu):
    gpu.memory_limit = gpu.used_bytes() + 1000
    assert cuda.cuMemAlloc(1001)[0].name == "CUDA_ERROR_OUT_OF_MEMORY"
    call("cuMemFree", call("cuMemAlloc", 1000))
    gpu.inject("cuLaunchKernel", "ILLEGAL_ADDRESS", after=1)
    assert [int(bench.add(1)[0]) for _ in range(3)] == [0, 700, 0]
    assert (bench.read(), gpu.calls["cuLaunchKernel"]) == (2, 3)
