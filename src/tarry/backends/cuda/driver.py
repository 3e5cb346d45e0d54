"""Every call that Tarry makes of the CUDA driver, with its status checked.

It uses nothing newer than CUDA 13.0. Beyond `start` and the facts of a device, a call needs its
GPU's context to be current: see `gpu.Gpu`. Handles are those of cuda.bindings, and addresses ints.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from cuda.bindings import driver as cuda

from tarry.core.errors import DeviceError, EvaluationError

Handle: TypeAlias = Any

OLDEST_VERSION = 13000
# The driver takes 32,764 bytes of parameters.
MOST_PARAMETERS = 4095
# Blocks along a grid's first axis.
LARGEST_GRID = (1 << 31) - 1

# After one of these the context is dead, and every later call returns the same.
_STICKY = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "ECC_UNCORRECTABLE",
        "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "MPS_CLIENT_TERMINATED",
        "TENSOR_MEMORY_LEAK",
    )
)
# Waiting for a whole context is an error while one of its streams is capturing, and spoils that.
_capturing = threading.RLock()


class DriverError(EvaluationError):
    """The CUDA driver refused a call."""


def _described(status: Any) -> str:
    failed, text = cuda.cuGetErrorString(status)
    return str(status.name) if failed else f"{text.decode()} ({status.name})"


def _failure(status: Any, call: str) -> Exception:
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryError(f"the GPU is out of memory, in {call}")
    if status.name in _STICKY:
        return DriverError(
            f"a kernel has failed on the GPU: {_described(status)}. It may be an earlier one, or "
            "another library's. CUDA cannot recover from this, so the values on that GPU are lost: "
            "restart the process, with CUDA_LAUNCH_BLOCKING=1 to stop at the kernel"
        )
    return DriverError(f"the CUDA driver's {call} failed: {_described(status)}")


def _call(name: str, *arguments: Any) -> Any:
    """The call's last result."""
    returned = getattr(cuda, name)(*arguments)
    if returned[0]:
        raise _failure(returned[0], name)
    return returned[-1]


def start() -> int:
    """Initialise the driver, and count its GPUs."""
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # cuda.bindings could not load libcuda, or find functions in it.
        raise DeviceError(
            "the device cuda needs an NVIDIA GPU and its driver, and no driver is installed "
            "(libcuda was not found, or predates CUDA 12). In a container, pass the GPU through"
        ) from None
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError(
            "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if status:
        raise DeviceError(
            f"the NVIDIA driver could not start: {_described(status)}. Check nvidia-smi, "
            "and that this process was not forked from one that had used CUDA"
        )
    if _call("cuDriverGetVersion") < OLDEST_VERSION:
        raise DeviceError(
            f"the NVIDIA driver is too old: it supports CUDA {version()}, and Tarry needs 13.0, "
            "which came with driver 580"
        )
    return int(_call("cuDeviceGetCount"))


def version() -> str:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_call("cuDriverGetVersion"), 1000)
    return f"{major}.{rest // 10}"


class Facts(NamedTuple):
    name: str
    architecture: int
    memory: int


def facts_of(ordinal: int) -> Facts:
    device, attributes = _call("cuDeviceGet", ordinal), cuda.CUdevice_attribute
    major, minor = (
        _call("cuDeviceGetAttribute", attribute, device)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = _call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
    return Facts(name, 10 * major + minor, _call("cuDeviceTotalMem", device))


def primary_context(ordinal: int) -> Handle:
    """The context that PyTorch, JAX and cuBLAS use too. It is kept until the process ends."""
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))


def push_context(context: Handle) -> None:
    _call("cuCtxPushCurrent", context)


def pop_context() -> None:
    _call("cuCtxPopCurrent")


def wait_for_context() -> None:
    with _capturing:
        _call("cuCtxSynchronize")


def create_stream(*, follows_legacy: bool) -> Handle:
    """With `follows_legacy`, its work and that of the legacy default stream run in order."""
    flags = cuda.CUstream_flags
    chosen = flags.CU_STREAM_DEFAULT if follows_legacy else flags.CU_STREAM_NON_BLOCKING
    return _call("cuStreamCreate", int(chosen))


def stream_at(number: int) -> Handle:
    return cuda.CUstream(number)


def wait_for_stream(stream: Handle) -> None:
    _call("cuStreamSynchronize", stream)


@contextmanager
def event(stream: Handle, *, is_timed: bool = False) -> Iterator[Handle]:
    """A mark after all that is now in `stream`. What waits for it may outlast the block."""
    flags = cuda.CUevent_flags
    chosen = flags.CU_EVENT_DEFAULT if is_timed else flags.CU_EVENT_DISABLE_TIMING
    mark = _call("cuEventCreate", int(chosen))
    try:
        _call("cuEventRecord", mark, stream)
        yield mark
    finally:
        _call("cuEventDestroy", mark)


def hold_until(stream: Handle, mark: Handle) -> None:
    """Hold back what is put in `stream` from now on. The host does not wait."""
    _call("cuStreamWaitEvent", stream, mark, 0)


