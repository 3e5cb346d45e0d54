"""Recognising attention, however it was written and however fusion shared it among kernels.

Starting from the product with the values, the weights' definition is followed back through
memory and tables, until it is one term. That has to be `exp(score - shift) / divisor`, where the
shift is any function of the greatest score, and the divisor of the sum of those exponentials.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tarry.backends.cuda.contractions import (
    applies,
    loads_in,
    products_of,
    substituted,
    with_loops_apart,
)
from tarry.backends.cuda.inlining import Uses, inlined
from tarry.core.sizes import Variable
from tarry.ir import combiners, primitives
from tarry.ir.primitives import Primitive
from tarry.schedule.kernel import Fold, Kernel, Stage, Term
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


def attention_at(uses: Uses, position: int) -> tuple[Attention, set[int]] | None:
    """The attention that ends at this launch, and the earlier launches that it replaces."""
    launch = uses.launches[position]
    sums = [fold for fold in launch.kernel.find(Fold) if products_of(fold)]
    if not sums or launch.kernel.ordered or launch.base is not None:
        return None
    for factor in sums[-1].operands[0].operands:
        read = [launch.arrays[load.slot] for load in loads_in(factor)]
        members = set() if len(sums) > 1 else _behind(uses, read, LONGEST_CHAIN)
        chain = [uses.launches[each] for each in sorted(members)]
        if not any(_has_peak(each.kernel) for each in (*chain, launch)):
            continue
        if not uses.may_move(members, position):
            continue
        if (whole := inlined(launch, chain, with_tables=True)) is None:
            continue
        if found := _matched(whole._replace(kernel=with_loops_apart(whole.kernel))):
            return found, members
    return None


def _behind(uses: Uses, arrays: Sequence[Array], reach: int) -> set[int]:
    """The launches that lead to `arrays` from a sum of products, at most `reach` before them."""
    found: set[int] = set()
    for array in dict.fromkeys(arrays) if reach else ():
        if len(uses.writers[array]) == 1 and array not in uses.kept:
            (writer,) = uses.writers[array]
            source = uses.launches[writer]
            if any(map(products_of, source.kernel.find(Fold))):
                found.add(writer)
            elif earlier := _behind(uses, source.reads, reach - 1):
                found |= {writer, *earlier}
    return found


def _has_peak(kernel: Kernel) -> bool:
    return any(
        f.combiner == combiners.folding(primitives.MAXIMUM, f.dtype) for f in kernel.find(Fold)
    )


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
