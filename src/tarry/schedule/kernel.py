"""The loop form: a kernel is parallel loops around stores of scalar terms.

A term does not say where it is computed. It knows which loop variables it depends on, and belongs
just inside the innermost of them. The stages of a row kernel follow from that alone: in a softmax
the maximum depends only on the row, so it is found before the loop along the row begins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.primitives import Primitive
from tarry.schedule.indexing import Lookup, variables_of

Loops: TypeAlias = tuple[Variable, ...]
T = TypeVar("T")

_terms: WeakValueDictionary[object, Any] = WeakValueDictionary()


class _Interned(type):
    """Equal terms are one object, so sharing is found for free and kernels compare cheaply."""

    def __call__(cls: type[T], *arguments: Any, **keywords: Any) -> T:
        made: Any = type.__call__(cls, *arguments, **keywords)
        key = (cls, *vars(made).values())
        term: T | None = _terms.get(key)
        if term is None:
            # Finished before it is shared, since another thread may be scheduling too.
            vars(made)["variables"] = made.free_variables()
            term = _terms.setdefault(key, made)
        return term


@dataclass(frozen=True, eq=False)
class Term(metaclass=_Interned):
    dtype: DType
    operands: tuple[Term, ...]
    variables: frozenset[Variable] = field(init=False, repr=False)

    def free_variables(self) -> frozenset[Variable]:
        return frozenset().union(*(operand.variables for operand in self.operands))


@dataclass(frozen=True, eq=False)
class Constant(Term):
    literal: Literal


@dataclass(frozen=True, eq=False)
class Argument(Term):
    """One of the launch's scalars: float64 for any float, and int64 for the rest."""

    slot: int


@dataclass(frozen=True, eq=False)
class Apply(Term):
    primitive: Primitive


@dataclass(frozen=True, eq=False)
class Indexed(Term):
    """A term with an index. Its last operands are the values of the lookups in that index."""

    index: Size
    lookups: tuple[Lookup, ...]

    @property
    def looked_up(self) -> Iterator[tuple[Lookup, Term]]:
        return zip(self.lookups, self.operands[len(self.operands) - len(self.lookups) :])

    def free_variables(self) -> frozenset[Variable]:
        return super().free_variables() | variables_of(self.index)

    def stride(self, loop: Variable) -> Size | None:
        """How far the index moves with each step of `loop`, if that is always the same."""
        if any(loop in term.variables for _, term in self.looked_up):
            return None
        return sizes.coefficient_of(self.index, loop)


@dataclass(frozen=True, eq=False)
class Position(Indexed):
    """The index itself, as int64."""


@dataclass(frozen=True, eq=False)
class Load(Indexed):
    slot: int


@dataclass(frozen=True, eq=False)
class Panels(Load):
    """A load of weights that were laid out for this kernel, in whole panels of `width` features."""

    width: int


@dataclass(frozen=True, eq=False)
class Read(Indexed):
    """An element of the table that is the first operand."""


@dataclass(frozen=True, eq=False)
class Scattered(Indexed):
    """The whole value of a store, which puts its first operand at this index instead of its own.

    Points may collide, so the loops that the lookups stand for run in order.
    """

    combiner: Combiner | None


@dataclass(frozen=True, eq=False)
class Stage(Term):
    """A term with loops of its own, which its operands may depend on."""

    loops: Loops

    def free_variables(self) -> frozenset[Variable]:
        extents = variables_of(*(loop.extent for loop in self.loops))
        return (super().free_variables() | extents).difference(self.loops)


@dataclass(frozen=True, eq=False)
class Table(Stage):
    """The operand at every point of the loops, row-major, in the thread's scratch memory."""


@dataclass(frozen=True, eq=False)
class Ranking(Table):
    """A table of the int64 positions that put the operand's values in order."""


@dataclass(frozen=True, eq=False)
class Fold(Stage):
    """The operands, combined over every point of the loops. `Result` picks an accumulator."""

    combiner: Combiner
    is_matrix_product: bool = False
    """A sum of products whose factors are reused enough to be worth packing and tiling."""
    is_convolution: bool = False
    """A sum of products whose second factor is a weight, which every position reads again."""


@dataclass(frozen=True, eq=False)
class Scan(Fold):
    """The whole value of a store, which is made after every step of the fold's loop."""


@dataclass(frozen=True, eq=False)
class Result(Term):
    accumulator: int


@dataclass(frozen=True)
class Store:
    slot: int
    index: Size
    value: Term


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Every term under `roots` once, operands first."""
    done: dict[Term, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            done[term] = None
        elif term not in done:
            pending.append((term, True))
            pending.extend((operand, False) for operand in reversed(term.operands))
    return list(done)


def rewrite(roots: Iterable[Term], rule: Callable[[Term, Term], Term]) -> list[Term]:
    """Replace each term by `rule(term, term with rewritten operands)`."""
    roots = list(roots)
    rewritten: dict[Term, Term] = {}
    for term in in_order(roots):
        operands = tuple(rewritten[operand] for operand in term.operands)
        rewritten[term] = rule(
            term, term if operands == term.operands else replace(term, operands=operands)
        )
    return [rewritten[root] for root in roots]


@dataclass(frozen=True)
class Kernel:
    """Stores at every point of `loops`. Points are independent, except along `ordered` loops.

    Arrays and scalars are known by slot, so that one kernel serves every layer of a model.
    """

    loops: Loops
    stores: tuple[Store, ...]

    @cached_property
    def terms(self) -> list[Term]:
        return in_order(store.value for store in self.stores)

    def find(self, kind: type[T]) -> list[T]:
        return [term for term in self.terms if isinstance(term, kind)]

    @cached_property
    def indices(self) -> list[Size]:
        return [each.index for each in self.stores] + [each.index for each in self.find(Indexed)]

    @cached_property
    def ordered(self) -> frozenset[Variable]:
        """The loops whose points must run one after another."""
        ordered = {loop for scan in self.find(Scan) for loop in scan.loops}
        for scattered in self.find(Scattered):
            ordered |= {loop for loop in self.loops if scattered.stride(loop) in (0, None)}
        return frozenset(ordered)

    def with_terms(self, rule: Callable[[Term, Term], Term]) -> Kernel:
        values = rewrite((store.value for store in self.stores), rule)
        stores = (replace(store, value=value) for store, value in zip(self.stores, values))
        return Kernel(self.loops, tuple(stores))

    def reindexed(
        self, on_index: Callable[[Size], Size], on_loops: Callable[[Loops], Loops]
    ) -> Kernel:
        def rule(_: Term, term: Term) -> Term:
            if isinstance(term, Indexed):
                return replace(term, index=on_index(term.index))
            return replace(term, loops=on_loops(term.loops)) if isinstance(term, Stage) else term

        stores = self.with_terms(rule).stores
        return Kernel(
            on_loops(self.loops),
            tuple(replace(each, index=on_index(each.index)) for each in stores),
        )

    def with_loops(self, old: Loops, new: Loops, values: Mapping[Symbol, Size]) -> Kernel:
        """Swap one nest of loops for another, given the old variables in terms of the new."""
        return self.reindexed(
            lambda index: sizes.substitute(index, values),
            lambda loops: new if loops == old else loops,
        )
