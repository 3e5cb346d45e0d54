"""Random chains of steps. Their gradient does not depend on how or when they are run."""

import numpy as np
import pytest

import tarry as ty
from tarry.frontend import storage
from tests.support.finite_differences import projected

pytestmark = pytest.mark.filterwarnings("ignore:this gradient is zero")


def constant(like):
    """Data that nothing else holds, whose memory evaluation is therefore free to reuse."""
    return ty.asarray(np.cos(np.arange(like.size) + 1.0).reshape(like.shape))


def written(a, key, change):
    a = a * 1
    a[key] = change(a)
    return a


with_rule = ty.custom_vjp(lambda a, k: ty.sin(a) * k, lambda g, _, a, k: (g * ty.cos(a) * k, None))

OF_ANY_SIZE = [
    lambda a: a[::-2],
    lambda a: a[-2:, :3].T,
    lambda a: ty.concat([a[-1:], a[:-1] ** 2, a[:1]]),
    lambda a: ty.concat([a[: a.shape[0] // 2] ** 2, a[a.shape[0] // 2 :]]),
    lambda a: (a[None] @ ty.stack([a.T, a.T * 2]))[1],
    lambda a: a * a[:1] + ty.mean(a, axis=1, keepdims=True),
    lambda a: ty.softmax(a, axis=0),
    lambda a: ty.cumulative_sum(a, axis=0) * ty.roll(a, 1, axis=0),
    lambda a: ty.take_along_axis(a, ty.argmax(a, axis=1, keepdims=True), axis=1) * a,
    lambda a: written(a, slice(1, None), lambda a: a[1:] * a[:-1]),
    lambda a: written(a, a > 0, lambda b: b[a > 0] * 2),
    lambda a: ty.conv(a[None, None], a[None, None, :2, :2], stride=2, padding=1)[0, 0],
    lambda a: ty.avg_pool(a[None, None], 3, stride=2, padding=1)[0, 0],
]
WITH_CONSTANTS = [
    lambda a: a * constant(a),
    lambda a: a @ constant(a).T,
    lambda a: ty.logaddexp(a, constant(a)),
    lambda a: ty.where(constant(a) > 0, a, a[0, 0]),
    lambda a: a[ty.asarray(np.array([0, -1, 0]))],
    lambda a: with_rule(a, constant(a)),
    lambda a: ty.grad(lambda x: ty.sum(ty.sin(x * constant(x)) * a))(a),
]


def chain_gradient(steps, after_each=lambda a: a):
    def function(a):
        for step in steps:
            a = after_each(step(a))
        return a

    return ty.grad(projected(function))


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("seed", range(20))
def test_evaluating_and_flushing_change_nothing(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    steps, a = rng.choice(OF_ANY_SIZE + WITH_CONSTANTS * 2, 4), rng.normal(size=(4, 4))
    expected = chain_gradient(steps)(a).numpy()
    assert_close(chain_gradient(steps, ty.Tensor.eval)(a), expected)
    monkeypatch.setattr(storage, "MAX_DEPTH", 3)
    monkeypatch.setattr(storage, "MAX_LADEN_DEPTH", 1)
    assert_close(chain_gradient(steps)(a), expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_trace_holds_for_sizes_other_than_its_own(seed):
    rng = np.random.default_rng(seed)
    gradient = chain_gradient(rng.choice(OF_ANY_SIZE, 2))
    compiled = ty.compile(gradient)
    for shape in (4, 5), (6, 3), (5, 6), (1, 3), (2, 2), (3, 1):
        a = rng.normal(size=shape)
        assert_close(compiled(a), gradient(a).numpy())
