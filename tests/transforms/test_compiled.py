import copy
import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty


@dataclasses.dataclass
class State:
    total: ty.Tensor
    rate: float

    @ty.compile
    def step(self, x):
        self.total += x * self.rate


def test_containers_keywords_and_numbers_pass_in_and_out(traces):
    @ty.compile
    def function(state, *, parts, label):
        return {"sum": State(state.total + parts["a"][0], state.rate * 2), label: [None, 3]}

    for rate in (0.5, 0.25):
        made = function(State(ty.ones(2), rate), parts={"a": [ty.ones(2)]}, label="rest")
        assert (made["sum"].total.tolist(), made["rest"]) == ([2, 2], [None, 3])
        assert (type(made["sum"].rate), made["sum"].rate) == (float, rate * 2)
    assert traces() == 1


def test_methods_callable_objects_and_nesting():
    class Scale:
        factor = 3

        def __call__(self, x):
            return x * self.factor

    inner, state = ty.compile(Scale()), State(ty.zeros(2), 2.0)
    outer = ty.compile(lambda x: state.step(inner(x)))
    outer(ty.ones(2))
    Scale.factor, state.rate = 5, 1.0
    outer(ty.ones(2))
    state.step(ty.ones(2))
    assert state.total.tolist() == [12, 12]
    assert copy.deepcopy(inner)(ty.ones(2)).tolist() == [5, 5]


def test_a_cache_is_written_in_place_at_any_position(traces):
    @ty.compile
    def append(cache, row, position):
        cache[position] = row
        return ty.sum(cache[: position + 1, 0])

    cache, row = ty.zeros((4096, 64)), ty.ones(64)
    append(cache, row, 0)
    before = ty.metrics()
    assert [append(cache, row, k).item() for k in range(1, 20)] == list(range(2, 21))
    assert (ty.metrics() - before).bytes_allocated < cache.size
    assert traces() == 1
    snapshot, pending = cache.numpy(), cache[20] + 5
    append(cache, row, 20)
    assert (snapshot[20, 0], pending[0].item(), cache[20, 0].item()) == (0, 5, 1)
    with pytest.raises(IndexError):
        append(cache, row, 4096)


def test_aliasing_among_arguments_and_captured_tensors(on_reference):
    held = ty.ones(4)

    def function(p, q):
        p += 1
        return p * q + ty.sum(held)

    def calls(function):
        held[...] = 1
        x = ty.ones(4)
        pairs = [(ty.ones(3), ty.ones(3)), (x[:3], x[1:]), (x, x), (ty.ones(4), ty.ones(4))]
        pairs += [(held, x), (x, held), (held[1:], x[1:]), (held.reshape(2, 2), ty.ones((2, 2)))]
        return [function(*pair).tolist() for pair in pairs * 2], x.tolist(), held.tolist()

    assert calls(ty.compile(function)) == calls(function)


def test_results_alias_what_they_would_uncompiled(on_reference, traces):
    @ty.compile
    def function(x):
        y = x + 1
        return x.T[1], y, y[0], x.copy(), ty.zeros(2)

    for x in (ty.zeros((2, 2)), ty.zeros(4).reshape(2, 2), ty.zeros((2, 1, 2))[:, 0]):
        column, y, row, copied, zeros = function(x)
        for each in (column, row, copied, zeros):
            each += 5
        assert (x.tolist(), y.tolist()) == ([[0, 5], [0, 5]], [[6, 6], [1, 1]])
        assert zeros.tolist() == [5, 5]
    assert traces() == 1


@pytest.mark.parametrize("eager", [False, True])
def test_numpy_arguments_are_read_and_written_but_not_kept(eager):
    @ty.compile
    def function(source, target):
        target[0] += source[0]
        return source, source.copy()

    source, whole = np.arange(6.0).reshape(3, 2).T, np.zeros((2, 6))
    with ty.options(eager=eager):
        results = function(source, whole[:, ::2])
    source[...] = -1
    assert whole[0].tolist() == [0, 0, 2, 0, 4, 0]
    assert [each.tolist() for each in results] == [[[0, 2, 4], [1, 3, 5]]] * 2


