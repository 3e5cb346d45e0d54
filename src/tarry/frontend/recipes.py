"""What an operation did to some stand-ins, as a function that does the same to real tensors.

The function is straight-line Python, which takes three quarters of the time that a loop over the
nodes would. Its code depends only on how the nodes are joined, so most recipes share theirs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tarry.frontend import tensor
from tarry.frontend.storage import Storage, changed
from tarry.ir.graph import in_order
from tarry.ir.node import Node, serials

if TYPE_CHECKING:
    from tarry.frontend.tensor import Tensor

Recipe: TypeAlias = Callable[..., Any]
"""It takes the user's line, and then the operation's tensors."""

_COPIED = ("label", "primitive", "attributes", "shape", "dtype", "payload")
_NEW_STORAGE = (
    "cell = new(Storage)",
    "cell.node, cell.dtype, cell.device = value, dtype, device",
    "cell.recording = value = None",
    "changed(cell, False)",
)
_NEW_TENSOR = (
    "x = new(Tensor)",
    "x._storage, x._view, x._shape = cell, view, shape",
    "x._form, x._source = form, source",
    "x._names = x.name = None",
    "return x",
)


class _Outline(NamedTuple):
    """Nodes are numbered: first each operand's, and then those that are made."""

    operands: int
    steps: tuple[tuple[tuple[int, ...], bool], ...]
    """For each node that is made, its operands, and whether it takes the user's line."""
    value: int
    ending: tuple[str, ...]
    is_data: bool = False
    """Whether the one node's payload is given, in place of the operands."""


def of_result(operands: Sequence[Tensor], bases: list[Node], made: Tensor, form: object) -> Recipe:
    """For a call that gave a view of an operand, or a tensor with a new storage."""
    cell, cells = made._storage, [x._storage for x in operands]
    constants = cell.dtype, cell.device, made._view, made._shape, form
    if cell in cells:
        ending = (f"cell = x{cells.index(cell)}._storage", *_NEW_TENSOR)
        return _recipe(bases, None, ending, constants)
    return _recipe(bases, cell.node, _NEW_STORAGE + _NEW_TENSOR, constants)


def of_write(bases: list[Node], target: int, value: Node, returns_target: bool) -> Recipe:
    """It gives `NotImplemented` for shared memory, which has to be written where it lies."""
    ending = (
        f"cell = x{target}._storage",
        "if type(cell) is not Storage: return NotImplemented",
        "cell.node, value = value, None",
        "changed(cell, False)",
        f"return x{target}" if returns_target else "return None",
    )
    return _recipe(bases, value, ending, (None,) * 5)


def of_data(like: Tensor, form: object) -> Recipe:
    """For a tensor like one that is evaluated and no view. It takes a buffer, and no tensors."""
    cell, node = like._storage, like._storage.node
    outline = _Outline(0, (((), False),), 0, (*_NEW_STORAGE[:-1], *_NEW_TENSOR), is_data=True)
    constants = cell.dtype, cell.device, (), node.shape, form
    copied = node.labelled(), node.primitive, (), node.shape, node.dtype, None
    return MethodType(_function(outline), constants + copied)


def _recipe(
    bases: list[Node], value: Node | None, ending: tuple[str, ...], last: Sequence[Any]
) -> Recipe:
    made = [node for node in in_order([value] if value else []) if node not in bases]
    places = {node: place for place, node in enumerate(bases + made)}
    steps = [(tuple(map(places.__getitem__, x.operands)), x.source is not None) for x in made]
    for node in made:
        node.labelled()
    outline = _Outline(len(bases), tuple(steps), places[value] if value else -1, ending)
    # One tuple lies in fewer lines of the processor's cache than a closure's cells would.
    constants = (*last, *[getattr(node, name) for node in made for name in _COPIED])
    return MethodType(_function(outline), constants)


@functools.lru_cache(1024)
def _function(outline: _Outline) -> Recipe:
    """A recipe that takes its constants first. No user's text is in its code."""
    made = range(outline.operands, outline.operands + len(outline.steps))
    constants = "".join(f", {name}{k}" for k in made for name in _COPIED)
    operands = "".join(f", x{k}" for k in range(outline.operands))
    operands += ", buffer" * outline.is_data
    lines = [
        f"def recipe(constants, source{operands}):",
        f"dtype, device, view, shape, form{constants} = constants",
        *_statements(outline),
        *outline.ending,
    ]
    names: dict[str, Any] = {
        "new": object.__new__,
        "serials": serials,
        "changed": changed,
        **{kind.__name__: kind for kind in (Node, Storage, tensor.Tensor)},
    }
    # Under this file's name, so that its frames do not pass for the user's.
    exec(compile("\n    ".join(lines), __file__, "exec"), names)
    function: Recipe = names["recipe"]
    return function


def _statements(outline: _Outline) -> Iterator[str]:
    """They do what `Node` does, and leave the last node in `value` and no other variable."""
    if outline.value < 0:
        return
    for k in range(outline.operands):
        yield f"n{k} = x{k}._storage.node"
    for k, (places, is_located) in enumerate(outline.steps, outline.operands):
        yield f"n{k} = new(Node)"
        yield from (f"n{k}.{name} = {name}{k}" for name in _COPIED)
        yield f"n{k}.source = {'source' if is_located else None}"
        yield f"n{k}.serial = next(serials)"
        yield f"n{k}.operands = ({''.join(f'n{place}, ' for place in places)})"
        yield f"n{k}.depth = {_depth(places)}"
    if outline.is_data:
        yield "n0.payload = buffer"
    yield f"value = n{outline.value}"
    # A flush would count the variables as the nodes' holders.
    yield "del " + ", ".join(f"n{k}" for k in range(outline.operands + len(outline.steps)))


def _depth(places: tuple[int, ...]) -> str:
    match [f"n{place}.depth" for place in dict.fromkeys(places)]:
        case []:
            return "0"
        case [only]:
            return f"{only} + 1"
        case [first, second]:
            return f"({first} if {first} > {second} else {second}) + 1"
        case several:
            return f"max({', '.join(several)}) + 1"
