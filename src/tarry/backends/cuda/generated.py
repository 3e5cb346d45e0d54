"""The steps of any launch that has no special kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tarry.backends.cuda import splitting
from tarry.backends.cuda.binding import Written, evaluator
from tarry.backends.cuda.dividing import divide
from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.points import Points
from tarry.backends.cuda.scans import Scans
from tarry.backends.cuda.scatters import scatter_for
from tarry.backends.cuda.steps import Call, KernelStep, Plan, Target
from tarry.backends.cuda.strategy import Layout, Strategy
from tarry.backends.cuda.teams import teams_for
from tarry.backends.cuda.tiles import tiles_for
from tarry.core import sizes
from tarry.core.dtypes import int32, int64
from tarry.core.sizes import Size, Symbol
from tarry.schedule.indexing import symbols_that_vary
from tarry.schedule.kernel import Fold, Kernel, Scan
from tarry.schedule.launch import Launch


def generate(launch: Launch, target: Target) -> list[KernelStep]:
    """The steps may pass values to one another through arrays of their own."""
    return [Generated(each, target) for each in divide(launch, target)]


@dataclass(frozen=True, eq=False)
class Generated:
    launch: Launch
    target: Target
    workspace: Size = 0

    @cached_property
    def _kernel(self) -> _Prepared:
        return _prepared(self.launch.kernel)

    @property
    def plans(self) -> list[Plan]:
        hints = {symbol: symbol.hint for symbol in self._kernel.symbols}
        return list({call.plan: None for call in self.calls(hints)})

    def calls(self, sizes: Mapping[Symbol, int]) -> list[Call]:
        whole, limit = self._kernel, self.target.index_limit
        if whole.reach(sizes) <= limit:
            return whole.calls(self.launch, sizes, is_wide=False)
        known = splitting.with_sizes(whole.kernel, {each: sizes[each] for each in whole.symbols})
        pieces = splitting.split(known, {loop.name for loop in whole.strategy.independent}, limit)
        return [
            call
            for piece in map(_prepared, pieces)
            for call in piece.calls(self.launch, {}, is_wide=piece.reach({}) > limit)
        ]


def strategy_for(kernel: Kernel) -> Strategy:
    if kernel.find(Scan):
        return Scans(kernel)
    return scatter_for(kernel) or teams_for(kernel) or tiles_for(kernel) or Points(kernel)


class _Prepared:
    """What is worked out once for a kernel, whatever its arrays and the values of its sizes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.strategy = kernel, strategy_for(kernel)
        self._measures = evaluator(tuple(self.strategy.measures))
        self._reaches = evaluator(tuple(splitting.reaches(kernel)))
        self._codes: dict[tuple[Layout, bool], Written] = {}

    @cached_property
    def symbols(self) -> set[Symbol]:
        loops = [*self.kernel.loops, *(v for fold in self.kernel.find(Fold) for v in fold.loops)]
        every = [*self.kernel.indices, *(loop.extent for loop in loops)]
        return {s for each in every for s in sizes.symbols_of(each) - symbols_that_vary(each)}

    def reach(self, values: Mapping[Symbol, int]) -> int:
        return max(self._reaches(values))

    def calls(self, launch: Launch, values: Mapping[Symbol, int], is_wide: bool) -> list[Call]:
        layout, grid = self.strategy.arrange(*self._measures(values))
        if grid.blocks == 0:
            return []
        if (layout, is_wide) not in self._codes:
            self._codes[layout, is_wide] = self._generate(layout, is_wide)
        return [self._codes[layout, is_wide].call(launch, values, grid)]

    def _generate(self, layout: Layout, is_wide: bool) -> Written:
        emitter = Emitter(int64 if is_wide else int32)
        self.strategy.emit(emitter, layout)
        return Written.by(emitter, self.strategy.most_threads)


_prepared = lru_cache(maxsize=1024)(_Prepared)
