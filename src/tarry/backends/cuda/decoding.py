"""Taking a quantised weight apart into its codes and their scale, and making floats of codes."""

from __future__ import annotations

from collections.abc import Container

from tarry.backends.cuda.contractions import applies
from tarry.backends.cuda.indices import linear
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import float32, int8
from tarry.core.sizes import Operation, Size, Variable
from tarry.ir import primitives
from tarry.schedule.kernel import Apply, Indexed, Term, in_order


def widened_codes(term: Term) -> Term | None:
    """The int8 or int4 that `term` makes a float32 of, if it does."""
    if not (applies(term, primitives.CONVERT) and term.dtype is float32):
        return None
    (codes,) = term.operands
    if codes.dtype is not int8:
        return None
    is_packed = applies(codes, primitives.CONVERT) and codes.operands[0].dtype.is_packed
    return codes.operands[0] if is_packed else codes


def decoded(word: Value, shift: int, bits: int) -> Value:
    """A signed field as a float32, by one logical operation and one addition.

    Converting an integer would run at an eighth of the rate. Instead the field, with its sign bit
    flipped, becomes the fraction of a float whose exponent makes its lowest bit worth one.
    """
    word, shift = (word >> 16, shift - 16) if shift >= 16 else (word, shift)
    exponent, sign = 127 + 23 - shift, 1 << bits - 1
    biased = (word & (1 << bits) - 1 << shift) ^ (exponent << 23 | sign << shift)
    return biased.bitcast(float32) - ((1 << 23 - shift) + sign)


def unscaled(weight: Term, steady: Container[Term]) -> tuple[Term, Term | None]:
    """Codes and their scale, if one multiplication can serve a whole vector of them."""
    if applies(weight, primitives.MULTIPLY):
        codes, scale = sorted(weight.operands, key=steady.__contains__)
        is_coded = applies(codes, primitives.CONVERT) and codes.operands[0].dtype.bits == 8
        if is_coded and scale in steady:
            return codes, scale
    return weight, None


def steady_parts(weight: Term, depth: Variable, lanes: int) -> list[Term]:
    """The largest parts of `weight` that have one value throughout each vector."""
    varying: set[Term] = set()
    for term in in_order([weight]):
        moves = isinstance(term, Indexed) and not _is_steady(term.index, depth, lanes)
        if moves or not varying.isdisjoint(term.operands):
            varying.add(term)
    users = [term for term in in_order([weight]) if term in varying and isinstance(term, Apply)]
    found = {operand: None for term in users for operand in term.operands if operand not in varying}
    return list(found) if users or weight in varying else [weight]


def _is_steady(index: Size, depth: Variable, lanes: int) -> bool:
    """Whether `depth` appears only in divisions by whole vectors."""

    def is_whole(size: Size) -> bool:
        return sizes.exact_quotient(size, lanes) is not None

    def holds(atom: sizes.Atom) -> bool:
        if depth not in atom.symbols:
            return True
        return (
            isinstance(atom, Operation)
            and atom.name == "div"
            and isinstance(atom.right, int)
            and atom.right > 0
            and is_whole(atom.right)
            and sizes.coefficient_of(atom.left, depth) == 1
            and is_whole(atom.left - depth)
        )

    return lanes == 1 or all(holds(atom) for atoms, _ in linear(index).strides for atom in atoms)
