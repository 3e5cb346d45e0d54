"""Graphs with host calls and measures, which run as several programs."""

import numpy as np
import pytest

from tarry.core.device import CPU, REFERENCE
from tarry.core.dtypes import float64, int64
from tarry.core.metrics import metrics
from tarry.core.sizes import Symbol
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.runtime.programs import prepare
from tests.support.nodes import apply, data, read, total

MATRIX = np.array([[4.0, 1.0, 0.0], [1.0, 3.0, 1.0], [0.0, 1.0, 2.0]])

pytestmark = pytest.mark.parametrize("device", [REFERENCE, CPU], ids=str)


def inverse(x):
    return build.host_call("inv", [x], (), [(x.shape, x.dtype)])[0]


def test_values_cross_the_cuts(device):
    doubled = apply("multiply", data(MATRIX), 2.0)
    result = apply("add", inverse(apply("add", inverse(doubled), doubled)), doubled)
    expected = np.linalg.inv(np.linalg.inv(2 * MATRIX) + 2 * MATRIX) + 2 * MATRIX
    np.testing.assert_array_equal(read(result, device), expected)


def test_results_read_one_by_one_share_one_call(device, monkeypatch):
    expected, calls, eigh = np.linalg.eigh(MATRIX), [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda x: calls.append(1) or eigh(x))
    results = build.host_call("eigh", [data(MATRIX)], (), [((3,), float64), ((3, 3), float64)])
    for result, wanted in zip(results, expected):
        np.testing.assert_array_equal(read(result, device), wanted)
    assert len(calls) == 1


def test_a_failure_reaches_only_what_depends_on_it(device):
    x = build.parameter(0, (2, 2), float64)
    graph = Graph.of([apply("negate", inverse(x)), apply("negate", x)])
    failed, sound = prepare(graph, device).run([data(np.ones((2, 2))).payload], [], {})
    assert isinstance(failed.error, np.linalg.LinAlgError)
    assert failed.error.message == "inv failed: singular matrix"
    assert failed.error.source.file == __file__
    assert sound.error is None
    assert sound.array((4,), float64).tolist() == [-1.0] * 4


def test_an_index_error_is_reported_rather_than_what_it_causes(device):
    rows = build.check_index(data([7, 7, 7]), 3, 0)
    with pytest.raises(IndexError, match="index 7"):
        read(inverse(build.gather(data(MATRIX), [rows], (0,))), device)


def test_an_input_that_comes_back_from_a_segment_is_not_overwritten(device):
    x = data(MATRIX)
    same = build.update_slice(x, build.slice_(x, (0, 0), (1, 1), (1, 3)), (0, 0), (1, 1))
    row = build.slice_(inverse(same), (0, 0), (1, 1), (1, 3))
    updated = build.update_slice(same, row, (2, 0), (1, 1))
    del same, row
    np.testing.assert_array_equal(read(updated, device)[2], np.linalg.inv(MATRIX)[0])
    np.testing.assert_array_equal(read(x, device), MATRIX)


def test_an_update_after_a_host_call_runs_in_place(device):
    large = data(np.zeros((10_000, 3)))
    large = build.update_slice(large, inverse(data(MATRIX)), (5, 0), (1, 1))
    before = metrics()
    np.testing.assert_array_equal(read(large, device)[5:8], np.linalg.inv(MATRIX))
    assert device is REFERENCE or (metrics() - before).bytes_allocated < 1000


def test_a_measure_sizes_what_follows(device):
    count = Symbol("count", 0, 100)
    measured = build.measure(total(build.parameter(0, (2,), int64)), count)
    result = apply("add", build.iota((count,), 0), build.broadcast(measured, (count,)))
    program = prepare(Graph.of([result]), device)
    for parts in ([0, 0], [1, 0], [20, 17]):
        sizes, n = {}, sum(parts)
        (buffer,) = program.run([data(parts).payload], [], sizes)
        assert sizes == {count: n}
        assert buffer.array((n,), int64).tolist() == list(range(n, 2 * n))
