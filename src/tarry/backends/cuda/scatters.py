"""Scatters in parallel, with the bits that they would have in order.

Entries that share a place are settled in one of three ways. Integers are combined by atomics, since
their order cannot show. If the last entry wins, each first bids its position for its place.
Otherwise the entries are sorted by place, and one thread takes each run of them in order.
"""

from __future__ import annotations

from dataclasses import dataclass

from tarry.backends.cuda import accesses
from tarry.backends.cuda.emitter import Axis, Emitter, points_of
from tarry.backends.cuda.indices import linear
from tarry.backends.cuda.points import Points
from tarry.backends.cuda.strategy import Strategy, substituted
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import DType, bool_, int64, uint32, uint64
from tarry.core.sizes import Size
from tarry.ir import combiners, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tarry.schedule.indexing import flatten_loops, trips, typical, variable, variables_of
from tarry.schedule.kernel import (
    Apply,
    Constant,
    Kernel,
    Load,
    Position,
    Ranking,
    Read,
    Scattered,
    Store,
    Term,
)
from tarry.schedule.launch import Array, Launch
from tarry.schedule.loops import plan_loops

# Entries that a thread takes in order sooner than more kernels could be launched.
FEW_ENTRIES = 32
# Elements in an entry that keep a GPU busy on their own.
WIDE_ENTRY = 1 << 16
# Places for each entry, beyond which clearing the bids costs more than a sort.
SPARSEST_BIDS = 64
_ATOMICS = {primitives.ADD: "Add", primitives.MAXIMUM: "Max", primitives.MINIMUM: "Min"}


@dataclass(frozen=True, eq=False)
class Atomic(Scattered):
    """Its combiner is one of `_ATOMICS`."""


@dataclass(frozen=True, eq=False)
class Chosen(Scattered):
    """It is stored only where its second operand is true, which is once for each place."""


@dataclass(frozen=True, eq=False)
class Sorted(Scattered):
    """Its second and third operands load the entries' keys, and the order that sorts those."""


def in_parallel(launch: Launch) -> list[Launch]:
    """`launch`, or if it is a large scatter, launches that do it with independent threads."""
    if not isinstance(launch.kernel.stores[0].value, Scattered):
        return [launch]
    scatter = _Scatter(launch)
    if sizes.at_most(scatter.count, FEW_ENTRIES) or trips(scatter.within) >= WIDE_ENTRY:
        return [launch]
    combiner = scatter.value.combiner
    if _atomic_name(combiner, scatter.value.dtype):
        return scatter.launches([], [], Atomic, [])
    if combiner is None and typical(scatter.places) <= SPARSEST_BIDS * typical(scatter.count):
        return scatter.by_bids()
    return scatter.by_sorting()


