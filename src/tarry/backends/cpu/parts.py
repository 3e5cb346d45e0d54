"""The independent folds within a fold, and how each takes in its terms."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tarry.core.dtypes import bool_
from tarry.core.sizes import Variable
from tarry.ir import combiners, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.primitives import Primitive
from tarry.schedule.kernel import Apply, Fold, Scan, Term


class Part(NamedTuple):
    combiner: Combiner
    terms: tuple[Term, ...]
    is_fused: bool = False
    """Whether the terms are two factors, which the accumulator multiplies as it adds."""
    trip_scales: tuple[Term, ...] = ()
    """Taken out of the factors, to multiply the sum of each trip of the vector loop."""
    final_scales: tuple[Term, ...] = ()
    """Taken out of the factors, to multiply the total."""


def parts_of(fold: Fold, vector: Variable | None) -> list[Part]:
    """The parts, when `vector` is the fold's own loop with lanes."""
    parts, operands = [], iter(fold.operands)
    for combiner in fold.combiner.parts or [fold.combiner]:
        terms = tuple(itertools.islice(operands, len(combiner.identities)))
        first = terms[0]
        is_fused = (
            _applies(first, primitives.MULTIPLY)
            and not first.dtype.is_narrow_float
            and not isinstance(fold, Scan)
            and combiner == combiners.folding(primitives.ADD, first.dtype)
        )
        parts.append(
            _contraction(fold, vector, combiner, first) if is_fused else Part(combiner, terms)
        )
    return parts


def codes_of(term: Term) -> Term | None:
    """What `term` widens, if it makes floats of 8-bit numbers."""
    if not (_applies(term, primitives.CONVERT) and term.dtype.is_float):
        return None
    (codes,) = term.operands
    return codes if codes.dtype.bits == 8 and codes.dtype is not bool_ else None


def _applies(term: Term, primitive: Primitive) -> bool:
    return isinstance(term, Apply) and term.primitive is primitive


def _contraction(fold: Fold, vector: Variable | None, combiner: Combiner, product: Term) -> Part:
    """A sum of products, in which a factor that is codes times a scale gives up the scale."""
    factors, each_trip, final = list(product.operands), [], []
    for side, factor in enumerate(product.operands):
        if not _applies(factor, primitives.MULTIPLY):
            continue
        widened, scale = sorted(factor.operands, key=lambda term: codes_of(term) is None)
        if codes_of(widened) is None:
            continue
        if scale.variables.isdisjoint(fold.loops):
            final.append(scale)
        elif vector is not None and vector not in scale.variables:
            each_trip.append(scale)
        else:
            continue
        factors[side] = widened
    return Part(combiner, tuple(factors), True, tuple(each_trip), tuple(final))
