"""Memory that is shared with other libraries, by DLPack or through NumPy."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import dtypes, guards
from tarry.core.buffer import Buffer
from tarry.core.device import CPU, Device, ordinal_of
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import DType
from tarry.core.errors import ArgumentError, DTypeError, ExchangeError, TraceError
from tarry.core.source import here
from tarry.frontend import arguments, importing, reading, record, storage, views
from tarry.frontend.arguments import DeviceLike
from tarry.frontend.declaration import operation
from tarry.frontend.storage import Loan, Storage
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import Strided, View, Window
from tarry.ir import build
from tarry.runtime import transfers
from tarry.runtime.evaluate import graph_lock
from tarry.runtime.holders import is_sole_holder

HOST = (1, 0)
"""DLPack's name for the CPU's memory."""
_CUDA = 2
_VERSION = (1, 0)

# NumPy makes and takes the capsules. These dtypes, which it lacks, pass through it as unsigned
# integers, and the type code in the capsule is changed on the way.
_UNSIGNED_CODE = 1
_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Header),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: Any) -> Any:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Header.from_address(address)
    if name == b"dltensor_versioned" and _Versioned.from_address(address).version[0] == _VERSION[0]:
        return _Versioned.from_address(address).tensor
    raise ExchangeError("the DLPack capsule is used up, or of a newer version than 1")


class _Producer:
    """A capsule that is already made, in the form that `np.from_dlpack` takes."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def dlpack_device(device: Device) -> tuple[int, int]:
    return (_CUDA, ordinal_of(device)) if device.kind == "cuda" else HOST


def gpu_holding(producer: Any) -> Device | None:
    """The NVIDIA GPU that another library's array is on, if it is on one."""
    kind, number = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else HOST
    return Device.of(f"cuda:{number}") if kind == _CUDA else None


def _array_from(producer: Any, **request: Any) -> NDArray[Any]:
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **request)
    except TypeError:  # It predates those keywords.
        capsule = producer.__dlpack__()
    if _header(capsule).device[0] != HOST[0]:
        raise ExchangeError(
            'the array is not in the CPU\'s memory: pass device="cpu" to have it copied there'
        )
    return _array_in(capsule)


def _from_gpu(producer: Any, gpu: Device, copy: bool | None) -> Tensor:
    from tarry.frontend import gpu_memory  # Deferred: `import tarry` must be quick.

    request = {"copy": False} if copy is False else {}
    capsule = gpu_memory.capsule_from(producer, gpu, max_version=_VERSION, **request)
    header = _header(capsule)
    if tuple(header.device) != dlpack_device(gpu):
        raise ExchangeError(f"the array says that it is on {gpu}, and its capsule that it is not")
    header.device[:] = HOST  # NumPy takes no other.
    array = _array_in(capsule).view(gpu_memory.GpuArray)
    dtype = arguments.dtype(array.dtype)
    if not array.size:
        return record.result(importing.from_array(np.empty(array.shape, array.dtype), None), gpu)
    if obstacle := _obstacle(array, dtype, gpu):
        raise ExchangeError(f"cannot take this array from a GPU: {obstacle}")
    memory, view = _taken_apart(array)
    x = _shared_tensor(memory.view(gpu_memory.GpuArray), view, dtype, gpu)
    return x.copy() if copy else x


def _array_in(capsule: Any) -> NDArray[Any]:
    header = _header(capsule)
    dtype = next((each for each, code in _CODES.items() if code == header.code), None)
    if dtype is not None:
        header.code = _UNSIGNED_CODE
    try:
        array = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"cannot take this array through DLPack: {error}") from None
    if _capsule_name(capsule) == b"used_dltensor":
        # Such a capsule cannot say whether it may be written to, and JAX's may not.
        array.flags.writeable = False
    return array if dtype is None else array.view(dtype.numpy)


