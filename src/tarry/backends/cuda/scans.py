"""Running folds. A line goes to a warp or a part of one, or to one thread if lines are adjacent."""

from __future__ import annotations

from itertools import accumulate

from tarry.backends.cuda import warps
from tarry.backends.cuda.binding import Grid
from tarry.backends.cuda.emitter import Emitter, place_of, points_of
from tarry.backends.cuda.steps import WARP
from tarry.backends.cuda.strategy import (
    SMALL,
    THREADS,
    Layout,
    Strategy,
    built_in,
    ceil_divide,
    ceil_power,
    extent_of,
    most_elements,
    open_copies,
    vectors_along,
)
from tarry.backends.cuda.teams import COPIES, SECTOR
from tarry.codegen.builder import Value
from tarry.schedule.indexing import trips, typical
from tarry.schedule.kernel import Kernel, Scan

# Elements up to which the length of a chain of steps matters more than how memory is read.
CACHED = 1 << 18


def is_serial(kernel: Kernel) -> bool:
    """Whether neighbouring threads should take neighbouring lines of the kernel's scan."""
    place = place_of(kernel.stores[0])
    length = trips(place.variables.difference(kernel.loops))
    if length > WARP and length * trips(kernel.loops) <= CACHED:
        return False
    return any(place.stride(loop) == 1 and typical(loop.extent) >= SECTOR for loop in kernel.loops)


class Scans(Strategy):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.independent = kernel, kernel.loops
        (self.scan,), self.is_serial = kernel.find(Scan), is_serial(kernel)
        self.elements = most_elements(kernel, (), 16)
        along = kernel.loops if self.is_serial else self.scan.loops
        self.lanes, misfit = vectors_along(kernel, [along], self.elements)
        self.measures = extent_of(kernel.loops), extent_of(self.scan.loops), misfit

    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        lines, length, misfit = measures
        lanes = 1 if misfit else self.lanes
        is_small = lines * length <= SMALL and length <= 4 * WARP
        layout = Layout() if is_small else Layout(lanes, min(self.elements // lanes, COPIES))
        if self.is_serial:
            team, lines = 1, lines // layout.lanes
        else:
            team = min(ceil_power(ceil_divide(length, layout.lanes * layout.copies)), WARP)
        height = THREADS // 2 // team
        return layout, Grid(ceil_divide(lines, height) if length else 0, team, height)

    def emit(self, emitter: Emitter, layout: Layout) -> None:
        scan, code, (store,) = self.scan, emitter.code, self.kernel.stores
        outer, lanes = (layout.lanes, 1) if self.is_serial else (1, layout.lanes)
        line = built_in(emitter, "blockIdx.x * blockDim.y + threadIdx.y")
        lines = emitter.count(self.kernel.loops, outer)
        emitter.open_flat(self.kernel.loops, [line.min(lines - 1)], lanes=outer)
        emitter.compute(scan.operands)
        starts = points_of(emitter.axes(self.kernel.loops))
        carries = [code.cell(*emitter.identities(scan.combiner)) for _ in starts]
        member, team = (built_in(emitter, name) for name in ("threadIdx.x", "blockDim.x"))
        # Teams that share a warp shuffle together, so they all go as far as the longest line.
        longest = emitter.indices.number(scan, extent_of(scan.loops) // lanes, member.dtype)

        def combine(left: Value, right: Value) -> Value:
            return emitter.combine(scan.combiner, [left], [right])[0]

        with emitter.stepping(member.like(0), longest, team * layout.copies) as first:
            inner = layout._replace(lanes=lanes)
            nest = open_copies(emitter, scan.loops, first + member, team, inner, is_sure=False)
            emitter.compute(scan.operands)
            points, results = [], []
            for copy in points_of([nest.copies]):
                for start, carry in zip(starts, carries):
                    run = [{**start, **copy, **lane} for lane in points_of([nest.lanes])]
                    own = list(
                        accumulate((emitter.at(scan.operands[0], at) for at in run), combine)
                    )
                    before = carry.get()
                    if not self.is_serial:
                        before = combine(
                            before, warps.scan_along_x(emitter, scan.combiner, own[-1])
                        )
                    points += run
                    results += [combine(before, each) for each in own]
                    last = results[-1]
                    if not self.is_serial:
                        last = warps.shuffle(code, "", last, "blockDim.x - 1", "blockDim.x")
                    carry.set(last)
            with emitter.block(f"if ({(line < lines).name})"):
                emitter.write(store.slot, place_of(store), points, results)
