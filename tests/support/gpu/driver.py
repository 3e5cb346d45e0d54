"""A CUDA driver for two emulated GPUs, which refuses whatever cuda.h leaves in doubt."""

import bisect
import ctypes
import itertools
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.bindings.driver import CUdevice_attribute

from tests.support.gpu import building, emulator
from tests.support.gpu.emulator import GpuError, Memory
from tests.support.gpu.state import DEVICE_SPACE, LEGACY, DriverState, require
from tests.support.gpu.streams import Context, finish

NAME = b"Emulated GPU"
_NON_BLOCKING, _DISABLE_TIMING = 1, 2


def image_of(source, architecture):
    """What this driver takes for a cubin."""
    return f"emulated sm_{architecture}\n{source}\0".encode()


class Launch(NamedTuple):
    driver: "Driver"
    module: SimpleNamespace
    grid: tuple
    block: tuple
    shared_bytes: int
    words: tuple

    @property
    def source(self):
        return self.module.source

    def __call__(self):
        if not self.module.is_alive:
            raise GpuError("a kernel's module was unloaded before it ran")
        driver, context = self.driver, self.module.context
        pairs = list(zip(self.words, building.pointers_among_parameters(self.source)))
        memories = [driver.allocation_at(word, context) for word, is_pointer in pairs if is_pointer]
        if any(each is None for each in memories):  # The kernel's indices may lead back in.
            memories = [each for each, owner in driver.allocations.values() if owner is context]
        words = emulator.pack(word - DEVICE_SPACE * is_pointer for word, is_pointer in pairs)
        shape = self.grid, self.block
        emulator.launch(self.source, *shape, words, memories, self.shared_bytes, driver.is_reversed)
        driver.launches.append(self)


