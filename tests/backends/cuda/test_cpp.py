"""Element-wise primitives in CUDA C++ give the bits that they give on the CPU."""

import numpy as np
import pytest

from tarry.backends.cuda.planning import plan_program
from tarry.backends.cuda.steps import Target
from tarry.core import dtypes
from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.ir import build, primitives
from tarry.ir.graph import Graph
from tarry.runtime.backends import backend_for
from tests.codegen.test_elements import ELEMENTWISE, operands_for
from tests.support.gpu import nvrtc, planned
from tests.support.gpu.programs import calls_of

QUICK = (dtypes.int8, dtypes.bfloat16)
DTYPES = [
    pytest.param(dtype, id=dtype.name, marks=() if dtype in QUICK else pytest.mark.slow)
    for dtype in dtypes.NATIVE
]


def assert_as_on_the_cpu(outputs, arrays):
    graph = Graph.of(outputs.values())
    made = plan_program(graph, frozenset(), True, Target())
    found, _ = planned.run(graph, made, dict(enumerate(arrays)))
    inputs = [Buffer.copy_of(array, dtypes.named(array.dtype.name)) for array in arrays]
    expected = backend_for(Device("cpu")).compile(graph, frozenset(), True).run(inputs, [], {})
    for (name, node), ours, buffer in zip(outputs.items(), found, expected, strict=True):
        theirs, bits = buffer.array(node.shape, node.dtype), f"u{node.dtype.itemsize}"
        # Which NaN an operation gives is the hardware's choice.
        with np.errstate(invalid="ignore"):
            is_same = (ours.view(bits) == theirs.view(bits)) | (ours != ours) & (theirs != theirs)
        assert is_same.all(), f"{name} of {[array[~is_same][:3] for array in arrays]}"
    nvrtc.check(call.plan.source() for call in calls_of(made))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_primitive_and_cast(dtype):
    arrays = operands_for(primitives.ADD, dtype)
    x, y = (build.parameter(k, arrays[0].shape, dtype) for k in (0, 1))
    outputs = {
        primitive.name: build.elementwise(primitive, *(x, y)[: primitive.arity])
        for primitive in ELEMENTWISE
        if dtype in primitive.dtypes
    }
    outputs |= {f"{to}": build.convert(x, to) for to in dtypes.NATIVE if to is not dtype}
    outputs["select"] = build.elementwise(primitives.SELECT, outputs["less"], x, y)
    assert_as_on_the_cpu(outputs, arrays)


def test_constants_keep_their_bits():
    numbers = {
        dtypes.float32: [-0.0, 1e-45, 0.1, -np.inf, np.nan],
        dtypes.float64: [-0.0, 5e-324, -0.1, np.inf],
        dtypes.float16: [-0.0, 65504.0],
        dtypes.int32: [-(2**31), 2**31 - 1, -1],
        dtypes.int64: [-(2**63), 2**63 - 1, -(2**31)],
        dtypes.uint32: [2**32 - 1],
        dtypes.uint64: [2**64 - 1],
    }
    is_chosen = build.parameter(0, (2,), dtypes.bool_)
    outputs = {
        f"{dtype} {value}": build.elementwise(
            primitives.SELECT, is_chosen, *(build.constant(k, (2,), dtype) for k in (value, 1))
        )
        for dtype, values in numbers.items()
        for value in values
    }
    assert_as_on_the_cpu(outputs, [np.array([True, False])])
