"""How a matrix product is cut up: into tasks, cache blocks and register tiles."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tarry.backends.cpu.abstraction import Abstraction
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.vectorise import Layout, layout_of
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
from tarry.schedule.launch import FIRST_ROW
from tarry.schedule.memory import aligned

THREADS = Symbol("threads", 1, hint=2)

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
# Tasks for each thread, where more of them cost nothing.
TASKS_EACH = 16
# The sides of such a task, below which it reads too much for the work that it does.
FEWEST_ROWS, FEWEST_COLUMNS = 48, 64
# The rows of the tile that finishes a strip: the fewest that keep the multipliers busy.
SHORT_TILE = 4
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
    block_depth, _ = _even_block(longest(depth), _deepest(product, right), tile.lanes)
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


def _at_least_one(size: Size) -> Size:
    return sizes.maximum(size, 1)


def _even_block(extent: Size, largest: Size, step: int, multiple: Size = 1) -> tuple[Size, Size]:
    """The length of equal blocks, in whole steps, and their count, which `multiple` divides."""
    count = _at_least_one(sizes.ceil_divide(extent, largest * multiple)) * multiple
    return _at_least_one(sizes.ceil_divide(extent, count * step)) * step, count


class _Side(NamedTuple):
    """How tasks may divide the rows or the columns."""

    loop: Variable
    largest: Size
    smallest: int
    step: int

    def cut(self, wanted: Size) -> tuple[Size, Size]:
        """The length and the count of blocks: `wanted` or a multiple, if there is room for them."""
        most = _at_least_one((self.loop.extent + self.step - 1) // self.smallest)
        return _even_block(self.loop.extent, self.largest, self.step, sizes.minimum(wanted, most))


def _blocks(kernel: Kernel, product: Product, tasks: Size) -> dict[Variable, Size]:
    """The sides of about `tasks` tasks. The one that threads divide between them comes first."""
    (row, column, _), tile = product.axes, product.tile
    # A next block of weights that is prefetched needs room of its own.
    prefetches = product.parts(kernel)[0].is_convolution or product.right_supplier is not None
    block_bytes = RIGHT_BLOCK_BYTES // (2 if prefetches else 1)
    fitting = _at_least_one(
        block_bytes // tile.dtype.itemsize // product.block_depth // tile.columns
    )
    widest = sizes.minimum(fitting * tile.columns, tile.block_columns)
    if product.panel_stride is None:
        rows = _Side(row, BLOCK_ROWS, tile.strip_rows, tile.strip_rows)
        columns = _Side(column, widest, tile.columns, tile.columns)
    else:
        rows = _Side(row, BLOCK_ROWS, FEWEST_ROWS, tile.rows)
        columns = _Side(column, widest, max(FEWEST_COLUMNS, tile.columns), tile.columns)
    shorter, longer = sorted((rows, columns), key=lambda side: typical(side.loop.extent))
    if product.panel_stride is not None and product.run is None:
        # Each block of columns packs the left factor again.
        shorter, longer = columns, rows
    # Cut the longer side until there are enough tasks. If it runs out, the shorter has to help.
    _, across = shorter.cut(1)
    length, along = longer.cut(sizes.ceil_divide(tasks, across))
    width, _ = shorter.cut(_at_least_one(tasks // along))
    # A thread is dealt neighbouring tasks, and so keeps to its own part of the larger factor. If
    # that is the rows, it most likely wrote them itself, and they are in its own cache.
    return {longer.loop: length, shorter.loop: width}


def arrange(
    kernel: Kernel, product: Product
) -> tuple[dict[Variable, Layout], dict[Variable, Size], Size, Size]:
    """The loops' layouts, their blocks, the total work and the scratch bytes.

    Each sum runs through the whole depth in order, whatever the blocks are. So they may depend on
    the number of threads without changing a bit of the result.
    """
    (row, column, depth), tile = product.axes, product.tile
    batch = [loop for loop in kernel.loops if loop not in product.axes]
    volume = sizes.product(map(longest, (*kernel.loops, depth)))

    # Where tasks do not each pack the right factor, small ones even out the threads.
    # Otherwise one each will do, unless a few batches would share out unevenly.
    batches = _at_least_one(sizes.product(loop.extent for loop in batch))
    are_uneven = sizes.minimum(sizes.minimum(batches % THREADS, batches - 1), 1)
    tasks = THREADS * (1 + are_uneven if product.panel_stride is None else TASKS_EACH)
    tasks = sizes.minimum(tasks, _at_least_one(volume // SERIAL_PRODUCTS))
    blocks: dict[Variable, Size] = dict.fromkeys(batch, 1)
    if product.is_symmetric:
        blocks |= {column: column.extent, row: row.extent}
    else:
        blocks |= _blocks(kernel, product, _at_least_one(sizes.ceil_divide(tasks, batches)))

    layouts = dict.fromkeys(batch, Layout())
    layouts[row] = Layout(is_exact=False)
    layouts[column] = layout_of(column, tile.lanes)
    layouts[depth] = layout_of(depth, tile.lanes)
    # Sums that are finished in one pass need only the room of a strip.
    is_one_pass = not product.is_symmetric and sizes.at_most(depth.extent, product.block_depth)
    # A chain takes its first strip's needs for all, but a shorter one may have taller blocks.
    tallest = row.extent if FIRST_ROW in sizes.symbols_of(blocks[row]) else blocks[row]
    summed_rows = tile.tallest_strip + (0 if is_one_pass else sizes.minimum(tallest, BLOCK_ROWS))
    scratch = tile.scratch_offsets[-1] + aligned(summed_rows * tile.stride * tile.dtype.itemsize)
    return layouts, blocks, volume // tile.lanes, scratch
