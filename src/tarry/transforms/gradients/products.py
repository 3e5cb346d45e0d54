"""Derivatives of matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Hashable

from tarry.core import guards
from tarry.frontend.views import fit
from tarry.ir import build, primitives
from tarry.ir.term import Term
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.cotangents import Product, Total
from tarry.transforms.gradients.step import Cotangents, Rule, Step


def _dot(step: Step, total: Total) -> Cotangents:
    (left, right), g = step.operands, total.dense()
    return [
        Product(g, terms.swapped(right).conjugate()) if step.needs[0] else None,
        Product(terms.swapped(left).conjugate(), g) if step.needs[1] else None,
    ]


def _by_input(step: Step, g: Term) -> Term:
    """The cotangent, spread out by the strides and padded, under the mirrored window."""
    (x, weight), (strides, dilations) = step.operands, step.attributes
    reaches = [dilation * (taps - 1) for dilation, taps in zip(dilations, weight.node.shape)]
    space = [extent + reach for extent, reach in zip(x.node.shape[1:], reaches)]
    padded = terms.zeros((g.node.shape[0], *space, *g.node.shape[-2:]), g.dtype)
    spread = build.update_slice(padded.node, g.node, (0, *reaches, 0, 0), (1, *strides, 1, 1))
    for axis in range(len(strides)):
        weight = terms.flipped(weight, axis)
    return Term(build.conv(spread, terms.swapped(weight).node, (1,) * len(strides), dilations))


def _by_weight(step: Step, g: Term) -> Term:
    """A convolution with the cotangent as its window, in which the batch is the channels."""
    (x, weight), (strides, dilations) = step.operands, step.attributes
    rank, taps = len(strides), weight.node.shape
    space, groups, channels = range(1, rank + 1), rank + 1, rank + 2
    # What lies past the last window would give taps that the weight does not have.
    for axis, stride, dilation in zip(space, strides, dilations):
        read = (g.node.shape[axis] - 1) * stride + (taps[axis - 1] - 1) * dilation + 1
        x = terms.part(x, axis, 0, read)
    image = terms.transposed(x, (channels, *space, groups, 0))
    window = terms.transposed(g, (*space, groups, 0, channels))
    found = Term(build.conv(image.node, window.node, dilations, strides))
    return Term(fit(terms.transposed(found, (*space, groups, 0, channels)).node, taps))


def _conv(step: Step, total: Total) -> Cotangents:
    windows = (*total.shape[1:-2], *step.inputs[1].shape[:-3])
    if not all(guards.at_most(1, each) for each in windows):
        return []
    g = total.dense()
    return [
        by(step, g) if needs else None for by, needs in zip((_by_input, _by_weight), step.needs)
    ]


PRIMITIVES: dict[Hashable, Rule] = {primitives.DOT: _dot, primitives.CONV: _conv}