class Driver(DriverState):
    """Each public method is the driver's function of that name."""

    # Devices and contexts.

    def cuInit(self, flags):
        require(flags == 0, "INVALID_VALUE", "flags must be 0")
        require(self.device_count, "NO_DEVICE", "no CUDA-capable device is detected")
        self._is_started = True

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuGetErrorString(self, status, text):
        reason = self._reasons.pop(status, "an injected failure").encode()
        text[0] = ctypes.addressof(
            self._texts.setdefault(reason, ctypes.create_string_buffer(reason))
        )

    def cuDeviceGetCount(self, count):
        count[0] = self.device_count

    def cuDeviceGet(self, device, ordinal):
        require(0 <= ordinal < self.device_count, "INVALID_DEVICE", f"there is no GPU {ordinal}")
        device[0] = ordinal

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, NAME[: length - 1] + b"\0", min(length, len(NAME) + 1))

    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(self.architecture, 10)
        known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        value[0] = known[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, nbytes, device):
        nbytes[0] = self.memory_limit

    def cuDevicePrimaryCtxRetain(self, made, device):
        if device not in self._primary:
            self._make(made, "context", context=Context(device))
        made[0] = self._primary.setdefault(device, made[0])

    def cuCtxPushCurrent(self, handle):
        self._find("context", handle)
        self._stack.append(handle)

    def cuCtxPopCurrent(self, popped):
        require(self._stack, "INVALID_CONTEXT", "no context is current")
        popped[0] = self._stack.pop()

    def cuCtxGetCurrent(self, current):
        current[0] = self._stack[-1] if self._stack else 0

    def cuCtxSynchronize(self):
        is_capturing = any(each.captured is not None for each in self._context.streams)
        require(not is_capturing, "STREAM_CAPTURE_UNSUPPORTED", "a stream is capturing")
        finish(*(each.last for each in self._context.streams))

    # Streams and events.

    def cuStreamCreate(self, made, flags):
        self._make(made, "stream", stream=self._context.new_stream(not flags & _NON_BLOCKING))

    def cuStreamDestroy(self, handle):
        if (stream := self._running_stream(handle)).last is None:
            self._context.streams.remove(stream)
        self._destroy("stream", handle)

    def cuStreamSynchronize(self, handle):
        (stream := self._running_stream(handle)).put(lambda: None)
        finish(stream.last)

    def cuEventCreate(self, made, flags):
        is_timed = not flags & _DISABLE_TIMING
        self._make(made, "event", context=self._context, is_timed=is_timed, work=None)

    def cuEventRecord(self, handle, stream):
        event, stream = self._own(self._find("event", handle)), self._running_stream(stream)
        stream.put(lambda: setattr(event, "time", time.perf_counter()))
        event.work = stream.last

    def cuStreamWaitEvent(self, stream, handle, flags):
        self._running_stream(stream).put(lambda: None, self._find("event", handle).work)

    def cuEventSynchronize(self, handle):
        finish(self._find("event", handle).work)

    def cuEventQuery(self, handle):
        work = self._find("event", handle).work
        require(work is None or work.is_done, "NOT_READY", "the event has not happened")

    def cuEventElapsedTime(self, milliseconds, *handles):
        first, last = events = [self._find("event", each) for each in handles]
        require(all(x.is_timed and x.work for x in events), "INVALID_HANDLE", "it was not timed")
        require(all(x.work.is_done for x in events), "NOT_READY", "the event has not happened")
        milliseconds[0] = 1e3 * (last.time - first.time)

    def cuEventDestroy(self, handle):
        self._destroy("event", handle)

    # Memory.

    def cuMemGetInfo(self, unused, total):
        total[0] = self.memory_limit
        unused[0] = max(0, self.memory_limit - self.used_bytes(self._context.ordinal))

    def cuMemAlloc(self, made, nbytes):
        require(nbytes, "INVALID_VALUE", "an allocation of no bytes")
        wanted = self.used_bytes(self._context.ordinal) + nbytes
        require(wanted <= self.memory_limit, "OUT_OF_MEMORY", "out of memory")
        memory = Memory.allocate(nbytes)
        made[0] = address = DEVICE_SPACE + memory.address
        self.allocations[address] = memory, self._context
        bisect.insort(self._starts, address)

    def cuMemFree(self, address):
        _, owner = self.allocations.get(address, (None, None))
        require(
            owner is self._context, "INVALID_VALUE", f"{address:#x} is no allocation of this GPU"
        )
        # Drivers do wait here for the work that may use it, but do not promise to.
        self.allocations.pop(address)[0].forget()
        self._starts.remove(address)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        memory = self.memory_at(target, nbytes, self._context)
        # Pageable memory is read during the call, but the caller cannot know that it is pageable.
        late = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(source))
        self._running_stream(stream).put(lambda: memory.write(late))

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        memory = self.memory_at(source, nbytes, self._context)
        self._running_stream(stream).put(
            lambda: ctypes.memmove(target, memory.read().ctypes, nbytes)
        )

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        require(abs(target - source) >= nbytes, "INVALID_VALUE", "the ends of a copy overlap")
        to, origin = (self.memory_at(each, nbytes, self._context) for each in (target, source))
        self._stream(stream).put(lambda: to.copy_from(origin))

    def cuMemcpyPeerAsync(self, target, target_context, source, source_context, nbytes, stream):
        to = self.memory_at(target, nbytes, self._find("context", target_context).context)
        origin = self.memory_at(source, nbytes, self._find("context", source_context).context)
        self._running_stream(stream).put(lambda: to.copy_from(origin))

    # Kernels.

    def cuModuleLoadData(self, made, image):
        heading, _, source = ctypes.string_at(image).decode(errors="replace").partition("\n")
        is_ours = heading == f"emulated sm_{self.architecture}"
        require(is_ours, "NO_BINARY_FOR_GPU", f"the image starts with {heading[:20]!r}")
        self._make(made, "module", context=self._context, source=source)

    def cuModuleGetFunction(self, made, module, name):
        require(ctypes.string_at(name) == b"kernel", "NOT_FOUND", "no kernel has that name")
        self._make(made, "function", module=self._own(self._find("module", module)))

    def cuModuleUnload(self, handle):
        self._own(self._find("module", handle))
        self._destroy("module", handle)

    def _launch(self, function, grid, block, shared_bytes, pointers, extra):
        module = self._own(self._find("function", function).module)
        require(module.is_alive, "INVALID_HANDLE", "the kernel's module is unloaded")
        require(not extra, "INVALID_VALUE", "parameters must come as pointers")
        emulator.check_shape(module.source, grid, block, shared_bytes)
        pointers = pointers[: building.parameter_count(module.source)]
        words = tuple(ctypes.c_uint64.from_address(each).value for each in pointers)
        return Launch(self, module, tuple(grid), tuple(block), shared_bytes, words)

    def cuLaunchKernel(self, function, *rest):
        *shape, shared_bytes, stream, pointers, extra = rest
        launch = self._launch(function, shape[:3], shape[3:], shared_bytes, pointers, extra)
        self._stream(stream).put(launch)

    # Graphs. One holds a list of actions for each node, in an order in which they may run.

    def cuGraphCreate(self, made, flags):
        self._make(made, "graph", nodes={})

    def _add_node(self, made, graph, dependencies, count, actions):
        nodes = self._find("graph", graph).nodes
        after = dependencies[:count]
        require(set(after) <= nodes.keys(), "INVALID_VALUE", "a dependency is in another graph")
        require(after == list(nodes)[-1:], "NOT_SUPPORTED", "a node is not ordered after the last")
        made[0] = handle = next(self._handles)
        nodes[handle] = actions

    def _launch_of_node(self, settings):
        return self._launch(*(getattr(settings[0], name) for name, _ in settings[0]._fields_))

    def cuGraphAddKernelNode(self, made, graph, dependencies, count, settings):
        self._add_node(made, graph, dependencies, count, [self._launch_of_node(settings)])

    def cuGraphAddChildGraphNode(self, made, graph, dependencies, count, child):
        actions = itertools.chain(*self._find("graph", child).nodes.values())
        self._add_node(made, graph, dependencies, count, list(actions))

    def cuStreamBeginCapture(self, handle, mode):
        require(handle not in LEGACY, "STREAM_CAPTURE_UNSUPPORTED", "it is the legacy stream")
        self._running_stream(handle).captured = []

    def cuStreamEndCapture(self, handle, made):
        stream = self._stream(handle)
        require(stream.captured is not None, "ILLEGAL_STATE", "the stream is not capturing")
        self._make(made, "graph", nodes={next(self._handles): stream.captured})
        stream.captured = None

    def cuGraphDestroy(self, handle):
        self._destroy("graph", handle)

    def cuGraphInstantiateWithFlags(self, made, graph, flags):
        graph = self._find("graph", graph)
        self._make(made, "executable", context=self._context, graph=graph, nodes=dict(graph.nodes))

    def cuGraphExecKernelNodeSetParams(self, handle, node, settings):
        executable = self._find("executable", handle)
        require(executable.graph.is_alive, "INVALID_VALUE", "the node's graph is destroyed")
        is_kernel = [type(each) for each in executable.nodes.get(node, ())] == [Launch]
        require(is_kernel, "INVALID_VALUE", "it is no kernel node of that graph")
        executable.nodes[node] = [self._launch_of_node(settings)]

    def cuGraphLaunch(self, handle, stream):
        for action in itertools.chain(*self._own(self._find("executable", handle)).nodes.values()):
            self._running_stream(stream).put(action)

    def cuGraphExecDestroy(self, handle):
        self._destroy("executable", handle)
