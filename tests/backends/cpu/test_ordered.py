"""Scatters, scans and sorts, whose loops cannot all run in any order."""

import numpy as np
import pytest

from tarry.core.device import Device
from tarry.core.dtypes import int64
from tarry.ir import build, combiners, primitives
from tests.support.nodes import apply, data, read

CPU = Device.of("cpu")
ADD = combiners.folding(primitives.ADD, int64)
rng = np.random.default_rng(0)


@pytest.mark.parametrize(("shape", "axis"), [((50,), 0), ((9, 70), 0), ((70, 9), 1), ((40, 3), 1)])
def test_scatter_keeps_the_last_value_or_adds_them_all(shape, axis):
    base, indices = rng.integers(0, 9, shape), rng.integers(0, shape[axis], 33)
    values = rng.integers(0, 9, (33, *np.delete(shape, axis)))
    last, total = base.copy(), base.copy()
    for index, value in zip(indices, values):
        np.moveaxis(last, axis, 0)[index] = value
        np.moveaxis(total, axis, 0)[index] += value
    for combiner, expected in ((None, last), (ADD, total)):
        node = build.scatter(data(base), data(values), [data(indices)], (axis,), combiner)
        assert np.array_equal(read(node, CPU), expected)


def test_scatter_of_values_read_from_its_own_base():
    values, order = rng.integers(0, 99, 100), rng.permutation(100)

    def permuted(base):
        return build.scatter(base, apply("add", base, 1), [data(order)], (0,))

    expected = np.empty_like(values)
    expected[order] = values + 1
    assert np.array_equal(read(permuted(data(values)), CPU), expected)


@pytest.mark.parametrize("shape", [(1,), (77,), (5, 83), (83, 3), (4, 1, 70)])
def test_scan_along_each_axis(shape):
    values = rng.integers(0, 9, shape)
    for axis in range(len(shape)):
        node = build.scan(apply("multiply", data(values), 2), axis, ADD)
        assert np.array_equal(read(node, CPU), np.cumsum(values * 2, axis))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_argsort_is_stable(each_target, dtype):
    for shape in [(1,), (2,), (7, 16), (7, 17), (7, 32), (7, 33), (3, 500), (65_536,), (65_537,)]:
        for limit in (5, np.iinfo(dtype).max):
            keys = rng.integers(0, limit, shape, dtype)
            expected = np.argsort(keys, kind="stable")
            assert np.array_equal(read(build.argsort(data(keys)), CPU), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_argsort_at_every_edge_of_a_vector_and_of_the_network(each_target, dtype):
    edges = [(1 << power) + step for power in range(7, 13) for step in (-9, -1, 0, 1, 8)]
    for count in [*range(15, 75), *edges]:
        keys = rng.integers(0, np.iinfo(dtype).max, (3, count), dtype, endpoint=True)
        expected = np.argsort(keys, kind="stable")
        assert np.array_equal(read(build.argsort(data(keys)), CPU), expected), count


def test_argsort_of_rows_that_repeat():
    keys = rng.integers(0, 99, (7, 20), np.uint32)
    repeated = build.broadcast(data(keys), (33, 7, 20))
    expected = np.argsort(np.broadcast_to(keys, (33, 7, 20)), kind="stable")
    assert np.array_equal(read(build.argsort(repeated), CPU), expected)
