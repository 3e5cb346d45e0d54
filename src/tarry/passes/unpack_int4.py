"""Rewrites int4 values as int8 ones: inputs are widened, results wrapped and outputs packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tarry.core import sizes
from tarry.core.dtypes import int4, int8
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.graph import Graph
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.term import Term

# The primitives that can leave int4's range. What wraps in int8 has the same low bits.
_WRAPPING = {
    primitives.CONVERT,
    primitives.NEGATE,
    primitives.ABS,
    primitives.ADD,
    primitives.SUBTRACT,
    primitives.MULTIPLY,
    primitives.FLOOR_DIVIDE,
    primitives.POWER,
    primitives.SHIFT_LEFT,
    *primitives.CONTRACTIONS,
}


def unpack_int4(graph: Graph) -> Graph:
    """An equivalent graph that only reads int4. Its inputs and outputs hold the same bytes."""
    values: dict[Node, Node] = {}
    packed: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.primitive is primitives.PARAMETER and node.dtype is int4:
            packed[node], values[node] = node, build.convert(node, int8)
        else:
            values[node] = _compute(node, [values[operand] for operand in node.operands])
            if node.primitive is primitives.RESHAPE and node.operands[0] in packed:
                packed[node] = packed[node.operands[0]]
        values[node].source = values[node].source or node.source
    for output in graph.outputs:
        if output.dtype is int4 and output not in packed:
            packed[output] = _pack(values[output])
    return Graph.of(packed.get(output, values[output]) for output in graph.outputs)


def _pack(values: Node) -> Node:
    count = sizes.product(values.shape)
    flat = build.reshape(values, (count,))
    if (spare := count % 2) != 0:
        flat = build.concat([flat, build.constant(0, (spare,), int8)], 0)
    extent = int4.nbytes(count)
    if extent == 0:
        return flat
    first, second = (Term(build.slice_(flat, (half,), (2,), (extent,))) for half in (0, 1))
    return (first & 0xF | second << 4).node


def _compute(node: Node, operands: Sequence[Node]) -> Node:
    primitive, dtype = node.primitive, int8 if node.dtype is int4 else node.dtype
    if primitive is primitives.CONVERT:
        wide = Term(build.convert(operands[0], dtype))
    else:
        attributes = tuple(map(_widened, node.attributes))
        wide = Term(Node(primitive, tuple(operands), attributes, node.shape, dtype, node.payload))
    if node.dtype is not int4 or primitive not in _WRAPPING:
        return wide.node
    if operands[0].dtype.is_inexact:
        above = wide.apply(primitives.MAXIMUM, int4.lowest)
        return above.apply(primitives.MINIMUM, int4.highest).node
    return (wide << 4 >> 4).node


def _widened(attribute: Any) -> Any:
    if isinstance(attribute, Literal) and attribute.dtype is int4:
        return Literal.of(attribute.value, int8)
    if isinstance(attribute, Combiner) and any(n.dtype is int4 for n in attribute.graph.nodes):
        count = len(attribute.identities)
        return Combiner.of(
            attribute.name,
            [_widened(identity) for identity in attribute.identities],
            lambda *both: attribute.apply(both[:count], both[count:], _compute),
        )
    return attribute