def _taken_apart(array: NDArray[Any]) -> tuple[NDArray[Any], View]:
    """A C-contiguous stretch of memory, and the view of it that is `array`."""
    if array.flags.c_contiguous:
        return array, ()
    shape, strides = array.shape, [stride // array.itemsize for stride in array.strides]
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moving.sort(key=lambda axis: -abs(strides[axis]))
    steps = tuple([-1 if k in moving and strides[k] < 0 else 1 for k in range(array.ndim)])
    window = Window(
        shape,
        tuple([moving.index(k) if k in moving else None for k in range(array.ndim)]),
        steps,
        tuple([shape[axis] - 1 if steps[axis] < 0 else 0 for axis in moving]),
        any(size > 1 and axis not in moving for axis, size in enumerate(shape)),
    )
    forwards = array[tuple([slice(None, None, step) for step in steps])]
    extents = tuple([shape[axis] for axis in moving])
    jumps = tuple([abs(strides[axis]) for axis in moving])
    span, overlaps = 1, False
    for extent, jump in zip(reversed(extents), reversed(jumps)):
        overlaps |= jump < span
        span += (extent - 1) * jump
    bits = forwards.view(f"V{array.itemsize}")
    memory = np.lib.stride_tricks.as_strided(bits, (span,), (array.itemsize,)).view(array.dtype)
    if not overlaps and span == np.prod(extents):
        return memory.reshape(extents), views.extended(extents, (), window)
    return memory, views.extended((span,), (Strided(extents, jumps, overlaps),), window)


def _obstacle(array: NDArray[Any], dtype: DType, device: Device) -> str | None:
    """Why a device's kernels could not work on an array where it is."""
    if dtype.is_packed:
        return f"Tarry packs {dtype} two to a byte"
    if not array.dtype.isnative:
        return "its bytes are not in this machine's order"
    if any(stride % array.itemsize for stride, size in zip(array.strides, array.shape) if size > 1):
        return "its strides are not whole numbers of elements"
    # Elsewhere any address will do, and weights that are mapped from a file often lie at odd ones.
    if device.kind == "cuda" and not array.flags.aligned:
        return "its elements are not aligned"
    return None


def _on(array: NDArray[Any], device: DeviceLike, copy: bool | None) -> Tensor:
    dtype, place = arguments.dtype(array.dtype), arguments.device(device)
    if place.kind == "cuda" and device is None:
        place = CPU
    obstacle = _obstacle(array, dtype, place)
    if place.kind == "cuda":
        obstacle = f"it is in the CPU's memory, and not on {place}"
    if obstacle and copy is False:
        raise ExchangeError(f"copy=False, but this array needs a copy: {obstacle}")
    if obstacle or copy or not array.size:
        return record.result(transfers.node_for(place, importing.from_array(array, None)), place)
    # A view of our own, since whoever holds the array can set its shape.
    return _shared_tensor(*_taken_apart(array.view()), dtype, place)


def _shared_tensor(memory: NDArray[Any], view: View, dtype: DType, device: Device) -> Tensor:
    cell = Storage(build.data(Buffer.borrow(memory), memory.shape, dtype), dtype, device, None)
    storage.share(cell, memory, None)
    return record.tensor_on(cell, view)


def shared(data: Any, dtype: DType | None, device: DeviceLike) -> Tensor:
    """`asarray(data, copy=False)`, for anything but a tensor."""
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        raise ArgumentError("a tensor has no mask: pass the masked array's .filled(value)")
    if gpu := gpu_holding(data):
        x = from_dlpack(data, device=device or gpu, copy=False)
        if dtype not in (None, x.dtype):
            raise ArgumentError(f"copy=False, but a change from {x.dtype} to {dtype} needs a copy")
        return x
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        array = _array_from(data, copy=False)
    else:
        try:
            array = np.asarray(data, copy=False)
        except ValueError:
            raise ArgumentError(
                f"copy=False, but this {type(data).__name__} has no memory to share"
            ) from None
    if dtype is not None and dtype is not arguments.dtype(array.dtype):
        raise ArgumentError(f"copy=False, but a change from {array.dtype} to {dtype} needs a copy")
    return _on(array, device, copy=False)


@operation()
def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, so that each sees the other's writes.

    An operation that reads or writes shared memory runs at its line. With `copy=True` nothing is
    shared, and operations are lazy as usual. An array on an NVIDIA GPU gives a tensor on that GPU.

    >>> array = np.zeros(2)
    >>> x = ty.from_dlpack(array)
    >>> x[0], array[1] = 1, 2
    >>> x.tolist(), array.tolist()
    ([1.0, 2.0], [1.0, 2.0])
    """
    if isinstance(x, Tensor):
        if arguments.device(device or x.device) is x.device:
            return x.copy() if copy else x[...]
        if copy is False:
            raise ExchangeError("copy=False, but a change of device needs a copy")
        return x.to_device(arguments.device(device))
    if isinstance(x, np.ndarray) and not hasattr(x, "mask"):
        return _on(np.asarray(x), device, copy)
    if not hasattr(x, "__dlpack__") or hasattr(x, "mask"):
        raise DTypeError(
            f"from_dlpack takes a plain array with __dlpack__, not {type(x).__name__}: "
            "use ty.asarray"
        )
    gpu = gpu_holding(x)
    if gpu is not None and (place := Device.of(device or gpu)).kind == "cuda":
        if place is not gpu and copy is False:
            raise ExchangeError("copy=False, but a change of device needs a copy")
        return _from_gpu(x, gpu, copy).to_device(place)
    request: dict[str, Any] = {"copy": False} if copy is False else {}
    if device is not None and x.__dlpack_device__()[0] != HOST[0]:
        request["dl_device"] = HOST
    return _on(_array_from(x, **request), device, copy)


def _exported(cell: Storage) -> NDArray[Any]:
    """The memory of an evaluated storage. It is shared for as long as the array is held."""
    with graph_lock():
        if (memory := cell.memory) is not None:
            if cell.sharing.export is None:
                return memory
            loan = cell.sharing.export()
        if (memory is None or loan is None) and cell.device.kind == "cuda":
            memory, loan = _lent_on_gpu(cell)
        elif memory is None or loan is None:
            # Pending readers, copies and snapshots keep the old memory.
            is_remote = cell.memory is None and isinstance(cell.node.payload, DeviceBuffer)
            if is_remote or (cell.memory is None and not is_sole_holder(cell.node)):
                storage.detach(cell)
            node = cell.node
            node.payload.derived = None
            memory = node.payload.array(node.shape, node.dtype)
            loan = Loan(node.payload.address, node.payload.nbytes, memory)
            storage.share(cell, memory, loan)
        return loan.array(memory.shape, cell.dtype)


def _lent_on_gpu(cell: Storage) -> tuple[NDArray[Any], Buffer]:
    from tarry.frontend import gpu_memory  # Deferred: `import tarry` must be quick.

    if (memory := cell.memory) is None:
        if not (gpu_memory.holds(cell.node, cell.device) and is_sole_holder(cell.node)):
            storage.detach(cell)
        memory = gpu_memory.opened(cell.node)
    loan = gpu_memory.Export(memory, cell.device)
    storage.share(cell, memory, loan)
    return memory, loan


def _copy_to_export(x: Tensor, is_on_gpu: bool) -> NDArray[Any]:
    if not is_on_gpu:
        return np.array(x.numpy(), order="C")
    copy = record.result(record.read(x), x.device)
    return _exported(reading.settled(copy, "export a tensor"))


def _reason_to_copy(x: Tensor, is_on_gpu: bool) -> str | None:
    if x.storage_dtype is not x.dtype:
        return f"it is stored as {x.storage_dtype}"
    is_remote = x.device.kind == "xla" and x._storage.memory is None
    if is_remote or (x.device.kind == "cuda" and not is_on_gpu):
        return f"it is on {x.device}"
    # DLPack gives a consumer no way to say which strides it takes, so these two are known by their
    # files. JAX refuses gaps, and a negative stride makes PyTorch abort the process.
    caller, layout = here(), record.layout_of(x)
    folders = tuple(caller.file.split(os.sep)[-3:-1]) if caller else ()
    is_backwards = any(stride < 0 for stride in storage.static(layout.strides))
    if folders == ("torch", "utils") and is_backwards:
        return "PyTorch takes no negative strides"
    if folders == ("jax", "_src") and not layout.is_dense():
        return "JAX takes only dense layouts"
    return None


def to_capsule(
    x: Tensor,
    stream: Any,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """`x.__dlpack__`."""
    if storage.active_recording() is not None:
        raise TraceError(
            "cannot share a tensor's memory inside a compiled function: return it, and share that"
        )
    own = dlpack_device(x.device)
    wanted = own if device is None else tuple(device)
    if wanted not in (own, HOST):
        choices = f"the CPU, {HOST}" + f", or its own GPU, {own}" * (own != HOST)
        raise ExchangeError(f"cannot export to DLPack device {device}: only to {choices}")
    if is_on_gpu := wanted != HOST:
        from tarry.frontend import gpu_memory  # Deferred: `import tarry` must be quick.

        gpu_memory.check_stream(stream)
    elif stream not in (None, -1):
        raise ExchangeError("the CPU's memory has no streams: leave stream as None")
    if x.dtype.is_packed:
        raise ExchangeError(f"cannot export {x.dtype}, which is packed: convert it to int8")
    storage.refuse_if_differentiated(x._storage.node, "export a tensor")
    cell = reading.settled(x, "export a tensor")
    storage.raise_error_of(cell)
    reason = _reason_to_copy(x, is_on_gpu)
    if reason and copy is False:
        raise ExchangeError(f"copy=False, but this tensor needs a copy: {reason}")
    is_versioned = max_version is not None and max_version[0] >= _VERSION[0]
    if copy or reason:
        array = _copy_to_export(x, is_on_gpu)
        # Whoever did not ask for a copy would expect a write to reach the tensor.
        array.flags.writeable = bool(copy) or not is_versioned
    else:
        array = record.array_on(_exported(cell), x)
        if is_versioned and (views.is_broadcast(x._view) or views.overlaps(x._view)):
            array.flags.writeable = False
    if not (array.flags.writeable or is_versioned):
        if copy is False:
            raise ExchangeError("copy=False, but only DLPack 1.0 can share read-only memory")
        array = _copy_to_export(x, is_on_gpu)
    if x.dtype in _CODES:
        array = array.view(f"u{array.itemsize}")
    capsule = array.__dlpack__(max_version=max_version)
    if x.dtype in _CODES:
        _header(capsule).code = _CODES[x.dtype]
    if is_on_gpu:
        _header(capsule).device[:] = own
        gpu_memory.hand_over(x.device, stream)
    return capsule


def _footprint(x: Tensor, memory: NDArray[Any] | None) -> NDArray[Any]:
    """An array that lies where `x` does. Without memory, at addresses that are never read."""
    if memory is None:
        count = int(np.prod(storage.static(x._storage.node.shape), dtype=object))
        memory = np.asarray(Buffer(1, count, None))
    return record.array_on(memory, x)


def shares_memory(a: Any, b: Any, /) -> bool:
    """Whether a write to one tensor or NumPy array could change an element of the other.

    It is exact, and computes nothing. A copy never shares memory in this sense.

    >>> x = ty.arange(4)
    >>> ty.shares_memory(x, x[1:]), ty.shares_memory(x[::2], x[1::2])
    (True, False)
    """
    for x in (a, b):
        if not isinstance(x, (Tensor, np.ndarray)):
            raise DTypeError(f"shares_memory takes tensors or arrays, not {type(x).__name__}")
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if storage.resolve(a._storage) is storage.resolve(b._storage):
            for x in (a, b):
                views.with_sizes(x._view, guards.pin)
            for size in a._storage.node.shape:
                guards.pin(size)
            return bool(np.shares_memory(_footprint(a, None), _footprint(b, None)))
        if storage.active_recording() is not None:
            raise TraceError(
                "inside a compiled function, shares_memory compares only views of one tensor"
            )
    arrays = []
    for x in (a, b):
        if isinstance(x, Tensor):
            if (memory := x._storage.memory) is None:
                return False
            x = _footprint(x, memory)
        arrays.append(x)
    return bool(np.shares_memory(*arrays))
