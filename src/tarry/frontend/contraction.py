"""Sums of products over labelled axes: `einsum`, and the cases of it that have names."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tarry.core import guards, sizes
from tarry.core.dtypes import NUMBERS
from tarry.core.errors import ArgumentError, DTypeError, ShapeError
from tarry.core.sizes import Shape, Size
from tarry.frontend import arguments, importing, manipulation, record, views
from tarry.frontend.declaration import operation
from tarry.frontend.formulas import Term
from tarry.frontend.storage import fit, static
from tarry.frontend.tensor import Tensor
from tarry.ir import build, combiners, primitives
from tarry.ir.node import Node

# A letter, or a number for an axis that has none: negative if it is counted from the last.
Label = str | int
Labels = tuple[Label, ...]


class _Factor(NamedTuple):
    node: Node
    labels: Labels
    """One for each axis, all distinct."""

    def arranged(self, labels: Labels, shape: Shape) -> Node:
        order = tuple(self.labels.index(label) for label in labels if label in self.labels)
        return build.reshape(build.transpose(self.node, order), shape)

    def summed_to(self, wanted: set[Label]) -> _Factor:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        if not axes:
            return self
        adding = combiners.folding(primitives.ADD, self.node.dtype)
        (total,) = build.reduce([self.node], axes, adding)
        return _Factor(total, tuple(label for label in self.labels if label in wanted))


def _extents(operands: Sequence[Tensor], inputs: Sequence[Labels]) -> dict[Label, Size]:
    """The size of each label. Between operands, though not within one, 1 broadcasts."""
    extents: dict[Label, Size] = {}
    for x, labels in zip(operands, inputs):
        for axis, (label, size) in enumerate(zip(labels, x._shape)):
            is_repeated = label in labels[:axis]
            known = x._shape[labels.index(label)] if is_repeated else extents.get(label, 1)
            if not is_repeated and (known == 1 or size == 1):
                extents[label] = size if known == 1 else known
            elif guards.equal(known, size) or (not is_repeated and guards.equal(size, 1)):
                continue
            elif not is_repeated and guards.equal(known, 1):
                extents[label] = size
            else:
                shapes = " and ".join(str(static(each._shape)) for each in operands)
                name = f"axis {label!r}" if isinstance(label, str) else "a broadcast axis"
                raise ShapeError(
                    f"cannot contract shapes {shapes}: {name} is {sizes.hint(known)} in one place "
                    f"and {sizes.hint(size)} in another",
                    origins=record.operand_origins(operands),
                )
    return extents


def _factor(node: Node, labels: Labels, extents: dict[Label, Size]) -> _Factor:
    """An operand without its broadcast axes, and with the diagonal of any repeated label."""
    spans = [
        size == extents[label] or (size != 1 and guards.equal(size, extents[label]))
        for label, size in zip(labels, node.shape)
    ]
    node = fit(node, tuple(extents[label] if span else 1 for label, span in zip(labels, spans)))
    labels = tuple(itertools.compress(labels, spans))
    node = build.reshape(node, tuple(extents[label] for label in labels))
    distinct = tuple(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        shape = tuple(extents[label] for label in distinct)
        places = [build.iota(shape, distinct.index(label)) for label in labels]
        node = build.gather(node, places, tuple(range(len(labels))))
    return _Factor(node, distinct)


def _product(
    left: _Factor, right: _Factor, wanted: set[Label], extents: dict[Label, Size]
) -> _Factor:
    shared = [label for label in left.labels if label in right.labels]
    batch = tuple(label for label in shared if label in wanted)
    depth = tuple(label for label in shared if label not in wanted)
    rows, columns = (tuple(k for k in each.labels if k not in shared) for each in (left, right))
    labels = batch + rows + columns

    def shape_of(*groups: Labels) -> Shape:
        return tuple(sizes.product(extents[label] for label in group) for group in groups)

    def spread(factor: _Factor, labels: Labels) -> Node:
        own = tuple(extents[label] if label in factor.labels else 1 for label in labels)
        return build.broadcast(factor.arranged(labels, own), shape_of(*zip(labels)))

    if not depth or not rows + columns:
        # No element is used twice, so there is nothing for a matrix product to save.
        both = (spread(each, labels + depth) for each in (left, right))
        products = build.elementwise(primitives.MULTIPLY, *both)
        return _Factor(products, labels + depth).summed_to(wanted)
    product = build.dot(
        left.arranged(batch + rows + depth, shape_of(*zip(batch), rows, depth)),
        right.arranged(batch + depth + columns, shape_of(*zip(batch), depth, columns)),
    )
    return _Factor(build.reshape(product, shape_of(*zip(labels))), labels)


def _best_pair(
    factors: list[_Factor], output: Labels, extents: dict[Label, Size]
) -> tuple[int, int, set[Label]]:
    """The two factors to multiply next, and the labels that their product must keep.

    It is the pair that shrinks the data most, as in opt_einsum's greedy search. Outer products
    come last.
    """
    uses = Counter(itertools.chain(output, *(factor.labels for factor in factors)))

    def volume(labels: set[Label]) -> int:
        return math.prod(sizes.hint(extents[label]) for label in labels)

    options = []
    for first, second in itertools.combinations(range(len(factors)), 2):
        left, right = set(factors[first].labels), set(factors[second].labels)
        kept = {label for label in left | right if uses[label] > (label in left) + (label in right)}
        growth = volume(kept) - volume(left) - volume(right)
        options.append((left.isdisjoint(right), growth, volume(left | right), first, second, kept))
    return min(options)[3:]


def _contracted(operands: Sequence[Tensor], inputs: Sequence[Labels], output: Labels) -> Tensor:
    device, dtype = record.device_of(operands), importing.promoted(operands)
    extents = _extents(operands, inputs)
    arguments.check_rank(len(output))
    factors = [
        _factor(record.widened(record.read(x, dtype)), labels, extents)
        for x, labels in zip(operands, inputs)
    ]
    uses = Counter(itertools.chain(output, *(factor.labels for factor in factors)))
    factors = [each.summed_to({label for label in uses if uses[label] > 1}) for each in factors]
    while len(factors) > 1:
        first, second, kept = _best_pair(factors, output, extents)
        right = factors.pop(second)
        factors[first] = _product(factors[first], right, kept, extents)
    node, labels = factors[0]
    made = record.result(build.convert(node, dtype), device)
    if labels == output:
        return made
    return record.viewed(made, views.rearranging(made._shape, list(map(labels.index, output))))


def _rearranged(x: Tensor, labels: Labels, output: Labels) -> Tensor:
    """The view that takes the diagonal of each repeated label, and puts the axes in order."""
    _extents([x], [labels])
    for label in output:
        while labels.count(label) > 1:
            first = labels.index(label)
            pair = first, labels.index(label, first + 1)
            x = manipulation.diagonal(x, 0, *pair)
            labels = (*[each for axis, each in enumerate(labels) if axis not in pair], label)
    return manipulation.permute_dims(x, list(map(labels.index, output)))


def _labels(term: str, spare: int) -> Labels:
    head, ellipsis, tail = term.partition("...")
    return (*head, *range(-spare if ellipsis else 0, 0), *tail)


def _parsed(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    given, arrow, result = "".join(subscripts.split()).partition("->")
    terms = given.split(",")
    for term in (*terms, result):
        if not re.fullmatch(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?", term):
            raise ArgumentError(
                f"cannot read {term!r} in {subscripts!r}: a term has a letter for each axis, and "
                "at most one '...'"
            )
    if len(terms) != len(operands):
        raise ArgumentError(
            f"{subscripts!r} describes {len(terms)} operands, and there are {len(operands)}"
        )
    spares = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands)]
    for term, x, spare in zip(terms, operands, spares):
        if spare < 0 or (spare and "..." not in term):
            raise ShapeError(
                f"{term!r} does not name the {x.ndim} axes of shape {static(x._shape)}",
                origins=record.origins(("the tensor", x)),
            )
    letters = Counter(filter(str.isalpha, given))
    if not arrow:
        result = "..." + "".join(sorted(each for each in letters if letters[each] == 1))
    for letter in filter(str.isalpha, result):
        if letter not in letters or result.count(letter) > 1:
            fault = "twice" if letter in letters else "though no operand does"
            raise ArgumentError(f"the result of {subscripts!r} names {letter!r} {fault}")
    if max(spares) and "..." not in result:
        raise ArgumentError(f"the result of {subscripts!r} needs '...' for the unnamed axes")
    return list(map(_labels, terms, spares)), _labels(result, max(spares))


@operation()
def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """A sum of products in Einstein's notation, as in NumPy.

    Operands are multiplied a pair at a time, as matrix products, in an order that keeps the
    intermediates small. With one operand and nothing to sum, the result is a view.

    >>> x = ty.asarray([[1, 2], [3, 4]])
    >>> ty.einsum("ij,jk->ik", x, x).tolist(), ty.einsum("ii", x).item()
    ([[7, 10], [15, 22]], 5)
    """
    if not isinstance(subscripts, str):
        raise DTypeError(f"einsum starts with a string, not {type(subscripts).__name__}")
    tensors = _tensors(*operands) if operands else []
    inputs, output = _parsed(subscripts, tensors)
    if (dtype := importing.promoted(tensors)) not in NUMBERS:
        raise DTypeError(
            f"einsum takes numbers, not {dtype}: convert with astype",
            origins=record.operand_origins(tensors),
        )
    if len(tensors) == 1 and set(inputs[0]) == set(output):
        return _rearranged(tensors[0], inputs[0], output)
    return _contracted(tensors, inputs, output)


def _paired(x1: Tensor, x2: Tensor, first: Sequence[int], second: Sequence[int]) -> None:
    """Refuse axes that are to be summed together and differ in size."""
    for left, right in zip(first, second):
        if not guards.equal(x1._shape[left], x2._shape[right]):
            raise ShapeError(
                f"cannot contract axis {left} of shape {static(x1._shape)} with axis {right} of "
                f"shape {static(x2._shape)}: their sizes differ",
                origins=record.operand_origins([x1, x2]),
            )


def _tensors(*given: Any) -> list[Tensor]:
    """The operands as tensors, a Python number taking the dtype of the others."""
    operands = importing.as_operands(given)
    device, dtype = record.device_of(operands), importing.promoted(operands)
    return [
        x if isinstance(x, Tensor) else record.result(record.number(x, (), dtype), device)
        for x in operands
    ]


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def tensordot(
    x1: Tensor, x2: Tensor, /, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """The sum of products over the last `axes` of `x1` and the first of `x2`, or over two lists.

    >>> ty.tensordot(ty.ones((2, 3, 4)), ty.ones((4, 3, 5)), axes=((1, 2), (1, 0))).shape
    (2, 5)
    """
    x1, x2 = _tensors(x1, x2)
    given: Any = axes
    if not arguments.is_sequence(given):
        count = arguments.integer(given, "the number of axes")
        if not 0 <= count <= min(x1.ndim, x2.ndim):
            raise ShapeError(
                f"cannot contract {count} axes of shapes {static(x1._shape)} and "
                f"{static(x2._shape)}",
                origins=record.operand_origins([x1, x2]),
            )
        given = range(x1.ndim - count, x1.ndim), range(count)
    if len(given) != 2:
        raise ArgumentError("axes is a number, or a pair with some axes of each operand")
    first, second = arguments.axes(given[0], x1), arguments.axes(given[1], x2)
    if len(first) != len(second):
        raise ShapeError(f"cannot pair {len(first)} axes of one operand with {len(second)}")
    _paired(x1, x2, first, second)
    partners = dict(zip(second, first))
    left = tuple(range(x1.ndim))
    right = tuple(partners.get(axis, x1.ndim + axis) for axis in range(x2.ndim))
    return _contracted([x1, x2], [left, right], tuple(k for k in left + right if k not in first))


@operation(x1=NUMBERS, x2=NUMBERS, promotes=True)
def vecdot(x1: Tensor, x2: Tensor, /, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with `x1` conjugated. Other axes broadcast.

    >>> ty.vecdot(ty.asarray([[1, 2], [3, 4]]), ty.asarray([1, 10])).tolist()
    [21, 43]
    """
    x1, x2 = _tensors(x1, x2)
    first, second = arguments.axis(axis, x1), arguments.axis(axis, x2)
    _paired(x1, x2, [first], [second])
    if x1.dtype.is_complex:
        x1 = record.result(Term(record.read(x1)).conjugate().node, x1.device)
    inputs: list[Labels] = [
        (*range(1 - x.ndim, 1 - x.ndim + along), "summed", *range(1 - x.ndim + along, 0))
        for x, along in ((x1, first), (x2, second))
    ]
    return _contracted([x1, x2], inputs, tuple(range(1 - max(x1.ndim, x2.ndim), 0)))
