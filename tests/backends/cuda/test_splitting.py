"""Index arithmetic has 32 bits, and a launch that would need more is split until it does not."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import generated
from tarry.backends.cuda.planning import plan_program
from tarry.backends.cuda.steps import Target
from tarry.core.dtypes import float32, int64, uint8
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tests.support.gpu import planned
from tests.support.gpu.emulator import GpuError
from tests.support.gpu.machine import needs_emulator
from tests.support.gpu.programs import calls_of, check, whole_numbers
from tests.support.nodes import total

LOW = Target(index_limit=1000)
PROGRAMS = {
    "element-wise": lambda x: x[1:] * 2 + x[0],
    "whole sum": ty.sum,
    "transposed": lambda x: x[:60] + x[:60].T,
    "rows": lambda x: x - ty.max(x, axis=1, keepdims=True),
    "columns": lambda x: ty.sum(x, axis=0),
    "positions": lambda x: ty.argmax(x * ty.iota(x.shape, axis=0)),
    "scan": lambda x: ty.cumulative_sum(x, axis=1),
    "gather": lambda x: x[ty.asarray(np.arange(50) * 7 % 70)],
    "divisions": lambda x: ty.reshape(x[:, 1:], (-1,))[5:] + 1,
}


def is_wide(call):
    return "(uint64)blockIdx" in call.plan.source()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (k > 1)) for k, name in enumerate(PROGRAMS)],
)
def test_pieces_fit_a_lowered_limit(name):
    made = check(PROGRAMS[name], *whole_numbers((70, 60)), target=LOW, donate=True)
    calls = calls_of(made)
    assert len(calls) > len(made.steps) and not any(map(is_wide, calls))


@pytest.mark.slow
def test_a_line_that_cannot_be_split_has_64_bit_indices():
    made = check(lambda x: ty.cumulative_sum(x, axis=1), *whole_numbers((3, 1500)), target=LOW)
    assert all(map(is_wide, calls_of(made)))


@needs_emulator
def test_an_index_beyond_a_lowered_limit_is_caught(monkeypatch):
    monkeypatch.setattr(generated._Prepared, "reach", lambda *_: 0)
    with pytest.raises(GpuError, match="signed overflow"):
        check(PROGRAMS["element-wise"], *whole_numbers((70, 60)), target=LOW)


def test_a_short_fold_may_lie_within_the_blocks_of_another():
    def program(x, w):
        return ty.sum(x[:, :, :3] * ty.max(w, axis=1)[:, None, None], axis=(1, 2))

    check(program, *whole_numbers((40, 3, 200), (40, 6)), target=LOW)


def test_symbolic_sizes_split_when_they_grow():
    rows = Symbol("rows", hint=4)
    graph = Graph.of([total(build.parameter(0, (rows, 40), float32), (1,))])
    made = planned.compare(graph, [{rows: 20}, {rows: 90}], target=LOW)
    assert [len(calls_of(made, {rows: count})) > 1 for count in (20, 90)] == [False, True]


def huge(shape, dtype=uint8):
    return build.parameter(0, shape, dtype)


def greatest(x, axes):
    return build.reduce([x], axes, combiners.folding(primitives.MAXIMUM, x.dtype))[0]


HUGE = {
    "element-wise": build.elementwise(primitives.NEGATE, huge((5 << 30,))),
    "rows": greatest(build.slice_(huge((32770, 65536)), (0, 1), (1, 1), (32770, 65535)), (1,)),
    "columns": greatest(huge((70_000, 70_000)), (0,)),
    "whole": greatest(huge((9 << 30,)), (0,)),
    "transposed": build.transpose(huge((70_000, 70_000)), (1, 0)),
    "scan": build.scan(huge((3 << 30,), int64), 0, combiners.folding(primitives.ADD, int64)),
}


@pytest.mark.parametrize("name", HUGE)
def test_billions_of_elements_take_a_few_launches(name):
    made = plan_program(Graph.of([HUGE[name]]), frozenset(), True, Target())
    calls = calls_of(made)
    assert len(made.steps) < len(calls) <= 20 and not any(map(is_wide, calls))
    assert max(address.offset for call in calls for address in call.addresses) >= 1 << 30


def test_a_size_beyond_any_memory_is_not_split_without_end():
    graph = Graph.of([build.elementwise(primitives.NEGATE, huge((1 << 42,)))])
    (call,) = calls_of(plan_program(graph, frozenset(), True, Target()))
    assert is_wide(call)
