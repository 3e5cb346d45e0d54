"""Array programs as graphs, to plan them for a GPU and to look at what NVRTC makes of them."""

import re

import numpy as np
from cuda.bindings import nvrtc as bindings

import tarry as ty
from tarry.backends.cuda import nvrtc
from tarry.backends.cuda.generated import Generated, strategy_for
from tarry.backends.cuda.planning import plan_program
from tarry.backends.cuda.steps import Target
from tarry.frontend import record
from tarry.ir.graph import Capture, in_order
from tarry.passes.native import to_native
from tarry.passes.simplify import simplify
from tests.support.gpu import planned


def traced(program, arrays):
    """The graph of `program(*arrays)`, its inputs in their order, and its scalars."""
    results = program(*map(ty.asarray, arrays))
    outputs = [record.read(each) for each in (results if isinstance(results, tuple) else [results])]
    capture = Capture(in_order(outputs), outputs)
    inputs = [node.payload.array(node.shape, node.dtype) for node in capture.inputs]
    return to_native(simplify(capture.graph())), inputs, [node.payload for node in capture.scalars]


def check(program, *arrays, donate=False, **options):
    """Compare `program(*arrays)` with the reference, in both orders. Returns its plan."""
    graph, inputs, scalars = traced(program, arrays)
    donated = frozenset(range(len(inputs)) if donate else ())
    return planned.compare(graph, scalars=scalars, donated=donated, arrays=inputs, **options)


def plan(program, *shapes, dtype="float32", target=Target()):  # noqa: B008
    """The plan for inputs of these shapes, which are never computed on."""
    graph, _, _ = traced(program, [np.zeros(shape, dtype) for shape in shapes])
    return plan_program(graph, frozenset(), True, target)


def calls_of(made, sizes=None):
    return [call for step in made.steps for call in step.calls(sizes or {})]


def compiled(source):
    """The PTX of a source for sm_90, and the figures that ptxas reports for its kernel."""
    _, program = bindings.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    flags = [flag.encode() for flag in (*nvrtc.flags(90), "--ptxas-options=-v", "--no-cache")]
    (status,) = bindings.nvrtcCompileProgram(program, len(flags), flags)
    log = bytearray(bindings.nvrtcGetProgramLogSize(program)[1])
    bindings.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    ptx = bytearray(bindings.nvrtcGetPTXSize(program)[1])
    bindings.nvrtcGetPTX(program, ptx)
    bindings.nvrtcDestroyProgram(program)
    figures = {}
    for count, name in re.findall(r"(\d+) (?:bytes )?(registers|stack|spill|smem)", log.decode()):
        figures[name] = figures.get(name, 0) + int(count)
    return ptx.decode(), figures


def strategies(made):
    """The name of what runs each step."""
    return [
        type(strategy_for(step.launch.kernel) if isinstance(step, Generated) else step).__name__
        for step in made.steps
    ]


def whole_numbers(*shapes, dtype=np.float32, low=-3, high=4):
    """Small enough that sums of them are exact in any order."""
    generator = np.random.default_rng(0)
    return [generator.integers(low, high, shape).astype(dtype) for shape in shapes]
