"""A bitonic sorting network on vectors of float64, which has no branch to mispredict.

Element `lane * count + k` of the sequence is lane `lane` of vector `k`. With the lane as the
highest digit, all but a few stages compare whole vectors and need no shuffle.
"""

from __future__ import annotations

import itertools

from tarry.backends.cpu.llvm import Function, Pointer
from tarry.codegen.builder import Value


def sort_vectors(code: Function, data: Pointer, count: Value, lanes: int) -> None:
    """Sort `count` vectors, a power of two and at least two, none of which holds a NaN."""
    # Half of the registers hold vectors, and the rest are left for their results.
    held = code.module.target.vector_registers // 2
    run = [code.integer(2)]
    with code.when(count >= held, run):
        with code.loop(0, count * lanes, held * lanes) as first:
            _sort_in_registers([data + (first + k * lanes) for k in range(held)], lanes)
        run[0] = code.integer(2 * held)
    # Two sorted runs become one when the second is compared in reverse, and the gap then halved.
    with code.repeat(run) as again:
        length = run[0]
        for group in (2 << power for power in range(lanes.bit_length() - 1)):
            with code.when(length.equals(count * group)):
                _merge_lanes(code, data, count, lanes, group)
        _merge_vectors(code, data, count, lanes, length.min(count), length <= count, held)
        run[0] = length * 2
        again.append(length < count * lanes)


def _sort_in_registers(places: list[Pointer], lanes: int) -> None:
    """Batcher's odd-even merge sort, which needs fewer comparisons than a bitonic one."""
    held = [place.load(lanes) for place in places]

    def merge(members: range) -> None:
        """Sort these, whose two halves are sorted."""
        if len(members) > 2:
            merge(members[::2])
            merge(members[1::2])
            members = members[1:-1]
        for first, second in zip(members[::2], members[1::2]):
            _order(held, first, second)

    for length in (2 << power for power in range(len(held).bit_length() - 1)):
        for start in range(0, len(held), length):
            merge(range(start, start + length))
    for place, value in zip(places, held):
        place.store(value)


def _order(held: list[Value], first: int, second: int) -> None:
    left, right = held[first], held[second]
    held[first], held[second] = left.min(right), left.max(right)


def _merge_lanes(code: Function, data: Pointer, count: Value, lanes: int, group: int) -> None:
    """The stages of a merge whose gaps reach across the lanes of each `group`."""
    mirrored = [lane ^ group - 1 for lane in range(lanes)]
    with code.loop(0, count >> 1) as first:
        ends = [data + each * lanes for each in (first, count - 1 - first)]
        vectors = [end.load(lanes) for end in ends]
        for end, own, other in zip(ends, vectors, vectors[::-1]):
            gap = group // 2
            own = _exchanged(code, own, code.shuffle(other, other, mirrored), gap)
            while gap := gap // 2:
                partners = code.shuffle(own, own, [lane ^ gap for lane in range(lanes)])
                own = _exchanged(code, own, partners, gap)
            end.store(own)


def _exchanged(code: Function, own: Value, other: Value, gap: int) -> Value:
    """The lesser in the lanes that come first among those `gap` apart, and the greater after."""
    picks = [lane + own.lanes * bool(lane & gap) for lane in range(own.lanes)]
    return code.shuffle(own.min(other), own.max(other), picks)


def _merge_vectors(
    code: Function,
    data: Pointer,
    count: Value,
    lanes: int,
    span: Value,
    is_mirrored: Value,
    most: int,
) -> None:
    """Compare vectors at gaps from half of `span` down to one, up to `most` vectors at a time."""
    state = [span, is_mirrored.choose(code.integer(-1), 0)]
    for stages in reversed(range(1, most.bit_length())):
        width, half = 1 << stages, 1 << stages - 1
        with code.when(state[0] >= width, state), code.repeat(state) as again:
            gap, flip = state[0] >> stages, state[1]
            steps = [gap * (k * lanes) for k in range(half)]
            flipped = [gap * ((flip & half - 1 ^ k) * lanes) for k in range(half)]
            with code.loop(0, count >> stages) as group:
                within = group & (gap - 1)
                start = (group - within) * width
                lower = data + (start + within) * lanes
                upper = data + (start + gap * half + (within ^ flip & gap - 1)) * lanes
                held = [(lower + step).load(lanes) for step in steps]
                held += [(upper + step).load(lanes) for step in flipped]
                for apart in (half >> stage for stage in range(stages)):
                    for k in (k for k in range(width) if not k & apart):
                        _order(held, k, k + apart)
                for (side, step), value in zip(itertools.product((lower, upper), steps), held):
                    (side + step).store(value)
            state[:] = gap, code.integer(0)
            again.append(gap >= width)
