import numpy as np
import pytest

import tarry as ty
from tarry.schedule import recomputing
from tests.support.counting import arrays


def step(x, weights):
    def loss(weights):
        hidden = x
        for weight in weights:
            hidden = ty.gelu(hidden @ weight)
        return ty.sum(hidden * hidden)

    return ty.grad(loss)(weights)


def gradients_and_bytes(rows):
    x, *weights = map(ty.asarray, arrays((rows, 64), *[(64, 64)] * 16))
    compiled, before = ty.compile(lambda *given: step(*given)), ty.metrics()
    gradients = compiled(x, [(weight / 30).eval() for weight in weights])
    return [each.numpy() for each in gradients], (ty.metrics() - before).bytes_allocated


@pytest.mark.parametrize("rows", [4096, 4099])
def test_an_activation_is_made_again_from_its_input_with_the_same_bits(rows, monkeypatch):
    gradients, used = gradients_and_bytes(rows)
    monkeypatch.setattr(recomputing, "SMALLEST", 1 << 60)
    wanted, used_without = gradients_and_bytes(rows)
    assert used < 0.8 * used_without
    assert np.abs(wanted[0]).max() > 0
    np.testing.assert_array_equal(gradients, wanted)
