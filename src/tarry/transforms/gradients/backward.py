"""The backward pass: from the cotangents of some values on a tape to those of its seeds."""

from __future__ import annotations

import copy
import functools
import heapq
from collections.abc import Hashable, Iterable, Sequence

from tarry.core.device import Device
from tarry.core.source import Source
from tarry.frontend import storage
from tarry.ir import build, primitives
from tarry.ir.node import Node
from tarry.ir.tape import Definition, Tape
from tarry.ir.term import Term
from tarry.runtime.evaluate import evaluate, graph_lock
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.cotangents import Cotangent, Masked, Product, Total
from tarry.transforms.gradients.rules import RULES
from tarry.transforms.gradients.step import Restated, Step

_TAKE_PRODUCTS = (primitives.TRANSPOSE, primitives.BROADCAST, primitives.SLICE)
_VIEWS = (primitives.RESHAPE, primitives.TRANSPOSE, primitives.SLICE)


def pull_back(
    tape: Tape, given: Iterable[tuple[Node, Node]], seeds: Sequence[Node], device: Device
) -> list[Node]:
    """The cotangent of each seed, `given` those of some values. A narrow float's is float32."""
    walk = _Walk(tape, device)
    for value, cotangent in given:
        walk.send(value, Term(build.convert(cotangent, terms.wide(value.dtype))))
    walk.run()
    return [walk.total_of(seed).dense().node for seed in seeds]


class _Walk:
    """It takes the newest value first, since by then all that value's users have had their turn."""

    def __init__(self, tape: Tape, device: Device) -> None:
        self._tape = copy.copy(tape)
        # Restated steps are added, and the tape may be walked again.
        self._definitions = self._tape.definitions = tape.definitions.copy()
        self._device = device
        self._totals: dict[Node, Total] = {}
        self._waiting: list[tuple[int, Node, Definition]] = []
        self._source: Source | None = None
        self._may_flush = storage.active_recording() is None and not storage.is_paused()
        self._flushed_at: tuple[Source | None, object] | None = None

    @functools.cached_property
    def _first_readings(self) -> dict[Node, Node]:
        """For each reading of a view, the oldest node that is the same view of the same value.

        Every part of a split reads the view afresh, and their patches must meet to be joined.
        """
        first: dict[Node, Node] = {}
        known: dict[Hashable, Node] = {}
        for node in sorted(self._definitions, key=lambda each: each.serial):
            if (definition := self._definitions[node]) and definition.operation in _VIEWS:
                operation, (operand,), attributes, _ = definition
                key = (operation, first.get(operand, operand), attributes, node.shape)
                first[node] = known.setdefault(key, node)
        return first

    def total_of(self, node: Node) -> Total:
        if node not in self._totals:
            self._totals[node] = Total(node.shape, terms.wide(node.dtype))
            if definition := self._definitions[node]:
                heapq.heappush(self._waiting, (-node.serial, node, definition))
        return self._totals[node]

    def send(self, node: Node, cotangent: Cotangent) -> None:
        if node not in self._definitions:
            return
        if isinstance(cotangent, list):
            node = self._first_readings.get(node, node)
        definition = self._definitions[node]
        # Recorded now, a product lets go of its factors sooner.
        if isinstance(cotangent, Product) and not (
            definition and definition.operation in _TAKE_PRODUCTS
        ):
            cotangent = cotangent.dense()
        if isinstance(cotangent, (Term, Masked)):
            made = cotangent.node if isinstance(cotangent, Term) else cotangent.value.node
            made.source = made.source or self._source
        self.total_of(node).add(cotangent)

    def run(self) -> None:
        while self._waiting:
            _, node, definition = heapq.heappop(self._waiting)
            # Only the last node of an operation knows the user's line, and it comes first here.
            self._source = definition.source or self._source
            if self._may_flush:
                self._flush_if_deep(node, definition)
            self._step_back(node, definition, self._totals.pop(node))

    def _step_back(self, node: Node, definition: Definition, total: Total) -> None:
        operation, inputs = definition.operation, definition.operands
        needs = [each in self._definitions for each in inputs]
        step = Step(node, inputs, definition.attributes, needs, self._source)
        rule = operation if callable(operation) else RULES.get(operation)
        if rule is None:
            raise step.refusal(str(operation))
        found = rule(step, total)
        if isinstance(found, Restated):
            with graph_lock():
                self._tape.follow([found.value.node])
            self.send(found.value.node, total.masked())
            return
        for operand, cotangent in zip(inputs, found):
            if cotangent is not None:
                self.send(operand, cotangent)

    def _flush_if_deep(self, node: Node, definition: Definition) -> None:
        """Cut a long chain as the forward pass does, so that a loop's pieces are one program."""
        depth = max([each.depth for each in self._totals[node].nodes()], default=0)
        load, place = depth / storage.MAX_DEPTH, (self._source, definition.operation)
        if load > 1 and (load > storage.MAX_OVERLOAD or self._flushed_at in (None, place)):
            self._flushed_at = place
            evaluate(
                [each for total in self._totals.values() for each in total.nodes()], self._device
            )
