"""Derivatives of the primitives that move elements or put arrays together."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tarry.core import guards, sizes
from tarry.core.dtypes import int64
from tarry.core.sizes import Size
from tarry.frontend import lines
from tarry.frontend.views import inverse
from tarry.ir import build, combiners, primitives
from tarry.ir.attributes import map_expressions
from tarry.ir.node import Node
from tarry.ir.term import Term
from tarry.transforms.gradients import terms
from tarry.transforms.gradients.cotangents import Masked, Patch, Product, Scattered, Total
from tarry.transforms.gradients.step import Cotangents, Rule, Step

# Patches that go back through a slice or a window one by one. Each may become a kernel.
MOST_PATCHES = 27


def _reshape(step: Step, total: Total) -> Cotangents:
    (value, mask), shape = total.masked(), step.inputs[0].shape
    return [Masked(terms.reshaped(value, shape), mask and terms.reshaped(mask, shape))]


def _transpose(step: Step, total: Total) -> Cotangents:
    order = inverse(step.attributes[0])
    last = len(order) - 1
    if total.product and order[last] == last - 1:
        # The product of the transposes writes its rows where they belong. For a weight, that also
        # lets the optimiser's update be the product's epilogue.
        turned = Product(terms.swapped(total.product.right), terms.swapped(total.product.left))
        order = tuple([{last: last - 1, last - 1: last}.get(axis, axis) for axis in order])
        is_done = order == tuple(range(last + 1))
        return [turned if is_done else terms.transposed(turned.dense(), order)]
    value, mask = total.masked()
    return [Masked(terms.transposed(value, order), mask and terms.transposed(mask, order))]


def _broadcast(step: Step, total: Total) -> Cotangents:
    shape, rank = step.inputs[0].shape, len(total.shape)
    axes = terms.stretched_axes(shape, total.shape)
    if total.product is None or any(axis >= rank - 2 for axis in axes):
        return [terms.summed_to(total.dense(), shape)]
    # A matrix that a whole batch shares: the batch joins the depth of a single product.
    left, right = total.product
    kept = [axis for axis in range(rank - 2) if axis not in axes]
    batch = tuple([total.shape[axis] for axis in kept])

    def stacked(factor: Term) -> Term:
        *_, rows, columns = factor.node.shape
        depth = rows * sizes.product(total.shape[axis] for axis in axes)
        moved = terms.transposed(factor, (*kept, *axes, rank - 2, rank - 1))
        return terms.reshaped(moved, (*batch, depth, columns))

    merged = Product(terms.swapped(stacked(terms.swapped(left))), stacked(right))
    is_fitting = len(shape) >= 2 and batch == shape[:-2]
    return [merged if is_fitting else terms.reshaped(merged.dense(), shape)]


def _only_respells(step: Step) -> bool:
    """Whether a slice takes all of its operand, under other names for the same sizes."""
    starts, steps = step.attributes
    recording = guards.active()
    if recording is None or any(start != 0 for start in starts) or set(steps) != {1}:
        return False
    known = recording.solved()
    shapes = (step.node.shape, step.inputs[0].shape)
    before, after = map_expressions(shapes, lambda size: sizes.substitute(size, known))
    return bool(before == after)


def _slice(step: Step, total: Total) -> Cotangents:
    if _only_respells(step):
        return [total.product or total.masked()]
    starts, steps = step.attributes
    return [
        [
            Patch(
                patch.value,
                tuple(
                    [start + k * offset for start, k, offset in zip(starts, steps, patch.starts)]
                ),
                tuple([outer * inner for outer, inner in zip(steps, patch.steps)]),
            )
            for patch in total.patches(MOST_PATCHES)
        ]
    ]


def _slide(step: Step, total: Total) -> Cotangents:
    (axis,), last = step.attributes, len(total.shape) - 1
    window = total.shape[last]
    if not isinstance(window, int) or window > MOST_PATCHES:
        others = [each for each in range(last) if each != axis]
        values = terms.transposed(total.dense(), (axis, last, *others))
        places = [terms.positions(values.node.shape[:2], k) for k in (0, 1)]
        return [Scattered(values, [(places[0] + places[1]).node], (axis,))]
    # Each tap of the window reads one slice of the operand.
    taps = []
    for value, starts, steps in total.patches(MOST_PATCHES // max(window, 1)):
        for tap in range(guards.pin(value.node.shape[last])):
            start = starts[axis] + starts[last] + steps[last] * tap
            read = terms.reshaped(terms.part(value, last, tap, 1), value.node.shape[:last])
            taps.append(Patch(read, lines.resized(starts[:last], axis, start), steps[:last]))
    return [taps]


def _one_from_each_line(table: Node, indices: Sequence[Node], axes: tuple[int, ...]) -> int | None:
    """The axis along which a gather picks a single element from every line, if it does that."""
    shape = indices[0].shape
    if axes != tuple(range(len(table.shape))) or len(shape) != len(axes):
        return None
    picked = [
        axis
        for axis, index in enumerate(indices)
        if (index.primitive, index.attributes, shape[axis])
        != (primitives.IOTA, (axis,), table.shape[axis])
    ]
    return picked[0] if len(picked) == 1 and shape[picked[0]] == 1 else None


def _gather(step: Step, total: Total) -> Cotangents:
    (table, *indices), (axes,) = step.inputs, step.attributes
    axis = _one_from_each_line(table, indices, axes)
    if axis is None:
        return [Scattered(total.dense(), indices, axes)]
    # As in a cross-entropy. A comparison fuses with what comes next, and a scatter would not.
    end = Term(build.size(table.shape[axis] - 1, indices[axis].shape))
    chosen = Term(indices[axis]).apply(primitives.MAXIMUM, 0).apply(primitives.MINIMUM, end)
    value, chosen = (Term(build.broadcast(x.node, table.shape)) for x in (total.dense(), chosen))
    return [Masked(value, terms.positions(table.shape, axis).equals(chosen))]


def _concat(step: Step, total: Total) -> Cotangents:
    (axis,), (value, mask) = step.attributes, total.masked()
    found = []
    start: Size = 0
    for node in step.inputs:
        region = (axis, start, node.shape[axis])
        found.append(Masked(terms.part(value, *region), mask and terms.part(mask, *region)))
        start += node.shape[axis]
    return found


def _update_slice(step: Step, total: Total) -> Cotangents:
    (starts, steps), shape, g = step.attributes, step.inputs[1].shape, total.dense()
    written = Term(build.slice_(g.node, starts, steps, shape))
    return [Term(build.update_slice(g.node, written.like(0).node, starts, steps)), written]


def _scatter(step: Step, total: Total) -> Cotangents:
    (base, _, *indices), (axes, combiner), g = step.inputs, step.attributes, total.dense()
    written = Term(build.gather(g.node, indices, axes))
    if combiner == combiners.folding(primitives.ADD, base.dtype):
        return [g, written]
    if combiner is not None:
        raise step.refusal(f"a scatter that folds by {combiner}")
    # Of the values that go to one place, only the last counts. Writing their turns tells which.
    shape, places = indices[0].shape, tuple(range(len(axes)))
    turns = terms.reshaped(terms.positions((sizes.product(shape),), 0), shape)
    board = terms.zeros(tuple([base.shape[axis] for axis in axes]), int64)
    last = build.gather(build.scatter(board.node, turns.node, indices, places), indices, places)
    rest = range(len(shape), len(written.node.shape))
    return [
        Term(build.scatter(g.node, written.like(0).node, indices, axes)),
        Masked(written, terms.spread(turns.equals(Term(last)), rest, written.node.shape)),
    ]


PRIMITIVES: dict[Hashable, Rule] = {
    primitives.RESHAPE: _reshape,
    primitives.TRANSPOSE: _transpose,
    primitives.BROADCAST: _broadcast,
    primitives.SLICE: _slice,
    primitives.SLIDE: _slide,
    primitives.GATHER: _gather,
    primitives.CONCAT: _concat,
    primitives.UPDATE_SLICE: _update_slice,
    primitives.SCATTER: _scatter,
}
