"""Matrix products: pack a block of the right factor, then multiply and finish strips of rows.

Packing and the epilogue are ordinary element-wise loops, so any cast, transposition or activation
fuses into them. The multiplication between them is `microkernel`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from tarry.backends.cpu import masking
from tarry.backends.cpu.emitter import Emitter, Range
from tarry.backends.cpu.llvm import Function, Pointer
from tarry.backends.cpu.microkernel import Arguments
from tarry.backends.cpu.tiling import BLOCK_SIDE, SHORT_TILE, Product, Tile
from tarry.backends.cpu.vectorise import LARGEST_BODY, Layout
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import int8, int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Apply, Kernel, Load, Panels, Result, Store, Term, in_order

Corner: TypeAlias = Mapping[Symbol, Size]

# The slots of the scratch arrays, which no array of the kernel has.
_LINES, _RUNS, _LEFT, _RIGHT, _SUMS = range(-1, -6, -1)
# Where the current block begins along each axis.
_ROW, _COLUMN, _DEPTH, _PANEL = map(Symbol, ("row", "column", "depth", "panel"))
# The depth of the current block, and the row that the sums in scratch memory begin with.
_HEIGHT, _SUMS_ROW = Symbol("height"), Symbol("sums_row")
# Where the part of the right factor begins that a strip prefetches.
_NEXT_COLUMN, _NEXT_DEPTH = Symbol("next_column"), Symbol("next_depth")
# Rows of a row-major right factor that are packed together: a stream each for the prefetcher.
_PACKED_ROWS = 4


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
    fold, left, right = product.parts(kernel)
    for slot, offset in zip((_LINES, _RUNS, _LEFT, _RIGHT, _SUMS), tile.scratch_offsets):
        dtype = int64 if slot in (_LINES, _RUNS) else tile.dtype
        emitter.arrays[slot] = (scratch + addressing.index(offset)).of(dtype)
    for loop in kernel.loops:
        if loop not in product.axes:
            addressing.open(loop, ranges[loop].start, Layout())
    rows, columns, whole_depth = ranges[row], ranges[column], emitter.whole(depth)
    addressing.bind(_COLUMN, columns.start)
    mask = None if product.is_symmetric else masking.mask_of(kernel, column)
    block_depth, total_depth = addressing.index(product.block_depth), whole_depth.stop

    # A product of no depth still makes one pass, which sets the sums to zero.
    with code.loop(0, total_depth.max(1), block_depth) as first, emitter.scope():
        depths = whole_depth._replace(start=first, stop=(first + block_depth).min(total_depth))
        addressing.bind(_DEPTH, first)
        addressing.bind(_HEIGHT, depths.stop - first)
        corner: Corner = {row: _ROW, column: _COLUMN, depth: _DEPTH}
        block, panel_stride, ahead = _right_block(emitter, product, right, rows, depths, columns)
        _list_runs(emitter, product, left, depths)
        with _strips(emitter, rows, tile) as strip:
            top = strip.start
            # With nothing to come back for, every strip uses the same few lines for its sums.
            first_row = (total_depth > block_depth).choose(rows.start, top)
            addressing.bind(_SUMS_ROW, rows.start if product.is_symmetric else first_row)
            addressing.bind(_ROW, top)
            skipped = top - top % tile.columns if product.is_symmetric else code.integer(0)
            sums = emitter.arrays[_SUMS] + addressing.index((_ROW - _SUMS_ROW) * tile.stride)
            stop = columns.stop
            if mask is not None:
                stop = masking.needed_columns(emitter, mask, strip, columns, tile.columns)
                _clear(code, sums, strip, columns, stop, tile)
            _list_lines(emitter, product, left, strip, depths)
            arguments = Arguments(
                emitter.arrays[_LINES].address,
                emitter.arrays[_RUNS].address,
                (block + skipped * (depths.stop - first)).address,
                panel_stride,
                (sums + skipped).address,
                strip.stop - top,
                stop - columns.start - skipped,
                depths.stop - first,
                first,
                *_destination(emitter, kernel.stores[0], product, corner),
                *_wanted(emitter, kernel, product, corner, rows.stop - top, columns),
                top.equals(rows.start).choose(ahead, 0) if fold.is_convolution else code.integer(0),
            )
            code.call(multiply, *arguments)
            with code.when(depths.stop.equals(total_depth)):
                if product.is_symmetric:
                    above = Load(tile.dtype, (), column * tile.stride + row, (), _SUMS)
                    below = Store(_SUMS, row * tile.stride + column, above)
                    _copy(emitter, strip, columns._replace(stop=skipped), [below], tile.lanes)
                _finish(emitter, kernel, strip, columns, tile)


@contextmanager
def _strips(emitter: Emitter, rows: Range, tile: Tile) -> Iterator[Range]:
    """Loop over strips of `rows`. The last takes in any rows too few to fill a tile."""
    last = (rows.stop - (SHORT_TILE - 1)).max(rows.start + 1)
    with emitter.code.loop(rows.start, last, tile.strip_rows) as top, emitter.scope():
        stop = top + tile.strip_rows
        yield rows._replace(start=top, stop=(stop < last).choose(stop, rows.stop))


def _clear(
    code: Function, sums: Pointer, strip: Range, columns: Range, kept: Value, tile: Tile
) -> None:
    """Zero the sums from column `kept` on. The epilogue still reads them, and junk can be slow."""
    zeros = code.splat(code.constant(0, tile.dtype), tile.lanes)
    with (
        code.loop(0, strip.stop - strip.start) as row,
        code.loop(kept - columns.start, columns.stop - columns.start, tile.lanes) as column,
    ):
        (sums + (row * tile.stride + column)).store(zeros)


def _right_block(
    emitter: Emitter, product: Product, right: Term, rows: Range, depths: Range, columns: Range
) -> tuple[Pointer, Value, Value]:
    """A block in panels, the distance between them, and that to a block to prefetch or zero."""
    code, addressing, tile = emitter.code, emitter.addressing, product.tile
    height = depths.stop - depths.start
    if product.panel_stride is None:
        _pack_right(emitter, depths, columns, right, tile)
        return emitter.arrays[_RIGHT], height * tile.columns, code.integer(0)
    assert isinstance(right, Panels)
    corner: Corner = {columns.loop: _COLUMN, depths.loop: _DEPTH}
    start = addressing.index(sizes.substitute(right.index, corner))
    stride = addressing.index(product.panel_stride)
    beside = (columns.stop - columns.start) / tile.columns * stride - depths.start * tile.columns
    is_deeper = depths.stop < addressing.index(depths.loop.extent)
    # Tasks with the same columns run in turn. The first fetches those, and the last the next ones.
    is_first, is_last = rows.start.equals(0), rows.stop.equals(addressing.index(rows.loop.extent))
    ahead = is_deeper.choose(is_first.choose(height * tile.columns, 0), is_last.choose(beside, 0))
    return emitter.arrays[right.slot].of(tile.dtype) + start, stride, ahead


def _list_runs(emitter: Emitter, product: Product, left: Term, depths: Range) -> None:
    code, addressing, runs = emitter.code, emitter.addressing, emitter.arrays[_RUNS]
    if product.run is None or not product.has_gaps:
        runs.store(0)
        (runs + 1).store(depths.stop - depths.start)
        return
    assert isinstance(left, Load)
    row, _, depth = product.axes
    length = addressing.index(product.run).max(1)
    origin = addressing.index(sizes.substitute(left.index, {row: 0, depth: _DEPTH}))
    state = [code.integer(0), depths.start]
    with code.repeat(state) as again, emitter.scope():
        entry, start = state
        addressing.open(depth, start, Layout())
        place = addressing.index(sizes.substitute(left.index, {row: 0})) - origin
        stop = (start - start % length + length).min(depths.stop)
        (runs + entry).store(place - (start - depths.start))
        (runs + (entry + 1)).store(stop - depths.start)
        state[:] = entry + 2, stop
        again.append(stop < depths.stop)


def _list_lines(
    emitter: Emitter, product: Product, left: Term, strip: Range, depths: Range
) -> None:
    """Fill the table of a strip's rows, after packing them if they cannot be read in place."""
    code, addressing, tile = emitter.code, emitter.addressing, product.tile
    if product.run is None:
        index = (strip.loop - _ROW) * tile.stride + (depths.loop - _DEPTH)
        _copy(emitter, strip, depths, [Store(_LEFT, index, left)], tile.lanes)
        left = Load(tile.dtype, (), index, (), _LEFT)
    assert isinstance(left, Load)
    with code.loop(strip.start, strip.stop + tile.rows) as row, emitter.scope():
        addressing.open(strip.loop, row.min(strip.stop - 1), Layout())
        start = addressing.index(sizes.substitute(left.index, {depths.loop: _DEPTH}))
        line = emitter.arrays[left.slot].of(tile.dtype) + start
        (emitter.arrays[_LINES] + (row - strip.start)).store(line.address)