def test_a_write_that_could_not_reach_its_array_is_refused(on_reference):
    function = ty.compile(lambda a, b: ty.add(a, b, out=a))
    array = np.ones(4)
    with pytest.raises(ty.TraceError, match="overlaps"):
        function(array[1:], array[:-1])
    with pytest.raises(ty.ArgumentError, match="read-only"):
        function(ty.ones(4).numpy(), array)
    assert array.tolist() == [1] * 4


def test_a_bad_index_raises_from_the_call_and_loses_nothing():
    table, total = ty.asarray([1.0, 2.0]), ty.asarray([0.0])

    @ty.compile
    def add(ids):
        total[...] += table[ids]

    add(np.array([1]))
    with pytest.raises(IndexError, match=r"table\[ids\]"):
        add(np.array([2]))
    add(np.array([-2]))
    assert total.tolist() == [3]


@pytest.mark.parametrize("read", [bool, int, float, ty.Tensor.tolist, np.asarray])
def test_reading_a_traced_tensor_shows_the_way_out(read):
    with pytest.raises(ty.TraceError, match=r"ty\.where"):
        ty.compile(lambda x: read(x + 1))(ty.ones(()))


def test_constants_can_be_read_and_printing_warns(on_reference, capsys):
    @ty.compile
    def function(x):
        print(x)
        return x * int(ty.sum(ty.arange(4)))

    with pytest.warns(UserWarning, match="traced"):
        assert function(ty.ones(2)).tolist() == [6, 6]
    assert "shape=(2,)" in capsys.readouterr().out


def test_what_a_call_could_not_repeat_is_refused():
    class Box:
        def __init__(self, value):
            self.value = value

    with pytest.raises(ty.TraceError, match="changes a list"):
        ty.compile(lambda parts: parts.append(parts[0] + 1))([ty.ones(1)])
    with pytest.raises(ty.TraceError, match="in a Box"):
        ty.compile(lambda x: Box(x + 1))(ty.ones(1))
    with pytest.raises(ty.TraceError, match="in a Box"):
        ty.compile(lambda n: Box(n + 1))(3)
    with pytest.raises(ty.TraceError, match="in a generator"):
        ty.compile(lambda x: (x + k for k in range(2)))(ty.ones(1))


def test_an_object_argument_is_not_kept_alive(on_reference):
    class Model:
        def __init__(self):
            self.weight = ty.ones(2)

    function, model = ty.compile(lambda model: model.weight * 2), Model()
    function(model)
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_threads_share_a_function_and_its_weights(traces):
    weights = ty.arange(8.0)
    function = ty.compile(lambda x, scale: ty.sum(x * weights) * scale)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda k: function(ty.ones(8), float(k)).item(), range(64)))
    assert (found, traces()) == ([28.0 * k for k in range(64)], 1)


def test_a_cache_is_written_in_place_at_a_tensors_position():
    @ty.compile
    def append(cache, row, position):
        cache[:, position] = row

    cache, row = ty.zeros((2, 4096, 16)), ty.ones((2, 16))
    append(cache, row, ty.asarray(0))
    before = ty.metrics()
    for position in (5, -1):
        append(cache, row, ty.asarray(position))
    assert (ty.metrics() - before).bytes_allocated < 4096
    with pytest.raises(IndexError):
        append(cache, row, ty.asarray(4096))
    assert np.flatnonzero(cache.numpy()[1, :, 0]).tolist() == [0, 5, 4095]


def test_shared_memory_is_read_and_written_at_each_call():
    array = np.zeros(3)
    shared = ty.from_dlpack(array)
    function = ty.compile(lambda x: (ty.add(shared, x, out=shared), x.copy())[1])
    other = np.ones(3)
    kept = function(ty.from_dlpack(other))
    other[...] = 5
    function(other)
    assert (array.tolist(), kept.tolist()) == ([6] * 3, [1] * 3)
    with pytest.raises(ty.TraceError, match="overlaps"):
        function(array[::-1])


