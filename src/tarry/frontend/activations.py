"""The non-linearities of neural networks."""

from __future__ import annotations

import math
from typing import Literal

from tarry.core.dtypes import FLOATS, REALS, float64
from tarry.core.errors import ArgumentError
from tarry.frontend import reductions
from tarry.frontend.arguments import Axes
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import exact, rounded_once
from tarry.frontend.tensor import Tensor
from tarry.ir import primitives
from tarry.ir.tape import composite
from tarry.ir.term import Term

# Enough to reach past the least denormal, and its exponential is nearly exact in either width.
_ASIDE = 49


@operation(x=REALS)
def relu(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`maximum(x, 0)`.

    >>> ty.relu(ty.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return exact(lambda x: composite("relu", x.apply(primitives.MAXIMUM, 0), x), x, out=out)


def _times_sigmoid(factor: Term | float, x: Term) -> Term:
    """`exp(-x)` overflows before the result underflows, so far out a part of it is set aside."""
    is_far = x < (-700 if x.dtype is float64 else -80)
    growth = (is_far.choose(x.like(-_ASIDE), 0) - x).apply(primitives.EXP)
    return x.like(factor) / (growth + 1) * is_far.choose(x.like(math.exp(-_ASIDE)), 1)


@operation(x=FLOATS)
def sigmoid(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`.

    >>> ty.sigmoid(ty.asarray([0.0, -ty.inf])).tolist()
    [0.5, 0.0]
    """
    return rounded_once(lambda x: composite("sigmoid", _times_sigmoid(1, x), x), x, out=out)


@operation(x=FLOATS)
def silu(x: Tensor, /, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`.

    >>> ty.silu(ty.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """
    return rounded_once(lambda x: composite("silu", _times_sigmoid(x, x), x), x, out=out)


@operation(x=FLOATS)
def gelu(
    x: Tensor, /, approximate: Literal["none", "tanh"] = "none", *, out: Tensor | None = None
) -> Tensor:
    """`x` times the normal distribution's integral up to `x`, or GPT-2's approximation to that.

    >>> print(f"{ty.gelu(ty.asarray(1.0)):.4f} {ty.gelu(ty.asarray(1.0), 'tanh'):.4f}")
    0.8413 0.8412
    """
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    def formula(x: Term) -> Term:
        if approximate == "none":
            curve = (x * math.sqrt(0.5)).apply(primitives.ERF)
        else:
            curve = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply(primitives.TANH)
        return composite("gelu" if approximate == "none" else "gelu_tanh", x * 0.5 * (curve + 1), x)

    return rounded_once(formula, x, out=out)


@operation(x=FLOATS)
def softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """Exponentials along `axis`, scaled to sum to one.

    >>> ty.softmax(ty.asarray([0.0, 0.0])).tolist()
    [0.5, 0.5]
    """
    rows = reductions.Rows(x, axis)
    values = rows.wide()
    weights = (values - rows.across(primitives.MAXIMUM, values)).apply(primitives.EXP)
    shares = weights / rows.across(primitives.ADD, weights)
    return rows.whole(composite("softmax", shares, values, axes=rows.axes).astype(x.dtype))


@operation(x=FLOATS)
def log_softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to zero.

    >>> ty.log_softmax(ty.asarray([0.0, -200.0])).tolist()
    [0.0, -200.0]
    """
    rows = reductions.Rows(x, axis)
    values = rows.wide()
    shifted = values - rows.across(primitives.MAXIMUM, values)
    total = rows.fold(primitives.ADD, shifted.apply(primitives.EXP))
    logs = shifted - rows.spread(total.apply(primitives.LOG))
    return rows.whole(composite("log_softmax", logs, values, axes=rows.axes).astype(x.dtype))
