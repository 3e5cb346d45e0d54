"""Weighing together what the blocks of one-query attention made of their shares of the keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tarry.backends.cuda.contractions import points
from tarry.backends.cuda.designs import Design
from tarry.backends.cuda.softmax_chain import Attention
from tarry.backends.cuda.steps import WARP
from tarry.backends.cuda.writer import Writer
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Size, Variable
from tarry.ir import primitives
from tarry.ir.primitives import Primitive
from tarry.schedule.indexing import variable
from tarry.schedule.kernel import Apply, Fold, Load, Loops, Result, Term, rewrite


def joined(
    found: Attention, share: Variable, feature: Variable, partials: Sequence[Load]
) -> JoinShares:
    """The launch's kernel, with folds over shares in place of those over keys.

    The shift and the divisor stay as they were written, and so do their NaNs and zeros.
    """
    dtype = found.fold.dtype

    def apply(primitive: Primitive, *operands: Term) -> Term:
        return Apply(dtype, operands, primitive)

    def own(name: str) -> tuple[Variable, list[Term]]:
        loop = variable(name, share.extent)
        indices = (sizes.substitute(each.index, {share: loop}) for each in partials)
        return loop, [Load(dtype, (), at, (), each.slot) for at, each in zip(indices, partials)]

    def folded(like: Fold, loop: Variable, term: Term) -> Term:
        return Result(dtype, (Fold(dtype, (term,), (loop,), like.combiner),), 0)

    loop, (_, peak, _) = own("peaks")
    shift = _with_result(found.shift, found.peak, folded(found.peak, loop, peak))

    def scale(peak: Term) -> Term:
        return apply(primitives.EXP, apply(primitives.SUBTRACT, peak, shift))

    loop, (_, peak, total) = own("totals")
    total = folded(found.total, loop, apply(primitives.MULTIPLY, total, scale(peak)))
    divisor = _with_result(found.divisor, found.total, total)
    loop, (sums, peak, _) = own("sums")
    weight = apply(primitives.DIVIDE, scale(peak), divisor)
    (fold,) = folded(found.total, loop, apply(primitives.MULTIPLY, sums, weight)).operands
    kernel = found.launch.kernel.with_terms(lambda old, term: fold if old is found.fold else term)
    return JoinShares(kernel, feature)


def _with_result(term: Term, fold: Fold, value: Term) -> Term:
    result = Result(fold.dtype, (fold,), 0)
    return rewrite([term], lambda old, new: value if old is result else new)[0]


@dataclass(frozen=True, eq=False)
class JoinShares(Design):
    """A block takes one query. Each warp finds its peak and total, and each thread a feature."""

    feature: Variable
    threads = 128

    @property
    def rows(self) -> Loops:
        return tuple(loop for loop in self.kernel.loops if loop is not self.feature)

    @property
    def blocks(self) -> Size:
        return points(self.rows)

    def write(self, writer: Writer, in_vectors: bool) -> None:
        (row,) = writer.block_digits(self.blocks)
        writer.place(self.rows, row)
        for fold in self.kernel.find(Fold):
            if self.feature not in fold.variables:
                writer.bind(fold, [[_by_warp(writer, fold)]])
        features = writer.count((self.feature,))
        with writer.stepping(writer.wide(writer.thread), features, self.threads) as feature:
            writer.place((self.feature,), feature)
            writer.store(self.kernel.stores)


def _by_warp(writer: Writer, fold: Fold) -> Value:
    def combine(left: Value, right: Value) -> Value:
        return writer.combine(fold.combiner, [left], [right])[0]

    total, lane = writer.code.cell(*writer.identities(fold.combiner)), writer.thread % WARP
    with writer.stepping(writer.wide(lane), writer.count(fold.loops), WARP) as share:
        writer.place(fold.loops, share)
        total.set(combine(total.get(), writer.value(fold.operands[0])))
    return writer.across(total.get(), combine, 1, WARP)
