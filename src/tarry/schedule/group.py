"""A kernel in the making: which elements of which nodes it computes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Operation, Shape, Size, Symbol, Variable
from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.schedule import estimates, indexing
from tarry.schedule.cells import Cuts, starts_of
from tarry.schedule.estimates import Recipe
from tarry.schedule.indexing import Lookup, trips, typical, typical_volume
from tarry.schedule.kernel import Loops

# Rough instructions in one kernel. It bounds compile time, and how deep terms nest.
LARGEST_KERNEL = 512
# What the loops of one stage, with their tails, count for.
STAGE_SIZE = 24
# Elements in a table: with the row that it came from, it should stay in a core's share of L3.
LARGEST_TABLE = 1 << 18
# Large arrays that one kernel goes through side by side: as many as a core follows well.
MOST_STREAMS = 4


class Element(NamedTuple):
    node: Node
    at: Shape


class Step(NamedTuple):
    """How a group computes one element."""

    operands: tuple[Element, ...]
    loops: Loops = ()
    lookups: tuple[Lookup, ...] = ()


class Tabulated(NamedTuple):
    """A node whose `axes` are computed ahead into a table, by `loops`."""

    element: Element
    axes: tuple[int, ...]
    loops: Loops


class Group:
    def __init__(self, position: int, shape: Shape, recipes: Mapping[Node, Recipe]) -> None:
        self._recipes = recipes
        self.position = position
        """Groups run in the order of their positions."""
        self._nests: dict[Symbol, Loops] = {}
        self.index, self.loops = self._open("i", (), shape)
        self.stores: list[tuple[Element, Element]] = []
        """Each target and its value."""
        self.steps: dict[Element, Step] = {}
        """Users come before their operands."""
        self.tables: dict[Node, Tabulated] = {}
        self.size = 0
        self.cuts: Cuts | None = None
        """Where the loops are cut, if the kernel reads a concatenation in place."""
        self.base: Node | None = None
        """For an update in place: the node whose elements the first target starts with."""
        self._folds: dict[Hashable, tuple[Shape, Loops]] = {}
        self._rows = self._work = trips(self.loops)
        self._has_matrix_product = self._has_long_fold = self._is_ordered = False

    def _open(self, prefix: str, outside: Loops, shape: Shape) -> tuple[Shape, Loops]:
        """New loops over `shape`, and the index that they make. Unit axes need none."""
        index: list[Size] = []
        nest = outside
        for extent in shape:
            if extent == 1:
                index.append(0)
                continue
            loop = indexing.variable(f"{prefix}{len(self._nests)}", extent)
            self._nests[loop] = nest = (*nest, loop)
            index.append(loop)
        return tuple(index), nest[len(outside) :]

    def scope(self, index: Shape) -> Loops:
        """The loops around the place where an element at `index` is computed."""
        nests = (self._nests.get(each, ()) for part in index for each in sizes.symbols_of(part))
        return max(nests, key=len, default=())

    def evaluations(self, node: Node, index: Shape) -> int:
        """How many times the kernel would compute an element of `node` at `index`."""
        used = indexing.variables_of(*index)
        counts = {
            loop: typical(loop.extent)
            for loop in self.scope(index)
            if loop in used or typical(loop.extent) > estimates.SHORT_AXIS
        }
        # A part of a concatenation is reached by only a stretch of a loop that is cut.
        for position, extent in zip(index, node.shape) if self.cuts else ():
            for loop in counts:
                if sizes.coefficient_of(position, loop) in (1, -1):
                    counts[loop] = min(counts[loop], typical(extent))
        return math.prod(counts.values())

    def covers(self, element: Element) -> bool:
        """Whether the outer loops visit every element of the node once, in order."""
        node, index = element
        extents = [loop.extent for loop in self.loops]
        return (
            not self._is_ordered
            and sizes.product(node.shape) == sizes.product(extents)
            and indexing.flatten(index, node.shape) == indexing.flatten_loops(self.loops)
            # The index into a part of a concatenation runs on past the part's ends.
            and (not self.cuts or all(map(_is_within, index, node.shape)))
        )

    @property
    def is_full(self) -> bool:
        return self.size >= LARGEST_KERNEL

    @property
    def is_plain(self) -> bool:
        return not self._folds and not self.tables

    @property
    def _takes_stages(self) -> bool:
        return not (self._has_matrix_product or self._is_ordered or self.cuts)

    def cuts_for(self, concat: Node, indices: Sequence[Shape]) -> Cuts | None:
        """The cuts with which this kernel could read the parts of `concat` themselves."""
        if not self.is_plain or self.base is not None or self._is_ordered or self.is_full:
            return None
        cuts: Cuts | None = self.cuts or Cuts.none(self.loops)
        for index in indices:
            cuts = cuts and cuts.with_concat(concat, index)
        return cuts

    def is_packed(self, index: Shape) -> bool:
        """Whether `index` is within a factor of a matrix product, which is computed as it packs."""
        return self._has_matrix_product and len(self.scope(index)) > len(self.loops)

    def is_folded(self, index: Shape) -> bool:
        return not set(self.scope(index)) <= set(self.loops)

    def admits_reduction(self, element: Element) -> bool:
        node, index = element
        if self._fold_key(element) in self._folds:
            return True
        if not self._takes_stages:
            return False
        if estimates.is_matrix_product(node) and not _has_tiles(element):
            return False
        if estimates.is_matrix_product(node) or estimates.is_long(node):
            # Either one decides the whole shape of its kernel.
            return self.is_plain and self.scope(index) == self.loops
        return self._admits_stage(index, estimates.folded_shape(node))

    def welcomes(self, sibling: Node) -> bool:
        """Whether to take on one more output with the shape of the first."""
        if sibling.primitive is primitives.DOT and len(self.stores) >= MOST_STREAMS:
            return False
        if sibling.primitive.family is Family.REDUCTION:
            return self.admits_reduction(Element(sibling, self.index)) and not self.is_full
        return not self.is_full

    def _admits_stage(self, index: Shape, shape: Shape) -> bool:
        if self._has_long_fold:
            return self.is_folded(index)
        return estimates.is_balanced(*self._load_with_stage(index, shape))

    def _load_with_stage(self, index: Shape, shape: Shape) -> tuple[int, int]:
        """Threads can share only the loops outside every stage: their trips, and all the work."""
        instances = trips(self.scope(index))
        return min(self._rows, instances), max(self._work, instances * typical_volume(shape))

    def _varying_axes(self, indices: list[Shape]) -> tuple[int, ...]:
        """The axes that `indices` move along while the outer loops stand still."""
        outer = frozenset(self.loops)
        return tuple(
            axis
            for axis, choices in enumerate(zip(*indices))
            if len(set(choices)) > 1 or not outer.issuperset(self.scope(choices[:1]))
        )

    def are_short_rows(self, node: Node, indices: list[Shape]) -> bool:
        """Whether each of `indices` goes once over `node`, and the row that they share is short."""
        row = sizes.product(node.shape[axis] for axis in self._varying_axes(indices))
        return sizes.at_most(row, estimates.SHORT_AXIS) and all(
            self.evaluations(node, index) <= estimates.volume(node) for index in indices
        )

    def tabulate(self, node: Node, indices: list[Shape]) -> Shape | None:
        """Compute ahead the part of `node` that `indices` reach, if it is small and made once.

        Returns the index at which to compute it.
        """
        axes = self._varying_axes(indices)
        fixed = tuple(each for axis, each in enumerate(indices[0]) if axis not in axes)
        shape = tuple(node.shape[axis] for axis in axes)
        length = typical_volume(shape)
        if (
            not self._takes_stages
            or length > LARGEST_TABLE
            or trips(self.scope(fixed)) * length > estimates.volume(node)
            or not self._admits_stage(fixed, shape)
        ):
            return None
        self._rows, self._work = self._load_with_stage(fixed, shape)
        free, loops = self._open("t", self.scope(fixed), shape)
        index = _merged(fixed, free, axes)
        self.size += STAGE_SIZE
        self.tables[node] = Tabulated(Element(node, index), axes, loops)
        return index

    def compute(self, element: Element) -> tuple[Element, ...]:
        """Take on the computation of `element`. Returns the elements that it needs."""
        node, index = element
        primitive = node.primitive
        self.size += max(primitive.cost, primitive.family is not Family.GENERATOR)
        if primitive.family is Family.REDUCTION:
            step = self._reduction(element)
        elif primitive is primitives.GATHER:
            step = self._gather(node.operands[0], node.operands[1:], node.attributes[0], index)
        elif primitive is primitives.CONCAT:
            (axis,) = node.attributes
            within = [
                (*index[:axis], index[axis] - at, *index[axis + 1 :]) for at in starts_of(node)
            ]
            step = Step(tuple(map(_element_of, node.operands, within)))
        elif primitive.family is Family.MOVEMENT:
            step = Step((Element(node.operands[0], indexing.before_movement(node, index)),))
        else:
            step = Step(tuple(Element(operand, index) for operand in node.operands))
        self.steps[element] = step
        return step.operands

    def _fold_key(self, element: Element) -> Hashable:
        node, index = element
        recipe = self._recipes[node]
        if recipe.multiplies_matrices or node.primitive is primitives.CONV:
            return element
        return estimates.walk_of(node, recipe), index

    def _reduction(self, element: Element) -> Step:
        node, index = element
        shape = estimates.folded_shape(node)
        if 0 in shape:
            return Step(())
        key = self._fold_key(element)
        if key not in self._folds:
            self._has_matrix_product |= estimates.is_matrix_product(node)
            self._has_long_fold |= estimates.is_long(node)
            self._rows, self._work = self._load_with_stage(index, shape)
            self.size += STAGE_SIZE
            self._folds[key] = self._open("k", self.scope(index), shape)
        folded, loops = self._folds[key]
        if node.primitive is primitives.DOT:
            *batch, row, column = index
            indices = [(*batch, row, *folded), (*batch, *folded, column)]
        elif node.primitive is primitives.CONV:
            (image, *position, group, feature), (*tap, channel) = index, folded
            place = indexing.under_window(position, tap, *node.attributes)
            indices = [(image, *place, group, channel), (*tap, group, channel, feature)]
        else:
            indices = [_merged(index, folded, node.attributes[0])] * len(node.operands)
        return Step(tuple(map(Element, node.operands, indices)), loops)

    def sweep(self, node: Node, axis: int) -> tuple[Element, Element]:
        """Make this the kernel of a scan or a sort. Returns its target, and the element it needs.

        The group's own loops are over the other axes for a scan, and over all of them for a sort.
        """
        kept = self.index if node.primitive is primitives.SCAN else self.index[:-1]
        line, loops = self._open("k", self.loops[: len(kept) - kept.count(0)], (node.shape[axis],))
        self._is_ordered = True
        source = Element(node.operands[0], _merged(kept, line, (axis,)))
        target = Element(node, source.at if node.primitive is primitives.SCAN else self.index)
        self.steps[target] = Step((source,), loops)
        return target, source

    def scatter(self, node: Node) -> tuple[Element, tuple[Element, ...]]:
        """Make this the kernel of a scatter. Returns its target, and the elements that it needs."""
        _, values, *indices = node.operands
        (target, *positions), _, lookups = self._gather(
            node, indices, node.attributes[0], self.index
        )
        self._is_ordered, self.base = True, node.operands[0]
        self.steps[target] = Step((Element(values, self.index), *positions), (), lookups)
        return target, self.steps[target].operands

    def _gather(
        self, table: Node, indices: Sequence[Node], axes: tuple[int, ...], index: Shape
    ) -> Step:
        rank = len(indices[0].shape)
        outer, rest = index[:rank], index[rank:]
        lookups = tuple(indexing.lookup(f"g{len(self._nests) + k}") for k in range(len(axes)))
        self._nests.update(dict.fromkeys(lookups, self.scope(outer)))
        operands = [Element(table, _merged(rest, lookups, axes))]
        return Step((*operands, *(Element(each, outer) for each in indices)), lookups=lookups)


def _has_tiles(product: Element) -> bool:
    """Whether loops that reach a product by this index can be made to run along its own axes."""
    node, index = product
    if node.primitive is primitives.CONV and len(indexing.variables_of(index[-1])) > 1:
        return False
    # The loop planner undoes a reshape, but not one that was then cropped or shifted.
    return all(
        isinstance(each.left, Operation)
        or (
            isinstance(each.left, Variable)
            and sizes.exact_quotient(each.left.extent, each.right) is not None
        )
        for position in index
        for each in indexing.operations_in(position)
    )


def _is_within(position: Size, extent: Size) -> bool:
    return sizes.at_most(0, position) and sizes.at_most(position + 1, extent)


def _element_of(node: Node, index: Shape) -> Element:
    return Element(node, tuple(0 if size == 1 else each for size, each in zip(node.shape, index)))


def _merged(others: Shape, chosen: tuple[Size | Variable, ...], axes: tuple[int, ...]) -> Shape:
    """An index with `chosen` on `axes` and `others` on the rest."""
    placed, remaining = dict(zip(axes, chosen)), iter(others)
    rank = len(others) + len(chosen)
    return tuple(placed[axis] if axis in placed else next(remaining) for axis in range(rank))
