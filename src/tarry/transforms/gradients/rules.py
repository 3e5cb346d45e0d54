"""The rule table: the derivative of each primitive and composite.

Only floats and complex numbers have cotangents, so a primitive that gives neither needs no rule.
"""

from __future__ import annotations

from collections.abc import Hashable

from tarry.core import sizes
from tarry.core.sizes import Size
from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.term import Term
from tarry.transforms.gradients import (
    elementwise,
    folds,
    fourier,
    matrices,
    movement,
    products,
    shards,
)
from tarry.transforms.gradients.cotangents import Part, Total
from tarry.transforms.gradients.step import Cotangents, Rule, Step

ONE_RESULT = "one result"
"""The operation that picks, by its one attribute, a result of a step that has several."""

HOST_RULES = matrices.FUNCTIONS | fourier.FUNCTIONS


def _one_result(step: Step, total: Total) -> Cotangents:
    return [] if 0 in total.shape else [Part(step.attributes[0], total.dense())]


def _host_call(step: Step, total: Total) -> Cotangents:
    name, _, layout = step.attributes
    if name not in HOST_RULES:
        raise step.refusal(name)
    results, given = [], []
    start: Size = 0
    for shape, dtype in layout:
        results.append(Term(Node(primitives.HOST_RESULT, (step.node,), (start,), shape, dtype)))
        given.append(None if 0 in shape else total.parts.get(start))
        start += dtype.nbytes(sizes.product(shape))
    return HOST_RULES[name](step, results, given)


RULES: dict[Hashable, Rule] = {
    **elementwise.PRIMITIVES,
    **movement.PRIMITIVES,
    **folds.PRIMITIVES,
    **products.PRIMITIVES,
    **shards.PRIMITIVES,
    primitives.HOST_CALL: _host_call,
    primitives.HOST_RESULT: _one_result,
    **elementwise.COMPOSITES,
    **folds.COMPOSITES,
    "pinv": matrices.pinv,
    ONE_RESULT: _one_result,
}
