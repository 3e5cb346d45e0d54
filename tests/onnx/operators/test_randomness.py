import numpy as np
import pytest

import tarry as ty

pytest.importorskip("onnx")

from tarry.onnx import backend
from tests.onnx.operators.nodes import Node, run

CHANCES = np.full((1, 4000), 0.2, np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [1, 4000], "mean": 3.0, "scale": 0.5}, 3, 0.5),
        ("RandomNormalLike", [CHANCES], {}, 0, 1),
        ("RandomUniform", [], {"shape": [1, 4000], "low": -1.0}, 0, 3**-0.5),
        ("RandomUniformLike", [CHANCES], {"high": 2.0}, 1, 3**-0.5),
        ("Bernoulli", [CHANCES], {}, 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[1, 4]]))], {"sample_size": 4000}, 0.8, 0.4),
    ],
)
def test_each_call_draws_afresh_and_a_seed_repeats_it(
    operator, inputs, attributes, mean, deviation
):
    prepared = backend.prepare(Node(operator, 22, inputs, attributes).model(), "reference")
    ty.random.seed(0)
    (first,), (second,) = prepared.run(inputs), prepared.run(inputs)
    assert first.shape == (1, 4000) and not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.05)
    ty.random.seed(0)
    np.testing.assert_array_equal(prepared.run(inputs)[0], first)


def test_a_seed_is_refused_rather_than_ignored():
    with pytest.raises(ty.ModelError, match="RandomNormalLike with a seed"):
        run("RandomNormalLike", 22, CHANCES, seed=1.0)
