"""The primitives that Python runs between programs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.sizes import Shape, Symbol
from tarry.ir.attributes import map_expressions
from tarry.ir.host_functions import HOST_FUNCTIONS
from tarry.ir.node import Node

Symbols = Mapping[Symbol, int]


def concrete(shape: Shape, symbols: Symbols) -> tuple[int, ...]:
    return tuple([sizes.evaluate(extent, symbols) for extent in shape])


def _nbytes(node: Node, symbols: Symbols) -> int:
    return sizes.evaluate(node.dtype.nbytes(sizes.product(node.shape)), symbols)


def call(node: Node, operands: Sequence[Buffer], symbols: Symbols) -> tuple[Buffer, str | None]:
    """The bytes of a `host_call`'s results. If NumPy refused, they are zeros and this says why."""
    name, settings, results = node.attributes
    function = getattr(getattr(np, HOST_FUNCTIONS[name].module), name)
    keywords = dict(map_expressions(settings, lambda size: size.evaluate(symbols)))
    arrays = [
        buffer.array(concrete(operand.shape, symbols), operand.dtype)
        for operand, buffer in zip(node.operands, operands)
    ]
    packed = Buffer.allocate(_nbytes(node, symbols))
    rest = np.asarray(packed)
    try:
        with np.errstate(all="ignore"):
            returned = function(*arrays, **keywords)
        values: Sequence[NDArray[Any]] = returned if isinstance(returned, tuple) else [returned]
        for value, (shape, dtype) in zip(values, results, strict=True):
            if value.shape != concrete(shape, symbols):
                raise ValueError(f"a result has the shape {value.shape}, not {shape}")
            nbytes = value.size * dtype.itemsize
            with np.errstate(all="ignore"):
                rest[:nbytes].view(dtype.numpy).reshape(value.shape)[...] = value
            rest = rest[nbytes:]
    except (IndexError, TypeError, ValueError) as error:  # A LinAlgError is a ValueError.
        np.asarray(packed).fill(0)
        reason = re.sub("^[A-Z](?![A-Z])", lambda initial: initial[0].lower(), str(error))
        return packed, f"{name} failed: {reason}"
    return packed, None


def result(node: Node, packed: Buffer, symbols: Symbols) -> Buffer:
    """The value of a `host_result`."""
    start, nbytes = sizes.evaluate(node.attributes[0], symbols), _nbytes(node, symbols)
    if nbytes == packed.nbytes:
        return packed
    buffer = Buffer.allocate(nbytes)
    np.asarray(buffer)[...] = np.asarray(packed)[start : start + nbytes]
    return buffer


def measured(node: Node, count: Buffer) -> int:
    """The value that a `measure` gives its symbol. Kernels rely on the symbol's bounds."""
    low, high = node.attributes[0].bounds
    return int(min(max(int(count.array((), node.dtype)), low), high))
