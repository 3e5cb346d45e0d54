import numpy as np
import pytest

from tarry.models.sampling import Sampler

# Out of order, and far from zero.
ODDS = np.float32([4, 1, 8, 2, 1])
LOGITS = np.log(ODDS) + 500


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "odds"),
    [
        (2.0, None, None, np.sqrt(ODDS)),
        (None, 2, None, [4, 0, 8, 0, 0]),
        (None, 4, None, [4, 1, 8, 2, 0]),
        (None, 10**30, 1, ODDS),
        (None, None, 0.7, [4, 0, 8, 0, 0]),
        (None, None, 0.8, [4, 0, 8, 2, 0]),
        (None, None, 1e-300, [0, 0, 1, 0, 0]),
        # Of the best three, two hold 12/14. When tempered, the best alone holds 64/86.
        (None, 3, 0.8, [4, 0, 8, 0, 0]),
        (0.5, None, 0.7, [0, 0, 1, 0, 0]),
        (1e300, 2, None, [1, 0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, odds):
    sampler = Sampler.of(temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler.draw(LOGITS) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, np.divide(odds, np.sum(odds)), atol=0.03)
    np.testing.assert_array_equal(counts == 0, np.equal(odds, 0))


def test_temperature_zero_is_greedy_whatever_else_is_set():
    assert Sampler.of(0, 5, 0.5, 1) is None
    assert Sampler.of(None, None, None, 1) is None


@pytest.mark.peers
def test_the_candidates_are_those_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = np.random.default_rng(0).normal(0, 3, 1000).astype(np.float32)
    for temperature, top_k, top_p in [(0.7, 40, 0.9), (1.5, 1000, 0.5), (1.0, 7, 1.0)]:
        scores = torch.tensor(logits)[None] / temperature
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
        kept = Sampler.of(temperature, top_k, top_p, 0)._candidates(logits)
        np.testing.assert_array_equal(kept, scores[0].isfinite().numpy())
