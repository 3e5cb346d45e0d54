import numpy as np
import pytest

import tarry as ty
from tarry import nn


@pytest.mark.parametrize("kind", ["uniform", "normal"])
@pytest.mark.parametrize(
    ("family", "options", "variance"),
    [
        ("xavier", {"gain": 2.0}, 4 * 2 / (450 + 900)),
        ("kaiming", {}, 2 / 450),
        ("kaiming", {"a": 2.0, "mode": "fan_out"}, 2 / 5 / 900),
        ("kaiming", {"nonlinearity": "tanh"}, 25 / 9 / 450),
    ],
)
def test_the_variance_and_the_shape_of_the_distribution(family, options, variance, kind):
    ty.random.seed(0)
    layer = nn.Conv2d(50, 100, 3)
    assert getattr(nn.init, f"{family}_{kind}_")(layer.weight, **options) is layer.weight
    values = layer.weight.numpy() / variance**0.5
    moments = [values.mean(), (values**2).mean(), (values**4).mean() / 3]
    np.testing.assert_allclose(moments, [0, 1, 1 if kind == "normal" else 0.6], atol=0.04)


def test_mistakes():
    with pytest.raises(ty.DTypeError, match=r"such as layer\.weight"):
        nn.init.normal_(nn.Linear(2, 2))
    with pytest.raises(ty.ShapeError, match=r"\(out, in, \*window\)"):
        nn.init.xavier_uniform_(ty.zeros(3))
    with pytest.raises(ty.ArgumentError, match="'fan_in' or 'fan_out'"):
        nn.init.kaiming_normal_(ty.zeros((2, 2)), mode="fan")
    with pytest.raises(ty.ArgumentError, match="write nonlinearity='relu'"):
        nn.init.kaiming_normal_(ty.zeros((2, 2)), "relu")
    with pytest.raises(ty.ArgumentError, match=r"calculate_gain\('relu'\)"):
        nn.init.xavier_normal_(ty.zeros((2, 2)), "relu")
