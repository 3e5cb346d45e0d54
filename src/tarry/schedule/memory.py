"""The memory plan: what is overwritten in place, and where temporaries lie in the arena."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tarry.core import sizes
from tarry.core.pool import ALIGNMENT
from tarry.core.sizes import Size
from tarry.schedule.indexing import flatten_loops, typical, variable
from tarry.schedule.kernel import Kernel, Load, Scattered, Store
from tarry.schedule.launch import Array, Launch, Strip, steps_of


class Place(NamedTuple):
    space: Literal["input", "result", "arena", "scratch"]
    number: int = 0
    offset: Size = 0


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Array, Place]
    results: tuple[Size, ...]
    """The bytes of each buffer that a run allocates and returns."""
    arena: Size
    overwritten: frozenset[int]
    """The inputs whose memory is written."""


def resolve_updates(launches: Sequence[Launch], kept: frozenset[Array]) -> list[Launch]:
    """Copy the base of each update that cannot run in place. The rest keep their `base`."""
    last_uses = _last_uses(launches)
    resolved: list[Launch] = []
    for position, launch in enumerate(launches):
        base = launch.base
        if base is None:
            resolved.append(launch)
        elif base in kept or last_uses[base] > position:
            resolved += [_copy(base, launch.writes[0], launch), launch._replace(base=None)]
        elif _reads_in_step(launch, base, launch.kernel.stores[0]):
            resolved.append(launch)
        else:
            resolved += _staged(launch)
    return resolved


def plan_memory(
    launches: Sequence[Launch],
    inputs: Mapping[Array, int],
    outputs: Sequence[Array],
    kept: frozenset[Array],
) -> MemoryPlan:
    """Place every array. Those in `kept` are never overwritten."""
    homes = _share_memory(launches, kept)
    places = {array: Place("input", number) for array, number in inputs.items()}
    results: list[Size] = []
    for output in outputs:
        if (home := homes.get(output, output)) not in places:
            places[home] = Place("result", len(results))
            results.append(home.nbytes)

    lives: dict[Array, tuple[int, int]] = {}
    for position, step in enumerate(steps_of(launches)):
        if step[0].part is not None:
            offsets, _ = lay_out_strip(step[0].part.strip)
            places |= {array: Place("scratch", 0, offset) for array, offset in offsets.items()}
        for array in (array for launch in step for array in (*launch.reads, *launch.writes)):
            if (home := homes.get(array, array)) not in places:
                lives[home] = (lives.get(home, (position,))[0], position)
    offsets, arena = _pack(lives, len(launches))
    places |= {array: Place("arena", 0, offset) for array, offset in offsets.items()}
    places |= {array: places[home] for array, home in homes.items()}
    overwritten = frozenset(inputs[home] for home in homes.values() if home in inputs)
    return MemoryPlan(places, tuple(results), arena, overwritten)


def _last_uses(launches: Sequence[Launch]) -> dict[Array | None, int]:
    return {
        array: position
        for position, launch in enumerate(launches)
        for array in (*launch.reads, launch.base)
    }


def _reads_in_step(launch: Launch, array: Array, store: Store) -> bool:
    """Whether each point reads, of `array`, only the element that `store` then writes there."""
    loads = [load for load in launch.kernel.find(Load) if launch.arrays[load.slot] is array]
    is_placed = not isinstance(store.value, Scattered)
    return all(is_placed and load.index == store.index for load in loads)


def _copy(source: Array, target: Array, reason: Launch) -> Launch:
    loop = variable("i0", source.count)
    kernel = Kernel((loop,), (Store(1, loop, Load(source.dtype, (), loop, (), 0)),))
    return Launch(kernel, (source, target), nodes=reason.nodes[-1:])


def _staged(launch: Launch) -> list[Launch]:
    """An update whose value reads what it overwrites: compute the value in full, then store it."""
    loops, (store, *others) = launch.kernel.loops, launch.kernel.stores
    is_scattered = isinstance(store.value, Scattered)
    parts = dict(
        enumerate(store.value.operands if is_scattered else [store.value], len(launch.arrays))
    )
    count, index = sizes.product(loop.extent for loop in loops), flatten_loops(loops)
    arrays = (*launch.arrays, *(Array(count, part.dtype) for part in parts.values()))
    compute = Kernel(loops, (*(Store(slot, index, part) for slot, part in parts.items()), *others))
    loads = tuple(Load(part.dtype, (), index, (), slot) for slot, part in parts.items())
    value = replace(store.value, operands=loads) if is_scattered else loads[0]
    place = Kernel(loops, (replace(store, value=value),))
    return [
        launch._replace(kernel=compute, arrays=arrays, base=None),
        launch._replace(kernel=place, arrays=arrays),
    ]


def _share_memory(launches: Sequence[Launch], kept: frozenset[Array]) -> dict[Array, Array]:
    """For each array that is written, the first array to have lived in its memory.

    An update takes its base's. An element-wise result takes that of an operand that dies with it.
    """
    last_uses = _last_uses(launches)
    writers = Counter(array for launch in launches for array in launch.writes)
    homes: dict[Array, Array] = {}
    for position, launch in enumerate(launches):
        dying = [
            array
            for array in dict.fromkeys(launch.reads)
            if last_uses[array] == position and array not in kept and array is not launch.base
        ]
        points = sizes.product(loop.extent for loop in launch.kernel.loops)
        for number, (store, target) in enumerate(zip(launch.kernel.stores, launch.writes)):
            heir = launch.base if number == 0 else None
            if (
                heir is None
                and launch.part is None
                and writers[target] == 1
                and target.count == points
            ):
                for array in dying:
                    fits = (array.count, array.dtype.bits) == (target.count, target.dtype.bits)
                    if fits and _reads_in_step(launch, array, store):
                        dying.remove(heir := array)
                        break
            homes.setdefault(target, target if heir is None else homes.get(heir, heir))
    return homes


def _pack(lives: Mapping[Array, tuple[int, int]], length: int) -> tuple[dict[Array, Size], Size]:
    """Offsets for arrays with the given first and last launches, and the arena's size.

    The arena is a row of blocks, each of which holds arrays of about one size in turn.
    """
    births: list[list[Array]] = [[] for _ in range(length)]
    deaths: list[list[Array]] = [[] for _ in range(length)]
    for array, (first, last) in lives.items():
        births[first].append(array)
        deaths[last].append(array)

    def size_class(array: Array) -> int:
        return (typical(array.nbytes) - 1).bit_length()

    capacities: list[Size] = []
    blocks: dict[Array, int] = {}
    idle: defaultdict[int, list[int]] = defaultdict(list)
    for born, dead in zip(births, deaths):
        for array in born:
            if not idle[size_class(array)]:
                idle[size_class(array)].append(len(capacities))
                capacities.append(0)
            # The block freed last is the likeliest to be in cache.
            block = blocks[array] = idle[size_class(array)].pop()
            capacities[block] = sizes.maximum(capacities[block], array.nbytes)
        for array in dead:
            idle[size_class(array)].append(blocks[array])

    offsets: list[Size] = [0]
    for capacity in capacities:
        offsets.append(offsets[-1] + aligned(capacity))
    return {array: offsets[block] for array, block in blocks.items()}, offsets[-1]


def lay_out_strip(strip: Strip) -> tuple[dict[Array, Size], Size]:
    """Where a strip's own arrays lie in a thread's scratch memory, and the bytes that they take."""
    offsets: list[Size] = [0]
    for array, count in strip.private.items():
        offsets.append(offsets[-1] + aligned(count * array.dtype.itemsize))
    return dict(zip(strip.private, offsets)), offsets[-1]


def aligned(nbytes: Size) -> Size:
    return sizes.ceil_divide(nbytes, ALIGNMENT) * ALIGNMENT
