"""Rewrites complex values as real ones.

A value has two forms: a pair of real arrays, which arithmetic wants, and one real array with a
last axis of 2, which is how it lies in memory. Both are made for every node, in the program's
order, and the form that nothing uses is dropped. Movement and updates of memory stay in the second
form, so an update still runs in place.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tarry.core import sizes
from tarry.core.dtypes import bool_
from tarry.core.sizes import Size
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner, folding
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.ir.term import Term
from tarry.passes import complex_maths
from tarry.passes.complex_maths import Pair

Value: TypeAlias = Term | Pair

# No memory holds an axis longer than this.
_LONGEST = 1 << 40


def split_complex(graph: Graph) -> Graph:
    """An equivalent graph with no complex node. Its inputs and outputs hold the same bytes."""
    values: dict[Node, Value] = {}
    arrays: dict[Node, Node] = {}
    interleaved: set[Node] = set()
    for node in graph.nodes:
        if node.dtype.is_complex and _stays_interleaved(node, interleaved):
            interleaved.add(node)
            arrays[node] = _on_interleaved(node, [arrays[each] for each in node.operands])
            values[node] = _parts_of(arrays[node])
        else:
            value = values[node] = _compute(node, [values[each] for each in node.operands])
            arrays[node] = _interleave(value) if isinstance(value, Pair) else value.node
        for made in (arrays[node], *_flattened([values[node]])):
            made.source = made.source or node.source
    return Graph.of(arrays[output] for output in graph.outputs)


def _stays_interleaved(node: Node, interleaved: set[Node]) -> bool:
    primitive = node.primitive
    if primitive in (primitives.PARAMETER, primitives.UPDATE_SLICE, primitives.SCATTER):
        return True
    if primitive is primitives.CONCAT:
        return interleaved.issuperset(node.operands)
    is_movement = primitive.family is Family.MOVEMENT and primitive is not primitives.SLIDE
    return is_movement and node.operands[0] in interleaved


def _on_interleaved(node: Node, operands: Sequence[Node]) -> Node:
    primitive, attributes, dtype = node.primitive, node.attributes, node.dtype.real
    if primitive is primitives.TRANSPOSE:
        attributes = ((*attributes[0], len(node.shape)),)
    elif primitive in (primitives.SLICE, primitives.UPDATE_SLICE):
        attributes = ((*attributes[0], 0), (*attributes[1], 1))
    elif primitive is primitives.SCATTER and attributes[1] is not None:
        assert _is_sum(attributes[1]), "only sums are scattered into complex values"
        attributes = (attributes[0], folding(primitives.ADD, dtype))
    return Node(primitive, tuple(operands), attributes, (*node.shape, 2), dtype, node.payload)


def _parts_of(array: Node) -> Pair:
    shape = array.shape[:-1]
    starts, steps = (0,) * len(shape), (1,) * len(array.shape)
    columns = (build.slice_(array, (*starts, part), steps, (*shape, 1)) for part in (0, 1))
    return _pair(build.reshape(column, shape) for column in columns)


def _interleave(z: Pair) -> Node:
    shape = z.real.node.shape
    return build.concat([build.reshape(part.node, (*shape, 1)) for part in z], len(shape))


def _pair(nodes: Iterable[Node]) -> Pair:
    return Pair(*map(Term, nodes))


def _flattened(values: Iterable[Value]) -> list[Node]:
    return [t.node for value in values for t in (value if isinstance(value, Pair) else [value])]


def _regrouped(nodes: Iterable[Node], combiner: Combiner) -> list[Value]:
    """The accumulators of `combiner`, from their parts."""
    terms = map(Term, nodes)
    return [
        Pair(next(terms), next(terms)) if identity.dtype.is_complex else next(terms)
        for identity in combiner.identities
    ]


def _compute(node: Node, operands: list[Value]) -> Value:
    primitive = node.primitive
    pairs = [each for each in operands if isinstance(each, Pair)]
    if primitive is primitives.REDUCE and _has_complex_steps(node.attributes[1]):
        return _fold(node, operands)
    if not pairs and not node.dtype.is_complex:
        return Term(node.with_operands(tuple(_flattened(operands))))
    if primitive is primitives.CONSTANT:
        parts = node.attributes[0].parts
        return _pair(Node(primitive, (), (part,), node.shape, part.dtype) for part in parts)
    if primitive is primitives.CONVERT:
        return _convert(node, operands[0])
    if primitive is primitives.COMPLEX:
        return _pair(_flattened(operands))
    if primitive in (primitives.REAL, primitives.IMAG):
        return pairs[0].real if primitive is primitives.REAL else pairs[0].imag
    if primitive.is_predicate:
        z, w = pairs
        real, imag = z.real.apply(primitive, w.real), z.imag.apply(primitive, w.imag)
        return real & imag if primitive is primitives.EQUAL else real | imag
    if primitive.family is Family.ELEMENTWISE:
        return complex_maths.RULES[primitive](*operands)
    if primitive is primitives.DOT:
        ac, ad, bc, bd = (Term(build.dot(a.node, b.node)) for a in pairs[0] for b in pairs[1])
        return Pair(ac - bd, ad + bc)

    attributes = node.attributes
    if primitive in (primitives.REDUCE, primitives.SCAN):
        if not _is_sum(attributes[1]):
            return _scan(node, pairs[0])
        attributes = (attributes[0], folding(primitives.ADD, node.dtype.real), *attributes[2:])
    # What is left treats the two parts alike.
    sides = [
        tuple((each[part] if isinstance(each, Pair) else each).node for each in operands)
        for part in (0, 1)
    ]
    return _pair(Node(primitive, side, attributes, node.shape, node.dtype.real) for side in sides)


def _convert(node: Node, x: Value) -> Value:
    dtype = node.dtype.real
    if isinstance(x, Term):
        real = x.astype(dtype)
        return Pair(real, real.like(0))
    if dtype is bool_:
        return x.real.astype(bool_) | x.imag.astype(bool_)
    return x.astype(dtype) if node.dtype.is_complex else x.real.astype(dtype)


def _is_sum(combiner: Combiner) -> bool:
    return combiner == folding(primitives.ADD, combiner.identities[0].dtype)


def _has_complex_steps(combiner: Combiner) -> bool:
    """Whether it does more with complex values than add them, which the parts can do apart."""
    return any(node.dtype.is_complex for node in combiner.graph.nodes) and not _is_sum(combiner)


def _fold(node: Node, operands: Sequence[Value]) -> Value:
    """A reduction in which each complex accumulator becomes two real ones."""
    axes, combiner, result = node.attributes
    identities = [
        part
        for identity in combiner.identities
        for part in (identity.parts if identity.dtype.is_complex else [identity])
    ]

    def combine(*both: Node) -> list[Node]:
        left, right = both[: len(identities)], both[len(identities) :]
        sides = _regrouped(left, combiner), _regrouped(right, combiner)
        return _flattened(combiner.apply(*sides, _compute))

    split = Combiner.of(combiner.name, identities, combine)
    return _regrouped(build.reduce(_flattened(operands), axes, split), combiner)[int(result)]


def _scan(node: Node, z: Pair) -> Pair:
    """A scan has one accumulator, so this takes passes that each double the span that is folded."""
    axis, combiner = node.attributes
    extent, rank = node.shape[axis], len(node.shape)

    def stretch(z: Pair, start: Size, count: Size) -> Pair:
        starts = tuple(start if each == axis else 0 for each in range(rank))
        shape = (*node.shape[:axis], count, *node.shape[axis + 1 :])
        return _pair(build.slice_(part.node, starts, (1,) * rank, shape) for part in z)

    def compute(step: Node, operands: list[Value]) -> Value:
        # The combiner was written for single elements.
        wide = Node(step.primitive, (), step.attributes, earlier.real.node.shape, step.dtype)
        return _compute(wide, operands)

    longest = int(min(sizes.bounds(extent)[1], _LONGEST))
    for doubling in range(max(longest - 1, 0).bit_length()):
        span = sizes.minimum(1 << doubling, extent)
        earlier, later = stretch(z, 0, extent - span), stretch(z, span, extent - span)
        (folded,) = combiner.apply([earlier], [later], compute)
        halves = zip(stretch(z, 0, span), folded)
        z = _pair(build.concat([head.node, tail.node], axis) for head, tail in halves)
    return z
