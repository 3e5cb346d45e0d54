import weakref

import numpy as np

from tarry.core.buffer import Buffer
from tarry.core.dtypes import int32
from tarry.core.pool import ALIGNMENT, Pool


def test_blocks_are_aligned_and_waste_little():
    pool = Pool(1 << 20)
    for size in (0, 1, 63, 65, 1000, 123_457, 700_001, 5_000_000):
        block = pool.take(size)
        assert block.address % ALIGNMENT == 0
        assert size <= block.capacity <= size * 1.125 + ALIGNMENT


def test_a_freed_block_serves_the_next_request_of_about_its_size():
    pool = Pool(1 << 20)
    block = pool.take(100_000)
    pool.give_back(block)
    assert pool.take(100_100) is block


def test_the_pool_keeps_no_more_than_its_limit():
    pool = Pool(10_000)
    blocks = [pool.take(4096) for _ in range(5)]
    for block in blocks:
        pool.give_back(block)
    addresses = {block.address for block in blocks}
    assert sum(pool.take(4096).address in addresses for _ in range(5)) <= 2


def test_a_numpy_view_keeps_the_memory_from_being_reused():
    view = Buffer.copy_of(np.arange(4, dtype=np.int32), int32).array((4,), int32)
    Buffer.copy_of(np.full(4, 9, np.int32), int32)
    assert view.tolist() == [0, 1, 2, 3]


def test_surrendering_moves_the_memory_and_leaves_an_error():
    old, error = Buffer.allocate(16), RuntimeError("gone")
    new = old.surrender(error)
    assert (new.address, new.is_owned, new.error) == (old.address, True, None)
    assert (old.is_owned, old.error) == (False, error)


def test_a_large_block_that_was_outgrown_is_freed_unless_its_size_recurs():
    pool = Pool(1 << 30)

    def use(megabytes):
        block = pool.take(megabytes << 20)
        pool.give_back(block)
        return weakref.ref(block.memory)

    outgrown = use(8)
    use(16)
    assert outgrown() is None
    recurring = [use(8), use(16)]
    use(32)
    assert all(each() is not None for each in recurring)
