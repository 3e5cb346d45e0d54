"""The cache of programs for lazy code: by exact graph first, and then by structure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tarry.core import options
from tarry.core.device import Device
from tarry.core.errors import TraceError
from tarry.core.picking import picker
from tarry.core.sizes import Symbol
from tarry.ir.graph import in_order, survey
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER
from tarry.runtime import causes, holders, log
from tarry.runtime.families import Family, Request, Variant
from tarry.runtime.programs import Prepared, prepare
from tarry.runtime.recording import Plan, Recording
from tarry.runtime.shelf import Shelf
from tarry.runtime.structure import Structure, with_numbers, work_of

# The cache is limited by the nodes of its programs. Machine code makes even the smallest
# program weigh something, so that about a thousand small ones fit.
CACHE_NODES = 250_000
PROGRAM_NODES = 200
# What a graph weighs beyond its nodes if it has no program of its own.
ENTRY_NODES = 20
# Ways of holding one graph's nodes, and programs for that graph, to remember.
VARIANTS = 32

_NONE: frozenset[int] = frozenset()


@dataclass(slots=True)
class _Bound:
    program: Prepared
    sizes: dict[Symbol, int]


class _Entry:
    """All that is remembered of one graph, on one device, fused or not."""

    __slots__ = (
        "arrange",
        "inputs",
        "key",
        "patience",
        "plans",
        "programs",
        "scalars",
        "unheld_counts",
    )

    def __init__(self, key: Hashable, found: list[Node], roots: Sequence[Node]) -> None:
        """`found` is from `survey`. The first graph's order of operations serves for them all."""
        self.key = key
        self.unheld_counts = holders.unheld_counts(found)
        recording = Recording(in_order(roots), roots)
        if any(node.primitive is PARAMETER for node in recording.capture.inputs):
            raise _traced_value()
        places = {node: place for place, node in enumerate(found)}
        self.arrange = picker([places[node] for node in recording.nodes])
        """From the nodes as they are found to those of a recording."""
        self.inputs = [places[node] for node in recording.capture.inputs]
        self.scalars = [places[node] for node in recording.capture.scalars]
        self.plans: dict[tuple[bool, ...], Plan] = {}
        self.programs: dict[Variant, _Bound] = {}
        self.patience: float = math.inf
        """The runs of a general program that are left before it gets programs of its own."""


class ProgramCache:
    def __init__(self, limit: int) -> None:
        self._owners: Shelf[_Entry] = Shelf(limit)
        # Graphs that a general program serves come and go in numbers, and must not oust the rest.
        self._guests: Shelf[_Entry] = Shelf(limit // 10)
        self._families: Shelf[Family] = Shelf(limit)

    def run(self, roots: Sequence[Node], device: Device) -> None:
        """Compute distinct pending nodes, and whatever else is worth keeping, and settle them."""
        found, parts = survey(roots)
        parts += device, options.current().fuse
        key = tuple(parts)
        entry = self._owners.get(key) or self._guests.get(key) or _Entry(key, found, roots)

        is_held = holders.held(found, entry.unheld_counts)
        nodes = entry.arrange(found)
        plan = entry.plans.get(is_held)
        if plan is None:
            if len(entry.plans) >= VARIANTS:
                entry.plans.clear()
            held = set(itertools.compress(found, is_held))
            plan = entry.plans[is_held] = Plan.of(Recording(nodes, roots), held)

        variant = (plan.outputs, plan.donated(nodes) if plan.dying else _NONE)
        bound = entry.programs.get(variant)
        if bound is None or (bound.sizes and entry.patience <= 0):
            bound = self._find(entry, Recording(nodes, roots), plan, variant, device)
        entry.patience -= 1

        inputs, scalars = [], []
        for place in entry.inputs:
            inputs.append(found[place].payload)
        for place in entry.scalars:
            scalars.append(found[place].payload)
        buffers = bound.program.run(inputs, scalars, bound.sizes, nodes)
        for position, buffer in zip(plan.outputs, buffers):
            nodes[position].settle(buffer)

    def _find(
        self, entry: _Entry, recording: Recording, plan: Plan, variant: Variant, device: Device
    ) -> _Bound:
        nodes, roots = recording.nodes, recording.capture.outputs
        structure = Structure(nodes, roots)
        if not set(map(type, structure.numbers)) <= {int}:
            raise _traced_value()
        key = (structure.key, device, options.current().fuse)
        known = self._families.get(key)
        family = known or Family(key, structure)
        relations = family.relations
        values = None if entry.patience <= 0 else family.admit(structure.numbers, nodes)

        def cause() -> str | None:
            if not log.is_enabled():
                return None
            if known is None:
                return causes.new_structure(key, nodes, [each.key for each in self._families])
            if family.relations is not relations:
                return causes.new_numbers(family, structure, nodes)
            if entry.patience <= 0:
                return causes.RECURRING
            if values is None and not entry.programs:
                return causes.EVICTED
            is_planned = any(each == variant for each, _ in family.programs)
            return causes.NEW_MAGNITUDE if is_planned else causes.new_variant(variant, len(roots))

        if values is None:
            bound = _Bound(prepare(plan.graph(recording), device, variant[1], cause()), {})
        else:
            work = work_of(nodes, roots)
            general = family.program_for(variant, structure.numbers, work)
            if isinstance(general, Request):
                graph = with_numbers(plan.graph(recording), general.numbers)
                general = family.add(variant, general, prepare(graph, device, variant[1], cause()))
            bound = _Bound(general.program, dict(zip(general.symbols, values)))
            entry.patience = min(entry.patience, family.patience(work))

        if len(entry.programs) >= VARIANTS:
            del entry.programs[next(iter(entry.programs))]
        entry.programs[variant] = bound
        each = len(nodes) + PROGRAM_NODES
        self._families.put(family, (1 + len(family.programs)) * each)
        if owned := sum(not bound.sizes for bound in entry.programs.values()):
            self._guests.discard(entry)
            self._owners.put(entry, owned * each)
        else:
            self._guests.put(entry, len(nodes) + ENTRY_NODES)
        return bound


def _traced_value() -> TraceError:
    return TraceError(
        "this tensor has no value: it depends on the arguments of a function that `ty.compile` "
        "traced. Return it from that function, and read the result"
    )
