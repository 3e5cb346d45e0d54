"""Matrix products: pack a block of each factor, multiply in register tiles, run the epilogue.

Packing and the epilogue are ordinary element-wise loops, so any cast, transposition or activation
fuses into them. The multiplication between them is one routine for each dtype.
"""

from __future__ import annotations

from collections.abc import Mapping

from tarry.backends.cpu.emitter import Emitter, Range
from tarry.backends.cpu.llvm import Function, Module, Pointer
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import Product, Tile
from tarry.backends.cpu.vectorise import LARGEST_BODY, Layout
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Apply, Kernel, Load, Result, Store, Term, in_order
from tarry.schedule.memory import aligned

MULTIPLY = "multiply"

# The slots of the scratch arrays, which no array of the kernel has.
_LEFT, _RIGHT, _SUMS = -1, -2, -3
# Where the current block begins along each axis.
_ROW, _COLUMN, _DEPTH, _PANEL = (Symbol(name) for name in ("row", "column", "depth", "panel"))
# Rows of a row-major right factor that are packed together: a stream each for the prefetcher.
_PACKED_ROWS = 16


def emit_product(
    emitter: Emitter,
    kernel: Kernel,
    product: Product,
    ranges: Mapping[Variable, Range],
    scratch: Pointer,
    multiply: Value,
) -> None:
    """One task: a block of the result, for one point of the batch."""
    code, addressing, tile = emitter.code, emitter.addressing, product.tile
    row, column, depth = product.axes
    _, left, right = product.parts(kernel)
    for slot, count in zip((_LEFT, _RIGHT, _SUMS), tile.scratch_counts):
        emitter.arrays[slot] = scratch.of(tile.dtype)
        scratch += addressing.index(aligned(count * tile.dtype.itemsize))
    for loop in kernel.loops:
        if loop not in product.axes:
            addressing.open(loop, ranges[loop].start, Layout())
    rows, columns, whole_depth = ranges[row], ranges[column], emitter.whole(depth)
    addressing.bind(_ROW, rows.start)
    addressing.bind(_COLUMN, columns.start)

    # A product of no depth still makes one pass, which sets the sums to zero.
    with code.loop(0, whole_depth.stop.max(1), tile.depth) as first, emitter.scope():
        addressing.bind(_DEPTH, first)
        depths = whole_depth._replace(start=first, stop=(first + tile.depth).min(whole_depth.stop))
        index = (row - _ROW) * tile.left_stride + (depth - _DEPTH)
        _copy(emitter, rows, depths, [Store(_LEFT, index, left)], tile.lanes)
        _pack_right(emitter, depths, columns, right, tile)
        code.call(
            multiply,
            *(emitter.arrays[slot].address for slot in (_LEFT, _RIGHT, _SUMS)),
            *(each.stop - each.start for each in (rows, columns, depths)),
            first,
        )

    sums = Load(tile.dtype, (), (row - _ROW) * tile.sums_stride + (column - _COLUMN), (), _SUMS)
    epilogue = kernel.with_terms(lambda _, term: sums if isinstance(term, Result) else term)
    if sizes.coefficient_of(kernel.stores[0].index, row) == 1:
        rows, columns = columns, rows
    _copy(emitter, rows, columns, list(epilogue.stores), tile.lanes)


def _pack_right(emitter: Emitter, depths: Range, columns: Range, right: Term, tile: Tile) -> None:
    """Lay the factor out as panels, each as wide as the tile and contiguous."""
    code, depth, column = emitter.code, depths.loop, columns.loop
    index: Size = (
        (_PANEL - _COLUMN) * tile.depth + (depth - _DEPTH) * tile.columns + column - _PANEL
    )
    store = Store(_RIGHT, index, right)

    # The lanes past the last column are thrown away, but junk in them could be slow denormals.
    width = columns.stop - columns.start
    with code.when((width % tile.columns).differs(0)):
        last = emitter.arrays[_RIGHT] + (width - width % tile.columns) * tile.depth
        with code.loop(0, (depths.stop - depths.start) * tile.columns, tile.lanes) as position:
            (last + position).store(code.splat(code.constant(0, tile.dtype), tile.lanes))

    step = tile.depth if _is_transposed([right], depth, column) else _PACKED_ROWS
    with (
        code.loop(depths.start, depths.stop, step) as top,
        code.loop(columns.start, columns.stop, tile.columns) as panel,
        emitter.scope(),
    ):
        emitter.addressing.bind(_PANEL, panel)
        band = depths._replace(start=top, stop=(top + step).min(depths.stop))
        strip = columns._replace(start=panel, stop=(panel + tile.columns).min(columns.stop))
        _copy(emitter, band, strip, [store], tile.lanes)


