"""Which of a training step's sizes are its batch's, and can be symbols before they have varied.

An epoch ends with a shorter batch. A symbol that the first batch bounds serves that one too, and is
planned for just as the first batch would be. It is a guess, which never decides a result.
"""

from __future__ import annotations

from collections.abc import Iterator

from tarry.core import tree
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import Window
from tarry.transforms.reach import Reach
from tarry.transforms.signature import Batch, Call


def batch_of(call: Call, reach: Reach) -> Batch:
    # The guess could not be taken back if a hidden cache kept the symbol, or `type(n)` met it.
    if not reach.may_differentiate() or reach.has_hidden_state or "type" in reach.consulted:
        return Batch()
    if any(storage.device.kind == "xla" for storage in call.storages):
        return Batch()  # XLA compiles for each shape, whatever the trace says.
    lengths, starts, position = set(), set(), 0
    # Where each storage's shape is among the sizes, and the sizes that a view's own must repeat.
    bases, rigid = {}, set[int]()
    for is_batch, (storage, shape, view) in zip(_may_be_batch(call), call.tensors()):
        if shape is not None:
            bases[storage] = position, shape
            position += len(shape)
        first, base = bases[storage]
        if view and not (len(view) == 1 and isinstance(view[0], Window)):
            rigid.update(range(first, first + len(base)))
        if is_batch and not view:
            lengths.add(first)
        for step in view:
            if is_batch and step is view[-1] and isinstance(step, Window) and step.steps[0] == 1:
                axis = step.axes[0]
                if axis is not None and step.shape[0] != base[axis]:
                    lengths.add(position)
                    starts.add(position + len(step.shape) + axis)
                elif axis is not None and len(view) == 1:
                    lengths.update((position, first + axis))
            position += len(step.shape) + (len(step.starts) if isinstance(step, Window) else 0)
            base = step.shape
    return Batch(frozenset(lengths), frozenset(starts)) if rigid.isdisjoint(lengths) else Batch()


def _may_be_batch(call: Call) -> Iterator[bool]:
    """For each tensor, whether all in its argument have as many rows, as weights seldom do."""
    depth = 2 if call.has_keywords else 1
    tensors = [
        (path[:depth], leaf._shape[:1])
        for path, leaf in zip(tree.paths(call.structure), call.leaves)
        if isinstance(leaf, Tensor)
    ]
    rows: dict[object, set[object]] = {}
    for argument, leading in tensors:
        rows.setdefault(argument, set()).update(leading)
    for argument, leading in tensors:
        yield leading not in ((), (0,), (1,)) and len(rows[argument]) == 1
