"""Making a value again after a long wait, from others that have to wait anyway.

A training step holds its activations from the forward pass until the backward one. Some are a few
instructions away from others: a GELU from its input, a layer norm from its input and statistics.
Those are dropped after their early uses, and made again just before their late ones.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

from tarry.core import sizes
from tarry.schedule.indexing import typical
from tarry.schedule.kernel import Apply, Kernel, Load, Scattered, Stage, Store, Term
from tarry.schedule.launch import Array, Launch, steps_of

# Below these bytes, or this many steps of waiting, an array is not worth a launch.
SMALLEST = 1 << 18
SHORTEST_WAIT = 8
# Instructions an element: enough for one maths routine.
MOST_COST = 48
# How many times smaller than the saving whatever is kept longer for it must be.
MARGIN = 8


def recompute(launches: Sequence[Launch], kept: frozenset[Array]) -> list[Launch]:
    """`launches`, with fewer arrays alive at the step where most bytes are."""
    steps = steps_of(launches)
    uses: defaultdict[Array, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for array in (array for launch in step for array in (*launch.reads, *launch.writes)):
            uses[array].append(position)
    writers = Counter(array for launch in launches for array in launch.writes)
    peak = _fullest_step({array: uses[array] for array in writers if array not in kept}, len(steps))
    # These cannot be read later: an update overwrites its base, and a strip keeps nothing.
    fleeting = {launch.base for launch in launches}
    fleeting.update(array for each in launches if each.part for array in each.part.strip.private)

    def is_free_until(source: Array, late: int, array: Array) -> bool:
        """Whether `source` costs next to nothing to keep until `late`, beside keeping `array`."""
        is_small = MARGIN * typical(source.nbytes) <= typical(array.nbytes)
        return source in kept or is_small or MARGIN * (late - uses[source][-1]) <= late - peak

    remade: dict[Array, Array] = {}
    relied_on: set[Array] = set()
    before: defaultdict[int, list[Launch]] = defaultdict(list)
    for launch in (launch for step in steps[:peak] for launch in step):
        for store, array in zip(launch.kernel.stores, launch.writes):
            early = max(position for position in uses[array] if position <= peak)
            late = min((position for position in uses[array] if position > peak), default=0)
            is_worth_it = late - early >= SHORTEST_WAIT and typical(array.nbytes) >= SMALLEST
            if not is_worth_it or early == peak or array in kept or array in relied_on:
                continue
            again = _again(launch, store, writers)
            if again is None or not fleeting.isdisjoint([array, *again.reads]):
                continue
            if all(each not in remade and is_free_until(each, late, array) for each in again.reads):
                remade[array] = again.writes[0]
                relied_on.update(again.reads)
                before[late].append(again)

    result = [launch for step in steps[: peak + 1] for launch in step]
    for position in range(peak + 1, len(steps)):
        result += before[position]
        for launch in steps[position]:
            result.append(launch._replace(arrays=tuple(remade.get(a, a) for a in launch.arrays)))
    return result


def _fullest_step(uses: dict[Array, list[int]], length: int) -> int:
    changes = [0] * (length + 1)
    for array, positions in uses.items():
        changes[positions[0]] += typical(array.nbytes)
        changes[positions[-1] + 1] -= typical(array.nbytes)
    held = list(accumulate(changes))
    return held.index(max(held))


def _again(launch: Launch, store: Store, writers: Counter[Array]) -> Launch | None:
    """A cheap element-wise launch that makes what `store` does, from what is in memory."""
    kernel, points = launch.kernel, sizes.product(loop.extent for loop in launch.kernel.loops)
    whole = [
        each
        for each, array in zip(kernel.stores, launch.writes)
        if writers[array] == 1 and array.count == points
    ]
    if store not in whole or kernel.ordered or launch.base is not None:
        return None
    stored: dict[Term, Term] = {
        each.value: Load(each.value.dtype, (), each.index, (), each.slot)
        for each in whole
        if each != store
    }
    again = Kernel(kernel.loops, (Store(len(launch.arrays), store.index, store.value),))
    again = again.with_terms(lambda original, term: stored.get(original, term))
    cost = sum(term.primitive.cost for term in again.find(Apply))
    if cost > MOST_COST or any(isinstance(term, (Stage, Scattered)) for term in again.terms):
        return None
    arrays = (*launch.arrays, Array(points, store.value.dtype))
    return Launch(again, arrays, launch.scalars, launch.nodes)
