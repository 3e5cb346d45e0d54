"""Derivatives of the decompositions and solvers.

Each rule takes the step, its results, and their cotangents with None for those that have none.
`cholesky` and `eigh` take their operand to be Hermitian, and so its cotangent is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tarry.core import guards, sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape
from tarry.frontend.views import fit
from tarry.ir import build, primitives, tape
from tarry.ir.term import Term
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.cotangents import Total
from tarry.transforms.gradients.folds import product_of_others
from tarry.transforms.gradients.step import Cotangents, Step
from tarry.transforms.gradients.terms import product

HostRule: TypeAlias = Callable[[Step, Sequence[Term], Sequence[Any]], Cotangents]


def on_host(
    name: str, operands: Sequence[Term], results: Sequence[tuple[Shape, DType]], **settings: Any
) -> list[Term]:
    nodes = [each.node for each in operands]
    return list(map(Term, build.host_call(name, nodes, tuple(settings.items()), results)))


def _adjoint(x: Term) -> Term:
    return terms.swapped(x).conjugate()


def _solved(matrix: Term, right: Term) -> Term:
    return on_host("solve", [matrix, right], [(right.node.shape, right.dtype)])[0]


def _inverse(x: Term) -> Term:
    return on_host("inv", [x], [(x.node.shape, x.dtype)])[0]


def _by_column(vector: Term, like: Term) -> Term:
    """A matrix with the shape and dtype of `like`, whose column `j` is all `vector[j]`."""
    shape = like.node.shape
    return terms.spread(vector.astype(like.dtype), [len(shape) - 2], shape)


def _by_row(vector: Term, like: Term) -> Term:
    shape = like.node.shape
    return terms.spread(vector.astype(like.dtype), [len(shape) - 1], shape)


def _offsets(x: Term) -> Term:
    """How far above the diagonal each element is."""
    shape = x.node.shape
    return terms.positions(shape, len(shape) - 1) - terms.positions(shape, len(shape) - 2)


def _over_gaps(x: Term, values: Term) -> Term:
    """`x[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    return _offsets(x).equals(0).choose(0, x / (_by_column(values, x) - _by_row(values, x)))


def _triangle(x: Term, is_upper: bool) -> Term:
    """One triangle, with half the diagonal."""
    offsets = _offsets(x)
    is_inside = offsets > 0 if is_upper else offsets < 0
    return is_inside.choose(x, offsets.equals(0).choose(x * 0.5, 0))


def _hermitian(x: Term) -> Term:
    return x + _adjoint(x)


def _skew(x: Term) -> Term:
    return x - _adjoint(x)


def _total(addends: Sequence[Term]) -> Term:
    return sum(addends[1:], addends[0])


def _by_matrix(number: Term, like: Term) -> Term:
    shape = like.node.shape
    return terms.spread(number, [len(shape) - 2, len(shape) - 1], shape)


def _thin_svd(x: Term) -> list[Term]:
    *batch, rows, columns = x.node.shape
    count = sizes.minimum(rows, columns)
    wanted = [
        ((*batch, rows, count), x.dtype),
        ((*batch, count), x.dtype.real),
        ((*batch, count, columns), x.dtype),
    ]
    return on_host("svd", [x], wanted, full_matrices=False)


def _det(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    """The cofactors come from the inverse, or from the SVD if there is none."""
    (x,), (det,) = step.operands, results
    is_singular, identity = _by_matrix(det.equals(0), x), _offsets(x).equals(0).astype(x.dtype)
    regular = _by_matrix(det.conjugate(), x) * _adjoint(_inverse(is_singular.choose(identity, x)))
    left, values, right = _thin_svd(is_singular.choose(x, identity))
    (phase,) = on_host("det", [product(left, right)], [(det.node.shape, det.dtype)])
    others = product_of_others(values, [len(det.node.shape)])
    singular = _by_matrix(phase.conjugate(), x) * product(left * _by_column(others, left), right)
    # A singular value of zero is a kink of the SVD, whose derivative would be finite and wrong.
    singular = tape.composite("unknown", singular, x)
    return [_by_matrix(given[0], x) * is_singular.choose(singular, regular)]


def _times_inverse_adjoint(step: Step, factor: Term) -> Cotangents:
    (x,) = step.operands
    return [_by_matrix(factor, x) * _adjoint(_inverse(x))]


def _slogdet(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (sign, logarithm), (by_sign, by_logarithm) = results, given
    if not sign.dtype.is_complex:
        return _times_inverse_adjoint(step, by_logarithm) if by_logarithm else []
    turn = (sign.conjugate() * by_sign).imag if by_sign else logarithm.like(0)
    return _times_inverse_adjoint(step, Term.complex(by_logarithm or logarithm.like(0), turn))


def _inv(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    adjoint = _adjoint(results[0])
    return [-product(adjoint, product(given[0], adjoint))]


def _unbroadcast(x: Term, shape: Shape) -> Term:
    """NumPy does the broadcasting here, so an axis that stretches may have a symbol for its 1."""
    pairs = zip(shape, x.node.shape[len(x.node.shape) - len(shape) :])
    own = tuple([wide if guards.equal(size, wide) else 1 for size, wide in pairs])
    return Term(fit(terms.summed_to(x, own).node, shape))


def _solve(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (matrix, right), (solution,), (g,) = step.operands, results, given
    shape = right.node.shape
    if len(shape) == 1:
        shape = (*shape, 1)
        solution, g = (terms.reshaped(x, (*x.node.shape, 1)) for x in (solution, g))
    by_right = _solved(_adjoint(matrix), g)
    return [
        _unbroadcast(-product(by_right, _adjoint(solution)), matrix.node.shape),
        terms.reshaped(_unbroadcast(by_right, shape), right.node.shape),
    ]


def _cholesky(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (factor,), (g,) = results, given
    is_upper = dict(step.attributes[1]).get("upper")
    upper, g = (factor, _adjoint(g)) if is_upper else (_adjoint(factor), g)
    middle = _hermitian(_triangle(product(upper, g), is_upper=False)) * 0.5
    return [_solved(upper, _adjoint(_solved(upper, middle)))]


def _eigh(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (values, vectors), (by_values, by_vectors) = results, given
    parts = [vectors * _by_column(by_values, vectors)] if by_values else []
    if by_vectors:
        turn = _skew(product(_adjoint(vectors), by_vectors)) * 0.5
        parts.append(product(vectors, _over_gaps(turn, values)))
    return [product(_total(parts), _adjoint(vectors))]


def _eigvalsh(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (x,), (values,) = step.operands, results
    wanted = [(values.node.shape, values.dtype), (x.node.shape, x.dtype)]
    return _eigh(step, on_host("eigh", [x], wanted, **dict(step.attributes[1])), [*given, None])


def _eig(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (values, vectors), (by_values, by_vectors) = results, given
    adjoint, on_diagonal = _adjoint(vectors), _offsets(vectors).equals(0)
    parts = [on_diagonal.choose(_by_column(by_values, vectors), 0)] if by_values else []
    if by_vectors:
        # The vectors have unit length, so nothing comes of stretching one.
        rows = len(vectors.node.shape) - 2
        along = terms.across((vectors.conjugate() * by_vectors).real, [rows])
        across = by_vectors - vectors * along.astype(vectors.dtype)
        parts.append(_over_gaps(product(adjoint, across), values.conjugate()))
    found = _solved(adjoint, product(_total(parts), adjoint))
    return [found if step.inputs[0].dtype.is_complex else found.real]


def _eigvals(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (x,), (values,), (g,) = step.operands, results, given
    wanted = [(values.node.shape, values.dtype), (x.node.shape, values.dtype)]
    again, vectors = on_host("eig", [x], wanted)
    # Nothing promises the same order a second time, so each cotangent goes to the nearest value.
    distances = abs(_by_row(again, vectors) - _by_column(values, vectors))
    rows = len(x.node.shape) - 2
    nearest = distances.equals(terms.across(distances, [rows], primitives.MINIMUM)).astype(g.dtype)
    shares = _by_column(g, vectors) * nearest / terms.across(nearest, [rows])
    return _eig(step, [again, vectors], [terms.folded(shares, [rows + 1]), None])


def _svd(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (left, values, right), (by_left, by_values, by_right) = results, given
    *batch, rows, columns = step.inputs[0].shape
    is_tall, is_wide = guards.less(columns, rows), guards.less(rows, columns)
    is_full = dict(step.attributes[1]).get("full_matrices")
    if is_full and ((is_tall and by_left) or (is_wide and by_right)):
        raise step.refusal("the larger factor of a full svd", "pass full_matrices=False")
    count, rank = values.node.shape[-1], len(batch)
    left, right = terms.part(left, rank + 1, 0, count), terms.part(right, rank, 0, count)
    square = terms.zeros((*batch, count, count), left.dtype)
    on_diagonal, squares = _offsets(square).equals(0), values * values
    core = [on_diagonal.choose(_by_column(by_values, square), 0)] if by_values else []
    outside = []
    if by_left:
        inside = product(_adjoint(left), by_left)
        turn, scales = _skew(inside), _by_column(values, square)
        core.append(_over_gaps(turn * scales, squares))
        if left.dtype.is_complex:
            core.append(on_diagonal.choose(turn / (scales + scales), 0))
        if is_tall:
            rest = (by_left - product(left, inside)) / _by_column(values, left)
            outside.append(product(rest, right))
    if by_right:
        inside = product(by_right, _adjoint(right))
        core.append(_over_gaps(-_skew(inside) * _by_row(values, square), squares))
        if is_wide:
            rest = (by_right - product(inside, right)) / _by_row(values, right)
            outside.append(product(left, rest))
    return [_total([product(left, product(_total(core), right)), *outside])]


def _svdvals(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    left, _, right = _thin_svd(step.operands[0])
    return [product(left * _by_column(given[0], left), right)]


def _qr(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (q, r), (*batch, rows, columns) = results, step.inputs[0].shape
    by_q, by_r = given[0] or q.like(0), given[1] or r.like(0)
    is_wide, last = guards.less(rows, columns), len(batch) + 1
    if dict(step.attributes[1]).get("mode") == "complete" and guards.less(columns, rows):
        raise step.refusal("the complete qr of a tall matrix", 'pass mode="reduced"')
    middle = product(by_r, _adjoint(r)) - product(_adjoint(q), by_q)
    if not is_wide:
        found = product(q, _hermitian(_triangle(middle, is_upper=True))) + by_q
        return [_adjoint(_solved(r, _adjoint(found)))]
    found = product(q, _triangle(-_skew(middle), is_upper=False))
    found = _adjoint(_solved(terms.part(r, last, 0, rows), _adjoint(found)))
    return [
        terms.joined([found, terms.filler(found, last, columns - rows)], last) + product(q, by_r)
    ]


def pinv(step: Step, total: Total) -> Cotangents:
    """At constant rank. Its formula's own derivative fails where singular values repeat."""
    (x,), inverse, g = step.operands, step.result, total.dense()
    adjoint = _adjoint(inverse)
    by_range = product(product(_adjoint(g), inverse), adjoint)
    by_kernel = product(product(adjoint, inverse), _adjoint(g))
    return [
        (by_range - product(x, product(inverse, by_range)))
        + (by_kernel - product(product(by_kernel, inverse), x))
        - product(adjoint, product(g, adjoint))
    ]


FUNCTIONS: dict[str, HostRule] = {
    "cholesky": _cholesky,
    "det": _det,
    "eig": _eig,
    "eigh": _eigh,
    "eigvals": _eigvals,
    "eigvalsh": _eigvalsh,
    "inv": _inv,
    "qr": _qr,
    "slogdet": _slogdet,
    "solve": _solve,
    "svd": _svd,
    "svdvals": _svdvals,
}
