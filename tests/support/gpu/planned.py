"""Runs the steps that are planned for a graph, and compares them with the reference."""

import re
from functools import cache

import numpy as np

from tarry.backends.cuda import devices
from tarry.backends.cuda.buffers import copy_to
from tarry.backends.cuda.loader import Loader
from tarry.backends.cuda.planning import plan_program
from tarry.backends.cuda.program import CudaProgram
from tarry.backends.cuda.steps import WORKSPACE, Call, Target
from tarry.backends.reference.backend import ReferenceBackend
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.dtypes import uint8
from tarry.ir import primitives
from tarry.ir.verify import verify
from tarry.runtime.disk_cache import DiskCache, default_folder
from tests.support.gpu import building, emulator, machine, nvrtc
from tests.support.gpu.emulator import Memory

LARGEST_INPUT = 4
# Only indices are added or multiplied as signed integers. Data is cast to unsigned first.
_INDEX = re.compile(r"int32 (v\d+) = (?:(?!\(uint32)\S+(?: [*+] \S+)+|divide\(.*);")


def held_to(source, index_limit):
    """`source`, with a signed overflow wherever a 32-bit index is beyond a lowered limit."""
    scale = Target().index_limit // index_limit
    return source if scale == 1 else _INDEX.sub(rf"\g<0> int32 \1_scaled = \1 * {scale};", source)


def run(graph, planned, arrays, values=None, scalars=(), is_reversed=False, target=Target()):  # noqa: B008
    """The outputs of `planned`, and what its inputs then hold. `arrays` maps positions to inputs.

    A plan that calls a library goes through the runtime, and so needs the fixture `gpu`.
    """
    values = values or {}
    calls = [step.calls(values) for step in planned.steps]
    if not machine.IS_REAL and all(isinstance(call, Call) for each in calls for call in each):
        outputs, after = _in_emulator(
            graph, planned, calls, arrays, values, scalars, is_reversed, target
        )
    else:
        outputs, after = _on_device(graph, planned, arrays, values, scalars, is_reversed)
    return (
        [
            data.view(node.dtype.numpy).reshape(_shape(node, values))
            for data, node in zip(outputs, graph.outputs, strict=True)
        ],
        {k: data.view(arrays[k].dtype).reshape(arrays[k].shape) for k, data in after.items()},
    )


def _in_emulator(graph, planned, calls, arrays, values, scalars, is_reversed, target):
    """Each kernel may touch only the arrays that it is given, even within the arena."""
    memory = planned.memory
    homes = {("arena", 0): Memory.allocate(sizes.evaluate(memory.arena, values))}
    for number, nbytes in enumerate(memory.results):
        homes["result", number] = Memory.allocate(sizes.evaluate(nbytes, values))
    homes |= {("input", number): Memory.holding(array) for number, array in arrays.items()}
    dtypes = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}

    def memory_of(array, step=None):
        space, number, offset = memory.places[array]
        nbytes = step.workspace if array is WORKSPACE else array.dtype.nbytes(array.count)
        return homes[space, number].part(*(sizes.evaluate(x, values) for x in (offset, nbytes)))

    sources = {
        call.plan: held_to(call.plan.source(), target.index_limit)
        for each in calls
        for call in each
    }
    building.load(sources.values())
    for step, each in zip(planned.steps, calls):
        memory_of(WORKSPACE, step).forget()
        for call in each:
            memories = [memory_of(address.array, step) for address in call.addresses]
            arguments = [
                *(part.address + at.offset for part, at in zip(memories, call.addresses)),
                *((float if dtypes[k].is_float else int)(scalars[k]) for k in call.scalars),
                *call.numbers,
            ]
            shape, words = (call.grid, call.block), emulator.pack(arguments)
            source = sources[call.plan]
            emulator.launch(source, *shape, words, memories, call.shared_bytes, is_reversed)
    outputs = [memory_of(array).read() for array in planned.outputs]
    return outputs, {k: homes["input", k].read() for k in arrays.keys() - memory.overwritten}


def _on_device(graph, planned, arrays, values, scalars, is_reversed):
    if not machine.IS_REAL:
        machine.emulated_driver().is_reversed = is_reversed
    loader = _loader_for(devices.gpu_of(Device("cuda")))
    inputs = [Buffer.allocate(0)] * (max(arrays, default=0) + 1)
    for k, array in arrays.items():
        inputs[k] = copy_to(loader.gpu, Buffer.copy_of(_bytes(array), uint8))
    outputs = CudaProgram(graph, planned, loader).run(inputs, scalars, values)

    def read(buffer):
        return buffer.download().array((buffer.nbytes,), uint8).copy()

    kept = arrays.keys() - planned.memory.overwritten
    return list(map(read, outputs)), {k: read(inputs[k]) for k in kept}


@cache
def _loader_for(gpu):
    return Loader(gpu, DiskCache(default_folder()))


def _bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compare(
    graph,
    runs=({},),
    scalars=(),
    donated=frozenset(),
    fuse=True,
    *,
    target=Target(),  # noqa: B008
    arrays=None,
    rtol=0,
    atol=0,
    with_nvrtc=False,
):
    """Check `graph` against the reference with each of the sizes in `runs`, and return its plan.

    The inputs are small integers unless `arrays` lists them. Both orders must give the same bits.
    """
    verify(graph)
    planned = plan_program(graph, donated, fuse, target)
    parameters = {n.payload: n for n in graph.nodes if n.primitive is primitives.PARAMETER}
    generator = np.random.default_rng(0)
    for values in runs:
        given = {}
        for position, node in parameters.items():
            small = generator.integers(-1, LARGEST_INPUT + 1, _shape(node, values))
            given[position] = np.asarray(arrays[position] if arrays else small).astype(
                node.dtype.numpy
            )
        expected = _on_reference(graph, parameters, given, scalars, values)
        (found, after), (backwards, _) = (
            run(graph, planned, given, values, scalars, order, target) for order in (False, True)
        )
        for position, (ours, again, theirs) in enumerate(zip(found, backwards, expected)):
            place = f"output {position} with sizes {values}"
            assert ours.tobytes() == again.tobytes(), f"{place} depends on the order of threads"
            _assert_close(ours, theirs, rtol, atol, place)
        for position in given.keys() - donated:
            assert after[position].tobytes() == given[position].tobytes(), "an input was changed"
        if with_nvrtc:
            calls = (call for step in planned.steps for call in step.calls(values))
            nvrtc.check(call.plan.source() for call in calls if isinstance(call, Call))
    return planned


def _shape(node, values):
    return tuple(sizes.evaluate(extent, values) for extent in node.shape)


def _on_reference(graph, parameters, arrays, scalars, values):
    inputs = [Buffer.allocate(0)] * (max(parameters, default=0) + 1)
    for position, node in parameters.items():
        inputs[position] = Buffer.copy_of(arrays[position], node.dtype)
    outputs = ReferenceBackend().compile(graph, frozenset(), True).run(inputs, scalars, values)
    return [
        each.array(_shape(node, values), node.dtype) for each, node in zip(outputs, graph.outputs)
    ]


def _assert_close(ours, theirs, rtol, atol, place):
    if ours.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs, err_msg=place)
    else:
        wide = ours.astype(np.float64), theirs.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, err_msg=place)
