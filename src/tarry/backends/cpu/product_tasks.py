"""How threads share a matrix product: the block of the result that each task makes."""

from __future__ import annotations

from typing import NamedTuple

from tarry.backends.cpu.tiling import (
    BLOCK_ROWS,
    RIGHT_BLOCK_BYTES,
    Product,
    at_least_one,
    even_block,
)
from tarry.backends.cpu.vectorise import Layout, layout_of
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import longest, typical
from tarry.schedule.kernel import Kernel
from tarry.schedule.launch import FIRST_ROW
from tarry.schedule.memory import aligned

THREADS = Symbol("threads", 1, hint=2)

# Tasks for each thread, where more of them cost nothing.
TASKS_EACH = 16
# The sides of such a task, below which it reads too much for the work that it does.
FEWEST_ROWS, FEWEST_COLUMNS = 48, 64
# Products below which a second thread costs more than it saves.
SERIAL_PRODUCTS = 1 << 18


class _Side(NamedTuple):
    """How tasks may divide the rows or the columns."""

    loop: Variable
    largest: Size
    smallest: int
    step: int

    def cut(self, wanted: Size) -> tuple[Size, Size]:
        """The length and the count of blocks: `wanted` or a multiple, if there is room for them."""
        most = at_least_one((self.loop.extent + self.step - 1) // self.smallest)
        return even_block(self.loop.extent, self.largest, self.step, sizes.minimum(wanted, most))


def _blocks(kernel: Kernel, product: Product, tasks: Size) -> dict[Variable, Size]:
    """The sides of about `tasks` tasks. The one that threads divide between them comes first."""
    (row, column, _), tile = product.axes, product.tile
    # A next block of weights that is prefetched needs room of its own.
    prefetches = product.parts(kernel)[0].is_convolution or product.right_supplier is not None
    block_bytes = RIGHT_BLOCK_BYTES // (2 if prefetches else 1)
    fitting = at_least_one(
        block_bytes // tile.dtype.itemsize // product.block_depth // tile.columns
    )
    widest = sizes.minimum(fitting * tile.columns, tile.block_columns)
    if product.panel_stride is None:
        rows = _Side(row, BLOCK_ROWS, tile.strip_rows, tile.strip_rows)
        columns = _Side(column, widest, tile.columns, tile.columns)
    else:
        rows = _Side(row, BLOCK_ROWS, FEWEST_ROWS, tile.rows)
        columns = _Side(column, widest, max(FEWEST_COLUMNS, tile.columns), tile.columns)
    minor, major = sorted((rows, columns), key=lambda side: typical(side.loop.extent))
    if product.panel_stride is not None and product.run is None:
        # Each block of columns packs the left factor again.
        minor, major = columns, rows
    # Cut one side until there are enough tasks. If it runs out, the other has to help.
    _, across = minor.cut(1)
    length, along = major.cut(sizes.ceil_divide(tasks, across))
    width, _ = minor.cut(at_least_one(tasks // along))
    # A thread is dealt neighbouring tasks, and so keeps to its own part of the larger factor. If
    # that is the rows, it most likely wrote them itself, and they are in its own cache.
    return {major.loop: length, minor.loop: width}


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

    # Where tasks do not each pack the right factor, small ones even out the threads. Otherwise a
    # thread has one, or two if there are several batches and the threads do not divide them.
    batches = at_least_one(sizes.product(loop.extent for loop in batch))
    extra = sizes.minimum(sizes.minimum(batches % THREADS, batches - 1), 1)
    tasks = THREADS * (1 + extra if product.panel_stride is None else TASKS_EACH)
    tasks = sizes.minimum(tasks, at_least_one(volume // SERIAL_PRODUCTS))
    blocks: dict[Variable, Size] = dict.fromkeys(batch, 1)
    if product.is_symmetric:
        blocks |= {column: column.extent, row: row.extent}
    else:
        blocks |= _blocks(kernel, product, at_least_one(sizes.ceil_divide(tasks, batches)))

    layouts = dict.fromkeys(batch, Layout())
    layouts[row] = Layout(is_exact=False)
    layouts[column] = layout_of(column, tile.lanes)
    layouts[depth] = layout_of(depth, tile.lanes)
    # Sums that are finished in one pass need only the room of a strip.
    is_one_pass = not product.is_symmetric and sizes.at_most(depth.extent, product.block_depth)
    # A chain takes its first strip's needs for all, but a shorter one may have taller blocks.
    tallest = row.extent if FIRST_ROW in sizes.symbols_of(blocks[row]) else blocks[row]
    # The strip's room also takes what rounding a block up to its step adds to `BLOCK_ROWS`.
    summed_rows = tile.tallest_strip + (0 if is_one_pass else sizes.minimum(tallest, BLOCK_ROWS))
    scratch = tile.scratch_offsets[-1] + aligned(summed_rows * tile.stride * tile.dtype.itemsize)
    return layouts, blocks, volume // tile.lanes, scratch
