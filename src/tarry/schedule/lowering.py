"""From fused groups of nodes to kernels of terms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from tarry.core import sizes
from tarry.core.dtypes import float64, int64
from tarry.core.sizes import Size, Variable
from tarry.ir import combiners, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.ir.node import Node
from tarry.ir.primitives import Family, Primitive
from tarry.schedule import estimates
from tarry.schedule.cells import Span, part_at
from tarry.schedule.fusion import memory_of
from tarry.schedule.group import Element, Group, Step
from tarry.schedule.indexing import Lookup, flatten, flatten_loops, variable, variables_of
from tarry.schedule.kernel import (
    Apply,
    Argument,
    Constant,
    Fold,
    Indexed,
    Kernel,
    Load,
    Loops,
    Position,
    Ranking,
    Read,
    Result,
    Scan,
    Scattered,
    Store,
    Table,
    Term,
    rewrite,
)
from tarry.schedule.launch import Array, Launch


class Arrays:
    """The array of each node that is in memory."""

    def __init__(self) -> None:
        self._arrays: dict[Node, Array] = {}

    def __getitem__(self, node: Node) -> Array:
        node = memory_of(node)
        if node not in self._arrays:
            self._arrays[node] = Array(sizes.product(node.shape), node.dtype)
        return self._arrays[node]


def lower(group: Group, arrays: Arrays) -> list[Launch]:
    cells = group.cuts.cells() if group.cuts else [{}]
    return [_Lowering(group, arrays, cell).launch() for cell in cells]


@lru_cache(maxsize=1024)
def _shared(kernel: Kernel) -> Kernel:
    """The kernel with its sibling folds merged. Equal kernels get one object, and so one plan."""
    while (merged := _merge_siblings(kernel)) is not None:
        kernel = merged
    return kernel


def _merge_siblings(kernel: Kernel) -> Kernel | None:
    """Make one fold of the first few that fusion gave the same loops."""
    families: defaultdict[Loops, list[Fold]] = defaultdict(list)
    for fold in kernel.find(Fold):
        families[fold.loops].append(fold)
    folds = next((folds for loops, folds in families.items() if loops and len(folds) > 1), None)
    if folds is None:
        return None
    operands = tuple(operand for fold in folds for operand in fold.operands)
    merged = replace(folds[0], operands=operands, combiner=_side_by_side(folds))
    starts = accumulate((len(fold.operands) for fold in folds), initial=0)
    offsets: dict[Term, int] = dict(zip(folds, starts))

    def rule(original: Term, term: Term) -> Term:
        if isinstance(original, Result) and original.operands[0] in offsets:
            accumulator = original.accumulator + offsets[original.operands[0]]
            return Result(term.dtype, (merged,), accumulator)
        return term

    return kernel.with_terms(rule)


def _side_by_side(folds: Sequence[Fold]) -> Combiner:
    """Joined by halves, because each join copies both of its sides."""
    if len(folds) == 1:
        return folds[0].combiner
    half = len(folds) // 2
    return combiners.side_by_side(_side_by_side(folds[:half]), _side_by_side(folds[half:]))


def _within(kernel: Kernel, cell: Mapping[Variable, Span]) -> Kernel:
    for loop, (start, stop) in cell.items():
        part = variable(loop.name, stop - start)
        loops = [part if each is loop else each for each in kernel.loops]
        kept = tuple(each for each in loops if each.extent != 1)
        kernel = kernel.with_loops(
            kernel.loops, kept, {loop: start + (part if part in kept else 0)}
        )
    return kernel


class _Lowering:
    def __init__(self, group: Group, arrays: Arrays, cell: Mapping[Variable, Span]) -> None:
        self.group, self.arrays, self.cell = group, arrays, cell
        self.slots: dict[Array, int] = {}
        self.scalars: dict[int, int] = {}
        self.terms: dict[Element, Term] = {}

    def launch(self) -> Launch:
        group = self.group
        for element, step in reversed(group.steps.items()):
            self.terms[element] = self.compute(element, step)
        stores = tuple(self.store(target, self.value(value)) for target, value in group.stores)
        target = group.stores[0][0].node
        nodes = [*(element.node for element in self.terms), target]
        return Launch(
            _shared(_within(Kernel(group.loops, stores), self.cell)),
            tuple(self.slots),
            tuple(self.scalars),
            tuple(dict.fromkeys(nodes)),
            None if group.base is None else self.arrays[group.base],
        )

    def store(self, target: Element, value: Term) -> Store:
        node, index = target
        if isinstance(value, Scattered):
            return Store(self.slot(node), flatten_loops(self.group.loops), value)
        return Store(self.slot(node), flatten(index, node.shape), value)

    def slot(self, node: Node) -> int:
        return self.slots.setdefault(self.arrays[node], len(self.slots))

    def value(self, element: Element) -> Term:
        node, index = element
        if node in self.group.tables:
            source, axes, loops = self.group.tables[node]
            table = Table(node.dtype, (self.terms[source],), loops)
            position = flatten(*(tuple(each[a] for a in axes) for each in (index, node.shape)))
            return Read(node.dtype, (table,), position, ())
        if element in self.terms:
            return self.terms[element]
        return Load(node.dtype, (), flatten(index, node.shape), (), self.slot(node))

    def compute(self, element: Element, step: Step) -> Term:
        node = element.node
        family = node.primitive.family
        operands = tuple(map(self.value, step.operands))
        if family is Family.GENERATOR:
            return self.generator(element)
        if family is Family.ELEMENTWISE:
            return Apply(node.dtype, operands, node.primitive)
        if family is Family.REDUCTION:
            return _reduction(node, step, operands)
        if node.primitive is primitives.CONCAT:
            return operands[part_at(node, element.at, self.cell)]
        if node.primitive is primitives.SCAN:
            return Scan(node.dtype, operands, step.loops, node.attributes[1])
        if node.primitive is primitives.ARGSORT:
            return Read(int64, (Ranking(int64, operands, step.loops),), element.at[-1], ())
        value, *indices = operands
        if not indices:
            return value
        extents = [node.operands[0].shape[axis] for axis in node.attributes[0]]
        indices = list(map(_clamped, indices, extents))
        if node.primitive is primitives.SCATTER:
            place = flatten(element.at, node.shape)
            return Scattered(node.dtype, (value, *indices), place, step.lookups, node.attributes[1])
        # An axis may be empty only if the result is, and then some loop around this one is too.
        inner = sorted(variables_of(*element.at).difference(self.group.loops), key=repr)
        doubtful = [loop for loop in inner if not sizes.at_most(1, loop.extent)]
        for lookup, index, extent in zip(step.lookups, indices, extents):
            value = _looking_up(value, lookup, index, [] if sizes.at_most(1, extent) else doubtful)
        return value

    def generator(self, element: Element) -> Term:
        node, index = element
        if node.primitive is primitives.CONSTANT:
            return Constant(node.dtype, (), node.attributes[0])
        if node.primitive is primitives.SCALAR:
            slot = self.scalars.setdefault(node.payload, len(self.scalars))
            passed = Argument(float64 if node.dtype.is_float else int64, (), slot)
            if passed.dtype is node.dtype:
                return passed
            return Apply(node.dtype, (passed,), primitives.CONVERT)
        (attribute,) = node.attributes
        return Position(
            int64, (), index[attribute] if node.primitive is primitives.IOTA else attribute, ()
        )


def _apply(primitive: Primitive, *operands: Term) -> Term:
    return Apply(operands[0].dtype, operands, primitive)


def _reduction(node: Node, step: Step, operands: tuple[Term, ...]) -> Term:
    if node.primitive in primitives.CONTRACTIONS:
        combiner, accumulator = combiners.folding(primitives.ADD, node.dtype), 0
        operands = operands and (_apply(primitives.MULTIPLY, *operands),)
    else:
        _, combiner, accumulator = node.attributes
    if not operands:
        return Constant(node.dtype, (), combiner.identities[accumulator])
    kind = estimates.is_matrix_product(node), node.primitive is primitives.CONV
    fold = Fold(operands[0].dtype, operands, step.loops, combiner, *kind)
    return Result(node.dtype, (fold,), accumulator)


def _clamped(index: Term, extent: Size) -> Term:
    below = _apply(primitives.MINIMUM, index, Position(int64, (), extent - 1, ()))
    return _apply(primitives.MAXIMUM, below, Constant(int64, (), Literal.of(0, int64)))


def _looking_up(value: Term, lookup: Lookup, index: Term, inside: Sequence[Variable]) -> Term:
    """`value`, with `lookup` given by `index` wherever it appears.

    Nothing that uses it is hoisted out of the loops in `inside`.
    """

    def bind(_: Term, term: Term) -> Term:
        if not isinstance(term, Indexed) or lookup not in sizes.symbols_of(term.index):
            return term
        held = index
        for loop in inside:
            if loop not in term.variables | index.variables:
                # It is never below zero, so this only makes it depend on the loop.
                held = _apply(primitives.MAXIMUM, held, Position(int64, (), -loop, ()))
        return replace(term, operands=(*term.operands, held), lookups=(*term.lookups, lookup))

    return rewrite([value], bind)[0]
