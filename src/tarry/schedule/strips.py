"""Running a chain of kernels one strip of rows at a time.

Attention's scores are made by one matrix product, normalised row by row, and consumed by another.
If a task takes a strip of rows through all three, the scores never exist whole: they live in the
thread's scratch memory, which grows with the length of the sequence and not with its square. The
same holds for any chain in which each row of a large temporary depends only on the same row of
the one before, such as the hidden layer of an MLP. Every kernel does the arithmetic that it
would have done anyway.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule import estimates
from tarry.schedule.indexing import symbols_that_vary, trips, typical, variable
from tarry.schedule.kernel import Fold, Kernel, Load, Loops, Term
from tarry.schedule.launch import BATCH, FIRST_ROW, Array, Launch, Strip, StripPart
from tarry.schedule.loops import plan_loops

# Rows in a strip. Each strip packs the products' right factors again, which costs about as much
# as multiplying six rows.
STRIP_ROWS = 192
# Bytes of a temporary below which it costs little to pass from one core's cache to another's.
CACHED_BYTES = 1 << 18
FEWEST_STRIPS = 8
# A layer's result is worth avoiding at any cost beyond these bytes, or this many times its input.
MOST_HELD_BYTES, MOST_WIDENING = 1 << 27, 8
# Launches that are looked at for the rest of a chain.
REACH = 8


class _Rows(NamedTuple):
    """The loops of one kernel that count the chain's batch and rows."""

    batch: Loops
    row: Variable


def form_strips(
    launches: Sequence[Launch], kept: frozenset[Array], *, for_cache: bool = True
) -> list[Launch]:
    """`launches`, with the members of each chain side by side and marked.

    Strips that are `for_cache` are each one thread's work. Others only save memory.
    """
    writers = Counter(array for launch in launches for array in launch.writes)
    readers: defaultdict[Array | None, set[int]] = defaultdict(set)
    for position, launch in enumerate(launches):
        for array in (*launch.reads, launch.base):
            readers[array].add(position)

    result: list[Launch] = []
    start = 0
    while start < len(launches):
        chain = _chain(launches[start : start + REACH], writers, for_cache)
        last = start + max(chain, default=0)
        # A last member with a larger result, such as attention's scores, had better start a chain.
        first_bytes, last_bytes = (launches[each].writes[0].nbytes for each in (start, last))
        if not sizes.at_most(last_bytes, first_bytes) and (
            len(_chain(launches[last : last + REACH], writers, for_cache)) > 1
        ):
            del chain[last - start]
        members = {start + offset: rows for offset, rows in chain.items()}
        private = [
            array
            for position in members
            for array in launches[position].writes
            if array not in kept and readers[array] and readers[array] <= members.keys()
        ]
        if launches[start].writes[0] not in private:
            result.append(launches[start])
            start += 1
            continue
        end = max(members) + 1
        result += [launches[position] for position in range(start, end) if position not in members]
        result += _marked([(launches[p], rows) for p, rows in members.items()], private)
        start = end
    return result


