"""Scatters in parallel give the bits that they give in order, whatever entries collide."""

import numpy as np
import pytest

from tarry.core.dtypes import bfloat16, float32, int8, int32, int64, uint64
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners
from tarry.ir.graph import Graph
from tarry.ir.primitives import ADD, MAXIMUM, MINIMUM, MULTIPLY
from tests.support.gpu import planned
from tests.support.gpu.programs import strategies

slow = pytest.mark.slow


def scattered(shape, axes, entries, dtype, by):
    rest = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    base, values = build.parameter(0, shape, dtype), build.parameter(1, (*entries, *rest), dtype)
    indices = [build.parameter(2 + k, entries, int64) for k in range(len(axes))]
    return build.scatter(base, values, indices, axes, by and combiners.folding(by, dtype))


@pytest.mark.parametrize(
    ("shape", "axes", "entries", "dtype", "by", "strategy"),
    [
        ((50,), (0,), (300,), float32, None, "Unordered"),
        ((9, 12), (0,), (20,), float32, ADD, "Points"),
        ((9, 12), (0,), (200,), float32, ADD, "Runs"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((40, 64), (0,), (300,), float32, None, "Unordered"),
                ((40, 64), (0,), (15, 20), float32, ADD, "Runs"),
                ((7, 5, 6), (0, 2), (100,), int8, None, "Unordered"),
                ((70, 9), (1,), (100,), bfloat16, MAXIMUM, "Runs"),
                ((9000,), (0,), (100,), float32, None, "Runs"),
                ((3,), (0,), (1000,), float32, ADD, "Runs"),
                ((30,), (0,), (100,), int64, MULTIPLY, "Runs"),
                ((30,), (0,), (17_000,), int64, ADD, "Unordered"),
                ((30, 64), (0,), (300,), int32, MINIMUM, "Unordered"),
                ((30,), (0,), (300,), uint64, MAXIMUM, "Unordered"),
                ((3, 20_000), (0,), (5,), float32, ADD, "Points"),
            ]
        ),
    ],
    ids=str,
)
def test_collisions(shape, axes, entries, dtype, by, strategy):
    node, generator = scattered(shape, axes, entries, dtype, by), np.random.default_rng(0)
    # Sums of these round differently in every order.
    arrays = [generator.normal(size=each.shape) * 100 for each in node.operands[:2]]
    arrays = [each if dtype.is_float else each.astype(np.int64) for each in arrays]
    arrays += [generator.integers(0, min(shape[axis], 60), entries) for axis in axes]
    made = planned.compare(Graph.of([node]), donated={0}, arrays=arrays, with_nvrtc=True)
    assert strategies(made)[-1] == strategy
    assert made.memory.overwritten == {0}


@slow
@pytest.mark.parametrize("by", [None, ADD], ids=str)
def test_no_entries_or_empty_ones(by):
    batch, entries = Symbol("batch", hint=2), Symbol("entries")
    node = scattered((batch, 5), (1,), (entries,), float32, by)
    runs = [{batch: rows, entries: count} for rows, count in [(0, 9), (2, 0), (2, 1), (3, 70)]]
    planned.compare(Graph.of([node]), runs)
