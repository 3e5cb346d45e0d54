"""The innermost loops of a matrix product. They are compiled once for each dtype."""

from __future__ import annotations

from typing import NamedTuple

from tarry.backends.cpu.llvm import Function, Module, Pointer
from tarry.backends.cpu.target import Target
from tarry.backends.cpu.tiling import Tile
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64

MULTIPLY = "multiply"


class _Rows(NamedTuple):
    first: Pointer
    stride: Value | int

    def at(self, row: Value | int, column: Value | int = 0) -> _Rows:
        return _Rows(self.first + self.stride * row + column, self.stride)


def generate(tile: Tile, target: Target) -> Module:
    """Add the product of a strip of rows and a packed block to the sums, or start them.

    The arguments are the left rows and their stride, the block, the sums, the numbers of rows,
    columns and terms, the terms added before, and rows to prefetch with their stride.
    """
    module = Module(target)
    code = module.function(MULTIPLY, [int64] * 10)
    left_at, left_stride, right_at, sums_at, rows, columns, depth, done, *wanted = code.parameters
    left = _Rows(code.pointer(left_at, tile.dtype), left_stride)
    sums = _Rows(code.pointer(sums_at, tile.dtype), tile.stride)
    results = _Rows(code.pointer(wanted[0], tile.dtype), wanted[1])
    right = code.pointer(right_at, tile.dtype)

    # Whole panels, then any last columns that one vector holds.
    wide = columns + (tile.columns - tile.lanes - 1)
    wide -= wide % tile.columns

    def multiply(shape: Tile, row: Value, column: Value) -> None:
        for each in range(shape.rows):
            results.at(row + each, column).first.prefetch()
        # Each panel in turn prefetches one of the next tile's rows.
        following = left.at(row + shape.rows + column / tile.columns % shape.rows).first
        panel = _Rows(right + column * depth, tile.columns)
        unroll = 4 if shape.rows == tile.rows else 1
        _multiply_tile(
            code, shape, left.at(row), panel, sums.at(row, column), depth, done, unroll, following
        )

    start = code.integer(0)
    for height in (tile.rows, 4, 2, 1):
        stop = rows - (rows - start) % height
        # The tile's rows stay in the L1 cache while every panel of the block streams past.
        with code.loop(start, stop, height) as row:
            with code.loop(0, wide, tile.columns) as column:
                multiply(tile._replace(rows=height), row, column)
            with code.when(wide < columns):
                multiply(tile._replace(rows=height, vectors=1), row, wide)
        start = stop
    code.finish(rows)
    return module


def _multiply_tile(
    code: Function,
    tile: Tile,
    left: _Rows,
    panel: _Rows,
    sums: _Rows,
    depth: Value,
    done: Value,
    unroll: int,
    following: Pointer,
) -> None:
    rows, parts, lanes = range(tile.rows), range(tile.vectors), tile.lanes
    homes = [sums.at(row, part * lanes).first for row in rows for part in parts]
    totals = [code.splat(code.constant(0, tile.dtype), lanes)] * len(homes)
    with code.when(done > 0, totals):
        totals[:] = [home.load(lanes) for home in homes]

    lines, start = [left.at(row).first for row in rows], code.integer(0)
    for step in dict.fromkeys((unroll, 1)):
        stop = depth & -step
        with code.loop(start, stop, step, totals) as first:
            if step > 1 and tile.vectors > 1:
                (following + first).prefetch()
            for k in (first + each for each in range(step)):
                columns = [panel.at(k, part * lanes).first.load(lanes) for part in parts]
                for row in rows:
                    factor = code.splat((lines[row] + k).load(), lanes)
                    for cell, column in enumerate(columns, row * tile.vectors):
                        totals[cell] = factor.multiply_add(column, totals[cell])
        start = stop
    for home, total in zip(homes, totals):
        home.store(total)
