import math
import operator

import numpy as np
import pytest

import tarry as ty
from tarry.frontend import replay, storage
from tarry.frontend.declaration import REGISTRY
from tarry.ir.graph import survey
from tarry.ir.primitives import SCALAR

# The first call is recorded as usual, the second is rehearsed, and the third only replayed.
CALLS = range(3)
LAYOUTS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[::-1, 1:],
    "narrow": lambda x: x.stored_as(ty.bfloat16).eval() if x.dtype is ty.float32 else x,
}


@pytest.fixture(autouse=True)
def _nothing_learnt():
    replay._recipes.clear()
    replay._met_once.clear()


def square(dtype=ty.float32):
    return ty.asarray(np.arange(9).reshape(3, 3) % 4, dtype=dtype).eval()


def recorded(x):
    """All that an operation decides of its result."""
    nodes, key = survey([x._storage.node])
    scalars = [repr(node.payload) for node in nodes if node.primitive is SCALAR]
    lines = [str(x._source), *(str(node.source) for node in nodes if node.operands)]
    return key, scalars, lines, nodes[0].depth, x._view, x.shape, x.dtype, x.device


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [ty.float32, ty.int16])
def test_a_replay_records_just_what_the_operation_does(layout, dtype):
    compared = 0
    for name, declared in REGISTRY.items():
        if "." in name or not declared.dtypes:
            continue
        seen = []
        for _ in CALLS:
            operands = [LAYOUTS[layout](square(dtype)) for _ in declared.dtypes]
            try:
                made = declared.function(*operands)
            except (ty.TarryError, TypeError):
                break
            if isinstance(made, ty.Tensor):
                seen.append(recorded(made))
        assert seen[1:] == seen[:-1], name
        compared += bool(seen)
    assert compared > 80
    assert sum(map(bool, replay._recipes.values())) > 80


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: operator.iadd(x, y),
        lambda x, y: operator.imul(x, x),
        lambda x, y: operator.setitem(x, 0, 7),
        lambda x, y: operator.setitem(x, slice(1, None), y[:-1]),
        lambda x, y: operator.setitem(x, slice(1, None), x[:-1]),
        lambda x, y: operator.setitem(x, 1, operator.iadd(x[1], 2)),
        lambda x, y: ty.exp(y, out=x),
    ],
)
def test_a_replayed_write_is_the_write(layout, write):
    seen = []
    for _ in CALLS:
        x, y = (LAYOUTS[layout](square()) for _ in "xy")
        returned = write(x, y)
        seen.append((recorded(x), returned is x, x.tolist(), y.tolist()))
    assert seen[1:] == seen[:-1]


def test_equal_numbers_that_differ_are_told_apart():
    for _ in CALLS:
        x = ty.ones(1, dtype=ty.int8)
        assert [(x * each).dtype for each in (1, 1.0, True)] == [ty.int8, ty.float32, ty.int8]
        assert [(1 / (x * each)).item() for each in (0.0, -0.0)] == [math.inf, -math.inf]
        assert [x[each].shape for each in (0, False, (0,), [0])] == [(), (0, 1), (), (1,)]
        assert x[:1].shape == (1,)
    with pytest.raises(ty.DTypeError):
        x[:1.0]


def test_what_was_learnt_from_one_tensor_twice_serves_two():
    x, y = ty.asarray([2]), ty.asarray([3])
    assert [(x * x).item() for _ in CALLS] + [(x * y).item()] == [4, 4, 4, 6]


def test_options_names_and_resizing_are_heeded():
    x, out = ty.arange(2), ty.zeros(0)
    for _ in CALLS:
        assert ((x / 2).dtype, (out + 1).shape) == (ty.float32, (0,))
    with ty.options(default_float=ty.float64):
        assert (x / 2).dtype is ty.float64
    with ty.options(eager=True):
        assert not any(storage.is_pending((x / 2)._storage) for _ in CALLS)
    x.axis_names = ("time",)
    assert (x / 2).axis_names == ("time",)
    ty.add(x, 1, out=out)
    assert (out + 1).tolist() == [2, 3]


def test_a_replayed_result_knows_its_own_line():
    x = ty.ones(2)
    for _ in CALLS:
        x + 1
    late = x + 1
    with pytest.raises(ty.ShapeError, match=r"late = x \+ 1"):
        late + ty.ones(3)


def test_known_indices_are_still_checked_at_the_call():
    x = ty.arange(3)
    for _ in CALLS:
        x[ty.asarray([2])]
    with pytest.raises(IndexError):
        x[ty.asarray([3])]


def test_shared_memory_is_read_and_written_at_its_line():
    for _ in CALLS:
        x = ty.asarray([1.0, 2.0])
        x + 1
        x[:1] = 5
    array = np.from_dlpack(x)
    before = x + 1
    array[:] = 0
    x[:1] = 5
    assert (before.tolist(), array.tolist()) == ([6, 3], [5, 0])


def test_calls_that_never_recur_are_forgotten(monkeypatch):
    monkeypatch.setattr(replay, "MAX_CALLS", 16)
    x = ty.ones(1)
    for number in range(200):
        x + number // 2
    assert max(len(replay._recipes), len(replay._met_once)) <= 16


def test_an_operator_takes_its_operand_by_name():
    assert [ty.ones(1).__sub__(other=3).item() for _ in CALLS] == [-2] * 3
