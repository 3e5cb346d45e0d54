"""Nothing recurses over a graph, and no history grows without bound."""

import sys

import pytest

import tarry as ty
from tarry.ir.graph import Graph
from tarry.ir.printer import format_graph
from tests.support.nodes import apply, data, read

DEPTHS = [3_000, pytest.param(300_000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("depth", DEPTHS)
def test_one_deep_graph(depth):
    x = data([0, 1])
    for _ in range(depth):
        x = apply("not", x)
    lines = format_graph(Graph.of([x])).count("\n")
    assert (lines, read(x).tolist()) == (depth + 1, [0, 1])


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_chain_that_is_never_read_compiles_a_bounded_amount(depth):
    def run(steps):
        x = ty.asarray([0, 1], device="cpu")
        for _ in range(steps):
            x = (x + 3) % 1009
        assert x.tolist() == [3 * steps % 1009, (1 + 3 * steps) % 1009]

    run(2_000)
    before = ty.metrics()
    run(depth)
    work = ty.metrics() - before
    assert work.programs_built <= 3
    assert work.programs_run > 1


@pytest.mark.parametrize("body", [2, 7])
def test_a_loop_is_cut_at_points_that_repeat(body):
    step = eval("lambda x: " + "(" * body + "x" + " + 1)" * body)
    x, before = ty.asarray([0], device="reference"), ty.metrics()
    for _ in range(12_000 // body):
        x = step(x)
    work = ty.metrics() - before
    assert x.item() == 12_000 // body * body
    assert work.programs_built <= 2 < work.programs_run


def test_wide_steps_are_flushed_before_the_chain_is_long():
    total, x = ty.asarray([0], device="reference"), ty.asarray([1], device="reference")
    before = ty.metrics()
    for _ in range(500):
        total = total + sum(x * 2 for _ in range(10))
    assert (ty.metrics() - before).programs_run > 0
    assert total.item() == 10_000


@pytest.mark.parametrize("steps", [10_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_loop_that_never_reads_holds_a_bounded_number_of_objects(steps):
    x, a, b = (ty.asarray([each], device="reference") for each in (0.0, 0.5, 1.0))
    peaks = [0] * 5
    for step in range(steps):
        x = x * a + b
        if step % 50 == 0:
            part = 5 * step // steps
            peaks[part] = max(peaks[part], sys.getallocatedblocks())
    assert peaks[-1] - peaks[1] < 5000, peaks
    assert x.item() == 2
