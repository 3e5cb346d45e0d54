"""Why lazy code needed a new program, in words for the log."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tarry.ir import primitives
from tarry.ir.node import Node
from tarry.ir.primitives import Primitive
from tarry.ir.printer import format_type
from tarry.runtime.families import Family, Variant
from tarry.runtime.structure import Structure

RECURRING = "it keeps running at these sizes, so it gets a program made for them"
EVICTED = "it had been dropped from the cache, which was full"
NEW_MAGNITUDE = "its sizes are of another magnitude than the cached program was planned for"


def new_structure(key: Any, nodes: Sequence[Node], others: Sequence[Any]) -> str:
    """Each key is that of a structure, then a device, then whether to fuse."""
    steps, device, fuse = key

    primitives_used = _primitives(steps)

    def likeness(other: Any) -> tuple[float, int]:
        theirs = _primitives(other[0])
        shared = (primitives_used & theirs).total() / max((primitives_used | theirs).total(), 1)
        return shared, sum(map(operator.eq, steps, other[0]))

    nearest = max(others, key=likeness, default=None)
    if nearest is None or likeness(nearest)[0] < 0.5:
        return "nothing like it is cached"
    if nearest[0] == steps:
        was = f"on {nearest[1]}" if nearest[1] != device else f"with fuse={not fuse}"
        return f"the cached program is for running {was}"
    for node, ours, theirs in zip(nodes, steps, nearest[0]):
        if ours != theirs:
            return f"{_named(node)} is new: the nearest cached program {_instead(ours, theirs)}"
    return "the nearest cached program has other results"


def _primitives(steps: Sequence[Any]) -> Counter[Primitive]:
    """Those of the steps that have operands."""
    return Counter(step[0] for step in steps if type(step) is tuple and len(step) > 4)


def _instead(ours: Any, theirs: Any) -> str:
    if type(theirs) is not tuple:
        return "ends before it"
    primitive, attributes, rank, dtype = theirs[:4]
    if primitive is not ours[0]:
        return f"has {'an input' if primitive is primitives.DATA else primitive} there"
    if dtype is not ours[3]:
        return f"has {dtype} there"
    if rank != ours[2]:
        return f"has rank {rank} there"
    return "applies it to other operands" if attributes == ours[1] else "has other settings for it"


def _named(node: Node) -> str:
    name = "an input" if node.primitive is primitives.DATA else node.primitive.name
    place = "" if node.source is None else f" from {node.source}"
    return f"{name} ({format_type(node)}{place})"


def new_numbers(family: Family, structure: Structure, nodes: Sequence[Node]) -> str:
    """The family has just been widened to take in `structure`."""
    before, now = family.samples[-2:]
    changes = []
    place = 0
    for node in nodes:
        if (shape := before[place : place + len(node.shape)]) != node.shape:
            changes.append(f"{_named(node)} had the shape {shape}")
            break
        place += len(node.shape)
    offsets = zip(before[structure.extents :], now[structure.extents :])
    changes += [f"an offset went from {old} to {new}" for old, new in offsets if old != new][:1]
    again = "" if len(family.samples) == 2 else ", which broke what had been assumed"
    return f"{' and '.join(changes)}{again}; the new program takes such numbers as arguments"


def new_variant(variant: Variant, roots: int) -> str:
    outputs, donated = variant
    return (
        "other tensors are still in use than when it was cached: it now stores "
        f"{len(outputs) - roots} of its intermediates, and may overwrite "
        f"{len(donated)} of its inputs"
    )
