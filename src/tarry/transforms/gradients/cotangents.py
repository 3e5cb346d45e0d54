"""The forms that a cotangent takes on its way back, and how they add up.

Most are simply terms. The others put off building an array that is mostly zeros, or that the next
step back can have for less.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Shape, Size
from tarry.frontend.views import fit
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node
from tarry.ir.term import Term
from tarry.transforms.gradients import terms


class Masked(NamedTuple):
    """`value` where `mask` holds, or everywhere if that is None, and otherwise zero.

    Element-wise rules work on the value and pass the mask on. So the side that `where` did not
    take gives exactly zero, even if its derivative is infinite or NaN there.
    """

    value: Term
    mask: Term | None

    def within(self, mask: Term | None) -> Masked:
        if mask is None:
            return self
        return Masked(self.value, mask if self.mask is None else self.mask & mask)

    def dense(self) -> Term:
        return self.value if self.mask is None else self.mask.choose(self.value, 0)

    def plus(self, other: Masked) -> Masked:
        if self.mask is None or other.mask is None:
            return Masked(self.dense() + other.dense(), None)
        if self.mask.node is other.mask.node:
            return Masked(self.value + other.value, self.mask)
        return Masked(self.dense() + other.dense(), self.mask | other.mask)


class Patch(NamedTuple):
    """`value` in the region that a slice reads, and zero elsewhere."""

    value: Term
    starts: Shape
    steps: tuple[int, ...]


class Scattered(NamedTuple):
    """`values`, added up in the places that a gather reads."""

    values: Term
    indices: Sequence[Node]
    axes: tuple[int, ...]


class Product(NamedTuple):
    """A matrix product that is yet to be recorded. It can take in a transpose or a sum."""

    left: Term
    right: Term

    def dense(self) -> Term:
        return terms.product(self.left, self.right)


class Part(NamedTuple):
    """The cotangent of one result of a step that has several."""

    place: Size
    value: Term


Cotangent: TypeAlias = Term | Masked | list[Patch] | Scattered | Product | Part


class Total:
    """The cotangents that have reached one value."""

    __slots__ = ("_masked", "_patches", "_scattered", "dtype", "parts", "product", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self._masked: Masked | None = None
        self._patches: list[Patch] = []
        self._scattered: list[Scattered] = []
        self.parts: dict[Size, Term] = {}
        self.product: Product | None = None
        """The whole of the total, if that is one product."""

    def add(self, cotangent: Cotangent) -> None:
        self._record_product()
        if isinstance(cotangent, Term):
            self._add_masked(Masked(cotangent, None))
        elif isinstance(cotangent, Masked):
            self._add_masked(cotangent)
        elif isinstance(cotangent, list):
            self._patches += cotangent
        elif isinstance(cotangent, Scattered):
            self._scattered.append(cotangent)
        elif isinstance(cotangent, Part):
            earlier = self.parts.get(cotangent.place)
            self.parts[cotangent.place] = earlier + cotangent.value if earlier else cotangent.value
        elif self._masked or self._patches or self._scattered:
            self._add_masked(Masked(cotangent.dense(), None))
        else:
            self.product = cotangent

    def masked(self) -> Masked:
        self._record_product()
        if self._patches or self._scattered or self._masked is None:
            value = _patched(self._masked, self._patches, self.shape, self.dtype)
            adding = combiners.folding(primitives.ADD, self.dtype)
            for values, indices, axes in self._scattered:
                value = Term(build.scatter(value.node, values.node, indices, axes, adding))
            self._masked, self._patches, self._scattered = Masked(value, None), [], []
        return self._masked

    def dense(self) -> Term:
        return self.masked().dense()

    def patches(self, most: int) -> list[Patch]:
        """The total as some patches: the ones that it is made of, if there are at most `most`."""
        if 0 < len(self._patches) <= most and not (self._masked or self._scattered):
            return self._patches
        return [Patch(self.dense(), (0,) * len(self.shape), (1,) * len(self.shape))]

    def nodes(self) -> Iterator[Node]:
        """The values that it holds."""
        held = [*(self._masked or ()), *(self.product or ()), *self.parts.values()]
        held += [each[0] for each in (*self._patches, *self._scattered)]
        return (each.node for each in held if isinstance(each, Term))

    def _record_product(self) -> None:
        if self.product is not None:
            product, self.product = self.product, None
            self._add_masked(Masked(product.dense(), None))

    def _add_masked(self, addend: Masked) -> None:
        value, mask = addend
        if value.node.shape != self.shape or (mask and mask.node.shape != self.shape):
            mask = Term(fit(mask.node, self.shape)) if mask else None
            addend = Masked(Term(fit(value.node, self.shape)), mask)
        self._masked = self._masked.plus(addend) if self._masked else addend


def _patched(base: Masked | None, patches: list[Patch], shape: Shape, dtype: DType) -> Term:
    regions: dict[tuple[Shape, tuple[int, ...], Shape], Patch] = {}
    for patch in patches:
        key = (patch.starts, patch.steps, patch.value.node.shape)
        if 0 not in patch.value.node.shape:
            same = regions.get(key)
            regions[key] = patch._replace(value=same.value + patch.value) if same else patch
    patches, total = list(regions.values()), base.dense() if base else None
    # One patch is better added in place than widened with zeros.
    if len(patches) > (total is not None) and (tiled := _tiled(patches, shape)):
        return total + tiled if total else tiled
    for value, starts, steps in patches:
        if total is None:
            total = terms.zeros(shape, dtype)
        else:
            value = Term(build.slice_(total.node, starts, steps, value.node.shape)) + value
        total = Term(build.update_slice(total.node, value.node, starts, steps))
    return total or terms.zeros(shape, dtype)


def _tiled(patches: list[Patch], shape: Shape) -> Term | None:
    """The patches joined, with zeros in the gaps, if they lie side by side along one axis."""
    cut = {
        axis
        for value, starts, _ in patches
        for axis, extent in enumerate(shape)
        if (starts[axis], value.node.shape[axis]) != (0, extent)
    }
    if len(cut) != 1 or any(step != 1 for patch in patches for step in patch.steps):
        return None
    (axis,) = cut
    parts: list[Term] = []
    end: Size = 0
    for value, starts, _ in sorted(patches, key=lambda patch: sizes.hint(patch.starts[axis])):
        if parts and not sizes.at_most(end, starts[axis]):
            return None
        parts += [terms.filler(value, axis, starts[axis] - end), value]
        end = starts[axis] + value.node.shape[axis]
    return terms.joined([*parts, terms.filler(parts[0], axis, shape[axis] - end)], axis)
