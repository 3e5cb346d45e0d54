"""Moving the work of some launches into the one that reads their results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tarry.backends.cuda.contractions import digits, points, substituted
from tarry.core import sizes
from tarry.core.sizes import Size
from tarry.schedule.indexing import Lookup, flatten_loops, lookup, variable
from tarry.schedule.kernel import (
    Argument,
    Indexed,
    Kernel,
    Load,
    Ranking,
    Read,
    Stage,
    Table,
    Term,
)
from tarry.schedule.launch import Array, Launch


class Uses:
    """Who writes and reads each array among some launches."""

    def __init__(self, launches: Sequence[Launch], kept: frozenset[Array]) -> None:
        self.launches, self.kept = launches, kept
        self.writers: defaultdict[Array, list[int]] = defaultdict(list)
        self.readers: defaultdict[Array | None, set[int]] = defaultdict(set)
        self.updates: dict[Array | None, int] = {}
        for position, launch in enumerate(launches):
            self.updates[launch.base] = position
            for array in launch.writes:
                self.writers[array].append(position)
            for used in (*launch.reads, launch.base):
                self.readers[used].add(position)

    def may_move(self, members: set[int], end: int) -> bool:
        """Whether only the chain needs their results, and their operands last until its end."""
        for member in members:
            launch = self.launches[member]
            kernel, whole = launch.kernel, flatten_loops(launch.kernel.loops)
            if launch.base is not None or kernel.ordered or kernel.find(Ranking):
                return False
            for store, array in zip(kernel.stores, launch.writes):
                is_whole = store.index == whole and array.count == points(kernel.loops)
                if not is_whole or array in self.kept or self.readers[array] - members - {end}:
                    return False
            if any(self.updates.get(array, end + 1) <= end for array in launch.reads):
                return False
        return True


def inlined(last: Launch, chain: Sequence[Launch], *, with_tables: bool) -> Launch | None:
    """`last`, computing what it read of the chain's arrays, and of any table if `with_tables`."""
    whole = _Inliner(last, chain, with_tables).launch()
    replaced = {array for launch in chain for array in launch.writes}
    return whole if replaced.isdisjoint(whole.reads) else None


class _Inliner:
    def __init__(self, last: Launch, chain: Sequence[Launch], with_tables: bool) -> None:
        self.last, self.chain, self.with_tables = last, chain, with_tables
        self.slots = {array: slot for slot, array in enumerate(last.arrays)}
        self.scalars = {position: slot for slot, position in enumerate(last.scalars)}
        self.definitions: dict[int, Table] = {}

    def launch(self) -> Launch:
        for number, member in enumerate(self.chain):
            kernel = self._adopted(member, f"m{number}").with_terms(self._expanded)
            for store, array in zip(kernel.stores, member.writes):
                table = Table(array.dtype, (store.value,), kernel.loops)
                self.definitions[self.slots.setdefault(array, len(self.slots))] = table
        kernel = self.last.kernel.with_terms(self._expanded)
        nodes = {node: None for each in (*self.chain, self.last) for node in each.nodes}
        return Launch(kernel, tuple(self.slots), tuple(self.scalars), tuple(nodes))

    def _adopted(self, launch: Launch, prefix: str) -> Kernel:
        """The kernel with the last launch's slots, and with names that no other kernel has."""
        kernel = launch.kernel
        nests = [kernel.loops, *(stage.loops for stage in kernel.find(Stage))]
        loops = {v: variable(prefix + v.name, v.extent) for nest in nests for v in nest}
        lookups: Mapping[Lookup, Lookup] = {
            each: lookup(prefix + each.name) for t in kernel.find(Indexed) for each in t.lookups
        }
        names: dict[sizes.Symbol, Size] = dict([*loops.items(), *lookups.items()])

        def rule(_: Term, term: Term) -> Term:
            if isinstance(term, Argument):
                slot = self.scalars.setdefault(launch.scalars[term.slot], len(self.scalars))
                return replace(term, slot=slot)
            if isinstance(term, Load):
                slot = self.slots.setdefault(launch.arrays[term.slot], len(self.slots))
                term = replace(term, slot=slot)
            if isinstance(term, Indexed):
                return replace(term, lookups=tuple(lookups[each] for each in term.lookups))
            return term

        return kernel.with_terms(rule).reindexed(
            lambda index: sizes.substitute(index, names), lambda nest: tuple(loops[v] for v in nest)
        )

    def _expanded(self, _: Term, term: Term) -> Term:
        if not isinstance(term, Load | Read) or term.lookups:
            return term
        table = self.definitions.get(term.slot) if isinstance(term, Load) else term.operands[0]
        if type(table) is not Table or (isinstance(term, Read) and not self.with_tables):
            return term
        return substituted(table.operands[0], digits(term.index, table.loops))
