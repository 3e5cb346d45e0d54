"""The commonest call, with all that its shapes decide worked out once.

It passes whole tensors and nothing else, writes nothing, and gets new tensors back. On small
tensors the general path would cost more than the kernels do.
"""

from __future__ import annotations

import operator
from typing import Any

from tarry.core import sizes, tree
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape
from tarry.frontend.record import tensor_on
from tarry.frontend.storage import Storage
from tarry.frontend.tensor import Tensor
from tarry.ir.node import Node
from tarry.ir.primitives import DATA
from tarry.transforms.signature import Call
from tarry.transforms.trace import Symbols, TensorResult, Trace, copied

MISSED: Any = object()
# From the result's tensor to the user's call: `tensor_on`, `_tensor`, `run` and `__call__`.
_FRAMES = 5

are_tensors = frozenset({Tensor}).issuperset
# All that `Call` learns of one tensor, and whether it has its value. Aliasing is checked apart.
layout = operator.attrgetter(
    "_shape",
    "_view",
    "_names",
    "_storage.dtype",
    "_storage.device",
    "_storage.recording",
    "_storage.node.dtype",
    "_storage.node.primitive",
)
_storage = operator.attrgetter("_storage")
_buffer = operator.attrgetter("_storage.node.payload")


class Shortcut:
    """A trace, for arguments with the `layout` of those of a call that it has just served."""

    __slots__ = ("_program", "_results", "_scalars", "_symbols", "_trace")

    def __init__(self, trace: Trace, symbols: Symbols, numbers: list[Any]) -> None:
        self._trace, self._symbols = trace, symbols
        self._program = trace.programs[frozenset()]
        self._scalars = trace.scalars_for(numbers)
        self._results = [
            (tuple([sizes.evaluate(extent, symbols) for extent in shape]), stored_dtype, dtype)
            for shape, stored_dtype, dtype in trace.fresh
        ]

    @staticmethod
    def suits(trace: Trace, call: Call) -> bool:
        first = len(call.storages) + len(trace.captured)
        plain = [TensorResult(first + k, (), False) for k in range(len(trace.fresh))]
        return (
            not (trace.written or trace.also_captured or trace.guards.measured)
            and frozenset() in trace.programs
            and len(call.storages) == len(call.leaves)
            and not any(x._view or x._storage.node.primitive is not DATA for x in call.leaves)
            and all(type(each) is TensorResult for each in trace.results)
            and trace.results == plain
            and trace.snapshot.read() in ((), [])
        )

    def run(self, args: tuple[Tensor, ...]) -> Any:
        """The function's result, or `MISSED` if the call must take the general path."""
        trace = self._trace
        if trace.snapshot.read() is None or (
            len(args) > 1 and len(set(map(_storage, args))) < len(args)
        ):
            return MISSED
        inputs = [*map(_buffer, args)]
        for storage in trace.captured:
            node = storage.node
            if node.primitive is not DATA:
                return MISSED
            inputs.append(node.payload)
        inputs += trace.constants
        buffers = self._program.run(inputs, self._scalars, self._symbols)
        if trace.structure is None:
            return self._tensor(self._results[0], buffers[0])
        return tree.unflatten(trace.structure, [*map(self._tensor, self._results, buffers)])

    def _tensor(self, result: tuple[Shape, DType, DType], buffer: Buffer) -> Tensor:
        if buffer.error is not None:
            raise buffer.error.with_traceback(None)
        shape, stored_dtype, dtype = result
        node = Node(
            DATA, (), (), shape, stored_dtype, buffer if buffer.is_owned else copied(buffer)
        )
        return tensor_on(Storage(node, dtype, self._trace.device, None), (), _FRAMES)
