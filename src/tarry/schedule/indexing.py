"""Movement as index arithmetic."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from operator import add, mul

from tarry.core import sizes
from tarry.core.sizes import Operation, Shape, Size, Symbol, Variable
from tarry.ir import primitives
from tarry.ir.node import Node

# The size that plans are made for when a symbol was only ever seen smaller: it will vary.
SMALLEST_TYPICAL = 32

# The layers of a model repeat, so most index arithmetic has been done before.
_remembered = lru_cache(maxsize=4096)


class Lookup(Symbol):
    """An index that a gather reads from data."""


@_remembered
def variable(name: str, extent: Size) -> Variable:
    """Kernels that name their loops alike share variables, and so can be equal."""
    return Variable(name, extent)


@_remembered
def lookup(name: str) -> Lookup:
    return Lookup(name)


def variables_of(*indices: Size) -> frozenset[Variable]:
    return frozenset(
        symbol
        for index in indices
        for symbol in sizes.symbols_of(index)
        if isinstance(symbol, Variable)
    )


def symbols_that_vary(index: Size) -> set[Symbol]:
    """Those that change while a kernel runs, unlike the sizes that it is launched with."""
    return {symbol for symbol in sizes.symbols_of(index) if isinstance(symbol, (Variable, Lookup))}


def typical(size: Size) -> int:
    """The value that heuristics assume."""
    if isinstance(size, int):
        return size
    values = {
        symbol: 0
        if isinstance(symbol, Variable)
        else int(min(max(symbol.hint, SMALLEST_TYPICAL), symbol.bounds[1]))
        for symbol in size.symbols
    }
    return int(min(max(size.evaluate(values), SMALLEST_TYPICAL), size.bounds[1]))


def longest(loop: Variable) -> Size:
    """A loop's extent for estimates outside the kernel, where the last block's is not known."""
    return typical(loop.extent) if variables_of(loop.extent) else loop.extent


def typical_volume(extents: Iterable[Size]) -> int:
    volume = 1
    for extent in extents:
        volume *= typical(extent)
    return volume


def trips(loops: Iterable[Variable]) -> int:
    return typical_volume(loop.extent for loop in loops)


def operations_in(index: Size) -> list[Operation]:
    """The divisions, minima and so on that involve a loop, outermost first."""
    found = []
    for atoms, _ in sizes.terms_of(index):
        for atom in atoms:
            if isinstance(atom, Operation) and variables_of(atom):
                found += [atom, *operations_in(atom.left), *operations_in(atom.right)]
    return found


@_remembered
def flatten(index: Shape, shape: Shape) -> Size:
    """The row-major position of `index`."""
    flat = sizes.total(map(mul, index, sizes.row_major_strides(shape)))
    if not operations_in(flat):
        return flat
    # Writing `a % b` as `a - a // b * b` makes the digits of a reshape add up to the whole again.
    rejoined = sizes.total(
        sizes.product([coefficient, *map(_without_modulo, atoms)])
        for atoms, coefficient in sizes.terms_of(flat)
    )
    return rejoined if len(operations_in(rejoined)) < len(operations_in(flat)) else flat


def flatten_loops(loops: tuple[Variable, ...]) -> Size:
    return flatten(loops, tuple(loop.extent for loop in loops))


def _without_modulo(atom: sizes.Atom) -> Size:
    if isinstance(atom, Operation) and atom.name == "mod" and variables_of(atom):
        return atom.left - sizes.floor_divide(atom.left, atom.right) * atom.right
    return atom


@_remembered
def _before_reshape(index: Shape, shape: Shape, original: Shape) -> Shape:
    # Wherever both shapes have covered equally many elements, what follows is a separate reshape.
    boundaries = {count: axis for axis, count in enumerate(accumulate(shape, mul), 1)}
    result: list[Size] = []
    done = 0
    for end, count in enumerate(accumulate(original, mul), 1):
        stop = len(shape) if end == len(original) else boundaries.get(count)
        if stop is None:
            continue
        flat = flatten(index[done:stop], shape[done:stop])
        extents = original[len(result) : end]
        leading = True
        for extent, stride in zip(extents, sizes.row_major_strides(extents)):
            if extent == 1:
                result.append(0)
                continue
            digits = sizes.floor_divide(flat, stride)
            result.append(digits if leading else sizes.modulo(digits, extent))
            leading = False
        done = stop
    return tuple(result)


@_remembered
def sliced(index: Shape, starts: Shape, steps: tuple[int, ...]) -> Shape:
    return tuple(start + step * each for each, start, step in zip(index, starts, steps))


def under_window(
    position: Iterable[Size], tap: Iterable[Size], strides: Iterable[int], dilations: Iterable[int]
) -> Shape:
    return tuple(map(add, map(mul, position, strides), map(mul, tap, dilations)))


def before_movement(node: Node, index: Shape) -> Shape:
    """Where in its operand any movement but a gather finds an element."""
    original = node.operands[0].shape
    if node.primitive is primitives.RESHAPE:
        found = _before_reshape(index, node.shape, original)
    elif node.primitive is primitives.TRANSPOSE:
        (order,) = node.attributes
        found = tuple(index[order.index(axis)] for axis in range(len(order)))
    elif node.primitive is primitives.SLIDE:
        (axis,), (*outer, within) = node.attributes, index
        found = (*outer[:axis], outer[axis] + within, *outer[axis + 1 :])
    elif node.primitive is primitives.BROADCAST:
        found = index[len(index) - len(original) :]
    else:
        found = sliced(index, *node.attributes)
    return tuple(0 if extent == 1 else each for each, extent in zip(found, original))
