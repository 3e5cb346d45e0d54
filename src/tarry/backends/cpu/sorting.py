"""A stable sort of unsigned keys: by insertion, by a network or by radix, as they grow many."""

from __future__ import annotations

import math

from tarry.backends.cpu import network
from tarry.backends.cpu.addressing import transpose
from tarry.backends.cpu.llvm import Function, Pointer
from tarry.codegen.builder import Value
from tarry.core.dtypes import bool_, float64, int64
from tarry.core.pool import ALIGNMENT
from tarry.core.sizes import Size
from tarry.schedule.memory import aligned

# Two copies of the keys and two of their positions. Each is aligned, and so holds whole vectors.
ARRAYS = 4
MOST_INSERTIONS = 16
# The network compares more often than radix sort moves, and wins only while its data is in cache.
POSITION_BITS = 16
# Below the sign and the exponent's top two bits, any pattern is a finite float64, and they order
# as integers do. With one of those two set, none is a slow denormal either.
PACKED_BITS = 61
DIGITS = 256


def room_for(count: Size) -> Size:
    """The bytes that `rank` needs, from the first key on."""
    return ARRAYS * aligned(count * int64.itemsize)


def rank(code: Function, keys: Pointer, count: Value) -> None:
    """Replace `count` keys by the int64 positions that put them in order."""
    name = f"rank_{keys.dtype}"
    routine = code.module.functions.get(name)
    if routine is None:
        routine = code.module.function(name, [int64] * 2)
        _rank(routine, routine.pointer(routine.parameters[0], keys.dtype), routine.parameters[1])
    code.call(routine, keys.address, count)


def _rank(code: Function, keys: Pointer, count: Value) -> None:
    counts = code.local_array(DIGITS * keys.dtype.itemsize, int64)
    lanes, line = code.module.target.vector_bits // 64, ALIGNMENT // int64.itemsize
    length = count + (line - 1) & -line
    result, spare_keys, order, spare_order = (keys.of(int64) + length * k for k in range(ARRAYS))
    # Only keys that are too wide to pack are needed again.
    packed_order = spare_keys if _dropped_bits(keys) else result
    is_done = [code.constant(0, bool_)]
    with code.when((count > MOST_INSERTIONS) & (count <= 1 << POSITION_BITS), is_done):
        is_done[0] = _network_sort(code, keys, count, order, packed_order)

    sorted_order = [packed_order.address]
    with code.when(~is_done[0], sorted_order):
        with code.loop(0, count) as position:
            (order + position).store(position)
        sorted_order[0] = order.address
        with code.when(count <= MOST_INSERTIONS):
            _insertion_sort(code, keys, order, count)
        with code.when(count > MOST_INSERTIONS, sorted_order):
            arrays = [keys, order, spare_keys, spare_order]
            sorted_order[0] = _radix_sort(code, arrays, count, counts)

    found = code.pointer(sorted_order[0], int64)
    with code.when(found.address.differs(result.address)), code.loop(0, count, lanes) as position:
        (result + position).store((found + position).load(lanes))
    code.finish(count)


def _dropped_bits(keys: Pointer) -> int:
    return max(0, keys.dtype.bits - (PACKED_BITS - POSITION_BITS))


def _network_sort(
    code: Function, keys: Pointer, count: Value, room: Pointer, order: Pointer
) -> Value:
    """Sort each key's leading bits packed above its position, which makes the order stable.

    Returns whether those bits were enough, as they always are for keys of up to 32 bits.
    """
    lanes, dropped = code.module.target.vector_bits // 64, _dropped_bits(keys)
    vectors = [code.integer(1)]
    with code.repeat(vectors) as again:
        vectors[0] *= 2
        again.append(vectors[0] * lanes < count)

    packed = room.of(float64)
    with code.loop(0, vectors[0] * lanes, lanes) as first:
        # Past the last key are other parts of the room, and any bits there give way to infinity.
        positions = first + code.ramp(lanes)
        leading = ((keys + first).load(lanes) >> dropped).to(int64) << POSITION_BITS
        both = (leading | positions | 1 << PACKED_BITS).bitcast(float64)
        (packed + first).store((positions < count).choose(both, math.inf))
    network.sort_vectors(code, packed, vectors[0], lanes)
    _unpack(code, room, vectors[0], lanes, count, order)

    is_sorted = [code.constant(1, bool_)]
    if dropped:
        with code.loop(1, count, 1, is_sorted) as position:
            before, after = ((keys + (order + (position - k)).load()).load() for k in (1, 0))
            is_sorted[0] &= before <= after
    return is_sorted[0]


def _unpack(
    code: Function, room: Pointer, vectors: Value, lanes: int, count: Value, order: Pointer
) -> None:
    """Take the first `count` positions out of the network's order, in which a lane is a run."""
    position_mask = (1 << POSITION_BITS) - 1
    with code.loop(0, vectors & -lanes, lanes) as k:
        square = [(room + (k + row) * lanes).load(lanes) & position_mask for row in range(lanes)]
        for column, run in enumerate(transpose(code, square)):
            with code.when((first := vectors * column + k) < count):
                (order + first).store(run)
    with code.when(vectors < lanes), code.loop(0, lanes) as lane:
        first = lane * vectors
        with code.loop(0, (count - first).min(vectors)) as k:
            (order + (first + k)).store((room + (k * lanes + lane)).load() & position_mask)


def _insertion_sort(code: Function, keys: Pointer, order: Pointer, count: Value) -> None:
    with code.loop(1, count) as position:
        key, gap = (keys + position).load(), [position]
        with code.repeat(gap) as again:
            before = (keys + (gap[0] - 1)).load()
            is_greater = before > key
            with code.when(is_greater, gap):
                (keys + gap[0]).store(before)
                (order + gap[0]).store((order + (gap[0] - 1)).load())
                gap[0] -= 1
            again.append(is_greater & (gap[0] > 0))
        (keys + gap[0]).store(key)
        (order + gap[0]).store(position)


def _radix_sort(code: Function, arrays: list[Pointer], count: Value, counts: Pointer) -> Value:
    """Move keys and positions between two pairs of arrays, a byte at a time from the lowest.

    Returns the address at which the positions end up.
    """
    dtype = arrays[0].dtype

    def counter(key: Value, place: Value) -> Pointer:
        digit = (key >> (place * 8).to(dtype)).to(int64) & DIGITS - 1
        return counts + (place * DIGITS + digit)

    with code.loop(0, DIGITS * dtype.itemsize) as position:
        (counts + position).store(0)
    with code.loop(0, count) as position:
        key = (arrays[0] + position).load()
        for number in range(dtype.itemsize):
            cell = counter(key, code.integer(number))
            cell.store(cell.load() + 1)

    addresses = [array.address for array in arrays]
    with code.loop(0, dtype.itemsize, 1, addresses) as place:
        keys, order, new_keys, new_order = map(code.pointer, addresses, [dtype, int64] * 2)
        # A byte that all the keys share orders nothing.
        with code.when(counter(keys.load(), place).load() < count, addresses):
            total = [code.integer(0)]
            with code.loop(place * DIGITS, (place + 1) * DIGITS, 1, total) as position:
                here = (counts + position).load()
                (counts + position).store(total[0])
                total[0] += here
            with code.loop(0, count) as position:
                key = (keys + position).load()
                cell = counter(key, place)
                target = cell.load()
                cell.store(target + 1)
                (new_keys + target).store(key)
                (new_order + target).store((order + position).load())
            addresses[:] = addresses[2:] + addresses[:2]
    return addresses[1]
