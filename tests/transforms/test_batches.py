"""A function that differentiates takes its batch's size as a symbol from its first trace."""

import collections
import functools
import json

import numpy as np
import pytest

import tarry as ty

pytestmark = pytest.mark.usefixtures("on_reference")

DATA = np.random.default_rng(0).standard_normal((20, 3)).astype(np.float32)
WEIGHT = np.array([1, -2, 3], np.float32)


def loss_of(weight, x):
    return ty.sum((ty.reshape(x, (x.shape[0], -1)) @ weight) ** 2) / x.shape[0]


def expected(x):
    x = np.asarray(x).reshape(-1, 3)
    return 2 * x.T @ (x @ WEIGHT) / len(x)


def traces_for(step, batches, passed=lambda x: (x,)):
    before = ty.metrics()
    for x in batches:
        np.testing.assert_allclose(step(*passed(x)).numpy(), expected(x), rtol=1e-5, atol=1e-6)
    return (ty.metrics() - before).traces


def plain_step():
    weight = ty.asarray(WEIGHT)
    return ty.compile(lambda x: ty.grad(loss_of)(weight, x))


CUTS = {
    "arrays": lambda rows: DATA[rows],
    "column-major arrays": lambda rows: np.asfortranarray(DATA[rows]),
    "tensors": lambda rows: ty.asarray(DATA[rows]),
    "reshaped tensors": lambda rows: ty.asarray(DATA[rows].ravel()).reshape(-1, 3),
    "slices": lambda rows: ty.asarray(DATA)[rows],
    "slices of a reshape": lambda rows: ty.asarray(DATA.ravel()).reshape(-1, 3)[rows],
    "some columns": lambda rows: ty.asarray(np.tile(DATA[rows], 2))[:, 3:],
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_one_trace_serves_an_epoch(cut):
    assert traces_for(plain_step(), [cut(slice(k, k + 8)) for k in (0, 8, 16, 0)]) == 1


def test_a_longer_batch_costs_one_more_trace_which_serves_every_size():
    assert traces_for(plain_step(), [DATA[:n] for n in (8, 9, 20, 1, 8)]) == 2


def test_an_empty_batch_is_not_taken_for_a_short_one():
    weight = ty.asarray(WEIGHT)
    step = ty.compile(lambda x: ty.grad(lambda w: ty.sum(x * w) + ty.sum(x[:1] * w))(weight))
    np.testing.assert_allclose(step(DATA[:8]).numpy(), DATA[:8].sum(0) + DATA[0], rtol=1e-5)
    assert step(DATA[:0]).tolist() == [0, 0, 0]


def test_a_gradient_function_that_was_made_beforehand_counts():
    step, weight = ty.compile(ty.grad(loss_of)), ty.asarray(WEIGHT)
    assert traces_for(step, [DATA[:8], DATA[:5]], lambda x: (weight, x)) == 1


def test_a_batch_may_come_in_a_dict_beside_a_dict_of_weights():
    @ty.compile
    def step(weights, batch):
        return ty.grad(lambda each: loss_of(each["w"], batch["x"] * batch["scale"]))(weights)["w"]

    def passed(x):
        weights = {"w": ty.asarray(WEIGHT), "other": ty.ones(8)}
        return weights, {"x": x, "scale": np.ones((len(x), 1), np.float32)}

    assert traces_for(step, [DATA[:8], DATA[:5]], passed) == 1


def test_weights_keep_their_sizes_and_so_does_all_in_a_function_with_no_gradient():
    for function in (ty.grad(lambda x: ty.sum(x * x)), lambda x: x * x):
        compiled = ty.compile(function)
        compiled(DATA)
        assert compiled._last_program().job.graph.outputs[0].shape == DATA.shape


@pytest.mark.parametrize(
    "count",
    [
        len,
        lambda x: json.loads(json.dumps(x.shape))[0],
        lambda x: ty.ones(x.shape[0]).sum().item(),
        lambda x: np.random.default_rng(0).permutation(x.shape[0]).size,
        lambda x: x.shape[0] if type(x.shape[0]) is int else 1,
    ],
    ids=["len", "a plain int", "a value", "another error", "its type"],
)
def test_a_step_that_needs_the_size_itself_still_works_and_runs_once(count):
    weight, state = ty.asarray(WEIGHT), {"turn": 0, "seen": []}

    @ty.compile
    def step(x):
        state["turn"] += 1
        state["seen"].append(state["turn"])
        return ty.grad(lambda w: ty.sum((x @ w) ** 2))(weight) / count(x)

    traces_for(step, [DATA[:8]])
    assert state == {"turn": 1, "seen": [1]}


def test_an_abandoned_trace_leaves_no_side_effect_of_any_kind():
    class Counter:
        __slots__ = ("first",)
        calls = 0

    weight, counter, counts = ty.asarray(WEIGHT), Counter(), np.zeros(2)
    queue, seen, table, text = collections.deque(), set(), {"old": 1}, bytearray()

    @ty.compile
    def step(x):
        counter.first = getattr(counter, "first", 0) + 1
        Counter.calls += 1
        counts[1] += 1
        queue.append(len(queue))
        seen.add(len(seen))
        text.extend(b"a")
        table[len(table)] = table.pop("old")
        return ty.grad(loss_of)(weight, x) + 0 * len(json.dumps(x.shape))

    assert traces_for(step, [DATA[:8]]) == 2
    assert (counter.first, Counter.calls, counts.tolist()) == (1, 1, [0, 1])
    assert (list(queue), seen, table, text) == ([0], {0}, {0: 1}, b"a")


KEPT = {
    "a size": (lambda x: x.shape[0], 8),
    "a shape": (lambda x: x.shape, [8, 3]),
    "a fraction": (lambda x: 1 / x.shape[0], 0.125),
    "a tensor": (lambda x: ty.ones(x.shape[0]), [1] * 8),
}


@pytest.mark.parametrize("is_hidden", [False, True], ids=["in a list", "in a cache"])
@pytest.mark.parametrize(("make", "value"), KEPT.values(), ids=KEPT)
def test_what_a_step_keeps_of_its_first_batch_is_plain(make, value, is_hidden):
    weight, kept = ty.asarray(WEIGHT), []
    holder = functools.cache(list) if is_hidden else lambda: kept

    @ty.compile
    def step(x):
        if not holder():
            holder().append(make(x))
        return ty.grad(loss_of)(weight, x)

    traces_for(step, [DATA[:8], DATA[:8]])
    assert json.loads(json.dumps(holder(), default=ty.Tensor.tolist)) == [value]


def test_views_of_one_batch_in_two_shapes_agree():
    weight = ty.asarray(WEIGHT)
    step = ty.compile(lambda x, flat: ty.grad(loss_of)(weight, x) + 0 * ty.sum(flat))
    batches = [ty.asarray(DATA[:n]) for n in (8, 5, 3)]
    assert traces_for(step, batches, lambda x: (x, x.reshape(-1))) == 2


def test_a_mistake_is_reported_with_the_real_sizes():
    with pytest.raises(ty.ShapeError, match=r"\(8, 2\)"):
        plain_step()(DATA[:8, :2].copy())