def _chain(
    launches: Sequence[Launch], writers: Counter[Array], for_cache: bool
) -> dict[int, _Rows]:
    """The launches that can follow the first one row by row, by their offsets."""
    first = launches[0]
    loops, wide = first.kernel.loops, first.writes[0]
    product = next((fold for fold in first.kernel.find(Fold) if fold.is_matrix_product), None)
    if product is None or product.is_convolution or len(loops) < 2:
        return {}
    *batch, row, column = loops
    # Each strip reads again a factor that the batches share, which a few rows do not repay.
    is_shared = any(each.variables.isdisjoint(batch) for each in product.operands[0].operands)
    if batch and is_shared and sizes.at_most(row.extent, STRIP_ROWS // 4):
        return {}
    # Rows too wide for one task to fold whole are cut into blocks instead.
    is_too_wide = typical(column.extent) > estimates.SERIAL_WORK
    if for_cache and (is_too_wide or _rereads_weights(product, column, wide)):
        return {}
    batches = sizes.product(loop.extent for loop in batch)
    may_be_large = not isinstance(wide.nbytes, int) or wide.nbytes >= CACHED_BYTES
    strips = trips(batch) * -(-typical(row.extent) // STRIP_ROWS)
    if not may_be_large or strips < FEWEST_STRIPS:
        return {}

    def rows_in(launch: Launch, array: Array, index: Size) -> _Rows | None:
        width = sizes.exact_quotient(array.count, batches * row.extent)
        if width is None or writers[array] != 1:
            return None
        return _rows_of(launch.kernel.loops, index, batches, row.extent, width)

    chain: dict[int, _Rows] = {}
    # What the chain writes, and whether each task writes just its own rows of it.
    written: dict[Array, bool] = {}
    for offset, launch in enumerate(launches):
        if launch.base is not None or launch.kernel.ordered:
            break
        stores = list(zip(launch.writes, launch.kernel.stores))
        uses = [(launch.arrays[load.slot], load.index) for load in launch.kernel.find(Load)]
        uses = (
            [use for use in uses if use[0] in written] if offset else [(wide, stores[0][1].index)]
        )
        if not uses:
            continue
        rows, *others = {rows_in(launch, *use) for use in uses}
        if rows is None or others or not all(written.get(array, True) for array, _ in uses):
            break
        # Past the last large temporary, a kernel is better off with tasks of its own choosing.
        if not any(2 * typical(array.count) >= typical(wide.count) for array, _ in uses):
            break
        chain[offset] = rows
        written |= {array: rows_in(launch, array, store.index) == rows for array, store in stores}
    return chain


def _rereads_weights(product: Fold, column: Variable, result: Array) -> bool:
    """Whether every strip would fetch a matrix too large for its cache, to save little memory."""
    own = {column, *product.loops}
    depth = sizes.product(loop.extent for loop in product.loops)
    return (
        any(factor.variables == own for factor in product.operands[0].operands)
        and trips(own) * product.dtype.itemsize > CACHED_BYTES
        and sizes.at_most(column.extent, MOST_WIDENING * depth)
        and typical(result.nbytes) <= MOST_HELD_BYTES
    )


def _rows_of(loops: Loops, index: Size, batches: Size, rows: Size, width: Size) -> _Rows | None:
    """The loops for which `index` is `(batch * rows + row) * width` and a place within that row."""
    by_stride = {sizes.coefficient_of(index, loop): loop for loop in loops}
    row = by_stride.get(width)
    if row is None or row.extent != rows:
        return None
    batch: Loops = ()
    within, covered = index - row * width, sizes.product(())
    while covered != batches:
        loop = by_stride.get(covered * rows * width)
        if loop is None or loop in (*batch, row):
            return None
        batch, within = (loop, *batch), within - loop * covered * rows * width
        covered *= loop.extent
    is_inside = sizes.at_most(0, within) and sizes.at_most(within + 1, width)
    return (
        _Rows(batch, row)
        if is_inside and symbols_that_vary(within).isdisjoint((*batch, row))
        else None
    )


def _marked(members: list[tuple[Launch, _Rows]], private: list[Array]) -> list[Launch]:
    batch, row = members[0][1]
    batches = sizes.product(loop.extent for loop in batch)
    count = sizes.maximum(sizes.ceil_divide(row.extent, STRIP_ROWS), 1)
    height = sizes.maximum(sizes.ceil_divide(row.extent, count * 8), 1) * 8
    widths = {array: sizes.exact_quotient(array.count, batches * row.extent) for array in private}
    held = {array: height * width for array, width in widths.items() if width is not None}
    strip = Strip(batches, row.extent, height, held)
    return [
        launch._replace(part=StripPart(strip, plan_loops(_one_strip(launch, rows, strip))))
        for launch, rows in members
    ]


def _one_strip(launch: Launch, rows: _Rows, strip: Strip) -> Kernel:
    """The kernel for the rows from FIRST_ROW of BATCH, with private arrays that hold only those."""
    kernel = launch.kernel
    local = variable(rows.row.name, sizes.minimum(strip.height, strip.rows - FIRST_ROW))
    loops = tuple(local if v is rows.row else v for v in kernel.loops if v not in rows.batch)
    origin: dict[Symbol, Size] = {**dict.fromkeys(rows.batch, 0), rows.row: local}

    def placed(slot: int, index: Size) -> Size:
        return sizes.substitute(index, origin) if launch.arrays[slot] in strip.private else index

    def rule(_: Term, term: Term) -> Term:
        return (
            replace(term, index=placed(term.slot, term.index)) if isinstance(term, Load) else term
        )

    stores = [replace(s, index=placed(s.slot, s.index)) for s in kernel.with_terms(rule).stores]
    values: dict[Symbol, Size] = {rows.row: FIRST_ROW + local}
    rest: Size = BATCH
    for loop in reversed(rows.batch):
        values[loop], rest = (
            rest if loop is rows.batch[0] else rest % loop.extent,
            rest // loop.extent,
        )
    return Kernel(kernel.loops, tuple(stores)).with_loops(kernel.loops, loops, values)
