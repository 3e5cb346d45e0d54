"""Seeded random graphs, with symbolic sizes and donated inputs, against the reference."""

import pytest

from tarry.backends.cuda.steps import Target
from tests.support.gpu import planned
from tests.support.random_graphs import RandomGraph


def check(seed, target=Target()):  # noqa: B008
    case = RandomGraph(seed)
    runs = [case.some_sizes() for _ in range(2 if case.symbols else 1)]
    planned.compare(case.graph, runs, case.scalars, case.donated, seed % 16 > 0, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_at_their_own_sizes(gpu, seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 50))
def test_with_the_kernels_of_large_sizes(gpu, as_if_large, seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50, 60))
def test_in_pieces(gpu, seed):
    check(seed, Target(index_limit=600))