def _destination(
    emitter: Emitter, store: Store, product: Product, corner: Corner
) -> tuple[Value, Value]:
    """Where the strip's results will go, for prefetching."""
    (row, column, _), dtype = product.axes, store.value.dtype
    if dtype is not product.tile.dtype or sizes.coefficient_of(store.index, column) != 1:
        return emitter.arrays[_SUMS].address, emitter.code.integer(0)
    return _rows_in(emitter, Load(dtype, (), store.index, (), store.slot), row, corner)


def _wanted(
    emitter: Emitter,
    kernel: Kernel,
    product: Product,
    corner: Corner,
    rows_left: Value,
    columns: Range,
) -> tuple[Value, Value]:
    """What a strip prefetches: the left factor's rows that are read after its own.

    Weights are likelier to be far away than those are. So the last strips that pass over a block
    ask for the next block's columns instead, one for each of their rows.
    """
    (row, column, depth), tile, loads = product.axes, product.tile, kernel.find(Load)
    addressing = emitter.addressing
    first, stride = emitter.arrays[_SUMS].address, emitter.code.integer(0)
    if product.supplier is not None:
        following = {**corner, row: _ROW + (tile.strip_rows if product.run is None else tile.rows)}
        first, stride = _rows_in(emitter, loads[product.supplier], row, following)
    if product.right_supplier is None:
        return first, stride
    reached = addressing.index(_DEPTH + _HEIGHT)
    is_deeper = reached < addressing.index(depth.extent)
    # This strip's place in the next block, so that the last strip ends where that does.
    offset = columns.stop - columns.start - rows_left
    addressing.bind(_NEXT_DEPTH, is_deeper.choose(reached, 0))
    addressing.bind(_NEXT_COLUMN, is_deeper.choose(columns.start, columns.stop) + offset.max(0))
    following = {column: _NEXT_COLUMN, depth: _NEXT_DEPTH}
    weights, weight_stride = _rows_in(emitter, loads[product.right_supplier], column, following)
    is_late = offset > -tile.strip_rows
    return is_late.choose(weights, first), is_late.choose(weight_stride, stride)


