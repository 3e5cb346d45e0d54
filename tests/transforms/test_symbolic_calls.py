"""Sizes, ints and floats that change from call to call."""

import math

import numpy as np
import pytest

import tarry as ty

FUNCTIONS = {
    "broadcast": lambda xp, x, k: x + xp.ones((1, 3), dtype=x.dtype) * x[:, :1] + k,
    "mean": lambda xp, x, k: xp.sum(x, axis=0) / (x.shape[0] + 1),
    "slices": lambda xp, x, k: xp.concat([x[k:], x[:-k], x[k::-2], x[1 : k + 1 : 2]]),
    "flip": lambda xp, x, k: xp.flip(x, axis=0) * 2,
    "roll": lambda xp, x, k: xp.roll(x, k, axis=0),
    "reshape": lambda xp, x, k: xp.reshape(x.T, (-1,)) * 2,
    "arange": lambda xp, x, k: xp.arange(k, x.shape[0] * 2, 2) * k,
    "matmul": lambda xp, x, k: xp.tril(x @ x.T, k=k) @ x,
    "two spellings": lambda xp, x, k: x[:k] + xp.ones((x[:k].shape[0] // 1, 1), dtype=x.dtype),
    "meeting sizes": lambda xp, x, k: x + xp.ones((k, 1), dtype=x.dtype),
    "arithmetic": lambda xp, x, k: x * (k // -2 + k % -3 + abs(k) + k**2 + (k & 1) + 2.0**k),
    "branch": lambda xp, x, k: x + 1 if x.shape[0] > k else x - len(x),
    "row": lambda xp, x, k: x[k] + x[k, 1],
    "lookup": lambda xp, x, k: x[xp.arange(2) * k],
    "list": lambda xp, x, k: xp.asarray([k, x.shape[0]]),
    "view": lambda xp, x, k: x[k:].T[::-1],
}


def outcome(function, *arguments):
    try:
        return np.asarray(function(*arguments))
    except (IndexError, ValueError) as error:
        return IndexError if isinstance(error, IndexError) else ValueError


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_order_of_sizes_and_ints_agrees_with_numpy(name, device):
    function, rng = FUNCTIONS[name], np.random.default_rng(1)
    compiled = ty.compile(lambda x, k: function(ty, x, k))
    for _ in range(60):
        rows, k, skipped = (int(each) for each in rng.integers((0, -3, 0), (6, 7, 3)))
        array = rng.integers(-9, 9, (rows + skipped, 3)).astype(np.float64)
        with ty.options(device=device):
            found = outcome(compiled, ty.asarray(array)[skipped:], k)
        expected = outcome(function, np, array[skipped:], k)
        if isinstance(expected, type):
            assert found is expected
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


def test_lengths_scalars_and_offsets_settle_after_two_traces(traces):
    table = ty.arange(300.0)

    @ty.compile
    def step(x, scale, offset):
        assert isinstance(offset, int) and isinstance(scale, float)
        return ty.sum(x * table[offset : offset + x.shape[0]]) * (scale / 2)

    for k, length in enumerate([3, 5, 0, 1, *range(20, 60)]):
        if k == 2:
            before = ty.metrics()
        found = step(np.ones(length, np.float32), float(k), k).item()
        assert found == sum(range(k, k + length)) * k / 2
    assert (traces(), (ty.metrics() - before).kernels_compiled) == (2, 0)


def test_floats_are_worked_out_in_double_precision_and_guarded(on_reference, traces):
    def function(x, a):
        return x * ((a + 1e-12) - a) * 1e12 if a > 0 else x * math.copysign(1, a)

    compiled, x = ty.compile(function), ty.ones(1)
    for a in (1.0, 2.0, 3.0, 0.0, -0.0, 4.0):
        assert compiled(x, a).item() == function(x, a).item()
    assert traces() == 3


def test_numbers_that_python_calls_equal_are_told_apart(on_reference):
    compiled, x = ty.compile(lambda x, a: x * a), ty.asarray([True])
    assert [compiled(x, a).dtype for a in (1, 1.0, True)] == [ty.int64, ty.float32, ty.bool]


def test_errors_of_the_hosts_arithmetic_are_raised_at_each_call(on_reference):
    compiled, x = ty.compile(lambda x, a, n: (x + n) * (1 / a)), ty.ones(1, dtype=ty.int8)
    assert compiled(x, 2.0, 3).item() == 2
    with pytest.raises(ZeroDivisionError):
        compiled(x, 0.0, 3)
    with pytest.raises(OverflowError):
        compiled(x, 2.0, 300)


def test_whether_a_reshape_copies_is_guarded_only_if_it_can_be_seen(on_reference, traces):
    reading = ty.compile(lambda x: x.T.reshape(-1) + 1)
    for rows in (2, 3, 1, 0, 4):
        assert reading(ty.zeros((rows, 3))).tolist() == [1] * 3 * rows
    assert traces() == 2

    @ty.compile
    def writing(x):
        x.T.reshape(-1)[...] = 1

    returning = ty.compile(lambda x: x.T.reshape(-1))
    for rows in (2, 3, 1, 4, 1):
        x, y = ty.zeros((rows, 3)), ty.zeros((rows, 3))
        writing(x)
        returning(y)[...] = 1
        assert x.tolist() == y.tolist() == [[rows == 1] * 3] * rows


def test_numpy_treats_symbolic_numbers_as_the_python_numbers_they_are(on_reference, traces):
    rooted = ty.compile(lambda a: ty.asarray(np.sqrt(a) * np.float64(3)))
    assert [(rooted(a).item(), rooted(a).dtype) for a in (4.0, 9.0)] == [
        (6, ty.float64),
        (9, ty.float64),
    ]
    assert traces() == 1
    scaled = ty.compile(lambda n: ty.asarray(np.ones(1, np.float32) * n))
    assert [(scaled(n).item(), scaled(n).dtype) for n in (2, 3)] == [
        (2, ty.float32),
        (3, ty.float32),
    ]


@pytest.mark.parametrize("first", [1, 3, 16, 5000])
def test_200_lengths_scalars_and_offsets_take_few_kernels(first):
    table = ty.asarray(np.arange(6000, dtype=np.float32) % 7)

    @ty.compile
    def step(x, scale, offset):
        y = x * scale + table[offset : offset + x.shape[0]]
        return ty.sum(y), y[::-1] - scale

    def kernels():
        used = ty.metrics() - before
        return used.kernels_compiled + used.kernels_loaded

    before, lengths = ty.metrics(), [first, *range(199)]
    for k, length in enumerate(lengths):
        total, _ = step(np.ones(length, np.float32), float(k), k)
        assert total.item() == k * length + sum(i % 7 for i in range(k, k + length))
        if k == 0:
            launched = (ty.metrics() - before).kernels_run
    assert kernels() <= 3 * launched
    assert (ty.metrics() - before).traces == 2


def test_masks_work_at_any_count_with_one_trace(traces):
    @ty.compile
    def positive(x):
        chosen = x[x > 0]
        return chosen * 2, chosen.shape[0], ty.zeros(min(chosen.shape[0], 2))

    for values in ([1, -2, 3], [-1, -2, -3], [1, 2, 3]):
        doubled, count, zeros = positive(np.array(values))
        expected = [2 * each for each in values if each > 0]
        assert (doubled.tolist(), count) == (expected, len(expected))
        assert zeros.shape == (min(count, 2),)
    assert traces() == 1
    with pytest.raises(ty.TraceError, match="not known while compiling"):
        ty.compile(lambda x: x if x[x > 0].shape[0] else -x)(ty.ones(2))
