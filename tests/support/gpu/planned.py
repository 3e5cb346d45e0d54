"""Runs the steps that are planned for a graph in the emulator, with no runtime and no driver."""

import numpy as np

from tarry.backends.cuda.planning import plan_program
from tarry.backends.cuda.steps import WORKSPACE, Target
from tarry.backends.reference.backend import ReferenceBackend
from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.ir import primitives
from tarry.ir.verify import verify
from tests.support.gpu import building, emulator, nvrtc
from tests.support.gpu.emulator import Memory

LARGEST_INPUT = 4

STAND_INS = {}
"""For each class of step that calls a library: `stand_in(step, sizes, memory_of)`."""


def run(graph, planned, arrays, values=None, scalars=(), is_reversed=False, is_aligned=True):
    """The outputs of `planned`, and what its inputs then hold. `arrays` maps positions to inputs.

    Unless `is_aligned`, each input starts one element past an aligned address.
    """
    values = values or {}
    memory = planned.memory
    homes = {("arena", 0): Memory.allocate(sizes.evaluate(memory.arena, values))}
    for number, nbytes in enumerate(memory.results):
        homes["result", number] = Memory.allocate(sizes.evaluate(nbytes, values))
    for number, array in arrays.items():
        homes["input", number] = Memory.holding(array, 0 if is_aligned else array.itemsize)
    dtypes = {n.payload: n.dtype for n in graph.nodes if n.primitive is primitives.SCALAR}

    def memory_of(array, step=None):
        space, number, offset = memory.places[array]
        nbytes = step.workspace if array is WORKSPACE else array.nbytes
        return homes[space, number].part(*(sizes.evaluate(x, values) for x in (offset, nbytes)))

    def calls_of(step):
        if type(step) in STAND_INS:
            return []
        places = (memory.places[array] for array in step.launch.arrays if array in memory.places)
        return step.calls(values, is_aligned or all(each.space != "input" for each in places))

    calls = [calls_of(step) for step in planned.steps]
    sources = {call.plan: call.plan.source() for each in calls for call in each}
    building.load(sources.values())
    for step, each in zip(planned.steps, calls):
        memory_of(WORKSPACE, step).forget()
        if type(step) in STAND_INS:
            STAND_INS[type(step)](step, values, lambda array, step=step: memory_of(array, step))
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
    outputs = [
        memory_of(array).read(node.dtype.numpy).reshape(_shape(node, values))
        for array, node in zip(planned.outputs, graph.outputs)
    ]
    after = {k: homes["input", k].read(x.dtype).reshape(x.shape) for k, x in arrays.items()}
    return outputs, after


def compare(
    graph,
    runs=({},),
    scalars=(),
    donated=frozenset(),
    fuse=True,
    *,
    target=Target(),  # noqa: B008
    arrays=None,
    is_aligned=True,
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
            run(graph, planned, given, values, scalars, order, is_aligned)
            for order in (False, True)
        )
        for position, (ours, again, theirs) in enumerate(zip(found, backwards, expected)):
            place = f"output {position} with sizes {values}"
            assert ours.tobytes() == again.tobytes(), f"{place} depends on the order of threads"
            _assert_close(ours, theirs, rtol, atol, place)
        for position in given.keys() - donated:
            assert after[position].tobytes() == given[position].tobytes(), "an input was changed"
    if with_nvrtc:
        plans = (plan for step in planned.steps for plan in getattr(step, "plans", ()))
        nvrtc.check(plan.source() for plan in plans)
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