def _rows_in(emitter: Emitter, load: Load, row: Variable, corner: Corner) -> tuple[Value, Value]:
    """The address of the element at `corner`, and the bytes from there to the next `row`."""
    array = emitter.arrays[load.slot].of(load.dtype)
    indices = [sizes.substitute(load.index, {**corner, row: corner[row] + k}) for k in (0, 1)]
    if load.dtype.is_packed:
        array, indices = array.of(int8), [index // 2 for index in indices]
    first, second = ((array + emitter.addressing.index(index)).address for index in indices)
    return first, second - first


def _finish(emitter: Emitter, kernel: Kernel, rows: Range, columns: Range, tile: Tile) -> None:
    index = (rows.loop - _SUMS_ROW) * tile.stride + (columns.loop - _COLUMN)
    sums = Load(tile.dtype, (), index, (), _SUMS)
    if sizes.coefficient_of(kernel.stores[0].index, rows.loop) == 1:
        # Turn the sums around first, so that the epilogue is generated once and not for a square.
        index = (columns.loop - _COLUMN) * tile.tallest_strip + (rows.loop - _ROW)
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
    along, across = (lanes, 1), (1, lanes if is_square else 1)
    narrow = [term for term in in_order(values) if term.dtype.bits <= 8]
    if is_square and _is_transposed(narrow, outer.loop, inner.loop):
        # Codes are decoded in the order in which they lie, and the results are turned instead.
        along, across = across, along
    outer = outer._replace(layout=outer.layout._replace(lanes=across[0], copies=across[1]))
    inner = inner._replace(layout=inner.layout._replace(lanes=along[0], copies=along[1]))
    with emitter.scope():
        emitter.nest([outer, inner], stores)
