"""Kernels whose threads work alone: element-wise code, gathers, windows and short folds."""

from __future__ import annotations

from tarry.backends.cuda.binding import Grid
from tarry.backends.cuda.emitter import Emitter, points_of
from tarry.backends.cuda.strategy import (
    IN_FLIGHT,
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
    short_loops,
    streamed_bytes,
    unroll,
    unrolled_loops,
    vectors_along,
)
from tarry.schedule.kernel import Fold, Kernel, Loops, Scattered

MOST_ELEMENTS = 16
# Without vectors, a thread still takes this many points, to spread the cost of starting it.
FEWEST_ELEMENTS = 4


class Points(Strategy):
    """Threads take the points of the parallel loops in memory order, and run the rest serially."""

    def __init__(self, kernel: Kernel, parallel: Loops | None = None) -> None:
        short = short_loops(kernel)
        if parallel is None:
            parallel = tuple(each for each in kernel.loops if each not in (*kernel.ordered, *short))
        self.kernel, self.parallel, self.independent = kernel, parallel, parallel
        self.unrolled = (*short, *unrolled_loops(kernel))
        room = most_elements(kernel, self.unrolled, MOST_ELEMENTS)
        self.lanes, misfit = vectors_along(kernel, [parallel], room)
        every = set(kernel.loops).union(*(fold.loops for fold in kernel.find(Fold)))
        if every <= {*parallel, *self.unrolled}:
            wanted = ceil_power(IN_FLIGHT // (streamed_bytes(kernel, self.unrolled) or IN_FLIGHT))
            self.elements = min(room, max(wanted, FEWEST_ELEMENTS))
            self.vectors = max(1, min(room, wanted) // self.lanes)
        else:
            # A thread with a loop to run has loads in flight already.
            self.elements = self.vectors = 1
        self.measures = extent_of(parallel), misfit

    def arrange(self, *measures: int) -> tuple[Layout, Grid]:
        count, misfit = measures
        if count <= SMALL:
            layout = Layout()
        elif misfit or self.lanes == 1:
            layout = Layout(1, self.elements)
        else:
            layout = Layout(self.lanes, self.vectors)
        return layout, Grid(ceil_divide(count, layout.lanes * layout.copies * THREADS), THREADS)

    def emit(self, emitter: Emitter, layout: Layout) -> None:
        first = built_in(emitter, f"blockIdx.x * {layout.copies * THREADS} + threadIdx.x")
        count = emitter.count(self.parallel, layout.lanes)
        emitter.code.line(f"if ({first.name} >= {count.name}) return;")
        open_copies(emitter, self.parallel, first, first.like(THREADS), layout)
        unroll(emitter, self.kernel, self.unrolled)
        self.body(emitter)

    def body(self, emitter: Emitter) -> None:
        store = self.kernel.stores[0]
        if not isinstance(store.value, Scattered):
            emitter.store(self.kernel.stores)
            return
        scattered = store.value
        ordered = [loop for loop in self.kernel.loops if loop not in self.parallel]
        with emitter.serial(ordered, scattered.operands):
            points = points_of(emitter.axes(self.kernel.loops))
            values = [emitter.at(scattered.operands[0], point) for point in points]
            if (combiner := scattered.combiner) is not None:
                pairs = zip(emitter.load(store.slot, scattered, points), values)
                values = [emitter.combine(combiner, [old], [new])[0] for old, new in pairs]
            emitter.write(store.slot, scattered, points, values)
