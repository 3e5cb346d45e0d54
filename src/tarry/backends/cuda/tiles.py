"""Element-wise kernels with transposed operands, which pass through shared memory in squares."""

from __future__ import annotations

from tarry.backends.cuda.binding import Grid
from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.steps import WARP
from tarry.backends.cuda.strategy import (
    SMALL,
    Layout,
    Strategy,
    built_in,
    most_elements,
    volume,
)
from tarry.backends.cuda.teams import SHARED_BYTES
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.sizes import Variable
from tarry.schedule.estimates import SHORT_AXIS
from tarry.schedule.indexing import trips, typical
from tarry.schedule.kernel import Kernel, Load, Stage
from tarry.schedule.loops import magnitude

SIDE = WARP
# One more than a side, so that a column of the square falls in as many banks as a row does.
PITCH = SIDE + 1
MOST_COPIES = 8


class Tiles(Strategy):
    """A block loads its square of `turned` along `down`, then computes along the last loop."""

    def __init__(self, kernel: Kernel, down: Variable, turned: list[Load]) -> None:
        self.kernel, self.independent, self.turned = kernel, kernel.loops, turned
        self.down, self.along = down, kernel.loops[-1]
        self.others = tuple(loop for loop in kernel.loops[:-1] if loop is not down)
        self.counts = [
            *(loop.extent for loop in self.others),
            *(sizes.ceil_divide(loop.extent, SIDE) for loop in (down, self.along)),
        ]
        self.copies = most_elements(kernel, (), MOST_COPIES)
        self.most_threads = SIDE * SIDE // self.copies
        self.measures = (sizes.product(self.counts),)

    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        return Layout(1, self.copies), Grid(measures[0], SIDE, SIDE // self.copies)

    def emit(self, emitter: Emitter, layout: Layout) -> None:
        code, indices = emitter.code, emitter.indices
        block = built_in(emitter, "blockIdx.x").to(indices.dtype)
        *others, down, along = indices.unflatten("blocks", block, self.counts)
        emitter.open(self.others, [others])
        corners = {self.down: down.to(indices.unsigned), self.along: along.to(indices.unsigned)}
        x, y = (built_in(emitter, f"threadIdx.{name}") for name in "xy")
        ys = [y + copy * SIDE // layout.copies for copy in range(layout.copies)]

        def open_side(loop: Variable, offsets: list[Value]) -> Value:
            """Returns whether the first offset is within the array."""
            count, flats = emitter.count((loop,)), [corners[loop] * SIDE + k for k in offsets]
            spare = flats[0].min(count - 1)
            is_valid = [flat < count for flat in flats]
            safe = [valid.choose(flat, spare) for valid, flat in zip(is_valid, flats)]
            emitter.open_flat((loop,), safe, [None, *is_valid[1:]])
            return is_valid[0]

        squares = {load: code.shared(load.dtype, SIDE * PITCH) for load in self.turned}
        with emitter.scope():
            open_side(self.down, [x])
            open_side(self.along, ys)
            emitter.compute(self.turned)
            for load, square in squares.items():
                for row, point in zip(ys, emitter.points(load), strict=True):
                    value = emitter.at(load, point)
                    code.line(f"{square}[{row.name} * {PITCH} + {x.name}] = {value.name};")
        code.line("__syncthreads();")
        is_inside = open_side(self.down, ys) & open_side(self.along, [x])
        code.line(f"if (!{is_inside.name}) return;")
        for load, square in squares.items():
            places = (f"{square}[{x.name} * {PITCH} + {row.name}]" for row in ys)
            emitter.bind(load, [[code.effect(place, load.dtype)] for place in places])
        emitter.store(self.kernel.stores)


def tiles_for(kernel: Kernel) -> Strategy | None:
    loops, points = kernel.loops, trips(kernel.loops)
    if kernel.find(Stage) or kernel.ordered or points <= SMALL:
        return None
    *outer, along = loops
    stored = {store.index for store in kernel.stores}
    strided = [
        load
        for load in kernel.find(Load)
        if not (load.lookups or load.dtype.is_packed or load.index in stored)
        and load.stride(along) is not None
        and volume(load) > SMALL
    ]

    def is_turned(load: Load, down: Variable) -> bool:
        near, far = load.stride(down), load.stride(along)
        assert far is not None
        return isinstance(near, int) and 0 < abs(near) <= SHORT_AXIS < magnitude(far)

    for down in reversed(outer):
        turned = [load for load in strided if is_turned(load, down)]
        if turned and min(typical(down.extent), typical(along.extent)) >= SIDE // 2:
            room = SHARED_BYTES // (SIDE * PITCH * max(load.dtype.itemsize for load in turned))
            return Tiles(kernel, down, turned[:room])
    return None
