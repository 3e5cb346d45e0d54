import numpy as np
import pytest

import tarry as ty
from tarry import nn


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_linear(batch):
    layer, x = nn.Linear(5, 4), normal(*batch, 5)
    expected = x @ layer.weight.numpy().T + layer.bias.numpy()
    np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-6)


def test_embedding():
    layer, ids = nn.Embedding(200, 3), np.array([[0, 127], [4, 4]])
    for dtype in (np.int8, np.uint8, np.int64):
        np.testing.assert_array_equal(layer(ids.astype(dtype)).numpy(), layer.weight.numpy()[ids])
    for wrong in (200, -1):
        with pytest.raises(IndexError):
            layer(ty.asarray([1, wrong])).numpy()


def test_sequential():
    model = nn.Sequential(nn.Linear(3, 4), ty.relu, nn.Linear(4, 2))
    x = normal(5, 3)
    expected = model[-1](np.maximum(model[0](x).numpy(), 0)).numpy()
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-6)
    assert len(model.eval()) == 3 and list(model[1:]) == [ty.relu, model[2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(3, 2)(ty.ones((2, 4))), ValueError, r"\(\.\.\., 3\), not \(2, 4\)"),
        (lambda: nn.Linear(3, 2)(ty.ones(())), ValueError, r"not \(\)"),
        (lambda: nn.Linear(3.0, 2), ValueError, "in_features must be an integer"),
        (lambda: nn.Embedding(-1, 2), ValueError, "num_embeddings must be an integer"),
        (lambda: nn.Embedding(3, 2)(ty.ones(2)), TypeError, "integer ids, not float32"),
        (lambda: nn.Sequential([ty.relu]), TypeError, r"Sequential\(\*layers\)"),
    ],
)
def test_mistakes_are_explained_at_the_callers_line(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert "test_layers.py" in str(caught.value)


@pytest.mark.peers
@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2, bias=False)),
        lambda nn: nn.LayerNorm((3, 4), eps=0.1, bias=False),
        lambda nn: nn.LayerNorm(4, elementwise_affine=False),
        lambda nn: nn.RMSNorm(4),
    ],
)
def test_pytorchs_state_loads_and_means_the_same(make):
    import torch

    theirs, ours, x = make(torch.nn).requires_grad_(False), make(nn), normal(2, 3, 4)
    for parameter in theirs.parameters():
        parameter.copy_(torch.from_numpy(normal(*parameter.shape)))
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    np.testing.assert_allclose(ours(x).numpy(), theirs(torch.from_numpy(x)).numpy(), atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_draws_afresh_from_the_seeded_stream_until_eval(compiled):
    layer, x = nn.Dropout(0.25), ty.full((100, 100), 3.0)
    call = ty.compile(layer) if compiled else layer
    ty.random.seed(0)
    first, second = call(x).numpy(), call(x).numpy()
    assert np.unique(first).tolist() == [0, 4]
    assert (first == 0).mean() == pytest.approx(1 / 4, abs=0.02)
    assert (first + second == 0).mean() == pytest.approx(1 / 16, abs=0.01)
    ty.random.seed(0)
    np.testing.assert_array_equal(layer(x), first)
    layer.eval()
    np.testing.assert_array_equal(call(x), np.full((100, 100), 3.0))


def test_dropout_of_everything():
    assert nn.Dropout(1.0)(ty.asarray([1.0, ty.inf])).tolist() == [0, 0]
    with pytest.raises(ty.ArgumentError, match="from 0 to 1"):
        nn.Dropout(50)


def test_flatten_is_in_row_major_order_whatever_the_memory_order():
    array = np.arange(24).reshape(2, 3, 4)
    np.testing.assert_array_equal(nn.Flatten()(ty.asarray(array).mT), array.mT.reshape(2, 12))
    assert nn.Flatten(0, -2)(ty.ones((0, 3, 4))).shape == (0, 4)
    with pytest.raises(ty.ShapeError, match="cannot flatten axes 1 to -1"):
        nn.Flatten()(ty.ones(3))


@pytest.mark.parametrize("dtype", [ty.float32, ty.bfloat16])
def test_dropout_in_place_drops_the_same_elements_of_its_input(dtype):
    x = ty.ones(64, dtype)
    ty.random.seed(0)
    wanted = nn.Dropout(0.5)(x).tolist()
    ty.random.seed(0)
    assert nn.Dropout(0.5, inplace=True)(x) is x
    assert x.tolist() == wanted and set(wanted) == {0, 2}


def test_identity_stands_in_for_a_layer_with_any_arguments():
    assert nn.Identity(64, eps=1e-3)(ty.ones(1)).tolist() == [1]


@pytest.mark.parametrize("make", [lambda: nn.Flatten(1.0), lambda: nn.Embedding(4, 2, "pad")])
def test_an_axis_or_a_row_is_an_integer(make):
    with pytest.raises(ty.ArgumentError, match="must be an integer"):
        make()
