import numpy as np
import pytest

import tarry as ty
from tarry import nn


def test_named_layers_and_a_new_head():
    model = nn.Sequential({"body": nn.Linear(2, 3), "act": nn.Tanh(), "head": nn.Linear(3, 9)})
    fast, x = ty.compile(model), np.ones((4, 2), np.float32)
    assert fast(x).shape == (4, 9)
    model[-1] = nn.Linear(3, 1, bias=False)
    assert fast(x).shape == (4, 1)
    assert fast(x).tolist() != model.append(nn.Sigmoid())(x).tolist() == fast(x).tolist()
    assert list(model.state_dict()) == ["body.weight", "body.bias", "head.weight"]


def test_a_module_list():
    layers = nn.ModuleList([nn.ReLU()]).append(nn.RMSNorm(2))
    assert (len(layers), list(layers.state_dict())) == (2, ["1.weight"])
    assert list(layers[1:]) == [layers[-1]]
    with pytest.raises(NotImplementedError, match="ModuleList does not define forward"):
        layers(ty.ones(2))


@pytest.mark.parametrize("name", ["forward", "a.b", "_hidden", "", 3])
def test_a_name_that_would_hide_a_layer_is_refused(name):
    with pytest.raises(ty.ArgumentError, match="cannot name a layer"):
        nn.Sequential({name: nn.ReLU()})


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU), ty.DTypeError, r"write ReLU\(\)"),
        (lambda: nn.ModuleList(nn.ReLU()), ty.DTypeError, "a list of modules"),
        (lambda: nn.Sequential(nn.ReLU())[1], ty.IndexingError, "no layer 1: its length is 1"),
        (lambda: nn.ModuleList()[-1], ty.IndexingError, "no layer -1"),
        (lambda: nn.ModuleList().__setitem__(0, nn.ReLU()), ty.IndexingError, "no layer 0"),
        (lambda: nn.Sequential({"act": nn.ReLU()})["act"], ty.DTypeError, "is an attribute"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_an_index_may_be_an_argument_of_a_compiled_function():
    layers = nn.ModuleList([ty.negative, ty.square, ty.sign])
    apply = ty.compile(lambda x, k: layers[k](x))
    assert [apply(ty.asarray(3), k).item() for k in (0, 1, 2, -2)] == [-3, 9, 1, 9]
    assert layers[np.int64(1)] is layers[ty.asarray(1)] is ty.square
