import numpy as np
import pytest

import tarry as ty
from tarry import nn

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 3, (4, 5, 3)).astype(np.float32)
LABELS = np.array([[0, 4, -100], [1, 1, 2], [-100, -100, -100], [3, 0, 2]])
WEIGHT = RNG.uniform(0.5, 2, 5).astype(np.float32)
SURPRISES = np.log(np.exp(LOGITS.astype(float)).sum(1, keepdims=True)) - LOGITS


def test_labels_with_weights_smoothing_and_ignored_places():
    chosen = LABELS[:, None] == np.arange(5)[:, None]
    wanted = (chosen * 0.9 + 0.1 / 5) * (LABELS != -100)[:, None]
    losses = (wanted * SURPRISES * WEIGHT[:, None]).sum(1)
    mean = losses.sum() / (chosen * WEIGHT[:, None]).sum()
    for reduction, value in [("none", losses), ("sum", losses.sum()), ("mean", mean)]:
        found = nn.cross_entropy(LOGITS, LABELS, WEIGHT, reduction=reduction, label_smoothing=0.1)
        np.testing.assert_allclose(found, value, rtol=1e-5)


def test_probabilities_with_the_classes_last():
    wanted = RNG.dirichlet(np.ones(5), (4, 3))
    found = nn.cross_entropy(LOGITS.transpose(0, 2, 1), wanted, axis=-1)
    np.testing.assert_allclose(found, (wanted * SURPRISES.transpose(0, 2, 1)).sum(2).mean(), 1e-5)


def test_extreme_logits():
    logits = [[3e38, 0.0, -np.inf], [0.0, 1e4, -np.inf], [np.nan] * 3]
    assert nn.cross_entropy(logits, [0, 0, -100], reduction="none").tolist() == [0, 1e4, 0]
    halves = ty.asarray([[60000.0, -60000.0]], dtype=ty.float16)
    assert nn.cross_entropy(halves, [1]).item() == 120000


@pytest.mark.parametrize("label", [5, -1])
@pytest.mark.parametrize("function", [nn.cross_entropy, ty.compile(nn.cross_entropy)])
def test_a_label_out_of_range_is_an_error(function, label):
    with pytest.raises(IndexError):
        function(ty.zeros((2, 5)), ty.asarray([0, label])).item()


def test_mistakes():
    with pytest.raises(ty.ShapeError, match="pass axis=-1"):
        nn.cross_entropy(ty.zeros((2, 7, 5)), ty.zeros((2, 7), ty.int64))
    with pytest.raises(ty.ShapeError, match=r"integers of shape \(2,\).* not float32"):
        nn.cross_entropy(ty.zeros((2, 5)), ty.zeros(2))
    with pytest.raises(ty.ShapeError, match="each of the 5 classes"):
        nn.cross_entropy(ty.zeros((2, 5)), [0, 1], ty.ones(4))


@pytest.mark.parametrize("prepare", [lambda function: function, ty.compile])
def test_the_gradient_is_the_softmax_less_the_label(prepare):
    is_counted = (LABELS != -100)[:, None]
    wanted = (np.exp(-SURPRISES) - (LABELS[:, None] == np.arange(5)[:, None])) * is_counted
    gradient = prepare(ty.grad(nn.cross_entropy))
    found = gradient(ty.asarray(LOGITS), ty.asarray(LABELS))
    np.testing.assert_allclose(found, wanted / is_counted.sum(), atol=1e-6)
    assert gradient(ty.asarray([[0.0, -ty.inf]]), ty.asarray([0])).tolist() == [[0, 0]]
    assert gradient(ty.zeros((1, 2)), ty.asarray([-100])).tolist() == [[0, 0]]
    with pytest.raises(IndexError):
        gradient(ty.zeros((1, 2)), ty.asarray([2])).tolist()
