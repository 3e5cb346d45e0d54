"""How a matrix product reads its factors: register tiles, and blocks of the depth."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.target import Target
from tarry.core import sizes
from tarry.core.dtypes import DType, uint8
from tarry.core.sizes import Operation, Size, Symbol, Variable
from tarry.schedule import products
from tarry.schedule.indexing import (
    longest,
    symbols_that_vary,
    trips,
    typical,
    variable,
)
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Panels, Store, Term
from tarry.schedule.memory import aligned

# A packed block of the right factor, which stays in L2 while every row passes over it.
RIGHT_BLOCK_BYTES = 1 << 18
# The most depth or width of that block. A tile's rows, this deep, fill a third of L1.
BLOCK_SIDE = 512
# The most rows in a task: enough that packing the block is a small part of it.
BLOCK_ROWS = 1024
FEWEST_BATCHES = 4
# Rows that take less time to multiply than the right factor takes to arrive from memory.
FEW_ROWS = 48
# Bytes after which addresses fall in the same set of the L1 cache again.
CACHE_WAY = 4096
# The rows of the tile that finishes a strip: the fewest that keep the multipliers busy.
SHORT_TILE = 4


class Tile(NamedTuple):
    """The accumulators that the innermost loop keeps in registers, and the blocks that feed it."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def for_target(dtype: DType, target: Target) -> Tile:
        # Beside the accumulators there must be room for a row of the panel and one broadcast.
        # Layers tend to be a power of two wide, so AVX-512 takes 64 floats rather than 48.
        rows, vectors = (8, 3) if target.is_arm else (6, target.vector_registers // 8)
        return Tile(dtype, rows, vectors, target.vector_bits // dtype.bits)

    @staticmethod
    def panel_bytes(target: Target) -> int:
        """The width of a tile, which is the same for every dtype."""
        return Tile.for_target(uint8, target).columns

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def strip_rows(self) -> int:
        """Rows that are multiplied and finished together: whole tiles, and whole squares."""
        return math.lcm(self.rows, min(self.lanes, 16))

    @property
    def tallest_strip(self) -> int:
        return self.strip_rows + 2 * SHORT_TILE

    @property
    def block_columns(self) -> int:
        return -(-BLOCK_SIDE // self.columns) * self.columns

    @property
    def stride(self) -> int:
        """Of a row in scratch memory. A line of padding keeps rows out of the same cache sets."""
        return self.block_columns + 64 // self.dtype.itemsize

    @property
    def scratch_offsets(self) -> list[Size]:
        """The bytes before the tables of lines and runs, the packed factors, and the sums."""
        lines, runs = 8 * (self.tallest_strip + self.rows), 16 * (BLOCK_SIDE + 1)
        left = self.tallest_strip * self.stride * self.dtype.itemsize
        right = RIGHT_BLOCK_BYTES + BLOCK_SIDE * self.columns * self.dtype.itemsize
        return list(accumulate(map(aligned, (lines, runs, left, right)), initial=0))


class Product(NamedTuple):
    axes: Loops
    """The loops along the rows, along the columns, and through the depth."""
    tile: Tile
    run: Size | None = None
    """How many terms lie side by side in memory, if the left factor is read in place."""
    has_gaps: bool = False
    """Whether that is less than the whole depth."""
    supplier: int | None = None
    """Which of the kernel's loads to prefetch the left factor's next rows from."""
    right_supplier: int | None = None
    """Which to prefetch the right factor's next block from, if it is packed from whole columns."""
    panel_stride: Size | None = None
    """The distance between the right factor's panels, if it is already laid out in them."""
    block_depth: Size = 0
    is_symmetric: bool = False
    """Whether the sums below the diagonal are copied from those above it."""

    def parts(self, kernel: Kernel) -> tuple[Fold, Term, Term]:
        """The fold, the factor that depends on the row, and the one that depends on the column."""
        (fold,) = kernel.find(Fold)
        left, right = fold.operands[0].operands
        return (fold, left, right) if self.axes[0] in left.variables else (fold, right, left)

    def abstracted(self, abstract: Abstraction) -> Product:
        run, panel_stride, block_depth = (
            None if size is None else abstract.new(size)
            for size in (self.run, self.panel_stride, self.block_depth)
        )
        assert block_depth is not None
        return self._replace(
            axes=abstract.loops(self.axes),
            run=run,
            panel_stride=panel_stride,
            block_depth=block_depth,
        )


@lru_cache(maxsize=1024)
def flattened(kernel: Kernel) -> Kernel:
    """A convolution as a matrix product, with one loop for its positions and one for its taps."""
    folds = kernel.find(Fold)
    if len(folds) != 1 or not (folds[0].is_convolution and folds[0].is_matrix_product):
        return kernel
    (fold,) = folds
    image, weight = fold.operands[0].operands
    positions = tuple(loop for loop in kernel.loops if loop in image.variables - weight.variables)
    for nest, loops in ((fold.loops, fold.loops), (kernel.loops, positions)):
        if len(loops) > 1:
            flat = variable(loops[0].name, sizes.product(loop.extent for loop in loops))
            strides = sizes.row_major_strides(tuple(loop.extent for loop in loops))
            # With no modulo, the digits add up to the flat loop again wherever memory is dense.
            counts = [0, *(flat // stride for stride in strides)]
            digits: dict[Symbol, Size] = {
                loop: count - outer * loop.extent
                for loop, (outer, count) in zip(loops, pairwise(counts))
            }
            merged = tuple(
                flat if each is loops[0] else each for each in nest if each not in loops[1:]
            )
            kernel = kernel.with_loops(nest, merged, digits)
    return kernel


def find_product(kernel: Kernel, target: Target) -> Product | None:
    if (sides := products.sides_of(kernel)) is None:
        return None
    fold, row, column, left, right = sides
    (depth,), tile = fold.loops, Tile.for_target(fold.dtype, target)
    panel_stride = None
    if isinstance(right, Panels) and right.width > 1:
        assert right.width == tile.columns and right.stride(depth) == right.width
        first, second = (sizes.substitute(right.index, {column: at}) for at in (0, right.width))
        panel_stride = second - first

    run = _run(left, depth)
    if not fold.is_convolution and _rows_collide(left, row, column):
        run = None
    has_gaps = run is not None and isinstance(left, Load) and left.stride(depth) != 1
    # Prefetching the right factor makes its blocks narrower, which a packed left would pay for.
    # Beside a much larger left factor, it is that one which is far away.
    rows, columns = typical(row.extent), typical(column.extent)
    prefetches_right = panel_stride is None and run is not None and 2 * columns > rows
    # A small image is read by every task, and so stays near.
    is_near = fold.is_convolution and rows < columns
    suppliers = (
        None if has_gaps or is_near else products.supplier(left, row, depth),
        products.supplier(right, column, depth) if prefetches_right else None,
    )
    of_left, of_right = (None if x is None else kernel.find(Load).index(x) for x in suppliers)
    product = Product((row, column, depth), tile, run, has_gaps, of_left, of_right, panel_stride)
    product = product._replace(is_symmetric=_is_symmetric(kernel, left, right, row, column, tile))
    block_depth, _ = even_block(longest(depth), _deepest(product, right), tile.lanes)
    return product._replace(block_depth=block_depth)


def _deepest(product: Product, right: Term) -> int:
    """The most terms in a block."""
    (row, column, depth), tile = product.axes, product.tile
    columns, elements = typical(column.extent), RIGHT_BLOCK_BYTES // tile.dtype.itemsize
    is_wide = columns >= BLOCK_SIDE and product.panel_stride is None
    if is_wide and typical(row.extent) <= FEW_ROWS and products.supplier(right, depth, column):
        # Packing is most of the work, and reads memory best in a shallow block of long rows.
        deepest = BLOCK_SIDE // 8
    elif product.run is not None and not product.has_gaps and columns <= 2 * tile.columns:
        # With so few panels little is reused from L1, and whole rows stream best.
        deepest = elements // (-(-columns // tile.columns) * tile.columns)
    elif product.run is None or tile.dtype.itemsize > 4:
        # A factor that has to be packed is packed again for each block of columns: widen those.
        deepest = BLOCK_SIDE // 2
    else:
        deepest = BLOCK_SIDE
    if product.is_symmetric:
        deepest = min(deepest, elements // columns)
    return max(deepest // tile.lanes, 1) * tile.lanes


def _rows_collide(factor: Term, row: Variable, column: Variable) -> bool:
    """Whether a factor's rows share their sets in L1, and are read often enough to repay a copy."""
    stride = factor.stride(row) if isinstance(factor, Load) else None
    is_aliased = isinstance(stride, int) and stride * factor.dtype.itemsize % CACHE_WAY == 0
    return is_aliased and typical(column.extent) >= BLOCK_SIDE // 2


def _run(factor: Term, depth: Variable) -> Size | None:
    """The length of the stretches in which a factor is plain memory, alike in every row."""
    if not isinstance(factor, Load) or factor.lookups:
        return None
    divisors = []
    rest = factor.index - depth
    for atoms, _ in sizes.terms_of(rest):
        varying = [atom for atom in atoms if symbols_that_vary(atom)]
        if any(depth in atom.symbols for atom in varying):
            jump, *others = varying
            if others or not isinstance(jump, Operation) or jump.name != "div":
                return None
            if jump.left is not depth or symbols_that_vary(jump.right):
                return None
            divisors.append(jump.right)
    run = min(divisors, key=typical, default=longest(depth))
    return run if all(sizes.exact_quotient(each, run) is not None for each in divisors) else None


def _is_symmetric(
    kernel: Kernel, left: Term, right: Term, row: Variable, column: Variable, tile: Tile
) -> bool:
    """Whether it is a matrix times its own transpose, in enough batches to give each one task."""
    side = row.extent
    if (
        side != column.extent
        or not isinstance(side, int)
        or not 2 * tile.strip_rows <= side <= min(BLOCK_SIDE, BLOCK_ROWS)
    ):
        return False
    mirrored = Kernel((), (Store(0, 0, left),)).with_loops((), (), {row: column})
    return mirrored.stores[0].value is right and trips(kernel.loops) >= FEWEST_BATCHES * side * side


def at_least_one(size: Size) -> Size:
    return sizes.maximum(size, 1)


def even_block(extent: Size, largest: Size, step: int, multiple: Size = 1) -> tuple[Size, Size]:
    """The length of equal blocks, in whole steps, and their count, which `multiple` divides."""
    count = at_least_one(sizes.ceil_divide(extent, largest * multiple)) * multiple
    return at_least_one(sizes.ceil_divide(extent, count * step)) * step, count
