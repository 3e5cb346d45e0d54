"""Leaving out the sums of a matrix product that its epilogue throws away.

A causal mask discards half of attention's scores, and a padding mask the end of every row. The mask
is tested as the kernel runs, so it may be any formula or array.
"""

from __future__ import annotations

from tarry.backends.cpu.emitter import Emitter, Range
from tarry.codegen.builder import Value
from tarry.core.dtypes import bool_
from tarry.core.sizes import Variable
from tarry.ir import primitives
from tarry.schedule.kernel import Apply, Kernel, Stage, Term, in_order

# Instructions in a mask that is worth testing ahead, and so computing twice.
MOST_COST = 8


def mask_of(kernel: Kernel, column: Variable) -> Term | None:
    """A condition that is false only where no store depends on the product's sum."""
    for choice in kernel.find(Apply):
        if choice.primitive is not primitives.SELECT:
            continue
        condition, if_true, if_false = choice.operands
        terms = in_order([condition])
        if (
            column not in condition.variables
            or any(isinstance(term, Stage) for term in terms)
            or sum(term.primitive.cost for term in terms if isinstance(term, Apply)) > MOST_COST
        ):
            continue
        if not _replaced(kernel, choice, if_false).find(Stage):
            return condition
        if not _replaced(kernel, choice, if_true).find(Stage):
            return Apply(bool_, (condition,), primitives.NOT)
    return None


def _replaced(kernel: Kernel, old: Term, new: Term) -> Kernel:
    return kernel.with_terms(lambda original, term: new if original is old else term)


def needed_columns(emitter: Emitter, mask: Term, strip: Range, columns: Range, panel: int) -> Value:
    """Where `columns` end without their last panels in which `mask` is false for all of `strip`."""
    state = [columns.stop]
    with emitter.code.repeat(state) as again, emitter.scope():
        (stop,) = state
        start = stop - 1 - (stop - 1 - columns.start) % panel
        is_needed = emitter.anywhere([strip, columns._replace(start=start, stop=stop)], mask)
        state[0] = is_needed.choose(stop, start)
        again.append(~is_needed & (start > columns.start))
    return state[0]
