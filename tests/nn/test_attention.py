import numpy as np
import pytest

import tarry as ty
from tarry import nn

attention = nn.scaled_dot_product_attention


def operands(heads, queries, keys=5):
    draws = np.random.default_rng(0)
    shapes = [(2, 6, queries, 4), (2, heads, keys, 4), (2, heads, keys, 3)]
    return [draws.normal(size=shape).astype(np.float32) for shape in shapes]


def expected(query, key, value, bias=0.0, scale=0.5):
    key, value = (np.repeat(x, 6 // x.shape[1], axis=1).astype(np.float64) for x in (key, value))
    weights = np.exp(query @ key.mT * scale + bias)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ value


def as_bias(allowed):
    return np.where(allowed, 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize("heads", [6, 2, 1])
def test_grouped_heads(heads):
    inputs = operands(heads, 3)
    result = attention(*inputs, scale=0.3).numpy()
    np.testing.assert_allclose(result, expected(*inputs, scale=0.3), atol=1e-5)


@pytest.mark.parametrize("queries", [5, 3, 1])
def test_causal_queries_are_the_last_positions(queries):
    inputs, bias = operands(2, queries), as_bias(np.tri(5)[-queries:])
    result = attention(*inputs, causal=True).numpy()
    np.testing.assert_allclose(result, expected(*inputs, bias), atol=1e-5)


def test_masks_per_head_combine_with_causal_and_a_blind_query_gives_zeros():
    inputs = operands(2, 5)
    allowed = np.random.default_rng(1).random((6, 5, 5)) < 0.6
    allowed[4, 2] = False
    reference = expected(*inputs, as_bias(allowed * np.tri(5)))
    for mask in (allowed, as_bias(allowed)):
        result = attention(*inputs, mask, causal=True).numpy()
        np.testing.assert_allclose(result, reference, atol=1e-5)
        assert not result[:, 4, 2].any()


def test_a_mask_does_not_hide_nan():
    query, key, value = operands(6, 1)
    key[0, 0, 0, 0] = np.nan
    result = attention(query, key, value, np.ones(5, bool)).numpy()
    assert np.isnan(result[0, 0]).all() and np.isfinite(result[1]).all()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4,), (4,), (4,)], {}, "each needs a length and a width"),
        ([(2, 4), (2, 3), (2, 3)], {}, "differ in width"),
        ([(2, 4), (2, 4), (3, 4)], {}, "differ in length"),
        ([(3, 2, 4), (2, 2, 4), (2, 2, 4)], {}, "not a multiple"),
        ([(3, 4), (2, 4), (2, 4)], {"causal": True}, "at least as many keys as queries"),
        ([(2, 4)] * 3, {"mask": np.ones(3, bool)}, r"shape \(3,\) does not broadcast"),
        ([(2, 4)] * 3, {"mask": np.ones((2, 2, 2), bool)}, "does not broadcast"),
        ([(2, 4)] * 3, {"mask": np.ones(2, int)}, "pass `mask != 0`"),
    ],
)
def test_mistakes_are_explained(shapes, options, message):
    with pytest.raises(ty.TarryError, match=message):
        attention(*map(ty.ones, shapes), **options)


@pytest.mark.parametrize(
    ("heads", "causal", "mask"),
    [(2, True, None), (2, False, bool), (1, False, np.float32), (1, True, bool)],
)
def test_memory_is_linear_in_the_sequence(heads, causal, mask):
    def bytes_for(length):
        query, key = (ty.asarray(np.ones((1, n, length, 8), np.float32)) for n in (2, heads))
        given = mask and ty.asarray(np.ones((length, length) if heads == 2 else length, mask))
        before = ty.metrics()
        attention(query, key, key, given, causal=causal).eval()
        return (ty.metrics() - before).bytes_allocated

    with ty.options(threads=1):
        short, long = bytes_for(1024), bytes_for(4096)
    assert long < 6 * short and long < 4096 * 4096 * 4 / 4


@pytest.mark.parametrize("position", [0, 37])
def test_rotary_embedding_multiplies_pairs_by_a_complex_unit(position):
    x = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    angles = np.outer(np.arange(5) + position, 100.0 ** -(np.arange(4) / 4))
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    rotary = nn.RotaryEmbedding(8, base=100.0)
    result = rotary(x, position).numpy()
    np.testing.assert_allclose(result, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)
    assert rotary.state_dict() == {}


def test_rotary_mistakes_are_explained():
    with pytest.raises(ty.ArgumentError, match="must be even"):
        nn.RotaryEmbedding(3)
    with pytest.raises(ty.ShapeError, match="takes 2 frequencies"):
        nn.RotaryEmbedding(4, frequencies=[1.0])
    with pytest.raises(ty.ShapeError, match=r"\(\.\.\., 1, 4\), not \(3, 4\)"):
        nn.RotaryEmbedding(4).at(0, 1)(ty.ones((3, 4)))
