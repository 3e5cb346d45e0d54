"""Folds that threads share: rows, columns and whole arrays."""

import numpy as np
import pytest

import tarry as ty
from benchmarks import workloads
from tarry.core.dtypes import bfloat16, float32
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tests.support.gpu import planned
from tests.support.gpu.programs import calls_of, check, plan, strategies, whole_numbers
from tests.support.nodes import total

slow = pytest.mark.slow


def centred(x, axis=-1):
    d = x - ty.max(x, axis=axis, keepdims=True)
    return d * ty.sum(d, axis=axis, keepdims=True)


@pytest.mark.parametrize(
    "shape",
    [
        (7, 50),
        (700, 24),
        (17, 1001),
        *(pytest.param(each, marks=slow) for each in [(1801, 10), (33, 520), (16, 16384)]),
    ],
)
def test_a_row_kernel_is_one_launch(shape):
    assert strategies(check(centred, *whole_numbers(shape), donate=True)) == ["Rows"]


def test_symbolic_rows_are_right_at_every_length():
    shape = (Symbol("rows", hint=500), Symbol("length", hint=64))
    x = build.parameter(0, shape, float32)
    sums = build.broadcast(build.reshape(total(x, (1,)), (shape[0], 1)), shape)
    graph = Graph.of([build.elementwise(primitives.SUBTRACT, x, sums), total(x, (1,))])
    cases = [(0, 5), (5, 0), (1, 1), (3, 33), (70, 256), (1, 20_000)]
    planned.compare(graph, [dict(zip(shape, case)) for case in cases])


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((40_000,), None, ["Rows", "Rows"]),
        ((900, 24), 0, ["Columns", "Columns"]),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ((3, 20_001), 1, ["Rows", "Points"]),
                ((100, 203), 0, ["Columns"]),
                ((20_000, 3), 0, ["Rows", "Points"]),
                ((5, 40, 100), 1, ["Columns"]),
                ((9, 20, 100), (0, 2), ["Rows"]),
                ((6, 4000), 0, ["Points"]),
            ]
        ),
    ],
)
def test_sums(shape, axis, expected):
    assert strategies(check(lambda x: ty.sum(x, axis=axis), *whole_numbers(shape))) == expected


@slow
@pytest.mark.parametrize(("shape", "axis"), [((2, 20_000), 1), ((600, 40), 0), ((300, 60), 1)])
def test_extremes_keep_nan_and_the_first_of_equals(shape, axis):
    (x,) = whole_numbers(shape)
    x[1, 17] = x[1, 33] = x[-1, 17] = np.nan
    check(lambda x: (ty.argmax(x, axis=axis), ty.min(x, axis=axis)), x)


@slow
@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint64, np.float64, bfloat16.numpy], ids=str
)
def test_accumulators_of_every_width(dtype):
    (x,) = whole_numbers((130, 144), dtype=dtype, low=0, high=200)
    check(lambda x: (ty.max(x, axis=0), ty.min(x[1:], axis=1)), x)


@slow
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 20_000), 1), ((200, 100), 0), ((600, 32), 0), ((20_000,), 0)]
)
def test_stages_with_few_rows_or_down_columns(shape, axis):
    check(lambda x: centred(x, axis), *whole_numbers(shape), donate=True)


def test_a_fold_may_overwrite_what_all_its_threads_read():
    def program(x, centres):
        return ty.min(ty.abs(x[:, None] - centres), axis=1)

    made = check(program, *whole_numbers(70, 100, high=500), donate=True)
    assert strategies(made) == ["Rows"] and made.memory.overwritten


@slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [("nearest_centre", [(1100, 16), (40, 16)]), ("nbody", [(150, 3), (150,)])],
)
def test_folds_within_folds(name, shapes):
    function = workloads.WORKLOADS[name][0]
    check(lambda *each: function(ty, *each), *workloads.inputs(shapes, "float32"), atol=1e-3)


@slow
def test_more_accumulators_than_shared_memory_holds():
    x = build.parameter(0, (40, 16), ty.float64)
    adding = combiners.folding(primitives.ADD, ty.float64)
    for _ in range(8):
        adding = combiners.side_by_side(adding, adding)
        if len(adding.identities) in (64, 256):
            results = build.reduce([x] * len(adding.identities), (0,), adding)
            planned.compare(Graph.of([results[0], results[-1]]), with_nvrtc=True)


def test_rounding_errors_do_not_depend_on_the_order_of_threads():
    x = np.random.default_rng(0).normal(size=40_000).astype(np.float32)
    check(ty.sum, x, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 25,), 0), ((1 << 25, 2), 0), ((4, 1 << 23), 1), ((1 << 19, 64), 0)]
)
def test_a_long_sum_fills_the_gpu_and_no_thread_adds_many(shape, axis):
    first, *_ = calls_of(plan(lambda x: ty.sum(x, axis=axis), shape))
    threads = first.grid[0] * np.prod(first.block)
    assert threads >= 1 << 17 and np.prod(shape) / threads <= 4096
