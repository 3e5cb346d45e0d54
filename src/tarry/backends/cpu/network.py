"""A bitonic sorting network on vectors of float64, which has no branch to mispredict.

Element `lane * count + k` of the sequence is lane `lane` of vector `k`. With the lane as the
highest digit, all but a few stages compare whole vectors and need no shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator

from tarry.backends.cpu.llvm import Function, Pointer
from tarry.codegen.builder import Value


def sort_vectors(code: Function, data: Pointer, count: Value, lanes: int) -> None:
    """Sort `count` vectors, a power of two and at least two, none of which holds a NaN."""
    run = [code.integer(2)]
    with code.repeat(run) as again:
        # Two sorted runs become one: mirror the second against the first, then halve the gaps.
        length = run[0]
        with code.loop(0, count >> 1) as pair:
            half = length.min(count) >> 1
            within = pair & (half - 1)
            first = (pair - within) * 2 + within
            ends = [data + each * lanes for each in (first, first ^ (2 * half - 1))]
            _mirror(code, ends, length, count, lanes)
        for group in _groups(lanes):
            with code.when(length.equals(count * group)):
                _clean_lanes(code, data, count, lanes, group)
        _clean_vectors(code, data, count, lanes, (length >> 1).min(count))
        run[0] = length * 2
        again.append(length < count * lanes)


def _groups(lanes: int) -> Iterator[int]:
    return (2 << power for power in range(lanes.bit_length() - 1))


def _mirror(code: Function, ends: list[Pointer], length: Value, count: Value, lanes: int) -> None:
    low, high = (end.load(lanes) for end in ends)
    ordered = [low.min(high), low.max(high)]
    # A run that is longer than the vectors are many spans a group of lanes.
    with code.when(length > count, ordered):
        for group in _groups(lanes):
            with code.when(length.equals(count * group), ordered):
                mirrored = [lane ^ group - 1 for lane in range(lanes)]
                ordered[:] = [
                    _exchanged(code, own, code.shuffle(other, other, mirrored), group // 2)
                    for own, other in ((low, high), (high, low))
                ]
    for end, value in zip(ends, ordered):
        end.store(value)


def _exchanged(code: Function, own: Value, other: Value, gap: int) -> Value:
    """The lesser in the lanes that come first among those `gap` apart, and the greater after."""
    picks = [lane + own.lanes * bool(lane & gap) for lane in range(own.lanes)]
    return code.shuffle(own.min(other), own.max(other), picks)


def _clean_lanes(code: Function, data: Pointer, count: Value, lanes: int, group: int) -> None:
    with code.loop(0, count * lanes, lanes) as position:
        vector, gap = (data + position).load(lanes), group // 4
        while gap:
            partners = code.shuffle(vector, vector, [lane ^ gap for lane in range(lanes)])
            vector, gap = _exchanged(code, vector, partners, gap), gap // 2
        (data + position).store(vector)


def _clean_vectors(code: Function, data: Pointer, count: Value, lanes: int, span: Value) -> None:
    """Compare vectors at gaps from half of `span` down to one, up to three gaps in each pass."""
    left = [span]
    for stages in (3, 2, 1):
        width = 1 << stages
        with code.when(left[0] >= width, left), code.repeat(left) as again:
            gap = left[0] >> stages
            with code.loop(0, count >> stages) as group:
                within = group & (gap - 1)
                first = data + ((group - within) * width + within) * lanes
                places = [first + gap * (k * lanes) for k in range(width)]
                held = [place.load(lanes) for place in places]
                for apart in (width >> stage for stage in range(1, stages + 1)):
                    for k in (k for k in range(width) if not k & apart):
                        a, b = held[k], held[k + apart]
                        held[k], held[k + apart] = a.min(b), a.max(b)
                for place, value in zip(places, held):
                    place.store(value)
            left[0] = gap
            again.append(gap >= width)
