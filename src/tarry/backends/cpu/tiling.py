"""How a matrix product is cut up: into tasks, cache blocks and register tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import Layout, layout_of
from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import longest, symbols_that_vary, trips, typical, variables_of
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Store, Term
from tarry.schedule.memory import aligned

THREADS = Symbol("threads", 1, hint=2)

# A packed block of the right factor, which stays in L2 while every row passes over it.
RIGHT_BLOCK_BYTES = 1 << 18
# The most depth or width of that block. A tile's rows, this deep, fill a third of L1.
BLOCK_SIDE = 512
# The most rows in a task: enough that packing the block is a small part of it.
BLOCK_ROWS = 1024
# Rows for which the result is computed transposed, when that saves packing a factor.
FEW_ROWS = 64
FEWEST_BATCHES = 4
# Products below which a second thread costs more than it saves.
SERIAL_PRODUCTS = 1 << 18


class Tile(NamedTuple):
    """The accumulators that the innermost loop keeps in registers, and the blocks that feed it."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def for_target(dtype: DType, target: Target) -> Tile:
        # Beside the accumulators there must be room for a row of the panel and one broadcast.
        rows, vectors = (8, 3) if target.vector_registers == 32 else (6, 2)
        return Tile(dtype, rows, vectors, target.vector_bits // dtype.bits)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def strip_rows(self) -> int:
        """Rows that are multiplied and finished together: whole tiles, and whole squares."""
        return math.lcm(self.rows, min(self.lanes, 16))

    @property
    def block_columns(self) -> int:
        return -(-BLOCK_SIDE // self.columns) * self.columns

    @property
    def stride(self) -> int:
        """Of a row in scratch memory. A line of padding keeps rows out of the same cache sets."""
        return self.block_columns + 64 // self.dtype.itemsize

    @property
    def scratch_offsets(self) -> tuple[Size, Size, Size]:
        """The bytes before a packed strip of the left factor, the right block, and the sums."""
        left = aligned(self.strip_rows * self.stride * self.dtype.itemsize)
        right = aligned(RIGHT_BLOCK_BYTES + BLOCK_SIDE * self.columns * self.dtype.itemsize)
        return 0, left, left + right


class Product(NamedTuple):
    axes: Loops
    """The loops along the rows, along the columns, and through the depth."""
    tile: Tile
    left_stride: Size | None = None
    """The distance between the left factor's rows, if it can be read where it lies."""
    block_depth: Size = 0
    is_symmetric: bool = False
    """Whether the sums below the diagonal are copied from those above it."""

    def parts(self, kernel: Kernel) -> tuple[Fold, Term, Term]:
        """The fold, the factor that depends on the row, and the one that depends on the column."""
        (fold,) = kernel.find(Fold)
        left, right = fold.operands[0].operands
        return (fold, left, right) if self.axes[0] in left.variables else (fold, right, left)

    def abstracted(self, abstract: Abstraction) -> Product:
        return self._replace(
            axes=abstract.loops(self.axes),
            left_stride=None if self.left_stride is None else abstract.new(self.left_stride),
            block_depth=abstract.new(self.block_depth),
        )


def find_product(kernel: Kernel, target: Target) -> Product | None:
    """Tell rows from columns by which factor depends on them. Any other loop is a batch."""
    folds = kernel.find(Fold)
    if len(folds) != 1 or not folds[0].is_matrix_product or len(folds[0].loops) != 1:
        return None
    first, second = (factor.variables for factor in folds[0].operands[0].operands)
    # A loop that counts blocks of the depth stays a batch, even if only one factor depends on it.
    free = [loop for loop in kernel.loops if loop not in variables_of(folds[0].loops[0].extent)]
    sides = [[loop for loop in free if loop in only] for only in (first - second, second - first)]
    if not all(sides):
        return None

    def merit(loop: Variable) -> tuple[bool, int]:
        # Columns lie in vectors, so they should be the axis along which the result is stored.
        is_contiguous = sizes.coefficient_of(kernel.stores[0].index, loop) == 1
        return is_contiguous and typical(loop.extent) >= 8, typical(loop.extent)

    row, column = sorted((max(side, key=merit) for side in sides), key=merit)
    (depth,), tile = folds[0].loops, Tile.for_target(folds[0].dtype, target)
    _, left, right = Product((row, column, depth), tile).parts(kernel)
    # With few rows, packing a large right factor costs more than turning the result around.
    is_flat = typical(row.extent) <= min(
        FEW_ROWS, typical(depth.extent) // 2, typical(column.extent) // 2
    )
    if is_flat and _row_stride(right, column, depth) is not None:
        row, column, left, right = column, row, right, left

    stride = _row_stride(left, row, depth)
    # A factor that has to be packed is packed again for each block of columns: widen those.
    deepest = BLOCK_SIDE // (2 if stride is None or tile.dtype.itemsize > 4 else 1)
    if stride is not None and typical(column.extent) <= tile.columns:
        # With one panel nothing is reused from L1, and whole rows stream best.
        deepest = (
            RIGHT_BLOCK_BYTES // tile.dtype.itemsize // tile.columns // tile.lanes * tile.lanes
        )
    is_symmetric = _is_symmetric(kernel, left, right, row, column, tile)
    if is_symmetric:
        fitting = RIGHT_BLOCK_BYTES // tile.dtype.itemsize // typical(column.extent)
        deepest = min(deepest, fitting - fitting % tile.lanes)
    block_depth, _ = _even_block(longest(depth), deepest, tile.lanes)
    return Product((row, column, depth), tile, stride, block_depth, is_symmetric)


def _row_stride(factor: Term, row: Variable, depth: Variable) -> Size | None:
    """The distance between a factor's rows, if it is plain memory that is contiguous in depth."""
    if not isinstance(factor, Load) or factor.lookups or factor.stride(depth) != 1:
        return None
    stride = factor.stride(row)
    return None if stride is None or symbols_that_vary(stride) else stride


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


def _at_least_one(size: Size) -> Size:
    return sizes.maximum(size, 1)


def _even_block(extent: Size, largest: Size, step: int, multiple: Size = 1) -> tuple[Size, Size]:
    """The length of equal blocks, in whole steps, and their count, which `multiple` divides."""
    count = _at_least_one(sizes.ceil_divide(extent, largest * multiple)) * multiple
    return _at_least_one(sizes.ceil_divide(extent, count * step)) * step, count


def arrange(
    kernel: Kernel, product: Product
) -> tuple[dict[Variable, Layout], dict[Variable, Size], Size, Size]:
    """The loops' layouts, their blocks, the total work and the scratch bytes.

    Each sum runs through the whole depth in order, whatever the blocks are. So they may depend on
    the number of threads without changing a bit of the result.
    """
    (row, column, depth), tile = product.axes, product.tile
    batch = [loop for loop in kernel.loops if loop not in product.axes]
    products = sizes.product(map(longest, (*kernel.loops, depth)))

    threads = sizes.minimum(THREADS, _at_least_one(products // SERIAL_PRODUCTS))
    batches = _at_least_one(sizes.product(loop.extent for loop in batch))
    fitting = _at_least_one(
        RIGHT_BLOCK_BYTES // tile.dtype.itemsize // product.block_depth // tile.columns
    )
    widest = sizes.minimum(fitting * tile.columns, tile.block_columns)
    blocks: dict[Variable, Size] = dict.fromkeys(batch, 1) | {
        column: column.extent,
        row: row.extent,
    }
    if not product.is_symmetric:
        limits: dict[Variable, tuple[Size, int]] = {
            row: (BLOCK_ROWS, tile.strip_rows),
            column: (widest, tile.columns),
        }
        shorter, longer = sorted(limits, key=lambda loop: typical(loop.extent))
        blocks[shorter], count = _even_block(shorter.extent, *limits[shorter])
        # Cut the longer side finer until every thread has a task.
        wanted = _at_least_one(sizes.ceil_divide(threads, batches * count))
        blocks[longer], _ = _even_block(longer.extent, *limits[longer], wanted)

    layouts = dict.fromkeys(batch, Layout())
    layouts[row] = Layout(is_exact=False)
    layouts[column] = layout_of(column, tile.lanes)
    layouts[depth] = layout_of(depth, tile.lanes)
    # Sums that are finished in one pass need only the room of a strip.
    is_one_pass = not product.is_symmetric and sizes.at_most(depth.extent, product.block_depth)
    summed_rows = tile.strip_rows + (0 if is_one_pass else BLOCK_ROWS)
    scratch = tile.scratch_offsets[-1] + aligned(summed_rows * tile.stride * tile.dtype.itemsize)
    return layouts, blocks, products // tile.lanes, scratch
