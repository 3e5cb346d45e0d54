"""Evaluation: pending nodes become data, by way of a cache of programs."""

from __future__ import annotations

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tarry.core import options
from tarry.core.device import Device
from tarry.core.errors import TraceError
from tarry.ir.graph import Capture, Graph, in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA, PARAMETER, SIZE
from tarry.runtime import holders, retention
from tarry.runtime.programs import FALLIBLE, Prepared, prepare

# The cache is limited by the nodes of its programs. Machine code makes even the smallest
# program weigh something, so that about a thousand small ones fit.
CACHE_NODES = 250_000
PROGRAM_NODES = 200
# Ways of holding one graph's nodes, and programs for that graph, to remember.
VARIANTS = 32

_INPUTS = (DATA, PARAMETER)


class Recording:
    """The graph behind some nodes, and a census of who else refers to it."""

    __slots__ = ("capture", "census", "nodes")

    def __init__(self, roots: Sequence[Node]) -> None:
        nodes = in_order(roots)
        self.census = holders.Census(nodes)
        self.capture = Capture(nodes, roots)
        # Equal keys put corresponding nodes at equal positions in this list.
        self.nodes = self.capture.inputs + [node for node in nodes if node.primitive not in _INPUTS]


class Plan(NamedTuple):
    """What to do with a graph whose nodes are held in one particular way."""

    outputs: tuple[int, ...]
    """Positions among a recording's nodes: the roots, then the intermediates to keep."""
    dying: tuple[int, ...]
    """The inputs whose nodes nothing can reach afterwards."""

    @staticmethod
    def of(recording: Recording, is_held: Sequence[bool]) -> Plan:
        nodes, roots = recording.nodes, recording.capture.outputs
        held = set(itertools.compress(nodes, is_held))
        kept = retention.worth_keeping(nodes, set(roots), held)
        reachable = retention.still_reachable(nodes, kept.union(roots), held)
        positions = {node: position for position, node in enumerate(nodes)}
        return Plan(
            (*(positions[root] for root in roots), *sorted(positions[node] for node in kept)),
            tuple(positions[node] for node in recording.capture.inputs if node not in reachable),
        )

    def donated(self, recording: Recording) -> frozenset[int]:
        nodes = recording.nodes
        return frozenset([each for each in self.dying if holders.owns_buffer(nodes[each])])

    def graph(self, recording: Recording) -> Graph:
        outputs = [recording.nodes[position] for position in self.outputs]
        return Capture(recording.capture.nodes, outputs).graph()


class _Entry:
    """All that is remembered of one graph, on one device, fused or not."""

    __slots__ = ("checks", "key", "plans", "programs", "unheld_counts")

    def __init__(self, key: Hashable, nodes: Sequence[Node]) -> None:
        self.key = key
        self.unheld_counts = holders.unheld_counts(nodes)
        self.checks = [each for each, node in enumerate(nodes) if node.primitive in FALLIBLE]
        self.plans: dict[tuple[bool, ...], Plan] = {}
        self.programs: dict[tuple[tuple[int, ...], frozenset[int]], Prepared] = {}


class ProgramCache:
    """Programs by graph, device, fusion, outputs and donated inputs. The least recent go first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[Hashable, _Entry] = {}
        # Ordered by use. It is keyed by entry because hashing a graph's key takes time.
        self._weights: OrderedDict[_Entry, int] = OrderedDict()

    def run(self, recording: Recording, device: Device) -> None:
        """Compute the recording's roots, and whatever else is worth keeping, and settle them."""
        capture, nodes = recording.capture, recording.nodes
        key = (capture.key, device, options.current().fuse)
        entry = self._entries.get(key) or _Entry(key, nodes)

        is_held = recording.census.held(nodes, entry.unheld_counts)
        plan = entry.plans.get(is_held)
        if plan is None:
            if len(entry.plans) >= VARIANTS:
                entry.plans.clear()
            plan = entry.plans[is_held] = Plan.of(recording, is_held)

        for node in capture.inputs:
            if node.primitive is not DATA:
                raise _traced_value()
        donated = plan.donated(recording)
        program = entry.programs.get((plan.outputs, donated))
        if program is None:
            if any(map(_is_symbolic, nodes)):
                raise _traced_value()
            program = prepare(plan.graph(recording), device, donated)
            self._add(entry, (plan.outputs, donated), program)
        self._weights.move_to_end(entry)

        buffers = program.run(
            [node.payload for node in capture.inputs],
            [node.payload for node in capture.scalars],
            {},
            [nodes[position].source for position in entry.checks],
        )
        for position, buffer in zip(plan.outputs, buffers):
            nodes[position].settle(buffer)

    def _add(
        self, entry: _Entry, variant: tuple[tuple[int, ...], frozenset[int]], program: Prepared
    ) -> None:
        if len(entry.programs) >= VARIANTS:
            del entry.programs[next(iter(entry.programs))]
        entry.programs[variant] = program
        self._weights[entry] = len(entry.programs) * (len(entry.unheld_counts) + PROGRAM_NODES)
        self._weights.move_to_end(entry)
        self._entries[entry.key] = entry
        excess = sum(self._weights.values()) - self._limit
        while excess > 0 and len(self._weights) > 1:
            oldest = next(iter(self._weights))
            self._entries.pop(oldest.key, None)
            excess -= self._weights.pop(oldest)


def _is_symbolic(node: Node) -> bool:
    extents = node.shape + node.attributes if node.primitive is SIZE else node.shape
    return not all(isinstance(extent, int) for extent in extents)


def _traced_value() -> TraceError:
    return TraceError(
        "this tensor has no value: it depends on the arguments of a function that `ty.compile` "
        "traced. Return it from that function, and read the result"
    )


cache = ProgramCache(CACHE_NODES)
# Settling a node changes the graph under anyone who is walking it, and a donated input can be
# used only once. It is reentrant for the sake of finalisers and signal handlers.
_lock = threading.RLock()


def graph_lock() -> threading.RLock:
    """The lock to hold while walking pending nodes that another thread might evaluate."""
    return _lock


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def evaluate(nodes: Sequence[Node], device: Device) -> None:
    """Settle each of `nodes` into a `data` node. A late error is left in its buffer's `error`.

    Reference counts tell who else holds their history, so the caller should keep no stray
    reference to a node that ought to be dead: that costs a stored intermediate or a copy.
    """
    with _lock:
        roots = [node for node in dict.fromkeys(nodes) if node.primitive is not DATA]
        if roots:
            cache.run(Recording(roots), device)
