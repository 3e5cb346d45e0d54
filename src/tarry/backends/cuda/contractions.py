"""Recognising a sum of products in a kernel, and the part that each loop plays in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.ir import combiners, primitives
from tarry.ir.primitives import Primitive
from tarry.schedule.indexing import operations_in, variables_of
from tarry.schedule.kernel import Apply, Fold, Kernel, Load, Loops, Stage, Store, Term, in_order
from tarry.schedule.loops import plan_loops


class Contraction(NamedTuple):
    """A kernel's only stage. A loop that neither factor uses is in none of the three groups."""

    fold: Fold
    left: Term
    right: Term
    batch: Loops
    rows: Loops
    """The loops that only the left factor uses."""
    columns: Loops

    @staticmethod
    def of(loops: Loops, fold: Fold, left: Term, right: Term) -> Contraction:
        groups = (
            left.variables & right.variables,
            left.variables - right.variables,
            right.variables - left.variables,
        )
        return Contraction(fold, left, right, *(among(loops, group) for group in groups))

    @property
    def transposed(self) -> Contraction:
        return Contraction(self.fold, self.right, self.left, self.batch, self.columns, self.rows)


def contraction_of(kernel: Kernel) -> Contraction | None:
    fold = only_fold(kernel)
    if fold is None or len(products := products_of(fold)) != 1:
        return None
    return Contraction.of(kernel.loops, fold, *products[0])


def with_loops_apart(kernel: Kernel) -> Kernel:
    """The kernel with its loops planned, so that each plays one part if it can.

    Heads that were merged with their features leave divisions that a feature cannot change.
    """
    return plan_loops(plan_loops(kernel).reindexed(_coarsened, lambda loops: loops))


def _coarsened(index: Size) -> Size:
    """`(a * n + b) // (c * n)` is `a // c`, if `b` is a loop of extent `n`."""
    for operation in operations_in(index):
        scale = sizes.coefficient_of(index, operation)
        if operation.name != "div" or scale is None:
            continue
        for loop in sorted(variables_of(operation.left), key=repr):
            sides = operation.left - loop, operation.right
            left, right = (sizes.exact_quotient(side, loop.extent) for side in sides)
            if left is not None and right is not None and isinstance(loop.extent, int):
                index += scale * (left // right - operation)
                break
    return index


def only_fold(kernel: Kernel) -> Fold | None:
    """The fold, if the rest of the kernel is element-wise and its points are independent."""
    stages = kernel.find(Stage)
    if len(stages) != 1 or kernel.ordered or type(stages[0]) is not Fold or not stages[0].loops:
        return None
    return stages[0]


def products_of(fold: Term) -> list[tuple[Term, Term]]:
    """The two factors for each accumulator, or nothing unless all of them add up products."""
    if type(fold) is not Fold or fold.dtype.is_narrow_float:
        return []
    adding = combiners.folding(primitives.ADD, fold.dtype)
    if any(part != adding for part in fold.combiner.parts or [fold.combiner]):
        return []
    if not all(applies(term, primitives.MULTIPLY) for term in fold.operands):
        return []
    return [(term.operands[0], term.operands[1]) for term in fold.operands]


def applies(term: Term, primitive: Primitive) -> bool:
    return isinstance(term, Apply) and term.primitive is primitive


def among(loops: Loops, chosen: Iterable[Variable]) -> Loops:
    return tuple(filter(set(chosen).__contains__, loops))


def points(loops: Loops) -> Size:
    return sizes.product(loop.extent for loop in loops)


def substituted(term: Term, values: Mapping[Symbol, Size]) -> Term:
    return Kernel((), (Store(0, 0, term),)).with_loops((), (), values).stores[0].value


def digits(position: Size, loops: Loops) -> dict[Symbol, Size]:
    """The value of each loop at a row-major position among their points."""
    found: dict[Symbol, Size] = {}
    for loop in reversed(loops[1:]):
        found[loop], position = position % loop.extent, position // loop.extent
    return found | dict.fromkeys(loops[:1], position)


def loads_in(*terms: Term) -> list[Load]:
    return [term for term in in_order(terms) if isinstance(term, Load)]
