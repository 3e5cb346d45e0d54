"""Nothing recurses over a graph, and no history grows without bound."""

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
