"""Scheduling is linear in the size of a graph. Function calls stand in for time."""

import cProfile

import numpy as np
import pytest

from tarry.ir import build
from tarry.ir.graph import Capture, in_order
from tarry.schedule.scheduler import schedule
from tests.support.nodes import apply, data, total


def chain(x, first):
    return apply("add", apply("multiply", apply("negate", x), first), 1.0)


def normalised(x, first):
    return apply("add", apply("divide", x, build.broadcast(total(x), x.shape)), first)


def calls_to_schedule(step, nodes):
    x = first = data(np.ones((8, 64), np.float32))
    for _ in range(nodes // 4):
        x = step(x, first)
    graph = Capture(in_order([x]), [x]).graph()
    schedule(graph)  # Each distinct kernel is planned once in a process, whatever graph it is in.
    with cProfile.Profile() as profile:
        schedule(graph)
    return sum(each.callcount for each in profile.getstats())


@pytest.mark.parametrize("step", [chain, normalised])
@pytest.mark.parametrize("nodes", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_ten_times_the_nodes_take_about_ten_times_the_work(step, nodes):
    assert calls_to_schedule(step, 10 * nodes) < 12 * calls_to_schedule(step, nodes)
