"""What fusion needs to know about a node before it has decided anything."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tarry.core.dtypes import float8_e4m3fn, float8_e5m2, int8
from tarry.core.sizes import Shape
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import Family
from tarry.schedule.indexing import typical, typical_volume

# An axis this short is unrolled, so work that ignores it is not repeated along it.
SHORT_AXIS = 4
# Elements that are not worth sharing between threads.
SERIAL_WORK = 1 << 16
# Independent pieces that are enough to keep the threads of a machine busy.
ENOUGH_ROWS = 16
# Elements that one accumulator may add up before rounding errors matter.
LONGEST_FOLD = 1 << 20

_EXPANDING = (primitives.BROADCAST, primitives.SLIDE)


class Recipe(NamedTuple):
    """The work of computing one element of a node from values that are likely to be in memory."""

    cost: int = 0
    loads: int = 0
    """Reads of arrays as large as the node."""
    reduces: bool = False
    multiplies_matrices: bool = False
    is_dense: bool = True
    """Whether it reads memory in the node's own row-major order."""
    anchor: Node | None = None
    """One of the large arrays that it reads."""
    level: int = 0
    """The most reductions on any path to it. Two reductions of one level are independent."""

    @property
    def is_cheap(self) -> bool:
        """Whether computing it again costs less than a trip through memory."""
        return self.cost <= 6 and self.loads <= 2 and not self.reduces


def recipes(graph: Graph) -> dict[Node, Recipe]:
    users = Counter(operand for node in graph.nodes for operand in set(node.operands))
    outputs = set(graph.outputs)
    found: dict[Node, Recipe] = {}

    def as_operand(node: Node) -> Recipe:
        is_stored = node in outputs or (users[node] > 1 and not found[node].is_cheap)
        return Recipe(loads=1, anchor=node) if is_stored else found[node]

    for node in graph.nodes:
        primitive = node.primitive
        parts = [as_operand(operand) for operand in dict.fromkeys(node.operands)]
        anchor = next((part.anchor for part in parts if part.anchor), None)
        level = max((found[operand].level for operand in node.operands), default=0)
        if primitive.family in (Family.INPUT, Family.ASSEMBLY, Family.SWEEP):
            found[node] = Recipe(loads=1, anchor=node, level=level)
        elif primitive.family is Family.REDUCTION:
            found[node] = Recipe(0, 0, True, is_matrix_product(node), True, anchor, level + 1)
        elif primitive in _EXPANDING and volume(node) > volume(node.operands[0]):
            found[node] = Recipe(is_dense=False, level=level)
        else:
            keeps_order = primitive.family is not Family.MOVEMENT or primitive is primitives.RESHAPE
            found[node] = Recipe(
                primitive.cost + sum(part.cost for part in parts),
                sum(part.loads for part in parts),
                any(part.reduces for part in parts),
                any(part.multiplies_matrices for part in parts),
                keeps_order and all(part.is_dense for part in parts),
                anchor,
                level,
            )
    return found


def dequantises(node: Node, found: Mapping[Node, Recipe]) -> bool:
    """Whether `node` makes floats of 8-bit numbers, or multiplies those by a broadcast scale."""

    def widens(each: Node) -> bool:
        is_cast = each.primitive is primitives.CONVERT and each.dtype.is_float
        return is_cast and each.operands[0].dtype in (int8, float8_e4m3fn, float8_e5m2)

    if node.primitive is not primitives.MULTIPLY:
        return widens(node)
    codes, scale = sorted(node.operands, key=widens, reverse=True)
    return widens(codes) and found[scale].loads == 0 and not found[scale].reduces


def volume(node: Node) -> int:
    return typical_volume(node.shape)


def folded_shape(reduction: Node) -> Shape:
    shape = reduction.operands[0].shape
    if reduction.primitive is primitives.DOT:
        return shape[-1:]
    if reduction.primitive is primitives.CONV:
        *window, _, channels, _ = reduction.operands[1].shape
        return (*window, channels)
    return tuple(shape[axis] for axis in reduction.attributes[0])


def walk_of(reduction: Node, recipe: Recipe) -> Hashable:
    """Equal for independent reductions that walk one array in one way, and can share loops."""
    shapes = (reduction.operands[0].shape, reduction.shape, reduction.attributes[:1])
    return recipe.anchor or reduction.operands, recipe.level, reduction.primitive, shapes


def is_matrix_product(node: Node) -> bool:
    """Whether this is a contraction that reuses both operands enough to pay for packing them."""
    if node.primitive not in primitives.CONTRACTIONS:
        return False
    depth = typical_volume(folded_shape(node))
    if node.primitive is primitives.CONV:
        rows, columns = typical_volume(node.shape[:-2]), typical(node.shape[-1])
        return min(depth, rows, columns) > SHORT_AXIS
    distinct = max(
        volume(operand.operands[0] if operand.primitive is primitives.BROADCAST else operand)
        for operand in node.operands
    )
    products = volume(node) * depth
    return depth > SHORT_AXIS and products > SHORT_AXIS * distinct and volume(node) >= 64


def is_balanced(rows: int, work: int) -> bool:
    """Whether `work`, cut into `rows` pieces and no further, leaves no threads idle for long."""
    return rows >= ENOUGH_ROWS or work <= SERIAL_WORK


def is_long(reduction: Node) -> bool:
    """Whether the loop planner is likely to cut this reduction into blocks."""
    length, rows = typical_volume(folded_shape(reduction)), volume(reduction)
    if length > LONGEST_FOLD or not is_balanced(rows, rows * length):
        return True
    if reduction.primitive in primitives.CONTRACTIONS or not reduction.attributes[0]:
        return False
    kept = reduction.operands[0].shape[reduction.attributes[0][-1] + 1 :]
    columns = typical_volume(kept)
    is_column = any(typical(extent) > SHORT_AXIS for extent in kept)
    return is_column and length > 64 and length * columns > SERIAL_WORK // 2
