"""Graphs that random ones seldom hit: empty loops, parts read out of range, and long chains."""

import pytest

from tarry.backends.cpu.backend import CpuBackend
from tarry.core.dtypes import float32, int64
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tarry.runtime.disk_cache import DiskCache, default_folder
from tarry.schedule.indexing import operations_in
from tarry.schedule.kernel import Fold
from tarry.schedule.scheduler import schedule
from tests.support.guarded_memory import compare

SUM = combiners.folding(primitives.ADD, float32)


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(DiskCache(default_folder()))


def add(left, right):
    return build.elementwise(primitives.ADD, left, right)


@pytest.mark.parametrize("along", ["sum", "scan"])
def test_an_empty_table_is_not_read_ahead_of_an_empty_loop(along, backend):
    n = Symbol("n", 0, 50)
    table, index = build.parameter(0, (n, 3), float32), build.parameter(1, (), int64)
    rows = build.gather(table, [build.broadcast(index, (n,))], (0,))
    result = build.reduce([rows], (0,), SUM)[0] if along == "sum" else build.scan(rows, 0, SUM)
    compare(backend, Graph.of([result]), [{n: 3}, {n: 0}])


def test_a_part_of_a_concatenation_is_not_stored_from_beyond_its_end(backend):
    turned = build.transpose(build.parameter(0, (30, 2), float32), (1, 0))
    part = add(turned, turned)
    joined = build.concat([part, build.parameter(1, (2, 40), float32)], 1)
    row = build.slice_(joined, (0, 0), (1, 1), (1, 60))
    compare(backend, Graph.of([add(row, row), part]))


def test_repeated_shuffles_keep_their_indices_short(backend):
    x = build.parameter(0, (35,), float32)
    for _ in range(10):
        x = build.reshape(build.transpose(build.reshape(x, (5, 7)), (1, 0)), (35,))
    launches = schedule(Graph.of([x])).launches
    assert max(len(operations_in(i)) for each in launches for i in each.kernel.indices) < 200
    compare(backend, Graph.of([x]))


def test_many_sibling_folds_become_one(backend):
    x = build.parameter(0, (9, 21), float32)
    shifted = [add(x, build.constant(k, x.shape, float32)) for k in range(11)]
    graph = Graph.of(build.reduce([each], (1,), SUM)[0] for each in shifted)
    (launch,) = schedule(graph).launches
    (fold,) = launch.kernel.find(Fold)
    assert len(fold.operands) == 11
    compare(backend, graph)
