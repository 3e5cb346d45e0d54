"""How a matrix product is cut up: into tasks, cache blocks and register tiles."""

from __future__ import annotations

from typing import NamedTuple

from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import Layout, layout_of
from tarry.core import sizes
from tarry.core.dtypes import DType
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import typical
from tarry.schedule.kernel import Fold, Kernel, Loops, Term
from tarry.schedule.memory import aligned

THREADS = Symbol("threads", 1, hint=2)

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
    def depth(self) -> int:
        """A panel of the right factor is this deep: 16 KB with AVX2, half of the L1 cache."""
        return 256

    @property
    def block_rows(self) -> int:
        """A block of the left factor is this tall: about 256 KB, half of a small L2 cache."""
        return -(-1024 // max(self.dtype.itemsize, 4) // self.rows) * self.rows

    @property
    def block_columns(self) -> int:
        """Wide enough that packing the left factor is a small part of a task."""
        return -(-256 // self.columns) * self.columns

    # A line of padding keeps successive rows out of the same cache sets.

    @property
    def left_stride(self) -> int:
        return self.depth + 64 // self.dtype.itemsize

    @property
    def sums_stride(self) -> int:
        return self.block_columns + 64 // self.dtype.itemsize

    @property
    def scratch_counts(self) -> tuple[int, int, int]:
        """Elements in the packed left factor, the packed right factor and the sums."""
        left, sums = self.block_rows * self.left_stride, self.block_rows * self.sums_stride
        return left, self.depth * self.block_columns, sums


class Product(NamedTuple):
    axes: Loops
    """The loops along the rows, along the columns, and through the depth."""
    tile: Tile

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
    return Product((row, column, *folds[0].loops), Tile.for_target(folds[0].dtype, target))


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

    def at_least_one(size: Size) -> Size:
        return sizes.maximum(size, 1)

    def even_block(loop: Variable, largest: int, step: int, multiple: Size) -> tuple[Size, Size]:
        count = at_least_one(sizes.ceil_divide(loop.extent, largest * multiple)) * multiple
        steps = sizes.ceil_divide(loop.extent, count * step)
        return at_least_one(steps) * step, count

    threads = sizes.minimum(THREADS, at_least_one(products // SERIAL_PRODUCTS))
    batches = at_least_one(sizes.product(loop.extent for loop in batch))
    # Cut the longer side finer until every thread has a task: the other is packed once for each.
    sides = [(row, tile.block_rows, tile.rows), (column, tile.block_columns, tile.columns)]
    shorter, longer = sorted(sides, key=lambda side: typical(side[0].extent))
    blocks: dict[Variable, Size] = dict.fromkeys((*batch, row, column), 1)
    blocks[shorter[0]], count = even_block(*shorter, 1)
    blocks[longer[0]], _ = even_block(
        *longer, at_least_one(sizes.ceil_divide(threads, batches * count))
    )

    layouts = dict.fromkeys(batch, Layout())
    layouts[row] = Layout(is_exact=False)
    layouts[column] = layout_of(column, tile.lanes)
    layouts[depth] = layout_of(depth, tile.lanes)
    scratch = sizes.total(aligned(count * tile.dtype.itemsize) for count in tile.scratch_counts)
    return layouts, blocks, products // tile.lanes, scratch
