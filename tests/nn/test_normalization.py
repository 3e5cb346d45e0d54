import numpy as np
import pytest

import tarry as ty
from tarry import nn


@pytest.mark.parametrize("shape", [(19,), (3, 19)])
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_matches_numpy_in_one_kernel(kind, shape):
    draws, axes = np.random.default_rng(0), tuple(range(-len(shape), 0))
    layer = kind(shape, eps=0.01)
    state = {name: draws.normal(size=shape).astype(np.float32) for name in layer.state_dict()}
    layer.load_state_dict(state)
    x = draws.normal(3, 1, (2, 3, 19)).astype(np.float32)
    before = ty.metrics()
    result = layer(x).numpy()
    if layer.weight.device.kind != "reference":
        assert (ty.metrics() - before).kernels_run == 1

    wide = x.astype(np.float64)
    centred = wide - wide.mean(axes, keepdims=True) if kind is nn.LayerNorm else wide
    unit = centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 0.01)
    np.testing.assert_allclose(result, unit * state["weight"] + state.get("bias", 0), atol=1e-5)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_halves_do_not_overflow(kind):
    result = kind(2)(ty.asarray([1000.0, -1000.0], dtype=ty.float16))
    assert (result.dtype, result.tolist()) == (ty.float16, [1, -1])


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_mistakes_are_explained(kind):
    with pytest.raises(ty.ShapeError, match=r"\(\.\.\., 3\), not \(3, 1\)"):
        kind(3)(ty.ones((3, 1)))
    with pytest.raises(ty.DTypeError, match="floating-point input, not int64"):
        kind(1)(ty.asarray([1]))
    with pytest.raises(ty.ArgumentError, match="at least one axis"):
        kind(())
