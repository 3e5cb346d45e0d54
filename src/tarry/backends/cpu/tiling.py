"""How a matrix product is cut up: into tasks, cache blocks and register tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import Layout, layout_of
from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import symbols_that_vary, typical
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Term
from tarry.schedule.memory import aligned

THREADS = Symbol("threads", 1, hint=2)

# A packed block of the right factor, which stays in L2 while every row passes over it.
RIGHT_BLOCK_BYTES = 1 << 18
# The most depth or width of that block. A tile's rows, this deep, fill a third of L1.
BLOCK_SIDE = 512
# The most rows in a task: enough that packing the block is a small part of it.
BLOCK_ROWS = 1024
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
    def scratch_counts(self) -> tuple[int, int, int]:
        """Elements in a packed strip of the left factor, the right block, and the sums."""
        right = RIGHT_BLOCK_BYTES // self.dtype.itemsize + BLOCK_SIDE * self.columns
        return self.strip_rows * self.stride, right, (BLOCK_ROWS + self.strip_rows) * self.stride


class Product(NamedTuple):
    axes: Loops
    """The loops along the rows, along the columns, and through the depth."""
    tile: Tile
    left_stride: Size | None = None
    """The distance between the left factor's rows, if it can be read where it lies."""
    block_depth: Size = 0

    def parts(self, kernel: Kernel) -> tuple[Fold, Term, Term]:
        """The fold, the factor that depends on the row, and the one that depends on the column."""
        (fold,) = kernel.find(Fold)
        left, right = fold.operands[0].operands
        return (fold, left, right) if self.axes[0] in left.variables else (fold, right, left)


def find_product(kernel: Kernel, target: Target) -> Product | None:
    """Tell rows from columns by which factor depends on them. Any other loop is a batch."""
    folds = kernel.find(Fold)
    if len(folds) != 1 or not folds[0].is_matrix_product or len(folds[0].loops) != 1:
        return None
    first, second = (factor.variables for factor in folds[0].operands[0].operands)
    sides = [[v for v in kernel.loops if v in only] for only in (first - second, second - first)]
    if not all(sides):
        return None

    def merit(loop: Variable) -> tuple[bool, int]:
        # Columns lie in vectors, so they should be the axis along which the result is stored.
        is_contiguous = sizes.coefficient_of(kernel.stores[0].index, loop) == 1
        return is_contiguous and typical(loop.extent) >= 8, typical(loop.extent)

    row, column = sorted((max(side, key=merit) for side in sides), key=merit)
    (depth,) = folds[0].loops
    product = Product((row, column, depth), Tile.for_target(folds[0].dtype, target))
    _, left, _ = product.parts(kernel)
    is_plain = isinstance(left, Load) and not left.lookups and left.stride(depth) == 1
    stride = left.stride(row) if isinstance(left, Load) and is_plain else None
    if stride is not None and symbols_that_vary(stride):
        stride = None
    # A factor that has to be packed is packed again for each block of columns: widen those.
    deepest = BLOCK_SIDE // (2 if stride is None or product.tile.dtype.itemsize > 4 else 1)
    block_depth, _ = _even_block(depth, deepest, product.tile.lanes)
    return product._replace(left_stride=stride, block_depth=block_depth)


def _at_least_one(size: Size) -> Size:
    return sizes.maximum(size, 1)


def _even_block(loop: Variable, largest: Size, step: int, multiple: Size = 1) -> tuple[Size, Size]:
    """The length of equal blocks, in whole steps, and their count, which `multiple` divides."""
    count = _at_least_one(sizes.ceil_divide(loop.extent, largest * multiple)) * multiple
    return _at_least_one(sizes.ceil_divide(loop.extent, count * step)) * step, count


def arrange(
    kernel: Kernel, product: Product
) -> tuple[dict[Variable, Layout], dict[Variable, Size], Size, Size]:
    """The loops' layouts, their blocks, the total work and the scratch bytes.

    Each sum runs through the whole depth in order, whatever the blocks are. So they may depend on
    the number of threads without changing a bit of the result.
    """
    (row, column, depth), tile = product.axes, product.tile
    batch = [loop for loop in kernel.loops if loop not in product.axes]
    products = sizes.product(loop.extent for loop in (*kernel.loops, depth))

    threads = sizes.minimum(THREADS, _at_least_one(products // SERIAL_PRODUCTS))
    batches = _at_least_one(sizes.product(loop.extent for loop in batch))
    fitting = _at_least_one(
        RIGHT_BLOCK_BYTES // tile.dtype.itemsize // product.block_depth // tile.columns
    )
    widest = sizes.minimum(fitting * tile.columns, tile.block_columns)
    # Cut the longer side finer until every thread has a task.
    sides = [(row, BLOCK_ROWS, tile.strip_rows), (column, widest, tile.columns)]
    shorter, longer = sorted(sides, key=lambda side: typical(side[0].extent))
    blocks: dict[Variable, Size] = dict.fromkeys((*batch, column, row), 1)
    blocks[shorter[0]], count = _even_block(*shorter)
    wanted = _at_least_one(sizes.ceil_divide(threads, batches * count))
    blocks[longer[0]], _ = _even_block(*longer, wanted)

    layouts = dict.fromkeys(batch, Layout())
    layouts[row] = Layout(is_exact=False)
    layouts[column] = layout_of(column, tile.lanes)
    layouts[depth] = layout_of(depth, tile.lanes)
    scratch = sizes.total(aligned(count * tile.dtype.itemsize) for count in tile.scratch_counts)
    return layouts, blocks, products // tile.lanes, scratch