def test_eight_threads_share_a_function_while_it_generalises():
    weights = ty.arange(64.0)

    @ty.compile
    def function(x, total, offset):
        total += ty.sum(x * weights[offset : offset + x.shape[0]])

    def work(thread):
        total = ty.zeros(())
        for step in range(40):
            function(ty.ones(step % 9), total, thread)
        return total.item()

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(work, range(8)))
    assert found == [sum(sum(range(k, k + step % 9)) for step in range(40)) for k in range(8)]


def test_the_key_misses_nothing(on_reference):
    function = ty.compile(lambda x, a: (x + a) * 0.1)
    x = ty.asarray([1], dtype=ty.int8)
    for changes in ({}, {"default_float": ty.float64}, {"promotion": "torch"}, {}):
        for a in (1, 1.0, True, ty.asarray(1), ty.asarray(1.0).stored_as(ty.float16)):
            with ty.options(**changes):
                found, expected = function(x, a), (x + a) * 0.1
            assert (found.dtype, found.item()) == (expected.dtype, expected.item())
    inverse = ty.compile(lambda a: 1 / ty.asarray(a))
    assert [inverse(a).item() for a in (0.0, -0.0)] == [np.inf, -np.inf]


def test_the_log_gives_the_line_and_what_differs(on_reference, monkeypatch, capsys):
    monkeypatch.setenv("TARRY_LOG", "compile")
    mode = "a"

    @ty.compile
    def step(x, k, flag=True):
        return x + len(mode) if k < 5 else x

    step(ty.ones(2), 1)
    step(ty.ones(3), 1)
    step(ty.ones(3), 7)
    step(ty.arange(3), 7)
    mode = "bb"
    step(ty.arange(3), 7)
    step(ty.arange(3), 7, flag=False)
    lines = [line for line in capsys.readouterr().err.splitlines() if "tracing step" in line]
    expected = [
        "the first call",
        "x was float32[2] on reference and is float32[3] on reference",
        "assumed i0 <= 4, and i0 (k) is 7",
        "and is int64[3] on reference",
        "mode was 'a' and is 'bb'",
        "flag was absent and is False",
    ]
    for line, text in zip(lines, expected, strict=True):
        assert line.startswith("tarry: test_compiled.py:") and line.endswith(text)


def test_dtypes_and_devices_pass_in_and_out_as_themselves(on_reference):
    function = ty.compile(lambda x, dtype, device: (x.astype(dtype), dtype, device))
    x = ty.ones(1)
    for dtype in (ty.int8, ty.float64):
        cast, same, device = function(x, dtype, x.device)
        assert cast.dtype is same is dtype and device is x.device


def test_repeating_a_plain_call_notices_everything_that_the_first_would(on_reference):
    weight, offset = ty.ones(2), 1.0

    def function(a, b):
        return a * weight + offset, ty.sum(b) * b.shape[0]

    def check(*args):
        for _ in range(3):
            ty.eval(args)
            found, expected = compiled(*args), function(*args)
            assert [(x.dtype, x.tolist()) for x in found] == [
                (x.dtype, x.tolist()) for x in expected
            ]

    compiled, x = ty.compile(function), ty.arange(2.0)
    for b in (ty.ones(2), x, ty.ones(3), ty.ones(4), ty.arange(4), ty.arange(8)[::2]):
        check(x, b)
        weight += 1
        check(x, b)
        weight, offset = weight * 2, offset + (b.size == 4)
        check(x, b)


def test_tracing_leaves_no_cycle_that_holds_the_arguments():
    def bump(x):
        x += 1

    x, compiled = ty.zeros(2), ty.compile(bump)
    storage = weakref.ref(x._storage)
    gc.disable()
    try:
        compiled(x)
        del x
        assert storage() is None
    finally:
        gc.enable()
