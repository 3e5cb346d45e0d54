"""Derivatives of the Fourier transforms. Each is linear, so its derivative is its adjoint.

Only the forms for many axes are recorded, and their operands have already been cut or padded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tarry.core.sizes import Shape
from tarry.ir import build
from tarry.ir.term import Term
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.matrices import HostRule, on_host
from tarry.transforms.gradients.step import Cotangents, Step

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _back(step: Step, name: str, g: Term, shape: Shape) -> Term:
    settings = dict(step.attributes[1])
    norm = _OPPOSITE[settings["norm"]]
    return on_host(name, [g], [(shape, g.dtype.complex)], axes=settings["axes"], norm=norm)[0]


def _last_axis(step: Step) -> int:
    return int(dict(step.attributes[1])["axes"][-1])


def _of_complex(name: str) -> HostRule:
    return lambda step, _, given: [_back(step, name, given[0], step.inputs[0].shape)]


def _rfftn(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (g,), shape, axis = given, step.inputs[0].shape, _last_axis(step)
    whole = terms.joined([g, terms.filler(g, axis, shape[axis] - g.node.shape[axis])], axis)
    return [_back(step, "ifftn", whole, shape).real]


def _irfftn(step: Step, results: Sequence[Term], given: Sequence[Any]) -> Cotangents:
    (g,), shape, axis = given, step.inputs[0].shape, _last_axis(step)
    found, places = _back(step, "rfftn", g, shape), terms.positions(shape, axis)
    # Each term but the first and the middle one also stands for its mirror image.
    is_alone = places.equals(0) | (places * 2).equals(Term(build.size(g.node.shape[axis], shape)))
    return [is_alone.choose(found, found + found)]


FUNCTIONS: dict[str, HostRule] = {
    "fftn": _of_complex("ifftn"),
    "ifftn": _of_complex("fftn"),
    "rfftn": _rfftn,
    "irfftn": _irfftn,
}
