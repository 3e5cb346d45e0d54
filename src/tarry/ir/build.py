"""Constructors for nodes. They infer shapes and drop no-ops; `ir.verify` checks the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType, bool_, int64, uint8
from tarry.core.sizes import Shape, Size, Symbol
from tarry.core.source import here
from tarry.ir import primitives
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive

if TYPE_CHECKING:
    from tarry.ir.combiners import Combiner


def data(buffer: Buffer, shape: Shape, dtype: DType) -> Node:
    return Node(primitives.DATA, (), (), shape, dtype, buffer)


def parameter(position: int, shape: Shape, dtype: DType) -> Node:
    """Data that is supplied when the graph is run."""
    return Node(primitives.PARAMETER, (), (), shape, dtype, position)


def constant(value: float, shape: Shape, dtype: DType) -> Node:
    """`value` everywhere, built into the code. For numbers that an operation itself needs."""
    return Node(primitives.CONSTANT, (), (Literal.of(value, dtype),), shape, dtype)


def scalar(value: Any, shape: Shape, dtype: DType) -> Node:
    """`value` everywhere, passed at run time. For numbers that come from the user.

    For a float dtype the value is a Python float, which is rounded once; otherwise it is an int
    or a bool that the dtype can hold.
    """
    return Node(primitives.SCALAR, (), (), shape, dtype, value)


def size(value: Size, shape: Shape) -> Node:
    """A size, symbolic or not, everywhere, as int64."""
    return Node(primitives.SIZE, (), (value,), shape, int64)


def iota(shape: Shape, axis: int) -> Node:
    """Each element's position along `axis`, as int64."""
    return Node(primitives.IOTA, (), (axis,), shape, int64)


