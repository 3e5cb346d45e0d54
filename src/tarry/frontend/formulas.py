"""Element-wise operations that take a few primitives, written as the formulas they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tarry.frontend import mapping, record
from tarry.frontend.tensor import Tensor
from tarry.ir.term import Term

__all__ = ["Term", "exact", "rounded_once"]


def exact(
    formula: Callable[..., Term], *operands: Any, out: Tensor | None, floating: bool = False
) -> Tensor:
    """A formula that is worked out in the operands' common dtype."""
    dtype = mapping.common_dtype(operands, floating)
    return mapping.mapped(
        "combine",
        lambda *nodes: formula(*map(Term, nodes)).node,
        operands,
        [dtype] * len(operands),
        out,
    )


def rounded_once(formula: Callable[..., Term], *operands: Any, out: Tensor | None) -> Tensor:
    """A formula on floats. Narrow ones are worked out in float32 and rounded at the end."""

    def widely(*terms: Term) -> Term:
        wide = [Term(record.widened(term.node)) for term in terms]
        return formula(*wide).astype(terms[0].dtype)

    return exact(widely, *operands, out=out, floating=True)
