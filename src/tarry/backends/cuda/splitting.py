"""Keeping index arithmetic within 32 bits, by splitting a launch until its pieces fit.

A piece starts at addresses of its own, so only the distances within it count.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from tarry.backends.cuda.indices import has_lookup, linear
from tarry.backends.cuda.strategy import accesses_of, extent_of
from tarry.core import sizes
from tarry.core.sizes import Operation, Size, Symbol, Variable
from tarry.schedule.indexing import operations_in, symbols_that_vary, variable
from tarry.schedule.kernel import Fold, Kernel, Loops, Stage

# Pieces start at a multiple of the most lanes, so that their vectors stay aligned.
GRAIN = 16
# Enough for all of a GPU's memory. Beyond it one launch with 64-bit indices does the work.
MOST_PIECES = 128


def reaches(kernel: Kernel) -> list[Size]:
    """Bounds on the magnitudes of all that a kernel computes in its index type."""
    nests = [kernel.loops, *(fold.loops for fold in kernel.find(Fold))]
    indices = [*kernel.indices, *(loop.extent for nest in nests for loop in nest)]
    operands = [
        operand
        for index in indices
        for operation in operations_in(index)
        if not has_lookup(operation)
        for operand in (operation.left, operation.right)
    ]
    offsets = [access.index - linear(access.index).offset for access in accesses_of(kernel)]
    found = [*map(extent_of, nests), *map(_magnitude, [*offsets, *operands])]
    return list(dict.fromkeys(found))


def _magnitude(size: Size) -> Size:
    """Whatever involves a lookup has 64 bits anyway, and is left out."""
    offset, strides = linear(size)
    addends = [_absolute(offset)]
    for atoms, stride in strides:
        if not any(map(has_lookup, atoms)):
            addends.append(sizes.product([_absolute(stride), *map(_greatest, atoms)]))
    return sizes.total(addends)


def _absolute(size: Size) -> Size:
    return size if sizes.bounds(size)[0] >= 0 else sizes.maximum(size, -size)


def _greatest(atom: sizes.Atom) -> Size:
    if isinstance(atom, Variable):
        return sizes.maximum(extent_of([atom]) - 1, 0)
    assert isinstance(atom, Operation)
    left, right = _magnitude(atom.left), _magnitude(atom.right)
    if atom.name == "mod":
        return right
    if atom.name == "div":
        return left if symbols_that_vary(atom.right) else left // right + 1
    return sizes.maximum(left, right)


def with_sizes(kernel: Kernel, values: Mapping[Symbol, Size]) -> Kernel:
    """`kernel` with symbols replaced in its indices, and in the extents of its loops."""
    values = dict(values)
    for loop in [*kernel.loops, *(each for stage in kernel.find(Stage) for each in stage.loops)]:
        if loop not in values:
            values[loop] = variable(loop.name, sizes.substitute(loop.extent, values))

    def on_loops(loops: Loops) -> Loops:
        found = (sizes.symbols_of(values[loop]) for loop in loops)
        return tuple(each for symbols in found for each in symbols if isinstance(each, Variable))

    return kernel.reindexed(lambda index: sizes.substitute(index, values), on_loops)


def split(kernel: Kernel, names: Container[str], limit: int) -> list[Kernel]:
    """Pieces, along the loops with these names, of a kernel whose sizes are known.

    One that no splitting would bring within the limit is left too large.
    """
    pending: list[Kernel] = [kernel]
    done: list[Kernel] = []
    while pending:
        if len(pending) + len(done) > MOST_PIECES:
            return [kernel]
        piece = pending.pop()
        loops = [loop for loop in piece.loops if loop.name in names and _length(loop) > 1]
        # Pieces need some room beyond what a single point takes, or there is no end of them.
        if reach(piece) <= limit or not loops or reach(_last_point(piece, loops)) > limit * 7 // 8:
            done.append(piece)
            continue
        widest = max(loops, key=lambda loop: _span(piece, loop))
        length = _length(widest)
        half = length // 2 if length < 2 * GRAIN else length // (2 * GRAIN) * GRAIN
        pending += [
            with_sizes(piece, {widest: start + variable(widest.name, count)})
            for start, count in ((half, length - half), (0, half))
        ]
    return done


def reach(kernel: Kernel) -> int:
    return max(sizes.evaluate(each, {}) for each in reaches(kernel))


def _length(loop: Variable) -> int:
    return sizes.evaluate(loop.extent, {})


def _last_point(kernel: Kernel, loops: list[Variable]) -> Kernel:
    return with_sizes(kernel, {loop: _length(loop) - 1 for loop in loops})


def _span(kernel: Kernel, loop: Variable) -> int:
    """How far a loop moves through memory."""
    strides = (access.stride(loop) for access in accesses_of(kernel))
    longest = max((abs(stride) for stride in strides if isinstance(stride, int)), default=1)
    return (_length(loop) - 1) * max(longest, 1)