def _is_transposed(values: list[Term], outer: Variable, inner: Variable) -> bool:
    return any(
        isinstance(term, Load) and term.stride(outer) == 1 and term.stride(inner) not in (0, None)
        for term in in_order(values)
    )


def _copy(emitter: Emitter, outer: Range, inner: Range, stores: list[Store], lanes: int) -> None:
    """Run `stores` in vectors along `inner`, in squares if what they read lies the other way."""
    values = [store.value for store in stores]
    size = sum(term.primitive.cost for term in in_order(values) if isinstance(term, Apply))
    is_square = _is_transposed(values, outer.loop, inner.loop) and size * lanes <= LARGEST_BODY
    outer = outer._replace(layout=outer.layout._replace(lanes=1, copies=lanes if is_square else 1))
    inner = inner._replace(layout=inner.layout._replace(lanes=lanes))
    with emitter.scope():
        emitter.nest([outer, inner], stores)


def multiply_routine(tile: Tile, target: Target) -> Module:
    """`multiply(left, right, sums, rows, columns, depth, depth done before)` on packed blocks."""
    module = Module(target)
    code = module.function(MULTIPLY, [int64] * 7)
    left, right, sums = (code.pointer(address, tile.dtype) for address in code.parameters[:3])
    rows, columns, depth, done = code.parameters[3:]
    # One panel stays in the L1 cache while every row of the left block passes over it.
    with code.loop(0, columns, tile.columns) as column:
        start = code.constant(0, int64)
        for height in (tile.rows, 4, 2, 1):
            stop = rows - (rows - start) % height
            with code.loop(start, stop, height) as row:
                _multiply_tile(
                    code,
                    tile._replace(rows=height),
                    left + row * tile.left_stride,
                    right + column * tile.depth,
                    sums + (row * tile.sums_stride + column),
                    depth,
                    done,
                    unroll=4 if height == tile.rows else 1,
                )
            start = stop
    code.finish(rows)
    return module


def _multiply_tile(
    code: Function,
    tile: Tile,
    left: Pointer,
    panel: Pointer,
    sums: Pointer,
    depth: Value,
    done: Value,
    unroll: int,
) -> None:
    cells = [(row, part) for row in range(tile.rows) for part in range(tile.vectors)]
    homes = [sums + (row * tile.sums_stride + part * tile.lanes) for row, part in cells]
    totals = [code.splat(code.constant(0, tile.dtype), tile.lanes)] * len(cells)
    with code.when(done > 0, totals):
        totals[:] = [home.load(tile.lanes) for home in homes]

    start = code.constant(0, int64)
    for step in dict.fromkeys((unroll, 1)):
        stop = depth & -step
        with code.loop(start, stop, step, totals) as first:
            across, down = left + first, panel + first * tile.columns
            for k in range(step):
                line = down + k * tile.columns
                parts = [
                    (line + part * tile.lanes).load(tile.lanes) for part in range(tile.vectors)
                ]
                for cell, (row, part) in enumerate(cells):
                    if part == 0:
                        factor = code.splat(
                            (across + (row * tile.left_stride + k)).load(), tile.lanes
                        )
                    totals[cell] = factor.multiply_add(parts[part], totals[cell])
        start = stop
    for home, total in zip(homes, totals):
        home.store(total)
