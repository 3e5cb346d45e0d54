"""How reductions fold elements. Identity, NaN and tie rules are declared here and nowhere else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar

from tarry.core.dtypes import DType, int64
from tarry.ir import build, primitives
from tarry.ir.graph import Graph
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Combiner:
    """An associative and commutative function of two tuples of accumulators.

    Its graph is element-wise on 0-d values. The parameters are one tuple and then the other.
    """

    name: str
    identities: tuple[Literal, ...]
    graph: Graph = field(compare=False)
    structure: object
    """What tells this function from others, in keys."""
    parts: tuple[Combiner, ...] = ()
    """The independent combiners that it is made of, if it is."""

    @staticmethod
    def of(
        name: str, identities: Sequence[Literal], combine: Callable[..., Sequence[Node]]
    ) -> Combiner:
        parameters = [
            build.parameter(position, (), identity.dtype)
            for position, identity in enumerate([*identities, *identities])
        ]
        graph = Graph.of(combine(*parameters))
        places = {node: position for position, node in enumerate(graph.nodes)}
        steps = tuple(
            (
                node.primitive,
                node.attributes,
                node.dtype,
                node.payload,
                *map(places.get, node.operands),
            )
            for node in graph.nodes
        )
        structure = (steps, tuple(places[output] for output in graph.outputs))
        return Combiner(name, tuple(identities), graph, structure)

    def apply(
        self, left: Sequence[T], right: Sequence[T], compute: Callable[[Node, list[T]], T]
    ) -> list[T]:
        """Combine two tuples of any kind of value, given how to compute one node on them."""
        arguments = [*left, *right]
        values: dict[Node, T] = {}
        for node in self.graph.nodes:
            if node.primitive is primitives.PARAMETER:
                values[node] = arguments[node.payload]
            else:
                values[node] = compute(node, [values[operand] for operand in node.operands])
        return [values[output] for output in self.graph.outputs]

    def __repr__(self) -> str:
        return self.name


@cache
def folding(primitive: Primitive, dtype: DType) -> Combiner:
    """Fold with add, multiply, maximum or minimum. The last two propagate NaN."""
    identity = {
        primitives.ADD: 0,
        primitives.MULTIPLY: 1,
        primitives.MAXIMUM: dtype.lowest,
        primitives.MINIMUM: dtype.highest,
    }[primitive]
    return Combiner.of(
        primitive.name,
        [Literal.of(identity, dtype)],
        lambda left, right: [build.elementwise(primitive, left, right)],
    )


def side_by_side(first: Combiner, second: Combiner) -> Combiner:
    """Two folds at once: the accumulators of one, then those of the other."""
    split, count = len(first.identities), len(first.identities) + len(second.identities)

    def copy(node: Node, operands: list[Node]) -> Node:
        return node.with_operands(tuple(operands))

    def combine(*both: Node) -> list[Node]:
        left, right = both[:count], both[count:]
        return [
            *first.apply(left[:split], right[:split], copy),
            *second.apply(left[split:], right[split:], copy),
        ]

    joined = Combiner.of(f"{first}, {second}", first.identities + second.identities, combine)
    return replace(joined, parts=(first.parts or (first,)) + (second.parts or (second,)))


@cache
def locating(extreme: Primitive, dtype: DType) -> Combiner:
    """The maximum or minimum and its int64 index. NaN beats any number; of equals, the first."""
    apply = build.elementwise

    def combine(a: Node, a_index: Node, b: Node, b_index: Node) -> list[Node]:
        beats = apply(primitives.LESS, *((b, a) if extreme is primitives.MAXIMUM else (a, b)))
        ties = apply(primitives.EQUAL, a, b)
        if dtype.is_float:
            a_is_nan = apply(primitives.NOT_EQUAL, a, a)
            b_is_number = apply(primitives.EQUAL, b, b)
            beats = apply(primitives.OR, beats, apply(primitives.AND, a_is_nan, b_is_number))
            ties = apply(primitives.OR, ties, a_is_nan)
        comes_first = apply(primitives.LESS, a_index, b_index)
        wins = apply(primitives.OR, beats, apply(primitives.AND, ties, comes_first))
        return [
            apply(primitives.SELECT, wins, a, b),
            apply(primitives.SELECT, wins, a_index, b_index),
        ]

    identities = [*folding(extreme, dtype).identities, Literal.of(int64.highest, int64)]
    return Combiner.of(f"arg{extreme.name}", identities, combine)
