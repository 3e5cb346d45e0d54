"""Handing a matrix product to cuBLASLt, which takes strided matrices and nothing else.

A factor that has to be computed, or that lies in no such form, is first stored by a kernel. Any
epilogue but a rounding to the factors' own dtype is a kernel too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tarry.backends.cuda.blas import DATA_TYPES, Layout, Problem
from tarry.backends.cuda.contractions import (
    Contraction,
    among,
    applies,
    contraction_of,
    loads_in,
    points,
    with_loops_apart,
)
from tarry.backends.cuda.generated import generate
from tarry.backends.cuda.library import LibraryCall
from tarry.backends.cuda.steps import VECTOR_BYTES, WORKSPACE, Address, Call, Plan, Step, Target
from tarry.core import sizes
from tarry.core.dtypes import DType, bfloat16, float16, float32
from tarry.core.errors import EvaluationError
from tarry.core.sizes import Size, Symbol
from tarry.ir import primitives
from tarry.ir.literal import Literal
from tarry.schedule.indexing import flatten_loops, symbols_that_vary, trips
from tarry.schedule.kernel import (
    Apply,
    Constant,
    Kernel,
    Load,
    Loops,
    Result,
    Store,
    Term,
)
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import distance

# NVIDIA advises 32 MiB on Hopper. It holds partial results, so a small product needs less.
LEAST_WORKSPACE, MOST_WORKSPACE, MOST_PARTIALS = 1 << 20, 32 << 20, 16
# Some algorithms put the batch on a grid's third axis, which ends at 65,535. A multiple of 16
# keeps every piece aligned like the first.
LARGEST_BATCH = 65520
LARGEST_EXTENT = (1 << 31) - 1
# Rows that fill enough of a tile for it to be worth making a batch of the rest, to save a copy.
FEWEST_ROWS = 32

Axes = tuple[Loops, Loops, Loops]
"""The loops along a batch of matrices, down each, and across each."""


class _Matrix(NamedTuple):
    slot: int
    dtype: DType
    offset: Size
    batch_stride: Size
    leading: Size
    is_column_major: bool


class _Product(NamedTuple):
    matrices: tuple[_Matrix, ...]
    """The left factor, the right one and the result."""
    extents: tuple[Size, ...]
    """The batch, rows, columns and depth."""


class _Split(NamedTuple):
    copies: tuple[Kernel, ...]
    kernel: Kernel
    product: _Product
    epilogue: Kernel | None
    temporaries: tuple[tuple[Size, DType], ...]


def claim(launch: Launch, target: Target) -> list[Launch | Step] | None:
    split = _split(launch.kernel, len(launch.arrays))
    if split is None:
        return None
    arrays = (*launch.arrays, *(Array(*each) for each in split.temporaries))
    last = launch._replace(arrays=arrays)
    early = last._replace(base=None)
    pieces: list[Launch | Step] = [early._replace(kernel=copy) for copy in split.copies]
    own = (last if split.epilogue is None else early)._replace(kernel=split.kernel)
    pieces.append(ProductStep(own, split.product, target))
    return pieces if split.epilogue is None else [*pieces, last._replace(kernel=split.epilogue)]


def bare_product(kernel: Kernel) -> Term | None:
    """The part of the kernel's results that cuBLASLt would compute, if it is a matrix product."""
    found = contraction_of(kernel)
    if found is None or not found.fold.is_matrix_product or found.fold.is_convolution:
        return None
    return _wanted(kernel, found, _narrowest(found)[0].dtype) if found.fold.dtype.is_float else None