def elementwise(primitive: Primitive, *operands: Node) -> Node:
    """Any element-wise primitive but the five below. `select` takes its condition first."""
    last = operands[-1]
    return Node(
        primitive, operands, (), last.shape, bool_ if primitive.is_predicate else last.dtype
    )


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(primitives.CONVERT, (x,), (), x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    """The same bits as another dtype of the same width."""
    return x if x.dtype is dtype else Node(primitives.BITCAST, (x,), (), x.shape, dtype)


def real(x: Node) -> Node:
    return Node(primitives.REAL, (x,), (), x.shape, x.dtype.real)


def imag(x: Node) -> Node:
    return Node(primitives.IMAG, (x,), (), x.shape, x.dtype.real)


def complex_(real: Node, imag: Node) -> Node:
    """Complex numbers from their parts, which are both float32 or both float64."""
    return Node(primitives.COMPLEX, (real, imag), (), real.shape, real.dtype.complex)


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Node(primitives.RESHAPE, (x,), (), shape, x.dtype)


def transpose(x: Node, order: tuple[int, ...]) -> Node:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    if order == tuple(range(len(order))):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return Node(primitives.TRANSPOSE, (x,), (order,), shape, x.dtype)


def broadcast(x: Node, shape: Shape) -> Node:
    """Add leading axes and stretch those whose size is the int 1."""
    return x if x.shape == shape else Node(primitives.BROADCAST, (x,), (), shape, x.dtype)


def _is_whole(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> bool:
    return shape == x.shape and all(s == 0 for s in starts) and all(s == 1 for s in steps)


def slice_(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Node:
    """`result[i] = x[starts + steps * i]`, all in bounds. A step may be negative."""
    if _is_whole(x, starts, steps, shape):
        return x
    return Node(primitives.SLICE, (x,), (starts, steps), shape, x.dtype)


def slide(x: Node, axis: int, window: Size) -> Node:
    """Overlapping windows, on a new last axis: `result[..., i, ..., w] = x[..., i + w, ...]`."""
    shape = (*x.shape[:axis], x.shape[axis] - window + 1, *x.shape[axis + 1 :], window)
    return Node(primitives.SLIDE, (x,), (axis,), shape, x.dtype)


def gather(table: Node, indices: Sequence[Node], axes: tuple[int, ...]) -> Node:
    """Look up `indices[k]` along `axes[k]`, which must not be empty unless the result is.

    The indices are int64 of one shape, and are clamped into bounds. The result has their axes,
    then the table's other axes.
    """
    rest = tuple(extent for axis, extent in enumerate(table.shape) if axis not in axes)
    return Node(primitives.GATHER, (table, *indices), (axes,), indices[0].shape + rest, table.dtype)


def check_index(indices: Node, extent: Size, axis: int | str) -> Node:
    """The int64 `indices`. What depends on them fails unless `-extent <= index < extent`.

    `axis` is only for the message, which also names this node's source. A str in its
    place is the whole message, for numbers that are not indices to the user.
    """
    return Node(primitives.CHECK_INDEX, (indices,), (extent, axis), indices.shape, int64)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    if len(parts) == 1:
        return first
    extent = sizes.total(part.shape[axis] for part in parts)
    shape = (*first.shape[:axis], extent, *first.shape[axis + 1 :])
    return Node(primitives.CONCAT, tuple(parts), (axis,), shape, first.dtype)


def update_slice(base: Node, value: Node, starts: Shape, steps: tuple[int, ...]) -> Node:
    """`base`, but with `result[starts + steps * i] = value[i]`."""
    if _is_whole(base, starts, steps, value.shape):
        return value
    return Node(primitives.UPDATE_SLICE, (base, value), (starts, steps), base.shape, base.dtype)


def scatter(
    base: Node,
    values: Node,
    indices: Sequence[Node],
    axes: tuple[int, ...],
    combiner: Combiner | None = None,
) -> Node:
    """`base`, with `values` put where `gather(base, indices, axes)` reads, in row-major order.

    The last value for a place wins, unless a combiner with one accumulator folds them all into it.
    """
    operands = (base, values, *indices)
    return Node(primitives.SCATTER, operands, (axes, combiner), base.shape, base.dtype)


def reduce(operands: Sequence[Node], axes: tuple[int, ...], combiner: Combiner) -> tuple[Node, ...]:
    """Fold the ascending `axes` away, with one accumulator and one result for each operand."""
    shape = tuple(extent for axis, extent in enumerate(operands[0].shape) if axis not in axes)
    return tuple(
        Node(primitives.REDUCE, tuple(operands), (axes, combiner, result), shape, operand.dtype)
        for result, operand in enumerate(operands)
    )


def dot(left: Node, right: Node) -> Node:
    """`[*batch, m, k]` times `[*batch, k, n]`, accumulated in their dtype: not a narrow float."""
    return Node(primitives.DOT, (left, right), (), (*left.shape[:-1], right.shape[-1]), left.dtype)


def conv(x: Node, weight: Node, strides: tuple[int, ...], dilations: tuple[int, ...]) -> Node:
    """`[batch, *space, groups, channels]` under `[*window, groups, channels, features]`.

    `result[n, p, g, f]` is the sum over `w` and `c` of `x[n, p * strides + w * dilations, g, c] *
    weight[w, g, c, f]`. Nothing is padded, and the dtype is as for `dot`.
    """
    positions = (
        sizes.maximum((extent - dilation * (window - 1) - 1) // stride + 1, 0)
        for extent, window, stride, dilation in zip(x.shape[1:], weight.shape, strides, dilations)
    )
    shape = (x.shape[0], *positions, x.shape[-2], weight.shape[-1])
    return Node(primitives.CONV, (x, weight), (strides, dilations), shape, x.dtype)


def scan(x: Node, axis: int, combiner: Combiner) -> Node:
    """Each element folded with all before it along `axis`, in order, in one accumulator."""
    return Node(primitives.SCAN, (x,), (axis, combiner), x.shape, x.dtype)


def argsort(keys: Node) -> Node:
    """The int64 positions that put unsigned `keys` in order along the last axis. It is stable."""
    return Node(primitives.ARGSORT, (keys,), (), keys.shape, int64)


def host_call(
    name: str,
    operands: Sequence[Node],
    settings: tuple[tuple[str, Any], ...],
    results: Sequence[tuple[Shape, DType]],
) -> tuple[Node, ...]:
    """The results of one of the `HOST_FUNCTIONS`, given the keywords in `settings`.

    They are cut from one node that holds all their bytes, so the function runs once even if they
    are read one by one. What depends on them fails if the function raises.
    """
    offsets: list[Size] = [0]
    for shape, dtype in results:
        offsets.append(offsets[-1] + dtype.nbytes(sizes.product(shape)))
    attributes = (name, settings, tuple((shape, dtype) for shape, dtype in results))
    call = Node(primitives.HOST_CALL, tuple(operands), attributes, (offsets[-1],), uint8)
    call.source = here()
    return tuple(
        Node(primitives.HOST_RESULT, (call,), (offset,), shape, dtype)
        for offset, (shape, dtype) in zip(offsets, results)
    )


def measure(count: Node, symbol: Symbol) -> Node:
    """The 0-d int64 `count`, whose value `symbol` has in every node made after this one.

    Some output must depend on it, or it is not part of the graph.
    """
    return Node(primitives.MEASURE, (count,), (symbol,), (), int64)
