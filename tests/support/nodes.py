"""Building and running nodes directly, below the tensor API."""

import numpy as np

from tarry.backends.reference.backend import ReferenceBackend
from tarry.core import dtypes
from tarry.core.buffer import Buffer
from tarry.core.device import REFERENCE
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Capture, in_order
from tarry.ir.verify import verify
from tarry.runtime.evaluate import evaluate


def data(values, dtype=None):
    array = np.asarray(values, None if dtype is None else dtype.numpy)
    dtype = dtypes.named(array.dtype.name)
    return build.data(Buffer.copy_of(array, dtype), array.shape, dtype)


def apply(name, *operands):
    """An element-wise node. Numbers after the first operand become scalars."""
    first = operands[0]
    operands = [
        build.scalar(each, first.shape, first.dtype) if isinstance(each, int | float) else each
        for each in operands
    ]
    return build.elementwise(primitives.BY_NAME[name], *operands)


def total(x, axes=None):
    axes = tuple(range(len(x.shape))) if axes is None else axes
    return build.reduce([x], axes, combiners.folding(primitives.ADD, x.dtype))[0]


def is_settled(node):
    return node.primitive is primitives.DATA


def read(node, device=REFERENCE):
    """Evaluate through the runtime, and copy the value out."""
    evaluate([node], device)
    if node.payload.error is not None:
        raise node.payload.error
    return node.payload.array(node.shape, node.dtype).copy()


def interpret(outputs, sizes=None, transform=lambda graph: graph):
    """The values of `outputs` on the reference back end, with no pass but `transform`."""
    sizes = sizes or {}
    capture = Capture(in_order(outputs), outputs)
    graph = transform(capture.graph())
    verify(graph)
    program = ReferenceBackend().compile(graph, frozenset(), True)
    inputs, scalars = ([n.payload for n in nodes] for nodes in (capture.inputs, capture.scalars))
    return [
        buffer.array(
            tuple(each if isinstance(each, int) else each.evaluate(sizes) for each in node.shape),
            node.dtype,
        )
        for node, buffer in zip(outputs, program.run(inputs, scalars, sizes))
    ]
