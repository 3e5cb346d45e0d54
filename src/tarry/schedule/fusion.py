"""Fusion: which values go to memory, and which kernel computes each of the rest.

One pass runs from the outputs to the inputs. When it reaches a node, every use of it is known as
a kernel and an exact index, so the choice is made by counting: compute it where it is used, keep
a row of it in a table, or store it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Operation, Shape
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.schedule import estimates, indexing
from tarry.schedule.cells import starts_of
from tarry.schedule.estimates import Recipe
from tarry.schedule.group import MOST_STREAMS, Element, Group

# Uses that even a cheap value is recomputed for. A repeated stencil would double them each step.
MOST_RECOMPUTATIONS = 8
# Uses of a concatenation that may read its parts in place: the taps of a large stencil.
MOST_TAPS = 32
# Evaluations that cost less than launching one more kernel.
NEGLIGIBLE_WORK = 256
# Divisions in an index that a reshape may add to. Each one out of order can double them.
MOST_DIVISIONS = 16

# The primitives whose result is their first operand with some elements replaced.
UPDATES = (primitives.UPDATE_SLICE, primitives.SCATTER)


class Use(NamedTuple):
    group: Group
    at: Shape


class _Part(NamedTuple):
    """A box in an assembled array, and the node whose first elements fill it."""

    node: Node
    shape: Shape
    starts: Shape


def fuse(graph: Graph, *, enabled: bool = True) -> list[Group]:
    """The kernels of `graph`, in an order in which they can run."""
    return _Fusion(graph, enabled).run()


class _Fusion:
    def __init__(self, graph: Graph, enabled: bool) -> None:
        self.graph, self.enabled = graph, enabled
        self.recipes = estimates.recipes(graph)
        self.groups: list[Group] = []
        self.uses: defaultdict[Node, dict[Use, None]] = defaultdict(dict)
        self.deadlines = dict.fromkeys(graph.outputs, len(graph.nodes))
        """The nodes that must be in memory, each before some position."""
        self.siblings: dict[Hashable, Group] = {}
        self.updates = _first_updates(graph)

    def run(self) -> list[Group]:
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            uses = list(self.uses.pop(node, ()))
            if node.primitive.family is Family.INPUT or 0 in node.shape:
                continue
            if uses or node in self.deadlines:
                self.place(node, position, uses)
        return self.groups[::-1]

    def place(self, node: Node, position: int, uses: list[Use]) -> None:
        if is_empty_update(node):
            self.require(node.operands[0], position)
        elif node.primitive is primitives.SCATTER:
            self.scatter(node, position)
        elif node.primitive.family is Family.SWEEP:
            self.sweep(node, position)
        elif node.primitive is primitives.UPDATE_SLICE:
            self.update(node, position)
        elif node.primitive is primitives.CONCAT:
            if self.cut_readers(node, uses):
                self.compute(node, uses)
            else:
                self.concatenate(node, position)
        elif node.primitive is primitives.RESHAPE:
            # A reshape of memory is the same memory, so it is never stored itself.
            if node in self.deadlines or self.hides_order(node, uses) or _is_tangled(uses):
                self.require(node.operands[0], self.deadlines.get(node, len(self.graph.nodes)))
            self.compute(node, uses)
        elif node in self.deadlines or self.blocks_update(node, position, uses):
            self.store(node, position, uses)
        elif self.is_inlined(node, uses):
            self.compute(node, uses)
        elif tabulated := self.tabulate(node, uses):
            self.compute(node, tabulated)
        else:
            self.store(node, position, uses)

    def require(self, node: Node, deadline: int) -> None:
        self.deadlines[node] = min(deadline, self.deadlines.get(node, deadline))

    def compute(self, node: Node, uses: Iterable[Use]) -> None:
        for group, index in uses:
            if node.primitive is primitives.CONV:
                # Windows overlap, so their elements are read from memory, with channels adjacent.
                self.require(node.operands[0], group.position)
            self.need(group, *group.compute(Element(node, index)))

    def need(self, group: Group, *elements: Element) -> None:
        for node, index in elements:
            self.uses[node][Use(group, index)] = None

    def open(self, position: int, shape: Shape) -> Group:
        self.groups.append(Group(position, shape, self.recipes))
        return self.groups[-1]

    def is_inlined(self, node: Node, uses: list[Use]) -> bool:
        family, recipe = node.primitive.family, self.recipes[node]
        if family is Family.GENERATOR:
            return True
        is_free = recipe.cost == 0 and not recipe.reduces
        if is_free and (self.enabled or family is Family.MOVEMENT):
            return True
        if any(use.group.is_full for use in uses):
            return False
        if family is Family.MOVEMENT and node.primitive is not primitives.GATHER:
            # Whatever lies behind it makes its own choice, and a broadcast is best left unstored.
            return True
        if not self.enabled:
            return False
        counts = [use.group.evaluations(node, use.at) for use in uses]
        is_wasteful = sum(counts) > estimates.volume(node)
        if family is Family.REDUCTION:
            one_each = len({use.group for use in uses}) == len(uses) <= MOST_RECOMPUTATIONS
            admitted = all(group.admits_reduction(Element(node, at)) for group, at in uses)
            return one_each and admitted and not is_wasteful
        if len(uses) > MOST_RECOMPUTATIONS:
            return False
        if estimates.dequantises(node, self.recipes) and all(g.is_folded(at) for g, at in uses):
            # A contraction is faster on the codes, however often it reads them.
            return True
        return not is_wasteful or all(
            _may_repeat(recipe, use, count, estimates.volume(node), is_shared=len(uses) > 1)
            for use, count in zip(uses, counts)
        )

    def tabulate(self, node: Node, uses: list[Use]) -> list[Use]:
        """Where to compute a node of which one kernel reads each row several times."""
        group = uses[0].group
        if (
            not self.enabled
            or group.is_full
            or len(uses) < 2
            or any(use.group is not group for use in uses)
            # Stored, it is the product's epilogue. A table would only move the store earlier.
            or self.recipes[node].multiplies_matrices
            or node.primitive.family is Family.REDUCTION
        ):
            return []
        indices = [use.at for use in uses]
        # A table holds one row. Without it, rows that cannot fill a vector run side by side.
        if len(uses) == 2 and group.are_short_rows(node, indices):
            return uses
        index = group.tabulate(node, indices)
        return [] if index is None else [Use(group, index)]

    def hides_order(self, reshape: Node, uses: list[Use]) -> bool:
        """Whether a reshape merges axes that are out of order, for a reader that comes back often.

        Each of those reads would divide to find its element, so one copy in order is cheaper.
        """

        def divisions(index: Shape) -> set[Operation]:
            return {each for part in index for each in indexing.operations_in(part)}

        def counts_blocks(index: Shape) -> bool:
            """Whether it repeats each element for a block, as a scale is. That is cheap to find."""
            (source,) = reshape.operands
            if source.primitive is not primitives.BROADCAST:
                return False
            within = indexing.before_movement(source, indexing.before_movement(reshape, index))
            return all(each.name == "div" for each in divisions(within) - divisions(index))

        return not self.recipes[reshape].is_dense and any(
            group.evaluations(reshape, index) > estimates.volume(reshape)
            and not divisions(indexing.before_movement(reshape, index)) <= divisions(index)
            and not counts_blocks(index)
            for group, index in uses
        )

    def blocks_update(self, node: Node, position: int, uses: list[Use]) -> bool:
        """Whether to save a part of an array now, so that the array can be updated in place."""
        if node.primitive not in (primitives.SLICE, primitives.GATHER):
            return False
        whole = node.operands[0]
        update = self.updates.get(memory_of(whole), -1)
        is_small = 2 * estimates.volume(node) <= estimates.volume(whole)
        if is_small and position < update < max(use.group.position for use in uses):
            self.require(node, update)
            return True
        return False

    def store(self, node: Node, position: int, uses: list[Use]) -> None:
        deadline = self.deadlines.get(node, len(self.graph.nodes))
        first = min(uses, key=lambda use: use.group.position, default=None)
        if first is not None and first.group.position < deadline:
            deadline = first.group.position
            here = [use for use in uses if use.group is first.group]
            if (element := self.beside_user(node, here, uses)) is not None:
                first.group.stores.append((element, element))
                self.compute(node, here)
                return
        kinship = self.kinship(node)
        group = self.siblings.get(kinship)
        if group is None or group.position >= deadline or not group.welcomes(node):
            group = self.open(position, node.shape)
            if kinship is not None:
                self.siblings[kinship] = group
        element = Element(node, group.index)
        group.stores.append((element, element))
        self.compute(node, [Use(group, group.index)])

    def beside_user(self, node: Node, here: list[Use], uses: list[Use]) -> Element | None:
        """The element that the first kernel to use `node` can store as one more output."""
        group, recipe = here[0].group, self.recipes[node]
        if (
            not self.enabled
            or group.is_full
            or node.primitive.family is not Family.ELEMENTWISE
            or (len(here) > 1 and not recipe.is_cheap)
            or (recipe.reduces and not group.is_plain)
            # The parts of one concatenation share a position, and may run in any order.
            or any(use.group is not group and use.group.position == group.position for use in uses)
            or any(use.group.evaluations(node, use.at) > estimates.volume(node) for use in here)
        ):
            return None
        return next(filter(group.covers, (Element(node, use.at) for use in here)), None)

    def kinship(self, node: Node) -> Hashable:
        """What unrelated nodes have in common if one kernel should compute them, or None."""
        recipe = self.recipes[node]
        if not self.enabled or recipe.anchor is None or recipe.multiplies_matrices:
            return None
        if node.primitive.family is Family.REDUCTION:
            return estimates.walk_of(node, recipe)
        return recipe.anchor, node.shape, recipe.reduces and recipe.level

    def cut_readers(self, concat: Node, uses: list[Use]) -> bool:
        """Cut the kernels that read `concat` at its borders, if all of them allow it."""
        if not self.enabled or concat in self.deadlines or len(uses) > MOST_TAPS:
            return False
        cuts = {
            group: group.cuts_for(concat, [use.at for use in uses if use.group is group])
            for group, _ in uses
        }
        if not all(cuts.values()) or any(0 in part.shape for part in concat.operands):
            return False
        for group in cuts:
            group.cuts = cuts[group]
        return True

    def concatenate(self, node: Node, position: int) -> None:
        (axis,), axes = node.attributes, range(len(node.shape))
        parts = [
            _Part(part, part.shape, tuple(start if each == axis else 0 for each in axes))
            for part, start in zip(node.operands, starts_of(node))
        ]
        self.assemble(node, position, parts)

    def assemble(self, whole: Node, position: int, parts: list[_Part]) -> None:
        """Compute the parts straight into their places. A few of one shape share a kernel."""
        groups: dict[Shape, Group] = {}
        for part, shape, starts in reversed(parts):
            if 0 in shape:
                continue
            group = groups.get(shape)
            if group is None or len(group.stores) >= MOST_STREAMS or self.recipes[part].reduces:
                group = groups[shape] = self.open(position, shape)
            self.put(group, whole, part, indexing.sliced(group.index, starts, (1,) * len(shape)))

    def update(self, node: Node, position: int) -> None:
        base, value = node.operands
        if self.enabled and (border := _border(node)) is not None:
            self.assemble(node, position, [*border, _Part(value, value.shape, node.attributes[0])])
            return
        self.require(base, position)
        group = self.open(position, value.shape)
        group.base = base
        self.put(group, node, value, indexing.sliced(group.index, *node.attributes))

    def put(self, group: Group, whole: Node, part: Node, place: Shape) -> None:
        group.stores.append((Element(whole, place), Element(part, group.index)))
        self.need(group, Element(part, group.index))

    def scatter(self, node: Node, position: int) -> None:
        self.require(node.operands[0], position)
        group = self.open(position, node.operands[1].shape)
        target, operands = group.scatter(node)
        group.stores.append((target, target))
        self.need(group, *operands)

    def sweep(self, node: Node, position: int) -> None:
        is_scan = node.primitive is primitives.SCAN
        axis = node.attributes[0] if is_scan else len(node.shape) - 1
        others = node.shape[:axis] + node.shape[axis + 1 :]
        group = self.open(position, others if is_scan else node.shape)
        target, operand = group.sweep(node, axis)
        group.stores.append((target, target))
        self.need(group, operand)


def _border(update: Node) -> list[_Part] | None:
    """What surrounds the value, if this update pads it with one number."""
    (base, value), (starts, steps) = update.operands, update.attributes
    if base.primitive not in (primitives.CONSTANT, primitives.SCALAR) or set(steps) != {1}:
        return None
    parts = []
    for axis, (start, count, extent) in enumerate(zip(starts, value.shape, base.shape)):
        # Where the value may be empty, its start may be anywhere.
        if not (sizes.at_most(0, start) and sizes.at_most(start + count, extent)):
            return None
        later = base.shape[axis + 1 :]
        for first, length in ((0, start), (start + count, extent - start - count)):
            corner = (*starts[:axis], first, *(0 for _ in later))
            parts.append(_Part(base, (*value.shape[:axis], length, *later), corner))
    return parts


def _is_tangled(uses: list[Use]) -> bool:
    return any(sum(map(len, map(indexing.operations_in, at))) > MOST_DIVISIONS for _, at in uses)


def _may_repeat(
    recipe: Recipe, use: Use, evaluations: int, volume: int, *, is_shared: bool
) -> bool:
    """Whether one use may compute a value that is also computed elsewhere, or more than once."""
    if not recipe.is_cheap:
        return False
    if evaluations <= max(volume, NEGLIGIBLE_WORK):
        return True
    if use.group.is_packed(use.at):
        # Stored, what several products share is read by all of them where it lies.
        return recipe.cost <= (1 if is_shared else 2) and recipe.loads <= 1
    return recipe.cost <= 1 and recipe.loads <= 1 and not use.group.is_folded(use.at)


def is_empty_update(node: Node) -> bool:
    return node.primitive in UPDATES and 0 in node.operands[1].shape


def memory_of(node: Node) -> Node:
    """The node whose array holds the same elements in the same order."""
    while node.primitive is primitives.RESHAPE or is_empty_update(node):
        node = node.operands[0]
    return node


def _first_updates(graph: Graph) -> dict[Node, int]:
    found: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        if node.primitive in UPDATES:
            found.setdefault(memory_of(node.operands[0]), position)
    return found
