"""Running a chain of launches a strip of rows at a time, so that its temporaries stay small.

The chains are those that a CPU runs in strips, such as attention's. A GPU needs far larger ones:
a strip here takes rows from every batch at once, and as many as a fixed budget allows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tarry.backends.cuda.binding import extended
from tarry.backends.cuda.splitting import with_sizes
from tarry.backends.cuda.steps import Address, Plan, Step
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.indexing import variable
from tarry.schedule.kernel import Argument, Kernel, Load, Store, Term
from tarry.schedule.launch import Array, Launch, Strip, steps_of
from tarry.schedule.strips import form_strips

# The bytes of one temporary. Kernels on that much take far longer than launching them does.
STRIP_BYTES = 128 << 20
# A strip's rows are a multiple of this: the height of a large tile of cuBLASLt's.
TILE_ROWS = 128

FIRST_ROW, HEIGHT = Symbol("first_row", hint=0), Symbol("height", low=1, hint=512)

Lowering = Callable[[Launch], Sequence[Step]]


def gather_strips(
    launches: Sequence[Launch], kept: frozenset[Array], lower: Lowering
) -> list[Launch | Step]:
    """`launches`, with one step in place of each chain whose temporaries may be large."""
    found: list[Launch | Step] = []
    for chain in steps_of(form_strips(launches, kept, for_cache=False)):
        part, chain = chain[0].part, [launch._replace(part=None) for launch in chain]
        step = None if part is None else _strip_step(chain, part.strip, lower)
        found += chain if step is None else [step]
    return found


@dataclass(frozen=True, eq=False)
class StripStep:
    launch: Launch
    members: tuple[Any, ...]
    """The steps for one strip, whose sizes include `FIRST_ROW` and `HEIGHT`."""
    rows: Size
    height: Size
    holders: Mapping[Array, Array]
    """For each array whose size depends on `HEIGHT`, one that holds the tallest strip."""

    @property
    def workspace(self) -> Size:
        needed: Size = 0
        for height in (self.height, (self.rows - 1) % self.height + 1):
            for member in self.members:
                needed = sizes.maximum(needed, sizes.substitute(member.workspace, {HEIGHT: height}))
        return needed

    @property
    def plans(self) -> Sequence[Plan]:
        return [plan for member in self.members for plan in member.plans]

    def calls(self, values: Mapping[Symbol, int]) -> Sequence[Any]:
        rows, height = sizes.evaluate(self.rows, values), sizes.evaluate(self.height, values)
        return [
            call._replace(addresses=tuple(map(self._held, call.addresses)))
            for first in range(0, rows, height)
            for member in self.members
            for call in member.calls(
                extended(values, {FIRST_ROW: first, HEIGHT: min(height, rows - first)})
            )
        ]

    def _held(self, address: Address) -> Address:
        return address._replace(array=self.holders.get(address.array, address.array))


def _strip_step(chain: list[Launch], strip: Strip, lower: Lowering) -> StripStep | None:
    if all(sizes.at_most(array.nbytes, STRIP_BYTES) for array in strip.private):
        return None
    row_bytes: Size = 1
    private: dict[Array, Array] = {}
    for array in strip.private:
        each_row = sizes.exact_quotient(array.count, strip.rows)
        assert each_row is not None
        private[array] = Array(each_row * HEIGHT, array.dtype)
        row_bytes = sizes.maximum(row_bytes, each_row * array.dtype.itemsize)
    tiles = sizes.maximum(STRIP_BYTES // TILE_ROWS // row_bytes, 1)
    height = sizes.maximum(sizes.minimum(tiles * TILE_ROWS, strip.rows), 1)
    pieces = [_one_strip(launch, strip, private) for launch in chain]
    if None in pieces:
        return None
    members = [step for piece in filter(None, pieces) for step in lower(piece)]
    holders = {
        array: Array(sizes.substitute(array.count, {HEIGHT: height}), array.dtype)
        for step in members
        for array in step.launch.arrays
        if HEIGHT in sizes.symbols_of(array.count)
    }
    whole = _union([step.launch for step in members], holders, strip.rows)
    return StripStep(whole, tuple(members), strip.rows, height, holders)


def _one_strip(launch: Launch, strip: Strip, private: Mapping[Array, Array]) -> Launch | None:
    """The launch for `HEIGHT` rows from `FIRST_ROW` on, with private arrays of only those."""
    kernel = launch.kernel
    uses: list[Store | Load] = [*kernel.stores, *kernel.find(Load)]
    own = [(launch.arrays[u.slot], u.index) for u in uses if launch.arrays[u.slot] in private]
    if not own:
        return None

    def width_of(array: Array) -> Size:
        width = sizes.exact_quotient(array.count, strip.batches * strip.rows)
        assert width is not None
        return width

    def counts_rows(loop: Variable) -> bool:
        return all(sizes.coefficient_of(index, loop) == width_of(array) for array, index in own)

    row = next((v for v in kernel.loops if v.extent == strip.rows and counts_rows(v)), None)
    if row is None:
        return None
    local = variable(row.name, HEIGHT)

    def placed(slot: int, index: Size) -> Size:
        if launch.arrays[slot] not in private:
            return sizes.substitute(index, {row: FIRST_ROW + local})
        width = width_of(launch.arrays[slot])
        for loop in kernel.loops:
            stride = sizes.coefficient_of(index, loop)
            batches = None if stride is None else sizes.exact_quotient(stride, strip.rows * width)
            if batches is not None:
                index += loop * batches * (HEIGHT - strip.rows) * width
        return sizes.substitute(index, {row: local})

    def rule(_: Term, term: Term) -> Term:
        if not isinstance(term, Load):
            return term
        return replace(term, index=placed(term.slot, term.index))

    stores = [replace(s, index=placed(s.slot, s.index)) for s in kernel.with_terms(rule).stores]
    loops = tuple(local if loop is row else loop for loop in kernel.loops)
    moved = Kernel(loops, tuple(stores)).with_loops((), (), {row: FIRST_ROW + local})
    return launch._replace(kernel=moved, arrays=tuple(private.get(a, a) for a in launch.arrays))


def _union(launches: Sequence[Launch], holders: Mapping[Array, Array], rows: Size) -> Launch:
    """A launch that reads and writes all that these do, so that their arrays live together."""
    slots: dict[Array, int] = {}
    scalars: dict[int, int] = {}

    def stores_of(launch: Launch) -> list[Store]:
        def slot_of(old: int) -> int:
            array = launch.arrays[old]
            return slots.setdefault(holders.get(array, array), len(slots))

        def rule(_: Term, term: Term) -> Term:
            if isinstance(term, Argument):
                slot = scalars.setdefault(launch.scalars[term.slot], len(scalars))
                return replace(term, slot=slot)
            return replace(term, slot=slot_of(term.slot)) if isinstance(term, Load) else term

        whole = with_sizes(launch.kernel, {FIRST_ROW: 0, HEIGHT: rows})
        return [replace(s, slot=slot_of(s.slot)) for s in whole.with_terms(rule).stores]

    stores = tuple(store for launch in launches for store in stores_of(launch))
    nodes = {node: None for launch in launches for node in launch.nodes}
    return Launch(Kernel((), stores), tuple(slots), tuple(scalars), tuple(nodes))
