"""The order of launches: the program's own, except that its results are finished early.

A result's memory is taken for the whole run, so writing it sooner costs nothing and frees what it
reads. A training step is recorded with all its updates at the end. In that order every activation
and cotangent would live until then, and have left the cache.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tarry.schedule.indexing import typical
from tarry.schedule.launch import Array, Launch, steps_of

# A temporary this small may be made early too, if all that reads it is.
SMALL_BYTES = 1 << 14


def finish_early(launches: Sequence[Launch], kept: frozenset[Array]) -> list[Launch]:
    """`launches`, with each that writes only results just after the last that it must follow."""
    steps = steps_of(launches)
    reads = [
        {array for launch in step for array in (*launch.reads, launch.base) if array is not None}
        for step in steps
    ]
    writes = [{array for launch in step for array in launch.writes} for step in steps]

    moves = [False] * len(steps)
    needed_later: set[Array] = set()
    for position in reversed(range(len(steps))):
        moves[position] = all(
            array not in needed_later and (array in kept or typical(array.nbytes) <= SMALL_BYTES)
            for array in writes[position]
        )
        if not moves[position]:
            needed_later |= reads[position]

    # The position of the last launch, among those that stay, that each one runs with or after.
    anchors: list[int] = []
    written: defaultdict[Array, int] = defaultdict(int)
    read: defaultdict[Array, int] = defaultdict(int)
    for position in range(len(steps)):
        counts = {array.count for array in writes[position]}
        # It waits for the other readers of any array that it could overwrite.
        waits = [
            read[each] for each in reads[position] if each not in kept and each.count in counts
        ]
        waits += [read[launch.base] for launch in steps[position] if launch.base is not None]
        waits += [written[each] for each in reads[position] | writes[position]]
        anchors.append(max(waits, default=0) if moves[position] else position)
        for array in reads[position]:
            read[array] = max(read[array], anchors[-1])
        written.update(dict.fromkeys(writes[position], anchors[-1]))
    order = sorted(range(len(steps)), key=anchors.__getitem__)
    return [launch for position in order for launch in steps[position]]
