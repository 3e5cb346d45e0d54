"""Movement and sums on terms, as the rules need them."""

from __future__ import annotations

from collections.abc import Sequence

from tarry.core.dtypes import DType, float32
from tarry.core.sizes import Shape, Size
from tarry.frontend import lines
from tarry.frontend.views import fit
from tarry.ir import build, combiners, primitives
from tarry.ir.term import Term


def wide(dtype: DType) -> DType:
    """The dtype of a value's cotangent. A narrow float's is rounded only at the very end."""
    return float32 if dtype.is_narrow_float else dtype


def zeros(shape: Shape, dtype: DType) -> Term:
    return Term(build.constant(0, shape, dtype))


def positions(shape: Shape, axis: int) -> Term:
    return Term(build.iota(shape, axis))


def reshaped(x: Term, shape: Shape) -> Term:
    return Term(build.reshape(x.node, shape))


def transposed(x: Term, order: Sequence[int]) -> Term:
    return Term(build.transpose(x.node, tuple(order)))


def swapped(x: Term) -> Term:
    """`x` with its last two axes exchanged."""
    rank = len(x.node.shape)
    return transposed(x, (*range(rank - 2), rank - 1, rank - 2))


def part(x: Term, axis: int, start: Size, length: Size, step: int = 1) -> Term:
    return Term(lines.part(x.node, axis, start, length, step))


def flipped(x: Term, axis: int) -> Term:
    extent = x.node.shape[axis]
    return x if extent in (0, 1) else part(x, axis, extent - 1, extent, -1)


def joined(parts: Sequence[Term], axis: int) -> Term:
    return Term(lines.joined([each.node for each in parts], axis))


def filler(like: Term, axis: int, length: Size, value: float = 0) -> Term:
    """A constant that can be joined to `like` along `axis`."""
    return Term(build.constant(value, lines.resized(like.node.shape, axis, length), like.dtype))


def folded(x: Term, axes: Sequence[int], by: primitives.Primitive = primitives.ADD) -> Term:
    if not axes:
        return x
    return Term(build.reduce([x.node], tuple(axes), combiners.folding(by, x.dtype))[0])


def spread(x: Term, axes: Sequence[int], shape: Shape) -> Term:
    """`x` repeated along the `axes` of `shape`, which it lacks."""
    kept = tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return Term(build.broadcast(build.reshape(x.node, kept), shape))


def across(x: Term, axes: Sequence[int], by: primitives.Primitive = primitives.ADD) -> Term:
    """The fold of `x` along `axes`, in the place of each element that went into it."""
    return spread(folded(x, axes, by), axes, x.node.shape)


def stretched_axes(shape: Shape, target: Shape) -> list[int]:
    """The axes of `target` along which a broadcast of `shape` repeats."""
    padded = (1,) * (len(target) - len(shape)) + shape
    return [axis for axis, size in enumerate(target) if padded[axis] == 1 != size]


def summed_to(x: Term, shape: Shape) -> Term:
    """The adjoint of broadcasting `shape` to that of `x`."""
    return reshaped(folded(x, stretched_axes(shape, x.node.shape)), shape)


def product(left: Term, right: Term) -> Term:
    """A matrix product. Sizes that only a guard makes equal are given one spelling."""
    *batch, _, depth = left.node.shape
    return Term(build.dot(left.node, fit(right.node, (*batch, depth, right.node.shape[-1]))))


def differs(x: Term, other: Term | float) -> Term:
    return x.apply(primitives.NOT_EQUAL, other)