@dataclass(frozen=True, eq=False)
class ProductStep:
    launch: Launch
    product: _Product
    target: Target
    plans: Sequence[Plan] = ()

    @property
    def workspace(self) -> Size:
        partial = sizes.product(self.product.extents[:3]) * float32.itemsize
        return sizes.minimum(LEAST_WORKSPACE + MOST_PARTIALS * partial, MOST_WORKSPACE)

    def calls(self, values: Mapping[Symbol, int]) -> Sequence[Call | LibraryCall]:
        batch, rows, columns, depth = (sizes.evaluate(e, values) for e in self.product.extents)
        if 0 in (batch, rows, columns):
            return []
        if depth == 0:
            return self._clear(values)
        shapes = [(rows, depth), (depth, columns), (rows, columns)]
        left, right, result = matrices = self.product.matrices
        layouts = [_layout(*each, values, batch) for each in zip(matrices, shapes)]
        # A row-major result is the column-major product of the transposed factors, swapped.
        order = (0, 1, 2) if result.is_column_major else (1, 0, 2)
        first, second = ((left, right)[k].is_column_major for k in order[:2])
        transposes = first != result.is_column_major, second != result.is_column_major
        settings = self.target.tf32, sizes.evaluate(self.workspace, values)

        def piece(start: int) -> LibraryCall:
            (a, b, d), count = (layouts[k] for k in order), min(LARGEST_BATCH, batch - start)
            addresses = [self._address(matrices[k], start, values) for k in order]
            # More than this would let the allocator decide the algorithm, and so the last bits.
            alignments = tuple(math.gcd(VECTOR_BYTES, each.offset) for each in addresses)
            problem = Problem(a, b, d, transposes, count, *settings, alignments)
            return LibraryCall(problem, (*addresses, Address(WORKSPACE)))

        return [piece(start) for start in range(0, batch, LARGEST_BATCH)]

    def _address(self, matrix: _Matrix, batch: int, values: Mapping[Symbol, int]) -> Address:
        position = sizes.evaluate(matrix.offset + batch * matrix.batch_stride, values)
        return Address(self.launch.arrays[matrix.slot], position * matrix.dtype.itemsize)

    def _clear(self, values: Mapping[Symbol, int]) -> list[Call | LibraryCall]:
        """cuBLASLt does not say what it makes of an empty sum."""
        kernel, dtype = self.launch.kernel, self.product.matrices[-1].dtype
        zeros = replace(kernel.stores[0], value=Constant(dtype, (), Literal.of(0, dtype)))
        steps = generate(self.launch._replace(kernel=Kernel(kernel.loops, (zeros,))), self.target)
        return [call for step in steps for call in step.calls(values)]


def _layout(
    matrix: _Matrix, shape: tuple[int, int], values: Mapping[Symbol, int], batch: int
) -> Layout:
    rows, columns = shape if matrix.is_column_major else shape[::-1]
    leading = sizes.evaluate(matrix.leading, values)
    if max(leading, columns) > LARGEST_EXTENT:
        raise EvaluationError(
            f"a matrix product on a GPU takes axes of up to {LARGEST_EXTENT:,} elements, not "
            f"{max(leading, columns):,}: multiply it in slices"
        )
    stride = sizes.evaluate(matrix.batch_stride, values) if batch > 1 else 0
    return Layout(matrix.dtype, rows, columns, leading, stride)


@lru_cache(maxsize=1024)
def _split(original: Kernel, free_slot: int) -> _Split | None:
    found = contraction_of(original)
    if found is None or not found.fold.is_matrix_product:
        return None
    if found.fold.is_convolution and not _is_pointwise(found):
        return None
    kernel = with_loops_apart(original)
    found = contraction_of(kernel)
    if found is None or found.fold.dtype not in DATA_TYPES or not (found.rows and found.columns):
        return None
    splits = (_arranged(kernel, found, axes, free_slot) for axes in _arrangements(found))
    return min(filter(None, splits), key=lambda split: sum(map(_traffic, _helpers(split))))


def _is_pointwise(convolution: Contraction) -> bool:
    """Whether no two windows overlap, so that a matrix of them is no larger than the image."""
    depth, *others = convolution.fold.loops
    loads = loads_in(convolution.left)
    steps = (distance(loads, loop) for loop in convolution.rows)
    return not others and distance(loads, depth) == 1 and min(steps, default=0) >= trips([depth])


def _helpers(split: _Split) -> list[Kernel]:
    return [*split.copies, *filter(None, [split.epilogue])]


def _traffic(kernel: Kernel) -> int:
    return trips(kernel.loops)


def _arrangements(found: Contraction) -> Iterator[Axes]:
    """Which loops count the batch, the rows and the columns. The first can always be had."""

    def cuts(loops: Loops, factor: Term) -> list[tuple[Loops, Loops]]:
        loads = loads_in(factor)
        loops = tuple(sorted(loops, key=lambda loop: -distance(loads, loop)))
        kept = [k for k in range(len(loops)) if k == 0 or trips(loops[k:]) >= FEWEST_ROWS]
        return [(loops[:k], loops[k:]) for k in kept]

    choices = product(cuts(found.rows, found.left), cuts(found.columns, found.right))
    for (outer_rows, rows), (outer_columns, columns) in choices:
        yield (*found.batch, *outer_rows, *outer_columns), rows, columns


