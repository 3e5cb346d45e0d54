"""The innermost loops of a matrix product. They are compiled once for each dtype.

The left factor is read where it lies, through two tables: the address of each row, and the runs of
neighbouring elements that make up a row. A matrix has one run. The window of a convolution has one
for each of its lines, and so is never copied out.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tarry.backends.cpu.addressing import CACHE_LINE
from tarry.backends.cpu.llvm import Function, Module, Pointer
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import SHORT_TILE, Tile
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64, uint8

MULTIPLY = "multiply"
_UNROLL = 8
# Of each row, between prefetches. One in the innermost loop would cost a tenth of its speed.
_CHUNK_BYTES = 128


class Arguments(NamedTuple):
    """To add the product of a strip of rows and a packed block to the sums, or start them."""

    lines: Value
    """The table of the rows' addresses. The last is repeated, to fill a tile."""
    runs: Value
    """A table of pairs: what to add to a term's number to find it in a row, and the run's end."""
    right: Value
    panel_stride: Value
    sums: Value
    rows: Value
    columns: Value
    depth: Value
    done: Value
    """The terms that the sums already hold."""
    # The rest say only what to prefetch. Their strides are in bytes.
    results: Value
    result_stride: Value
    wanted: Value
    """As many lines of either factor as the strip has rows, which are to be read soon."""
    wanted_stride: Value
    """Zero if there are none."""
    ahead: Value
    """Elements from a panel to the one that takes its place in the next block, or zero."""


def generate(tile: Tile, target: Target) -> Module:
    module = Module(target)
    code = module.function(MULTIPLY, [int64] * len(Arguments._fields))
    given = Arguments(*code.parameters)

    # Whole panels, then the vectors that are left: a pair, and a single one.
    columns = (given.columns + (tile.lanes - 1)) & -tile.lanes
    wide = columns - columns % tile.columns
    panels = ((columns + (tile.columns - 1)) / tile.columns).max(1)
    share = (panels + (tile.rows - 1)) / panels
    # Short tiles are as fast as tall ones, so a tall one is given up if that lets them end evenly.
    grain = math.gcd(tile.rows, SHORT_TILE)
    rows = (given.rows + (grain - 1)) & -grain
    tall = rows - rows % tile.rows
    tall = ((rows - tall) % SHORT_TILE).equals(0).choose(tall, (tall - tile.rows).max(0))

    for height, start, stop in ((tile.rows, 0, tall), (SHORT_TILE, tall, rows)):
        # The tile's rows stay in the L1 cache while every panel of the block streams past.
        with code.loop(start, stop, height) as row:
            with code.loop(0, wide, tile.columns) as column:
                _multiply_tile(code, given, tile, tile._replace(rows=height), row, column, share)
            column = wide
            for vectors in (each for each in (2, 1) if each < tile.vectors):
                narrow = tile._replace(rows=height, vectors=vectors)
                fits = column + narrow.columns <= columns
                with code.when(fits):
                    _multiply_tile(code, given, tile, narrow, row, column, share)
                column += fits.choose(code.integer(narrow.columns), 0)
    code.finish(rows)
    return module


def _multiply_tile(
    code: Function,
    given: Arguments,
    whole: Tile,
    tile: Tile,
    row: Value,
    column: Value,
    share: Value,
) -> None:
    dtype, rows, parts, lanes = tile.dtype, range(tile.rows), range(tile.vectors), tile.lanes
    sums = code.pointer(given.sums, dtype) + (row * whole.stride + column)
    homes = [sums + (each * whole.stride + part * lanes) for each in rows for part in parts]
    totals = [code.splat(code.constant(0, dtype), lanes)] * len(homes)
    cache_lines = range(0, tile.columns, CACHE_LINE // dtype.itemsize)
    with code.when(given.done > 0, totals):
        totals[:] = [home.load(lanes) for home in homes]
        for each, line in itertools.product(rows, cache_lines):
            (sums + ((tile.rows + each) * whole.stride + line)).prefetch()
    with code.hoisting():
        for each in rows:
            result = code.pointer(given.results + (row + each) * given.result_stride, dtype)
            for line in cache_lines:
                (result + column + line).prefetch()
        number = column / whole.columns
        panel = code.pointer(given.right, dtype) + number * given.panel_stride
        wanted = _share(code, given, whole, row, number, panel, share)
        if tile.vectors < whole.vectors:
            panel += column % whole.columns
        chunk = (wanted.rows > 0).choose(_CHUNK_BYTES // dtype.itemsize, given.depth)
    table, runs = code.pointer(given.lines, int64) + row, code.pointer(given.runs, int64)

    def step(lines: list[Pointer], k: Value) -> None:
        columns = [(panel + (k * whole.columns + part * lanes)).load(lanes) for part in parts]
        for each in rows:
            factor = code.splat((lines[each] + k).load(), lanes)
            for cell, vector in enumerate(columns, each * tile.vectors):
                totals[cell] = factor.multiply_add(vector, totals[cell])

    state = [code.integer(0), code.integer(0), *totals]
    with code.repeat(state) as again:
        run, start, *totals[:] = state
        offset, stop = (runs + run).load(), (runs + (run + 1)).load()
        lines = [code.pointer((table + each).load(), dtype) + offset for each in rows]
        if tile.vectors > 1 or tile.rows == whole.rows:
            unroll = _UNROLL if tile == whole and tile.vectors <= 2 else _UNROLL // 2
            middle = stop - ((stop - start) & unroll - 1)
            with code.loop(start, middle, chunk, totals) as first:
                with code.loop(0, wanted.rows) as taken:
                    place = wanted.first + (taken * wanted.stride + first * dtype.itemsize)
                    for ahead in range(0, _CHUNK_BYTES, CACHE_LINE):
                        (place + ahead).prefetch(level=2)
                with code.loop(first, (first + chunk).min(middle), unroll, totals) as k:
                    for later in range(unroll):
                        step(lines, k + later)
            start = middle
        with code.loop(start, stop, 1, totals) as k:
            step(lines, k)
        state[:] = [run + 2, stop, *totals]
        again.append(stop < given.depth)
    for home, total in zip(homes, state[2:]):
        home.store(total)


class _Wanted(NamedTuple):
    """Rows for one tile to prefetch as it goes. Each is as long as the block is deep."""

    first: Pointer
    stride: Value
    rows: Value


def _share(
    code: Function,
    given: Arguments,
    tile: Tile,
    row: Value,
    number: Value,
    panel: Pointer,
    share: Value,
) -> _Wanted:
    """What the tile on panel `number` prefetches, so that each line is asked for once."""
    left = given.wanted + (row + number * share) * given.wanted_stride
    count = given.wanted_stride.equals(0).choose(0, (tile.rows - number * share).min(share))
    # The tiles of a strip each take a part of the next panel, as if it too were rows.
    part = -(-tile.columns * tile.rows // tile.strip_rows)
    right = panel + (given.ahead + row / tile.rows * part * given.depth)
    is_left = given.ahead.equals(0)
    return _Wanted(
        code.pointer(is_left.choose(left, right.address), uint8),
        is_left.choose(given.wanted_stride, given.depth * tile.dtype.itemsize),
        is_left.choose(count, part),
    )
