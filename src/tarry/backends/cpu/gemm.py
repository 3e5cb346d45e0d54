"""Matrix products: pack a block of the right factor, then multiply and finish strips of rows.

Packing and the epilogue are ordinary element-wise loops, so any cast, transposition or activation
fuses into them. The multiplication between them is `microkernel`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from tarry.backends.cpu.emitter import Emitter, Range
from tarry.backends.cpu.llvm import Pointer
from tarry.backends.cpu.tiling import BLOCK_SIDE, Product, Tile
from tarry.backends.cpu.vectorise import LARGEST_BODY, Layout
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Apply, Kernel, Load, Result, Store, Term, in_order

Corner: TypeAlias = Mapping[Symbol, Size]

# The slots of the scratch arrays, which no array of the kernel has.
_LEFT, _RIGHT, _SUMS = -1, -2, -3
# Where the current block begins along each axis.
_ROW, _COLUMN, _DEPTH, _PANEL = map(Symbol, ("row", "column", "depth", "panel"))
# The depth of the current block, and the row that the sums in scratch memory begin with.
_HEIGHT, _SUMS_ROW = Symbol("height"), Symbol("sums_row")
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
    for slot, offset in zip((_LEFT, _RIGHT, _SUMS), tile.scratch_offsets):
        emitter.arrays[slot] = (scratch + addressing.index(offset)).of(tile.dtype)
    for loop in kernel.loops:
        if loop not in product.axes:
            addressing.open(loop, ranges[loop].start, Layout())
    rows, columns, whole_depth = ranges[row], ranges[column], emitter.whole(depth)
    addressing.bind(_COLUMN, columns.start)
    block_depth, total_depth = addressing.index(product.block_depth), whole_depth.stop

    # A product of no depth still makes one pass, which sets the sums to zero.
    with code.loop(0, total_depth.max(1), block_depth) as first, emitter.scope():
        depths = whole_depth._replace(start=first, stop=(first + block_depth).min(total_depth))
        addressing.bind(_DEPTH, first)
        addressing.bind(_HEIGHT, depths.stop - first)
        _pack_right(emitter, depths, columns, right, tile)
        with code.loop(rows.start, rows.stop, tile.strip_rows) as top, emitter.scope():
            strip = rows._replace(start=top, stop=(top + tile.strip_rows).min(rows.stop))
            # With nothing to come back for, every strip uses the same few lines for its sums.
            first_row = (total_depth > block_depth).choose(rows.start, top)
            addressing.bind(_SUMS_ROW, rows.start if product.is_symmetric else first_row)
            addressing.bind(_ROW, top)
            skipped = top - top % tile.columns if product.is_symmetric else code.integer(0)
            corner: Corner = {row: _ROW, column: _COLUMN, depth: _DEPTH}
            sums = emitter.arrays[_SUMS] + addressing.index((_ROW - _SUMS_ROW) * tile.stride)
            code.call(
                multiply,
                *_left_strip(emitter, product, left, strip, depths, corner),
                (emitter.arrays[_RIGHT] + skipped * (depths.stop - first)).address,
                (sums + skipped).address,
                strip.stop - top,
                columns.stop - columns.start - skipped,
                depths.stop - first,
                first,
                *_destination(emitter, kernel.stores[0], product, corner),
            )
            with code.when(depths.stop.equals(total_depth)):
                if product.is_symmetric:
                    above = Load(tile.dtype, (), column * tile.stride + row, (), _SUMS)
                    below = Store(_SUMS, row * tile.stride + column, above)
                    _copy(emitter, strip, columns._replace(stop=skipped), [below], tile.lanes)
                _finish(emitter, kernel, strip, columns, tile)


def _left_strip(
    emitter: Emitter, product: Product, left: Term, strip: Range, depths: Range, corner: Corner
) -> tuple[Value, Value]:
    """The address of a strip of the left factor and the distance between its rows."""
    addressing, tile = emitter.addressing, product.tile
    if product.left_stride is not None:
        assert isinstance(left, Load)
        start = addressing.index(sizes.substitute(left.index, corner))
        array = emitter.arrays[left.slot].of(tile.dtype)
        return (array + start).address, addressing.index(product.left_stride)
    index = (strip.loop - _ROW) * tile.stride + (depths.loop - _DEPTH)
    _copy(emitter, strip, depths, [Store(_LEFT, index, left)], tile.lanes)
    return emitter.arrays[_LEFT].address, addressing.index(tile.stride)


def _destination(
    emitter: Emitter, store: Store, product: Product, corner: Corner
) -> tuple[Value, Value]:
    """Where the strip's results will go, for prefetching: an address and a row stride."""
    row, column, _ = product.axes
    stride, dtype = sizes.coefficient_of(store.index, row), store.value.dtype
    if (
        stride is None
        or dtype is not product.tile.dtype
        or sizes.coefficient_of(store.index, column) != 1
    ):
        return emitter.arrays[_SUMS].address, emitter.code.integer(0)
    start = emitter.addressing.index(sizes.substitute(store.index, corner))
    address = (emitter.arrays[store.slot].of(dtype) + start).address
    return address, emitter.addressing.index(sizes.substitute(stride, corner))


def _finish(emitter: Emitter, kernel: Kernel, rows: Range, columns: Range, tile: Tile) -> None:
    index = (rows.loop - _SUMS_ROW) * tile.stride + (columns.loop - _COLUMN)
    sums = Load(tile.dtype, (), index, (), _SUMS)
    if sizes.coefficient_of(kernel.stores[0].index, rows.loop) == 1:
        # Turn the sums around first, so that the epilogue is generated once and not for a square.
        index = (columns.loop - _COLUMN) * tile.strip_rows + (rows.loop - _ROW)
        rows, columns = columns, rows
        _copy(emitter, rows, columns, [Store(_LEFT, index, sums)], tile.lanes)
        sums = Load(tile.dtype, (), index, (), _LEFT)
    epilogue = kernel.with_terms(lambda _, term: sums if isinstance(term, Result) else term)
    _copy(emitter, rows, columns, list(epilogue.stores), tile.lanes)


def _pack_right(emitter: Emitter, depths: Range, columns: Range, right: Term, tile: Tile) -> None:
    """Lay the factor out as panels, each as wide as the tile and contiguous."""
    code, depth, column = emitter.code, depths.loop, columns.loop
    index: Size = (_PANEL - _COLUMN) * _HEIGHT + (depth - _DEPTH) * tile.columns + column - _PANEL
    store = Store(_RIGHT, index, right)

    # The lanes past the last column are thrown away, but junk in them could be slow denormals.
    width = columns.stop - columns.start
    with code.when((width % tile.columns).differs(0)):
        last = emitter.arrays[_RIGHT] + (width - width % tile.columns) * (
            depths.stop - depths.start
        )
        with code.loop(0, (depths.stop - depths.start) * tile.columns, tile.lanes) as position:
            (last + position).store(code.splat(code.constant(0, tile.dtype), tile.lanes))

    step = BLOCK_SIDE if _is_transposed([right], depth, column) else _PACKED_ROWS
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
