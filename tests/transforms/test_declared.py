"""Declared shapes: one program for every size in bounds."""

import builtins
import math

import numpy as np
import pytest

import tarry as ty
from tarry import nn

N, M = ty.Dim("n"), ty.Dim("m", max=9)
ROWS = ty.InputInfo((N, 3), ty.float64)
VECTOR = ty.InputInfo((N,), ty.float64)


def written(xp, x, k):
    y = x * 1
    y[1:] += y[:-1]
    y[k : k + 2, 1] = -1
    return y


def masked_write(xp, x, k):
    y = x * 1
    y[x[:, 0] > k] = x[x[:, 0] > k] * 2
    y[x > 6] = x[x > 6] + 1
    return y


FUNCTIONS = {
    "broadcast": lambda xp, x, k: x + xp.ones((1, 3), dtype=x.dtype) * x[:, :1] + k,
    "outer": lambda xp, x, k: x[:, None, 0] * x[None, :, 1],
    "reductions": lambda xp, x, k: xp.sum(x, axis=0) + xp.sum(xp.max(x, axis=1, keepdims=True)),
    "slices": lambda xp, x, k: xp.concat([x[k:], x[:-k], x[k::-2], x[1 : k + 1 : 2], x[:4]]),
    "differences": lambda xp, x, k: x[1:] - x[:-1],
    "chained slices": lambda xp, x, k: x[1:][:-1][::2][-3:],
    "writes": written,
    "flip": lambda xp, x, k: xp.flip(x, axis=0) * 2,
    "roll": lambda xp, x, k: xp.roll(x, k, axis=0),
    "flatten": lambda xp, x, k: xp.reshape(x.T, (-1,)),
    "reshape": lambda xp, x, k: xp.reshape(xp.concat([x, x]), (-1, 2, 3)) * 2,
    "arange": lambda xp, x, k: xp.arange(k, x.shape[0] * 2, 2) * k,
    "matmul": lambda xp, x, k: xp.tril(x @ x.T, k=k) @ x,
    "stack": lambda xp, x, k: xp.stack([x, x * 2], axis=1),
    "split": lambda xp, x, k: xp.split(x, [x.shape[0] // 2])[1],
    "sections": lambda xp, x, k: xp.split(xp.concat([x, x + 1]), 2)[1],
    "scan": lambda xp, x, k: xp.cumulative_sum(x, axis=0),
    "sort": lambda xp, x, k: xp.sort(x, axis=0),
    "eye": lambda xp, x, k: xp.eye(x.shape[0], dtype=x.dtype) @ x,
    "tile": lambda xp, x, k: xp.tile(x, (2, 1)),
    "diff": lambda xp, x, k: xp.diff(x, axis=0),
    "lookup": lambda xp, x, k: x[xp.arange(x.shape[0])[::-1]],
    "mask": lambda xp, x, k: x[x[:, 0] > 0] + (x * 2)[x[:, 0] > 0],
    "nonzero": lambda xp, x, k: xp.stack(xp.nonzero(x > k)),
    "count": lambda xp, x, k: xp.sum(x[x > 0][1:]) / (x[x > 0].shape[0] + 0.5),
    "arithmetic": lambda xp, x, k: x * (k // -2 + -k % 3 + abs(k - 2) + k**2 + k / 4 + k**0.5),
    "extrema": lambda xp, x, k: xp.ones(min(x.shape[0], k, 4) + max([k, 2]), dtype=x.dtype),
    "halves": lambda xp, x, k: xp.arange(0, x.shape[0], 0.5, dtype=x.dtype),
    "causal": lambda xp, x, k: xp.where(xp.arange(x.shape[0])[:, None] < x.shape[0] - k, x, 0),
    "masked write": masked_write,
    "rounding": lambda xp, x, k: x[math.floor(k / 3) : math.ceil(x.shape[0] * 0.75)],
}


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program_agrees_with_numpy_at_every_size(name, device, tmp_path):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    with ty.options(device=device):
        compiled = ty.compile(lambda x, k: function(ty, x, k), args=[ROWS, M])
        compiled.save(tmp_path / "file")
        loaded = ty.Executable.load(tmp_path / "file")
    before = ty.metrics()
    for rows in (0, 1, 2, 3, 7, 40):
        for k in (0, 1, 2, 9):
            x = rng.integers(-9, 9, (rows, 3)).astype(np.float64)
            for each in (compiled, loaded):
                np.testing.assert_array_equal(each(x, k).numpy(), function(np, x, k), strict=True)
    used = ty.metrics() - before
    assert (used.traces, used.programs_built, used.kernels_compiled) == (0, 0, 0)


def test_nothing_compiles_for_held_unheld_or_viewed_arguments():
    def step(cache, row, position):
        cache[position] = row
        return ty.sum(cache[: position + 1, 0])

    infos = [ty.InputInfo((ty.Dim("rows", 1), 64)), ty.InputInfo((64,)), ty.Dim("position")]
    compiled = ty.compile(step, args=infos)
    cache, rows = ty.asarray(np.zeros((4096, 64), np.float32)), np.ones((64, 2), np.float32)
    column = ty.asarray(rows)[:, 1]
    before = ty.metrics()
    assert [compiled(cache, column, k).item() for k in range(3)] == [1, 2, 3]
    assert (ty.metrics() - before).bytes_allocated < cache.size
    held = cache.numpy()
    assert compiled(row=rows[:, 0], position=3, cache=cache).item() == 4
    assert (held[3, 0], cache.numpy()[3, 0]) == (0, 1)
    array = np.zeros((64, 1), np.float32)
    compiled(array.T, column, 0)
    assert array.sum() == 64
    used = ty.metrics() - before
    assert (used.traces, used.programs_built, used.kernels_compiled) == (0, 0, 0)
    with pytest.raises(IndexError, match=r"(?s)position is 4096.*cache\[position\] = row"):
        compiled(cache, column, 4096)
    assert cache.numpy().sum() == 4 * 64


@pytest.mark.usefixtures("on_reference")
class TestOnReference:
    def test_comparisons_that_the_bounds_decide_are_bools(self):
        def function(n):
            return n > 1, n <= 8 and not n == 0, n < 2 or n != 9, bool(n), n / 2 >= 1, n + 1 > n  # noqa: SIM201

        assert ty.compile(function, args=[ty.Dim("n", 2, 8)])(5) == (True,) * 6

    def test_sizes_come_back_as_numbers(self):
        compiled = ty.compile(lambda x: (x.shape, x.size / 2, f"{x.shape[0]}"), args=[ROWS])
        assert compiled(np.zeros((5, 3))) == ((5, 3), 7.5, "n")

    @pytest.mark.parametrize(
        "inspect",
        [lambda n: n > 4, lambda n: n == 4, lambda n: not n, lambda n: n / 2 < 3, range, math.sqrt],
    )
    def test_looking_at_an_undecided_size_is_an_error_at_the_line(self, inspect):
        with pytest.raises(ty.TraceError, match="not known while compiling") as caught:
            ty.compile(lambda x: inspect(x.shape[0]), args=[VECTOR])
        assert caught.value.source.file == __file__
        assert type(builtins.min) is type(builtins.max) is type(len)

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (
                (np.ones((9, 3)), np.ones(9), 1),
                "axis 0 of argument x is 9, but b must be from 1 to 8",
            ),
            ((np.ones((2, 4)), np.ones(2), 1), "axis 1 of argument x is 4, but was declared as 3"),
            ((np.ones((2, 3)), np.ones(3), 1), "axis 0 of argument y is 3, but b is 2 in x"),
            ((np.ones((2, 3)), np.ones(2), 10), "argument k is 10, but m must be from 0 to 9"),
            ((np.ones(2), np.ones(2), 1), "argument x has shape"),
            ((np.ones((2, 3), int), np.ones(2), 1), "argument x holds int64"),
            ((np.ones((2, 3)), 1.0, 1), "argument y must be a tensor"),
            ((np.ones((2, 3)), np.ones(2), 1.0), "k must be an integer"),
            ((np.ones((2, 3)), np.ones(2)), "missing a required argument: 'k'"),
        ],
    )
    def test_a_call_outside_the_declaration_names_the_argument(self, arguments, message):
        b = ty.Dim("b", 1, 8)
        infos = [ty.InputInfo((b, 3), ty.float64), ty.InputInfo((b,), ty.float64), M]
        with pytest.raises(ty.TarryError, match=message):
            ty.compile(lambda x, y, k: x.T * y, args=infos)(*arguments)

    @pytest.mark.parametrize(
        "declare",
        [
            lambda: ty.Dim("n", 3, 2),
            lambda: ty.Dim(""),
            lambda: ty.Dim("n", 0.5),
            lambda: ty.InputInfo((-1,)),
            lambda: ty.InputInfo(((4, 2, 8),)),
            lambda: ty.InputInfo((None,)),
            lambda: ty.compile(ty.add, args=[VECTOR, ty.InputInfo((ty.Dim("n", 1),))]),
            lambda: ty.compile(ty.add, args=[VECTOR, 2.0]),
            lambda: ty.compile(ty.abs, args=VECTOR),
        ],
    )
    def test_a_declaration_that_makes_no_sense_is_refused(self, declare):
        with pytest.raises(ty.TarryError):
            declare()

    def test_what_operations_require_of_sizes_is_checked_at_each_call(self):
        triple = ty.InputInfo(((0, 2, 8),), ty.float64)
        add = ty.compile(lambda a, b: (a + b).reshape(-1, 2), args=[triple, triple])
        assert add(np.ones(4), np.ones(4)).tolist() == [[2, 2]] * 2
        with pytest.raises(ty.ShapeError, match=r"a.shape\[0\] is 4 and b.shape\[0\] is 2"):
            add(np.ones(4), np.ones(2))
        with pytest.raises(ty.ShapeError, match="needs mod"):
            add(np.ones(3), np.ones(3))

    def test_containers_and_the_decorator(self):
        @ty.compile(args=[{"a": VECTOR, "b": [VECTOR, M]}])
        def function(parts):
            return {"sum": parts["a"] + parts["b"][0] * parts["b"][1], "label": None}

        x = ty.ones(2, dtype=ty.float64)
        assert function({"b": (x, 3), "a": x})["sum"].tolist() == [4, 4]
        with pytest.raises(ty.DTypeError, match=r"parts\['b'\]\[0\]"):
            function({"a": x})
        assert ty.compile(lambda x: function({"a": x, "b": [x, 1]})["sum"])(x).tolist() == [2, 2]

    def test_written_views_and_aliases(self):
        def add(a, b):
            a += b
            return a

        compiled, x = ty.compile(add, args=[VECTOR] * 2), ty.asarray(np.arange(4.0))
        compiled(x[:2], x[2:])
        compiled(x, np.ones(4))[0] = -1
        assert x.tolist() == [-1, 5, 3, 4]
        with pytest.raises(ty.ArgumentError, match="a shares memory with b"):
            compiled(x[1:], x[:-1])
        assert x.tolist() == [-1, 5, 3, 4]

    def test_it_never_goes_stale(self, traces):
        layer = nn.Linear(3, 2)
        compiled, x = ty.compile(layer, args=[ty.InputInfo((N, 3))]), ty.ones((1, 3))
        layer.weight[...] = 1
        layer.bias = ty.zeros(2)
        assert (compiled(x).tolist(), traces()) == ([[3, 3]], 1)
        layer.bias, layer.weight = None, ty.ones((1, 3))
        assert (compiled(x).tolist(), traces()) == ([[3]], 2)

    def test_state_that_python_advances_is_refused(self):
        position = [0]

        def function(x):
            position[0] += 1
            return x * position[0]

        with pytest.raises(ty.TraceError, match="changes position"):
            ty.compile(function, args=[VECTOR])

    def test_a_measured_size_that_does_not_suit_raises_and_loses_nothing(self):
        total = ty.zeros((), dtype=ty.float64)

        @ty.compile
        def function(x):
            total[...] += 1
            total[...] += x[x > 0][1]

        function(np.array([1.0, -1.0, 2.0]))
        with pytest.raises(IndexError, match="count of selected"):
            function(np.array([1.0, -1.0, -2.0]))
        assert total.item() == 3


def test_a_program_compiled_for_one_thread_runs_on_two_without_compiling():
    with ty.options(threads=1):
        compiled = ty.compile(lambda x: ty.sum(ty.sqrt(x)), args=[VECTOR])
    x, before = np.arange(1e6), ty.metrics()
    with ty.options(threads=1):
        alone = compiled(x).item()
    with ty.options(threads=2):
        assert compiled(x).item() == alone == pytest.approx(np.sqrt(x).sum())
    assert (ty.metrics() - before).kernels_compiled == 0


def test_a_slice_that_may_be_empty_says_how_to_make_it_broadcast(on_reference):
    def shifted(least):
        info = ty.InputInfo((ty.Dim("n", min=least),), ty.int64)
        return ty.compile(lambda x: x - x[:1], args=[info])(np.array([3, 5])).tolist()

    assert shifted(1) == [0, 2]
    with pytest.raises(ty.ShapeError, match="only if n is known to be at least 1"):
        shifted(0)


def test_requirements_that_no_sizes_meet_are_a_shape_error():
    info = ty.InputInfo((ty.Dim("rows", min=1), ty.Dim("columns", min=1)))
    with pytest.raises(ty.ShapeError, match=r"(?s)no sizes.*the need for columns =="):
        ty.compile(lambda x: x + x[:, 3 : x.shape[0]], args=[info])