def _arranged(kernel: Kernel, found: Contraction, axes: Axes, free_slot: int) -> _Split | None:
    (batch, rows, columns), depth = axes, found.fold.loops
    temporaries: list[tuple[Size, DType]] = []
    copies: list[Kernel] = []
    matrices: list[_Matrix | None] = []

    def temporary(dtype: DType, loops: Loops) -> Load:
        temporaries.append((points(loops), dtype))
        return Load(dtype, (), flatten_loops(loops), (), free_slot + len(temporaries) - 1)

    factors: list[Term] = []
    for factor, down, across in zip(_narrowest(found), (rows, depth), (depth, columns)):
        matrix = _matrix(factor, (batch, down, across))
        if matrix is None:
            # The copy is laid out like its source, so that making it transposes nothing.
            loads = loads_in(factor)
            is_turned = distance(loads, down[-1]) < distance(loads, across[-1])
            inner = (*across, *down) if is_turned else (*down, *across)
            loops = (*among(batch, factor.variables), *inner)
            source, factor = factor, temporary(factor.dtype, loops)
            copies.append(Kernel(loops, (Store(factor.slot, factor.index, source),)))
            matrix = _matrix(factor, (batch, down, across))
        matrices.append(matrix)
        factors.append(factor)

    wanted = _wanted(kernel, found, factors[0].dtype)
    first, loops = kernel.stores[0], (*batch, *rows, *columns)
    result, epilogue = Load(wanted.dtype, (), first.index, (), first.slot), None
    is_whole = len(kernel.stores) == 1 and first.value is wanted and len(loops) == len(kernel.loops)
    if not is_whole or _matrix(result, axes) is None:
        result = temporary(wanted.dtype, loops)
        epilogue = kernel.with_terms(lambda old, term: result if old is wanted else term)
    matrices.append(_matrix(result, axes))
    if None in matrices:
        return None

    stand_ins = dict(zip(_narrowest(found), factors))
    alone = Kernel(loops, (Store(result.slot, result.index, wanted),))
    return _Split(
        tuple(copies),
        alone.with_terms(lambda old, term: stand_ins.get(old, term)),
        _Product(tuple(filter(None, matrices)), tuple(map(points, (*axes, depth)))),
        epilogue,
        tuple(temporaries),
    )


def _narrowest(found: Contraction) -> tuple[Term, Term]:
    """The factors, before they were widened if both were halves of one kind."""
    left, right = found.left, found.right
    if found.fold.dtype is float32 and all(applies(f, primitives.CONVERT) for f in (left, right)):
        halves = left.operands[0], right.operands[0]
        if {half.dtype for half in halves} in ({float16}, {bfloat16}):
            return halves
    return left, right


def _wanted(kernel: Kernel, found: Contraction, dtype: DType) -> Term:
    """The sum, already rounded to the factors' `dtype` if that is its only use."""
    total = Result(found.fold.dtype, (found.fold,), 0)
    rounded = Apply(dtype, (total,), primitives.CONVERT)
    users = [term for term in kernel.terms if total in term.operands]
    is_stored = any(store.value is total for store in kernel.stores)
    return rounded if users == [rounded] and not is_stored else total


def _matrix(term: Term, axes: Axes) -> _Matrix | None:
    """How cuBLASLt finds the elements of `term`, if it can."""
    if not isinstance(term, Load) or term.lookups:
        return None
    offset, strides = term.index, []
    for loops in axes:
        stride = term.stride(loops[-1]) if loops else 0
        if stride is None or symbols_that_vary(stride):
            return None
        offset -= stride * flatten_loops(loops)
        strides.append(stride)
    batch, down, across = strides
    # No extent is negative, even where its bounds cannot show that.
    floors = 0, points(axes[1]) * points(axes[2])
    if symbols_that_vary(offset) or not any(sizes.at_most(floor, batch) for floor in floors):
        return None
    if across == 1 and sizes.at_most(points(axes[2]), down):
        return _Matrix(term.slot, term.dtype, offset, batch, down, False)
    if down == 1 and sizes.at_most(points(axes[1]), across):
        return _Matrix(term.slot, term.dtype, offset, batch, across, True)
    return None
