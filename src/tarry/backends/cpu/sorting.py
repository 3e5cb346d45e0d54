"""A stable sort of unsigned keys: by insertion when they are few, and by radix otherwise."""

from __future__ import annotations

from tarry.backends.cpu.llvm import Function, Pointer
from tarry.codegen.builder import Value
from tarry.core.dtypes import int64

# Room for two copies of the keys and two of their positions.
BYTES_EACH = 32
# Up to here, comparing neighbours costs less than clearing the counts of every digit.
MOST_INSERTIONS = 40
DIGITS = 256


def rank(code: Function, keys: Pointer, count: Value) -> None:
    """Replace `count` keys by the int64 positions that put them in order."""
    routine = code.module.function("rank", [int64] * 2)
    _rank(routine, routine.pointer(routine.parameters[0], keys.dtype), routine.parameters[1])
    code.call(routine, keys.address, count)


def _rank(code: Function, keys: Pointer, count: Value) -> None:
    counts = code.local_array(DIGITS * keys.dtype.itemsize, int64)
    result, spare_keys, order, spare_order = (keys.of(int64) + count * part for part in range(4))
    with code.loop(0, count) as position:
        (order + position).store(position)

    sorted_order = [order.address]
    with code.when(count <= MOST_INSERTIONS):
        _insertion_sort(code, keys, order, count)
    with code.when(count > MOST_INSERTIONS, sorted_order):
        sorted_order[0] = _radix_sort(code, [keys, order, spare_keys, spare_order], count, counts)

    with code.loop(0, count) as position:
        (result + position).store((code.pointer(sorted_order[0], int64) + position).load())
    code.finish(count)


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
