"""Tapes: the history that a gradient needs, kept although evaluation drops it.

A tape is open while a function is being differentiated. It costs nothing as nodes are recorded:
it catches up just before some of them are evaluated, and once more at the end. Tapes are shared
by all threads, since the function may hand its tensors to another one.

Whoever settles a node, or puts a `data` node in another's place, must first tell the open tapes.
Hold the graph lock for anything here that walks a graph.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tarry.core.buffer import Buffer
from tarry.core.source import Source
from tarry.ir.node import Node
from tarry.ir.primitives import CONVERT, DATA, HOST_CALL
from tarry.ir.term import Term

_serial = operator.attrgetter("serial")


class Definition(NamedTuple):
    """How a value was made, as far as its derivative goes."""

    operation: Hashable
    """A primitive, the name of a composite, or a user's rule."""
    operands: tuple[Node, ...]
    attributes: tuple[Any, ...] = ()
    source: Source | None = None


class Marked(Node):
    """Its operand's value, with another definition for a tape to follow.

    To everything else it is a conversion that changes nothing, and so is a copy of it.
    """

    __slots__ = ("definition",)

    def __init__(self, value: Node, definition: Definition) -> None:
        super().__init__(CONVERT, (value,), (), value.shape, value.dtype)
        self.definition: Definition | None = definition

    def settle(self, buffer: Buffer) -> None:
        super().settle(buffer)
        self.definition = None


def definition_of(node: Node) -> Definition:
    if type(node) is Marked and node.definition is not None:
        return node.definition._replace(source=node.source)
    # A tuple of its own, or evaluation would not see that the operands are held, and reuse them.
    return Definition(node.primitive, (*node.operands,), node.attributes, node.source)


class Tape:
    """The definition of each value that varies with some seeds."""

    def __init__(self, seeds: Sequence[Node], is_shared: bool) -> None:
        """Nothing may have been made from the seeds yet.

        If it `is_shared`, they include a module's weights, which threads that have nothing to do
        with this gradient may be using.
        """
        self.definitions: dict[Node, Definition | None] = dict.fromkeys(seeds)
        self.thread, self.is_shared = threading.get_ident(), is_shared
        self._oldest = min(map(_serial, seeds), default=float("inf"))

    def follow(self, roots: Iterable[Node]) -> None:
        """Take in the pending nodes behind `roots`."""
        known, oldest = self.definitions, self._oldest
        found: dict[Node, Definition] = {}
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            if node.operands and node.serial > oldest and node not in known and node not in found:
                definition = found[node] = definition_of(node)
                waiting += node.operands
                if type(node) is Marked:
                    waiting += definition.operands
        for node in sorted(found, key=_serial):
            can_vary = node.dtype.is_inexact or node.primitive is HOST_CALL
            if can_vary and not known.keys().isdisjoint(found[node].operands):
                known[node] = found[node]


tapes: list[Tape] = []
"""The open tapes. Testing it for truth is all that other code pays when there are none."""


def remember(roots: Sequence[Node]) -> None:
    """Keep what the open tapes need of the history of `roots`, which is about to be dropped."""
    for tape in tapes:
        tape.follow(roots)


def is_differentiated(*nodes: Node) -> bool:
    """Whether any of these values is followed by a tape that this thread must be working for."""
    remember(nodes)
    ours = [tape for tape in tapes if tape.thread == threading.get_ident() or not tape.is_shared]
    return any(node in tape.definitions for tape in ours for node in nodes)


def is_differentiating() -> bool:
    """Whether this thread has a tape open, or may be using the weights that another's is on."""
    return any(tape.is_shared or tape.thread == threading.get_ident() for tape in tapes.copy())


def successor(node: Node, buffer: Buffer) -> Node:
    """A `data` node for the evaluated `node`'s value, which the open tapes know to be that."""
    made = Node(DATA, (), (), node.shape, node.dtype, buffer)
    for tape in tapes:
        if node in tape.definitions:
            tape.definitions[made] = Definition(CONVERT, (node,))
    return made


def composite(name: str, result: Term, *operands: Term, axes: tuple[int, ...] = ()) -> Term:
    """`result`, to be differentiated by the rule of that name and not by its formula.

    That is for a formula whose own derivative is slow, or is wrong at a kink or an infinity.
    """
    if not tapes or not result.dtype.is_inexact:
        return result
    definition = Definition(name, tuple([each.node for each in operands]), (axes,))
    return Term(Marked(result.node, definition))


def level_at_zero(norm: Term) -> Term:
    """A norm, given the subgradient 0 where it is 0."""
    return composite("norm", norm, norm)
