"""Which way round a matrix product is computed.

Its right factor is packed into panels, whose columns lie in vector lanes. Its left factor is read
a row at a time, where it lies if it can be.
"""

from __future__ import annotations

from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Variable
from tarry.schedule.indexing import typical, variables_of
from tarry.schedule.kernel import Fold, Kernel, Load, Panels, Term, in_order
from tarry.schedule.loops import magnitude

# Terms over which a load's pace is judged: more than any packed format has in a block.
_SAMPLE = 256
# Beyond these rows, packing the weights is a small part of the work, and results are best made in
# the order in which they are stored.
MOST_TURNED_ROWS = 128
# Features in a convolution's group that fill a vector, but not a product's register tile.
SMALL_GROUPS = (4, 8)


class Sides(NamedTuple):
    fold: Fold
    row: Variable
    column: Variable
    left: Term
    right: Term


def sides_of(kernel: Kernel) -> Sides | None:
    """Tell rows from columns by which factor depends on them. Any other loop is a batch."""
    folds = kernel.find(Fold)
    if len(folds) != 1 or not folds[0].is_matrix_product or len(folds[0].loops) != 1:
        return None
    (fold,), (depth,) = folds, folds[0].loops
    left, right = fold.operands[0].operands
    # A loop that counts blocks of the depth stays a batch, even if only one factor depends on it.
    free = [loop for loop in kernel.loops if loop not in variables_of(depth.extent)]
    choices = [
        [loop for loop in free if loop in own.variables - other.variables]
        for own, other in ((left, right), (right, left))
    ]
    if not all(choices):
        return None

    def merit(loop: Variable) -> tuple[bool, int]:
        # Columns lie in vectors, so they should be the axis along which the result is stored.
        is_contiguous = sizes.coefficient_of(kernel.stores[0].index, loop) == 1
        return is_contiguous and typical(loop.extent) >= 8, typical(loop.extent)

    row, column = (max(each, key=merit) for each in choices)
    if isinstance(right, Panels) and right.width > 1:
        return Sides(fold, row, column, left, right)
    if merit(row) > merit(column):
        row, column, left, right = column, row, right, left
    # With few rows, packing a large right factor moves more than turning the result around does.
    rows, columns, terms = (typical(loop.extent) for loop in (row, column, depth))
    # Turning saves less if the weights have to be widened, and so copied, either way.
    most = MOST_TURNED_ROWS if isinstance(right, Load) else MOST_TURNED_ROWS // 2
    are_few = rows <= most and rows * (terms + columns) <= columns * terms
    if are_few and supplier(right, column, depth) is not None:
        return Sides(fold, column, row, right, left)
    return Sides(fold, row, column, left, right)


def small_group(kernel: Kernel) -> Variable | None:
    """The loop over the features of a convolution's group, if they make one short vector."""
    for fold in kernel.find(Fold):
        if fold.is_convolution and kernel.loops:
            (image, weight), features = fold.operands[0].operands, kernel.loops[-1]
            has_groups = not (image.variables & weight.variables).isdisjoint(kernel.loops)
            is_short = features.extent in SMALL_GROUPS and (
                has_groups or not fold.is_matrix_product
            )
            if is_short and features in weight.variables - image.variables:
                return features
    return None


def supplier(factor: Term, row: Variable, depth: Variable) -> Load | None:
    """The load that supplies most of a factor, if its rows lie along the depth, however packed."""

    def reach(load: Load) -> int:
        near, far = (sizes.substitute(load.index, {row: 0, depth: at}) for at in (0, _SAMPLE))
        return magnitude(far - near)

    loads = [
        term
        for term in in_order([factor])
        if isinstance(term, Load) and not term.lookups and {row, depth} <= term.variables
    ]
    widest = max(loads, key=reach, default=None)
    return widest if widest is not None and reach(widest) <= _SAMPLE else None
