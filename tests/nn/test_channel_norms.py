import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tests.support import windows


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(3, 2, shape).astype(np.float32)


def standardised(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (lambda: nn.BatchNorm2d(6), lambda x: standardised(x, (0, 2, 3))),
        (lambda: nn.InstanceNorm2d(6, affine=True), lambda x: standardised(x, (2, 3))),
        (
            lambda: nn.GroupNorm(2, 6),
            lambda x: standardised(x.reshape(3, 2, -1), 2).reshape(x.shape),
        ),
    ],
)
def test_values_and_memory_order(make, oracle, order):
    layer, x, (weight, bias) = make(), sample(3, 6, 4, 5), sample(2, 6, seed=1)
    layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    found = layer(ty.asarray(x) if order == "C" else windows.channels_last(x))
    assert found.is_contiguous(order)
    wanted = oracle(x) * weight[:, None, None] + bias[:, None, None]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("momentum", [0.25, None])
@pytest.mark.parametrize("compiled", [False, True])
def test_running_statistics_are_updated_in_place_and_then_used(compiled, momentum):
    layer = nn.BatchNorm1d(3, momentum=momentum)
    call, held = ty.compile(layer) if compiled else layer, layer.running_mean
    mean, variance = np.zeros(3), np.ones(3)
    for step, size in enumerate([8, 8, 5, 3, 9], 1):
        x, share = sample(size, 3, seed=step), momentum or 1 / step
        np.testing.assert_allclose(call(x), standardised(x, 0), atol=1e-5)
        mean += share * (x.mean(0) - mean)
        variance += share * (x.var(0, ddof=1) - variance)
    layer.eval()
    np.testing.assert_allclose(call(x), (x - mean) / np.sqrt(variance + 1e-5), atol=1e-5)
    np.testing.assert_allclose(held, mean, rtol=1e-5)
    assert layer.num_batches_tracked.item() == 5


def test_statistics_are_saved_but_are_not_parameters():
    layer = nn.BatchNorm2d(2)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    state = layer.state_dict()
    assert list(state)[2:] == ["running_mean", "running_var", "num_batches_tracked"]
    del state["num_batches_tracked"], state["running_var"]
    assert layer.load_state_dict(state, strict=False).missing_keys == ["running_var"]


def test_halves_far_from_zero_keep_their_variance():
    x = np.array([[2000.0], [2004.0]], np.float16)
    found = nn.BatchNorm1d(1)(x)
    assert (found.dtype, found.tolist()) == (ty.float16, [[-1.0], [1.0]])


def test_mistakes():
    with pytest.raises(ty.ShapeError, match=r"more than one value.*\.eval\(\)"):
        nn.BatchNorm1d(3)(ty.ones((1, 3)))
    with pytest.raises(ty.ShapeError, match=r"\(batch, 3, height, width\), not \(2, 8, 8, 3\)"):
        nn.BatchNorm2d(3)(ty.ones((2, 8, 8, 3)))
    with pytest.raises(ty.ArgumentError, match="multiple of num_groups"):
        nn.GroupNorm(4, 6)
    with pytest.raises(ty.ArgumentError, match="momentum must be from 0 to 1"):
        nn.BatchNorm1d(3, momentum=2)
    with pytest.raises(ty.ArgumentError, match="eps must be a number, at least 0"):
        nn.InstanceNorm1d(3, eps=-1)
