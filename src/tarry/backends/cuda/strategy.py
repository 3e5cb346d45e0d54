"""What the ways of sharing a kernel among threads have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tarry.backends.cuda.binding import Grid
from tarry.backends.cuda.emitter import Emitter, Opened, place_of
from tarry.backends.cuda.indices import linear
from tarry.backends.cuda.steps import VECTOR_BYTES
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Operation, Size, Variable
from tarry.schedule.estimates import SHORT_AXIS
from tarry.schedule.indexing import trips, variables_of
from tarry.schedule.kernel import Apply, Fold, Indexed, Kernel, Load, Loops, Scan, Term, rewrite

# In a block, unless a row needs more.
THREADS = 256
# Points up to which a kernel is all latency. Each then gets a thread, and the least code.
SMALL = 1 << 14
# Bytes for a thread to load at once. At half occupancy that covers the latency of HBM twice over.
IN_FLIGHT = 32
# Rough instructions that copies may bring a thread's code to. It bounds the time to compile.
LONGEST_CODE = 1024
# A fold inside another is unrolled up to this length, so that one side stays in registers.
LONGEST_UNROLLED = 16
MOST_UNROLLED = 32


class Layout(NamedTuple):
    """The choices that depend on sizes and change the code."""

    lanes: int = 1
    """Neighbouring elements that a thread loads as one vector."""
    copies: int = 1
    """Vectors that a thread has in flight."""
    is_held: bool = False
    """Whether the copies cover a row, which then stays in registers from one stage to the next."""


class Strategy(ABC):
    """A way to run `kernel`."""

    kernel: Kernel
    independent: Loops
    """The loops along which it may be split into several launches."""
    measures: Sequence[Size]
    """The sizes that `arrange` takes."""
    most_threads: int = THREADS

    @abstractmethod
    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        """It runs whenever a size changes, so it must be quick."""

    @abstractmethod
    def emit(self, emitter: Emitter, layout: Layout) -> None: ...


def accesses_of(kernel: Kernel) -> list[Indexed]:
    return [*kernel.find(Load), *map(place_of, kernel.stores)]


def extent_of(loops: Iterable[Variable]) -> Size:
    """The points of a nest. Of the blocks of a fold, the first is the longest."""
    total = sizes.product(loop.extent for loop in loops)
    return sizes.substitute(total, dict.fromkeys(variables_of(total), 0))


def volume(access: Indexed) -> int:
    return trips(access.variables)


def substituted(terms: Sequence[Term], values: Mapping[Any, Size]) -> list[Term]:
    """`terms` with other values for loop variables, except where a fold has those as its own."""

    def rule(original: Term, term: Term) -> Term:
        if original.variables.isdisjoint(values):
            return original
        if isinstance(term, Indexed):
            return replace(term, index=sizes.substitute(term.index, values))
        return term

    return rewrite(terms, rule)


class Vectors(NamedTuple):
    lanes: int
    misfit: Size
    """Zero if every vector would be whole and aligned."""


def vectors_along(kernel: Kernel, nests: Iterable[Loops], most: int) -> Vectors:
    """The widest vectors, of at most `most` lanes, for the innermost loop of each of `nests`."""
    loops = [nest[-1] for nest in nests if nest]
    accesses = accesses_of(kernel)
    largest = max(map(volume, accesses))
    contiguous = []
    for access in accesses:
        for loop in loops:
            stride = access.stride(loop)
            if stride == 1:
                contiguous.append((access, loop))
            elif stride not in (0, None) and volume(access) >= largest:
                # Lanes would pull a warp's addresses even further apart.
                return Vectors(1, 0)
    if not contiguous or not block_counters(kernel).isdisjoint(loops):
        return Vectors(1, 0)
    lanes = min(most, VECTOR_BYTES * 8 // max(access.dtype.bits for access, _ in contiguous))
    wanted = [loop.extent for loop in loops] + [each.index - loop for each, loop in contiguous]
    rests = {part % lanes: None for size in wanted for part in _parts(size)}
    return Vectors(lanes, sizes.total(rests))


def _parts(size: Size) -> list[Size]:
    """Sizes that do not vary in a kernel. Whatever divides them all divides `size`."""
    if isinstance(size, Operation) and size.name == "min" and variables_of(size):
        return _parts(size.left) + _parts(size.right)
    offset, strides = linear(size)
    return [offset, *(stride for _, stride in strides)]


def unrolled_loops(kernel: Kernel, shared: Sequence[Fold] = ()) -> Loops:
    """The loops of folds whose lengths are built into the code. Those in `shared` have none."""
    folds = [f for f in kernel.find(Fold) if f not in shared and not isinstance(f, Scan)]
    found: dict[Variable, int] = {}
    for fold in folds:
        longest = SHORT_AXIS if fold.variables <= set(kernel.loops) else LONGEST_UNROLLED
        for loop in reversed(fold.loops):
            if not isinstance(loop.extent, int) or not 0 < loop.extent <= longest:
                break
            nested = (other for other in folds if loop in other.variables.union(other.loops))
            together = {each for other in nested for each in (*other.variables, *other.loops)}
            if loop.extent * math.prod(found.get(each, 1) for each in together) > MOST_UNROLLED:
                break
            found[loop] = loop.extent
    return tuple(found)


def block_counters(kernel: Kernel) -> frozenset[Variable]:
    """The loops that decide how long a fold is. A thread can be at only one point of each."""
    return variables_of(*(loop.extent for fold in kernel.find(Fold) for loop in fold.loops))


def short_loops(kernel: Kernel) -> Loops:
    """An outer loop to unroll, if it is short and folds do costly work that ignores it."""
    inner = {loop for fold in kernel.find(Fold) for loop in fold.loops}
    costly = [
        term
        for term in kernel.terms
        if isinstance(term, Fold)
        or (isinstance(term, Apply) and term.primitive.cost > 4 and term.variables & inner)
    ]
    for loop in reversed(() if kernel.ordered else kernel.loops):
        is_short = isinstance(loop.extent, int) and loop.extent <= SHORT_AXIS
        is_ignored = any(term.variables and loop not in term.variables for term in costly)
        if is_short and is_ignored and loop not in block_counters(kernel):
            return (loop,)
    return ()


def unroll(emitter: Emitter, kernel: Kernel, loops: Loops) -> None:
    """Open `loops` at all their points, in vectors where those are certain to be aligned."""
    for loop in loops:
        assert isinstance(loop.extent, int)
        lanes, misfit = vectors_along(kernel, [(loop,)], floor_power(loop.extent))
        lanes = lanes if misfit == 0 else 1
        digits = [[emitter.indices.constant(k)] for k in range(loop.extent // lanes)]
        emitter.open((loop,), digits, lanes=lanes)


def streamed_bytes(kernel: Kernel, unrolled: Loops) -> int:
    """What one point reads of the kernel's largest arrays, which are not likely to be cached."""
    loads = kernel.find(Load)
    largest = max(map(volume, loads), default=0)
    found = {
        load.slot: load.dtype.itemsize * trips(load.variables.intersection(unrolled))
        for load in loads
        if volume(load) >= largest
    }
    return sum(found.values())


