"""From the nodes that a trace recorded to a graph, and the data and numbers that it takes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from tarry.core import sizes
from tarry.core.buffer import Buffer
from tarry.core.dtypes import float64
from tarry.core.errors import TraceError
from tarry.core.guards import Guards, Place
from tarry.core.sizes import Expression
from tarry.frontend.storage import HostNumber
from tarry.ir import build, primitives
from tarry.ir.attributes import map_expressions
from tarry.ir.graph import Graph, in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA, SCALAR, SLICE
from tarry.runtime.evaluate import graph_lock

_IN_GRAPHS = {
    operator.add: primitives.ADD,
    operator.sub: primitives.SUBTRACT,
    operator.mul: primitives.MULTIPLY,
    operator.truediv: primitives.DIVIDE,
    operator.floordiv: primitives.FLOOR_DIVIDE,
    operator.mod: primitives.REMAINDER,
    operator.pow: primitives.POWER,
    operator.neg: primitives.NEGATE,
    abs: primitives.ABS,
}


class Assembly:
    """Data becomes further inputs, and scalars get their positions."""

    def __init__(self, outputs: Sequence[Node], inputs: int, guards: Guards) -> None:
        self.constants: list[Buffer] = []
        self.scalars: list[Any] = []
        self.computed_scalars: list[tuple[int, int]] = []
        self._guards = guards
        self._late: dict[int, Node] = {}
        self._known = known = guards.solved()
        copies: dict[Node, Node] = {}
        with graph_lock():
            for node in in_order(outputs):
                copy = node.with_operands(tuple([copies[each] for each in node.operands]))
                if known:
                    copy.shape, copy.attributes = self._solved((node.shape, node.attributes))
                if node.primitive is DATA:
                    copy = build.parameter(inputs + len(self.constants), node.shape, node.dtype)
                    self.constants.append(node.payload)
                elif type(node.payload) is HostNumber and node.payload.place in guards.late:
                    value = build.convert(self._late_number(node), node.dtype)
                    copy = build.broadcast(value, copy.shape)
                elif node.primitive is SCALAR:
                    self._number(copy)
                elif node.primitive is SLICE:
                    # One that only respelled a shape has nothing left to do.
                    starts, steps = copy.attributes
                    copy = build.slice_(copy.operands[0], starts, steps, copy.shape)
                    copy.source = copy.source or node.source
                copies[node] = copy
        self.graph = Graph.of(copies[node] for node in outputs)

    def _solved(self, value: Any) -> Any:
        return map_expressions(value, lambda size: sizes.substitute(size, self._known))

    def _number(self, scalar: Node) -> Node:
        if isinstance(scalar.payload, HostNumber):
            self.computed_scalars.append((len(self.scalars), scalar.payload.place))
        self.scalars.append(scalar.payload)
        scalar.payload = len(self.scalars) - 1
        return scalar

    def _late_number(self, scalar: Node) -> Node:
        """A number made from a measured size. The host is past by then, so the graph does it."""
        guards, wanted = self._guards, {scalar.payload.place}
        for place in sorted(guards.late, reverse=True):
            if place in wanted:
                operands = guards.steps[place - guards.floats].operands
                wanted.update(each.number for each in operands if type(each) is Place)
        for place in sorted((wanted & guards.late) - self._late.keys()):
            function, operands, _ = guards.steps[place - guards.floats]
            nodes = list(map(self._operand, operands))
            if function is int or isinstance(function, functools.partial):
                self._late[place] = nodes[0]  # A size, or the fitting of a number to a dtype.
            elif function in _IN_GRAPHS:
                wide = [build.convert(node, float64) for node in nodes]
                self._late[place] = build.elementwise(_IN_GRAPHS[function], *wide)
            else:
                raise TraceError(
                    f"cannot take {function.__name__} of a size that depends on values: make it "
                    "a tensor with ty.asarray first",
                    source=scalar.source or ...,
                )
        return self._late[scalar.payload.place]

    def _operand(self, operand: Any) -> Node:
        if isinstance(operand, Expression):
            return build.size(self._solved(operand), ())
        if type(operand) is not Place:
            return build.constant(float(operand), (), float64)
        late = self._late.get(operand.number)
        return late or self._number(build.scalar(HostNumber(operand.number), (), float64))