class _Scatter:
    """A scatter as entries, which may collide, and the loops within one, which cannot."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.kernel = launch, plan_loops(launch.kernel)
        (self.store,), (self.value,) = self.kernel.stores, self.kernel.find(Scattered)
        self.entries = tuple(loop for loop in self.kernel.loops if loop in self.kernel.ordered)
        self.within = tuple(loop for loop in self.kernel.loops if loop not in self.entries)
        self.count = sizes.product(loop.extent for loop in self.entries)
        self.position, self.indices = flatten_loops(self.entries), self.value.operands[1:]
        first = sizes.substitute(self.value.index, dict.fromkeys(self.within, 0))
        self.key, self.places = _compacted(first, launch.arrays[self.store.slot].count)
        """A number below `places`, which is equal for entries that collide."""

    def launches(
        self, added: list[Array], before: list[Kernel], kind: type[Scattered], extra: list[Term]
    ) -> list[Launch]:
        """The kernels `before`, and then the scatter as a `kind` with `extra` operands."""
        value, launch = self.value, self.launch._replace(arrays=(*self.launch.arrays, *added))
        operands = value.operands[0], *extra, *self.indices
        made = kind(value.dtype, operands, value.index, value.lookups, value.combiner)
        last = Kernel(self.kernel.loops, (Store(self.store.slot, self.store.index, made),))
        earlier = (launch._replace(kernel=each, base=None) for each in before)
        return [*earlier, launch._replace(kernel=last)]

    def by_bids(self) -> list[Launch]:
        slot, lookups = len(self.launch.arrays), self.value.lookups
        place, turn = variable("i0", self.places), Position(int64, (), self.position, ())
        clear = Kernel((place,), (Store(slot, place, Constant(int64, (), Literal.of(0, int64))),))
        greatest = combiners.folding(primitives.MAXIMUM, int64)
        bid = Atomic(int64, (turn, *self.indices), self.key, lookups, greatest)
        # The latest entries bid first, so most others see that they have lost and need no atomic.
        (backwards,) = substituted([bid], {loop: loop.extent - 1 - loop for loop in self.entries})
        # If entries are empty then so may the array be, and there are no places to bid for.
        once = sizes.minimum(sizes.product(loop.extent for loop in self.within), 1)
        loops = self.entries if once == 1 else (variable("once", once), *self.entries)
        bidding = Kernel(loops, (Store(slot, self.position, backwards),))
        winner = Load(int64, self.indices, self.key, lookups, slot)
        wins = Apply(bool_, (winner, turn), primitives.EQUAL)
        return self.launches([Array(self.places, int64)], [clear, bidding], Chosen, [wins])

    def by_sorting(self) -> list[Launch]:
        keys, order = len(self.launch.arrays), len(self.launch.arrays) + 1
        dtype = uint32 if sizes.at_most(self.places, 1 << 32) else uint64
        wide = Position(int64, self.indices, self.key, self.value.lookups)
        key = Apply(dtype, (wide,), primitives.CONVERT)
        rank, entry = variable("i0", self.count), variable("k1", self.count)
        ranking = Ranking(int64, (Load(dtype, (), entry, (), keys),), (entry,))
        before = [
            Kernel(self.entries, (Store(keys, self.position, key),)),
            Kernel((rank,), (Store(order, rank, Read(int64, (ranking,), rank, ())),)),
        ]
        added = [Array(self.count, dtype), Array(self.count, int64)]
        loads: list[Term] = [
            Load(dtype, (), self.position, (), keys),
            Load(int64, (), self.position, (), order),
        ]
        return self.launches(added, before, Sorted, loads)


def _compacted(index: Size, elements: Size) -> tuple[Size, Size]:
    """An index and its bound, over a stride that is known to divide the index."""
    for _, stride in linear(index).strides:
        if (quotient := sizes.exact_quotient(index, stride)) is not None:
            return quotient, elements // stride
    return index, elements


def _atomic_name(combiner: Combiner | None, dtype: DType) -> str | None:
    if not dtype.is_integer or dtype.bits < 32:
        return None
    found = (name for by, name in _ATOMICS.items() if combiner == combiners.folding(by, dtype))
    return next(found, None)


class Unordered(Points):
    """For `Atomic` and `Chosen`, whose points are all independent."""

    def __init__(self, kernel: Kernel, scattered: Scattered) -> None:
        super().__init__(kernel, kernel.loops)
        self.scattered = scattered

    def body(self, emitter: Emitter) -> None:
        scattered, slot = self.scattered, self.kernel.stores[0].slot
        emitter.compute(scattered.operands)
        points = points_of(emitter.axes(self.kernel.loops))
        values = [emitter.at(scattered.operands[0], point) for point in points]
        if isinstance(scattered, Chosen):
            emitter.write(slot, scattered, points, values, only_if=scattered.operands[1])
            return
        name = _atomic_name(scattered.combiner, scattered.dtype)
        for point, value in zip(points, values):
            pointer, index = emitter.address(slot, scattered, point)
            if name == "Add":
                call = f"atomicAdd({pointer} + {index.name}, {accesses.to_bits(value).name});"
            else:
                # An extreme moves only one way, so even a stale value shows who cannot change it.
                place = f"({value.dtype}*)({pointer} + {index.name})"
                test = f"*{place} {'<' if name == 'Max' else '>'} {value.name}"
                call = f"if ({test}) atomic{name}({place}, {value.name});"
            emitter.guarded(point, call)


class Runs(Points):
    """For `Sorted`. The thread at the end of a run of equal keys does all of that run."""

    def __init__(self, kernel: Kernel, scattered: Sorted) -> None:
        _, keys, order, *_ = scattered.operands
        assert isinstance(keys, Load) and isinstance(order, Load)
        self.scattered, self.keys, self.order = scattered, keys, order
        self.entries = tuple(loop for loop in kernel.loops if loop in variables_of(keys.index))
        within = tuple(loop for loop in kernel.loops if loop not in self.entries)
        self.rank = variable("rank", sizes.product(loop.extent for loop in self.entries))
        super().__init__(kernel, (self.rank, *within))
        self.independent, self.elements, self.vectors = within, 1, 1

    def body(self, emitter: Emitter) -> None:
        code, scattered, slot = emitter.code, self.scattered, self.kernel.stores[0].slot

        def loaded(load: Load, index: Value) -> Value:
            pointer = emitter.indices.pointer(load.slot, 0, load.dtype)
            return accesses.load(code, pointer, index, load.dtype)

        def key_at(rank: Value) -> Value:
            return loaded(self.keys, loaded(self.order, rank))

        def open_entry(rank: Value) -> list[dict[Axis, int]]:
            emitter.open_flat(self.entries, [loaded(self.order, rank)])
            emitter.compute([scattered.operands[0], *(term for _, term in scattered.looked_up)])
            return points_of(emitter.axes(self.kernel.loops))

        last = emitter.value(Position(int64, (), self.rank, ()))
        key, following = key_at(last), last + 1
        with code.block(f"if ({(following < emitter.count((self.rank,)).to(int64)).name})"):
            code.line(f"if ({key_at(following).equals(key).name}) return;")
        if (combiner := scattered.combiner) is None:
            points = open_entry(last)
            totals = [emitter.at(scattered.operands[0], point) for point in points]
            emitter.write(slot, scattered, points, totals)
            return

        def gallop(first: Value, step: Value) -> tuple[Value, Value]:
            is_in_run = (first >= step) & key_at((first - step).max(0)).equals(key)
            return is_in_run.choose(first - step, first), is_in_run.choose(step * 2, step >> 1)

        # With the run's length known, the loads of several entries can be in flight at once.
        first, _ = code.repeat_while(lambda _, step: step > 0, gallop, [last, last.like(1)])
        with emitter.scope():
            cells = list(map(code.cell, emitter.load(slot, scattered, open_entry(last))))
        with emitter.stepping(first, following, 1, at_once=4) as rank:
            for cell, point in zip(cells, open_entry(rank)):
                value = emitter.at(scattered.operands[0], point)
                cell.set(*emitter.combine(combiner, [cell.get()], [value]))
        emitter.write(slot, scattered, open_entry(last), [cell.get() for cell in cells])


def scatter_for(kernel: Kernel) -> Strategy | None:
    scattered = kernel.stores[0].value
    if isinstance(scattered, Sorted):
        return Runs(kernel, scattered)
    return Unordered(kernel, scattered) if isinstance(scattered, (Atomic, Chosen)) else None