def most_elements(kernel: Kernel, unrolled: Loops, wanted: int) -> int:
    """How many points a thread's code has room for: a power of two, up to `wanted`."""
    cost = sum(
        (max(term.primitive.cost, 1) if isinstance(term, Apply) else 1)
        * trips(term.variables.intersection(unrolled))
        for term in kernel.terms
        if term.variables
    )
    return min(wanted, floor_power(LONGEST_CODE // max(cost, 1)))


def floor_power(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def ceil_power(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def ceil_divide(count: int, divisor: int) -> int:
    return -(-count // divisor)


def built_in(emitter: Emitter, expression: str) -> Value:
    """An expression in CUDA's thread and block numbers, in the width of the kernel's indices."""
    dtype = emitter.indices.unsigned
    return emitter.code.value(expression.replace("blockIdx", f"({dtype})blockIdx"), dtype)


def open_copies(
    emitter: Emitter, loops: Loops, first: Value, gap: Value, layout: Layout, is_sure: bool = True
) -> Opened:
    """Open the vectors that are `gap` apart from `first`, which exists if `is_sure`.

    One that is past the end repeats this thread's first, so that it reads nothing which another
    thread may be overwriting.
    """
    count = emitter.count(loops, layout.lanes)
    is_valid: list[Value | None] = [None if is_sure else first < count]
    flats = [first if is_sure else (first < count).choose(first, 0)]
    for copy in range(1, layout.copies):
        flat = first + gap * copy
        is_valid.append(flat < count)
        flats.append((flat < count).choose(flat, flats[0]))
    return emitter.open_flat(loops, flats, is_valid, layout.lanes)