def nanoseconds_between(first: Handle, last: Handle) -> int:
    """Both are timed events that have happened."""
    return int(_call("cuEventElapsedTime", first, last) * 1e6)


def allocate(nbytes: int) -> int:
    return int(_call("cuMemAlloc", nbytes))


def free(address: int) -> None:
    with _capturing:
        _call("cuMemFree", address)


def free_memory() -> int:
    status, unused, _ = cuda.cuMemGetInfo()
    if status:
        raise _failure(status, "cuMemGetInfo")
    return int(unused)


def upload(target: int, source: int, nbytes: int, stream: Handle) -> None:
    """The source may be read at any time until the stream gets there."""
    _call("cuMemcpyHtoDAsync", target, source, nbytes, stream)


def download(target: int, source: int, nbytes: int, stream: Handle) -> None:
    _call("cuMemcpyDtoHAsync", target, source, nbytes, stream)


def copy(target: int, source: int, nbytes: int, stream: Handle) -> None:
    _call("cuMemcpyDtoDAsync", target, source, nbytes, stream)


def copy_between(
    target: tuple[int, Handle], source: tuple[int, Handle], nbytes: int, stream: Handle
) -> None:
    """Each end is an address and its context."""
    _call("cuMemcpyPeerAsync", *target, *source, nbytes, stream)


def load_module(cubin: bytes) -> Handle:
    return _call("cuModuleLoadData", cubin)


def function_of(module: Handle, name: str) -> Handle:
    """Modules load lazily, so it is this that takes memory for the code."""
    return _call("cuModuleGetFunction", module, name.encode())


def unload_module(module: Handle) -> None:
    _call("cuModuleUnload", module)


class Geometry(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


class Launch(NamedTuple):
    function: Handle
    geometry: Geometry
    words: Sequence[int]
    """Its parameters, as int64s."""


def _parameters(words: Sequence[int]) -> array[int]:
    """A `void **`: a pointer to each word, and then the words. The driver copies them at the call.

    Launches share no such array, since a signal handler may make one in the middle of another.
    """
    count, made = len(words), array("q", words) * 2
    first = made.buffer_info()[0] + 8 * count
    made[:count] = array("q", range(first, first + 8 * count, 8))
    return made


def launch(kernel: Launch, stream: Handle) -> None:
    function, (grid, block, shared_bytes), words = kernel
    parameters = _parameters(words)
    (status,) = cuda.cuLaunchKernel(function, *grid, *block, shared_bytes, stream, parameters, 0)
    if status:
        raise _failure(status, "cuLaunchKernel")


def _node_settings(kernel: Launch) -> Any:
    """They keep the parameters alive."""
    settings = cuda.CUDA_KERNEL_NODE_PARAMS()
    settings.func, settings.kernelParams = kernel.function, _parameters(kernel.words)
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = kernel.geometry.grid
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = kernel.geometry.block
    settings.sharedMemBytes = kernel.geometry.shared_bytes
    return settings


def create_graph() -> Handle:
    return _call("cuGraphCreate", 0)


def add_kernel(graph: Handle, after: list[Handle], kernel: Launch) -> Handle:
    return _call("cuGraphAddKernelNode", graph, after, len(after), _node_settings(kernel))


def add_graph(graph: Handle, after: list[Handle], child: Handle) -> Handle:
    """A node that runs a copy of `child`."""
    return _call("cuGraphAddChildGraphNode", graph, after, len(after), child)


def captured(enqueue: Callable[[Handle], None]) -> Handle:
    """A graph of the work that `enqueue` puts in the stream that it is given. None of it runs."""
    # The other modes would make calls such as cuMemAlloc fail meanwhile, in finalisers too.
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    # The legacy stream may not be used while one that follows it is capturing.
    stream = create_stream(follows_legacy=False)
    with _capturing:
        try:
            _call("cuStreamBeginCapture", stream, mode)
            enqueue(stream)
        except BaseException:
            with suppress(DriverError):  # The stream must not be left capturing.
                destroy_graph(_call("cuStreamEndCapture", stream))
            raise
        else:
            return _call("cuStreamEndCapture", stream)
        finally:
            _call("cuStreamDestroy", stream)


def destroy_graph(graph: Handle) -> None:
    _call("cuGraphDestroy", graph)


def instantiate(graph: Handle) -> Handle:
    return _call("cuGraphInstantiate", graph, 0)


def change_kernel(executable: Handle, node: Handle, kernel: Launch) -> None:
    """It leaves alone the launches that are already in a stream. The node's graph must be alive."""
    _call("cuGraphExecKernelNodeSetParams", executable, node, _node_settings(kernel))


def launch_graph(executable: Handle, stream: Handle) -> None:
    _call("cuGraphLaunch", executable, stream)


def destroy_executable(executable: Handle) -> None:
    """A launch that is in a stream still completes."""
    _call("cuGraphExecDestroy", executable)
