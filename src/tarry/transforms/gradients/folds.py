"""Derivatives of reductions and scans, and of the composites that are built on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from tarry.core import guards, sizes
from tarry.core.dtypes import int32
from tarry.core.sizes import Shape
from tarry.frontend.views import inverse
from tarry.ir import build, combiners, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.node import Node
from tarry.ir.primitives import ADD, EXP, MULTIPLY
from tarry.ir.tape import Marked
from tarry.ir.term import Term
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.cotangents import Masked, Total
from tarry.transforms.gradients.step import Cotangents, Restated, Rule, Step


def _spread(step: Step, folded: Term) -> Term:
    return terms.spread(folded, step.attributes[0], step.inputs[0].shape)


def _sum(step: Step, total: Total) -> Cotangents:
    value, mask = total.masked()
    return [Masked(_spread(step, value), mask and _spread(step, mask))]


def _extreme(step: Step, total: Total) -> Cotangents:
    """Ties share evenly."""
    (x,), axes = step.operands, step.attributes[0]
    wins = x.equals(_spread(step, step.result)) | x.is_nan()
    return [Masked(_spread(step, total.dense() / terms.folded(wins.astype(x.dtype), axes)), wins)]


def _max_pool(step: Step, total: Total) -> Cotangents:
    """Of a tie, the first in the window gets all."""
    (x,), axes = step.operands, step.attributes[0]
    shape, wins = x.node.shape, x.equals(_spread(step, step.result)) | x.is_nan()
    turns = terms.zeros(shape, int32)
    for axis in axes:
        turns = turns * guards.pin(shape[axis]) + terms.positions(shape, axis).astype(int32)
    first = terms.across(wins.choose(turns, int32.highest), axes, primitives.MINIMUM)
    return [Masked(_spread(step, total.dense()), turns.equals(first))]


def _located(step: Step, total: Total) -> Cotangents:
    """The element that the index names gets all."""
    axes, combiner, _ = step.attributes
    index = Term(build.reduce(step.inputs, axes, combiner)[1])
    return [Masked(_spread(step, total.dense()), step.operands[1].equals(_spread(step, index)))]


def _moments(step: Step, total: Total) -> Cotangents:
    """The results are a count, the mean and squared deviations of one operand, and a sum."""
    (axes, _, result), x = step.attributes, step.operands[1]
    g = _spread(step, total.dense())
    count = sizes.product(x.node.shape[axis] for axis in axes)
    length = Term(build.size(count, x.node.shape)).astype(x.dtype)
    if result == 1:
        return [None, g / length]
    if result == 2:
        return [None, g * (x - terms.across(x, axes) / length) * 2]
    return [None, None, None, g] if result == 3 else []


def _in_lines(x: Term, axes: Sequence[int]) -> tuple[Term, tuple[int, ...]]:
    """`x` with `axes` merged into a last axis, and the order that it was put in for that."""
    shape = x.node.shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    merged = (*(shape[axis] for axis in kept), sizes.product(shape[axis] for axis in axes))
    return terms.reshaped(terms.transposed(x, (*kept, *axes)), merged), (*kept, *axes)


def _delayed(x: Term, axis: int, places: int) -> Term:
    """`x` moved along an axis, with ones coming in."""
    padded = terms.joined([terms.filler(x, axis, places, 1), x], axis)
    return terms.part(padded, axis, 0, x.node.shape[axis])


def _scanned(x: Term, axis: int, by: primitives.Primitive) -> Term:
    return Term(build.scan(x.node, axis, combiners.folding(by, x.dtype)))


def product_of_others(x: Term, axes: Sequence[int]) -> Term:
    """That of the elements before each times that of those after, which is right beside a zero."""
    line, order = _in_lines(x, axes)
    last = len(line.node.shape) - 1
    before = _scanned(_delayed(line, last, 1), last, MULTIPLY)
    after = _scanned(_delayed(terms.flipped(line, last), last, 1), last, MULTIPLY)
    others = before * terms.flipped(after, last)
    others = terms.reshaped(others, tuple([x.node.shape[axis] for axis in order]))
    return terms.transposed(others, inverse(order))


def _product(step: Step, total: Total) -> Cotangents:
    others = product_of_others(step.operands[0], step.attributes[0])
    return [_spread(step, total.dense()) * others.conjugate()]


def _combined(combiner: Combiner, arguments: Sequence[Term], shape: Shape) -> list[Term]:
    """A combiner, applied to arrays."""
    values: dict[Node, Node] = {}
    for node in combiner.graph.nodes:
        operands = tuple([values[each] for each in node.operands])
        if node.primitive is primitives.PARAMETER:
            values[node] = arguments[node.payload].node
        elif type(node) is Marked and (definition := node.definition):
            inputs = [values.get(x) or build.broadcast(x, shape) for x in definition.operands]
            values[node] = Marked(operands[0], definition._replace(operands=tuple(inputs)))
        else:
            values[node] = Node(node.primitive, operands, node.attributes, shape, node.dtype)
    return [Term(values[node]) for node in combiner.graph.outputs]


def _as_tree(step: Step, total: Total) -> Cotangents | Restated:
    """Any combiner, applied to the two halves of the elements until one element is left."""
    axes, combiner, result = step.attributes
    lines = [_in_lines(Term(node), axes)[0] for node in step.inputs]
    *kept, extent = lines[0].node.shape
    length, last = guards.pin(extent), len(kept)
    if length == 0:
        return []
    while length > 1:
        half, odd = divmod(length, 2)
        halves = [terms.part(line, last, start, half) for start in (0, half) for line in lines]
        lines = [
            terms.joined([merged, terms.part(line, last, 2 * half, odd)], last)
            for merged, line in zip(_combined(combiner, halves, (*kept, half)), lines)
        ]
        length = half + odd
    return Restated(terms.reshaped(lines[result], step.node.shape))


_BY_COMBINER: dict[str, Callable[[Step, Total], Cotangents]] = {
    "add": _sum,
    "multiply": _product,
    "maximum": _extreme,
    "minimum": _extreme,
    "argmaximum": _located,
    "argminimum": _located,
    "moments": _moments,
}


def _reduce(step: Step, total: Total) -> Cotangents | Restated:
    return _BY_COMBINER.get(step.attributes[1].name, _as_tree)(step, total)


def _scan(step: Step, total: Total) -> Cotangents | Restated:
    (x,), (axis, combiner) = step.operands, step.attributes
    if combiner == combiners.folding(ADD, x.dtype):
        return [terms.flipped(_scanned(terms.flipped(total.dense(), axis), axis, ADD), axis)]
    if combiner != combiners.folding(MULTIPLY, x.dtype):
        raise step.refusal(f"a scan by {combiner}")
    # The usual formula divides by the elements. Doubling the reach at each pass only multiplies,
    # so it is right at zeros, to any order.
    for power in range(max(guards.pin(x.node.shape[axis]) - 1, 0).bit_length()):
        x = x * _delayed(x, axis, 1 << power)
    return Restated(x)


# None of these three sends anything through the maximum that keeps its exponentials in range.
def _softmax(step: Step, total: Total) -> Cotangents:
    g, y = total.dense(), step.result
    return [y * (g - terms.across(g * y, step.attributes[0]))]


def _log_softmax(step: Step, total: Total) -> Cotangents:
    g = total.dense()
    return [g - step.result.apply(EXP) * terms.across(g, step.attributes[0])]


def _logsumexp(step: Step, total: Total) -> Cotangents:
    (x,), (value, mask) = step.operands, total.masked()
    shares = (x - _spread(step, step.result)).apply(EXP)
    # An element of -inf has no share, even if the others are -inf as well.
    found = Masked(_spread(step, value) * shares, terms.differs(x, x.dtype.lowest))
    return [found.within(mask and _spread(step, mask))]


PRIMITIVES: dict[Hashable, Rule] = {primitives.REDUCE: _reduce, primitives.SCAN: _scan}
COMPOSITES: dict[Hashable, Rule] = {
    "max_pool": _max_pool,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}
