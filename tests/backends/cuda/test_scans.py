"""Running folds, by warps, by single threads and in blocks."""

import numpy as np
import pytest

import tarry as ty
from tarry.core.dtypes import int64
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tests.support.gpu import planned
from tests.support.gpu.programs import check, strategies, whole_numbers

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "axis", "launches"),
    [
        ((5, 77), 1, 1),
        ((5001,), 0, 3),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((1, 3), 0, 1),
                ((37, 600), 1, 1),
                ((3000, 6), 1, 1),
                ((3, 5000), 1, 3),
                ((3000, 3), 0, 3),
                ((30, 600), 0, 1),
                ((2, 150, 900), 1, 3),
            ]
        ),
    ],
)
def test_sums(shape, axis, launches):
    made = check(lambda x: ty.cumulative_sum(x * 2, axis=axis), *whole_numbers(shape), donate=True)
    assert len(strategies(made)) == launches


@slow
@pytest.mark.parametrize("dtype", [ty.int8, ty.uint64, ty.bool], ids=str)
def test_products_wrap(dtype):
    (x,) = whole_numbers((2, 2500), dtype=np.int64, low=0, high=50)
    check(lambda x: ty.cumulative_prod(x, axis=1, dtype=dtype), 2 * x + 1)


@slow
def test_symbolic_lengths():
    length = Symbol("length", hint=100_000)
    x = build.parameter(0, (length,), int64)
    graph = Graph.of([build.scan(x, 0, combiners.folding(primitives.ADD, int64))])
    planned.compare(graph, [{length: each} for each in (0, 1, 512, 513, 3000)])
