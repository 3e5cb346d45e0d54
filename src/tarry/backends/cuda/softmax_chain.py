"""Recognising attention, however it was written and however fusion shared it among kernels.

Starting from the product with the values, the weights' definition is followed back through
memory and tables, until it is one term. That has to be `exp(score - shift) / divisor`, where the
shift is any function of the greatest score, and the divisor of the sum of those exponentials.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tarry.backends.cuda.contractions import (
    applies,
    digits,
    loads_in,
    points,
    products_of,
    substituted,
    with_loops_apart,
)
from tarry.core import sizes
from tarry.core.sizes import Size, Variable
from tarry.ir import combiners, primitives
from tarry.ir.primitives import Primitive
from tarry.schedule.indexing import Lookup, flatten_loops, lookup, variable
from tarry.schedule.kernel import (
    Argument,
    Fold,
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

# The scores, their peak, the exponentials, their sum and the weights may each have a launch.
LONGEST_CHAIN = 5


class Attention(NamedTuple):
    launch: Launch
    """The product with the values, whose weights are computed in place."""
    fold: Fold
    """Over the keys."""
    value: Term
    dot: Fold
    """Of a query and a key."""
    score: Term
    peak: Fold
    shift: Term
    total: Fold
    divisor: Term


class Chains:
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

    def attention_at(self, position: int) -> tuple[Attention, set[int]] | None:
        """The attention that ends at this launch, and the earlier launches that it replaces."""
        launch = self.launches[position]
        sums = [fold for fold in launch.kernel.find(Fold) if products_of(fold)]
        if not sums or launch.kernel.ordered or launch.base is not None:
            return None
        for factor in sums[-1].operands[0].operands:
            members = set() if len(sums) > 1 else self._behind(launch, factor)
            if not self._may_move(members, position):
                continue
            chain = [self.launches[each] for each in sorted(members)]
            if not any(_has_peak(each.kernel) for each in (*chain, launch)):
                continue
            whole = _Inliner(launch, chain).launch()
            replaced = {array for each in chain for array in each.writes}
            if replaced.isdisjoint(whole.reads) and (found := _matched(whole)) is not None:
                return found, members
        return None

    def _behind(self, launch: Launch, factor: Term) -> set[int]:
        """The launches from a nearby sum of products to `factor`."""

        def search(arrays: Sequence[Array], reach: int) -> set[int]:
            found: set[int] = set()
            for array in dict.fromkeys(arrays) if reach else ():
                if len(self.writers[array]) == 1 and array not in self.kept:
                    (writer,) = self.writers[array]
                    source = self.launches[writer]
                    if any(map(products_of, source.kernel.find(Fold))):
                        found.add(writer)
                    elif earlier := search(source.reads, reach - 1):
                        found |= {writer, *earlier}
            return found

        return search([launch.arrays[load.slot] for load in loads_in(factor)], LONGEST_CHAIN)

    def _may_move(self, members: set[int], end: int) -> bool:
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


def _has_peak(kernel: Kernel) -> bool:
    return any(
        f.combiner == combiners.folding(primitives.MAXIMUM, f.dtype) for f in kernel.find(Fold)
    )


class _Inliner:
    """Puts the definitions of a chain's arrays, and of all tables, where they are read."""

    def __init__(self, last: Launch, chain: Sequence[Launch]) -> None:
        self.last, self.chain = last, chain
        self.slots = {array: slot for slot, array in enumerate(last.arrays)}
        self.scalars = {position: slot for slot, position in enumerate(last.scalars)}
        self.definitions: dict[int, Table] = {}

    def launch(self) -> Launch:
        for number, member in enumerate(self.chain):
            kernel = self._adopted(member, f"m{number}").with_terms(self._expanded)
            for store, array in zip(kernel.stores, member.writes):
                table = Table(array.dtype, (store.value,), kernel.loops)
                self.definitions[self.slots.setdefault(array, len(self.slots))] = table
        kernel = with_loops_apart(self.last.kernel.with_terms(self._expanded))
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
        if type(table) is not Table:
            return term
        return substituted(table.operands[0], digits(term.index, table.loops))


def _matched(launch: Launch) -> Attention | None:
    fold, *others = _stages([store.value for store in launch.kernel.stores])
    if others or not isinstance(fold, Fold):
        return None
    if len(products_of(fold)) != 1 or len(fold.loops) != 1:
        return None
    (key,) = fold.loops
    weight, value = sorted(products_of(fold)[0], key=lambda factor: not _stages([factor]))
    if _stages([value]) or not applies(weight, primitives.DIVIDE):
        return None
    exponential, divisor = weight.operands
    if not applies(exponential, primitives.EXP):
        return None
    if not applies(exponential.operands[0], primitives.SUBTRACT):
        return None
    score, shift = exponential.operands[0].operands
    dots, peaks, totals = (_stages([term]) for term in (score, shift, divisor))
    if (
        not len(dots) == len(peaks) == len(totals) == 1
        or key in shift.variables | divisor.variables
    ):
        return None
    (dot,), (peak,), (total,) = dots, peaks, totals
    if not (isinstance(dot, Fold) and isinstance(peak, Fold) and isinstance(total, Fold)):
        return None
    is_attention = (
        len(products_of(dot)) == len(dot.loops) == 1
        and not _stages(dot.operands)
        and dot.dtype is peak.dtype is total.dtype is fold.dtype
        and _folds(peak, primitives.MAXIMUM, score, key)
        and _folds(total, primitives.ADD, exponential, key)
    )
    if not is_attention:
        return None
    return Attention(launch, fold, value, dot, score, peak, shift, total, divisor)


def _stages(roots: Sequence[Term]) -> list[Term]:
    """The outermost stages under `roots`."""
    found: dict[Term, None] = {}
    seen, pending = set(roots), list(roots)
    while pending:
        term = pending.pop()
        if isinstance(term, Stage):
            found[term] = None
            continue
        pending += [operand for operand in term.operands if operand not in seen]
        seen.update(term.operands)
    return list(found)


def _folds(fold: Fold, primitive: Primitive, term: Term, key: Variable) -> bool:
    """Whether `fold` combines `term` over all the keys."""
    if type(fold) is not Fold or fold.combiner != combiners.folding(primitive, term.dtype):
        return False
    if [loop.extent for loop in fold.loops] != [key.extent]:
        return False
    return fold.operands[0] is substituted(term, {key: fold.loops[0]})
