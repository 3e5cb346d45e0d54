import subprocess
import sys

import numpy as np

import tarry as ty
from tarry import nn


def test_linear_weights_are_uniform_within_pytorchs_bound_and_independent():
    first, second = (nn.Linear(400, 250).weight.numpy() * 20 for _ in range(2))
    assert first.dtype == np.float32 and np.abs(first).max() <= 1
    counts, _ = np.histogram(first, bins=10, range=(-1, 1))
    np.testing.assert_allclose(counts, 10_000, rtol=0.05)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_embedding_weights_are_standard_normal():
    weights = nn.Embedding(400, 250).weight.numpy()
    np.testing.assert_allclose(np.quantile(weights, [0.0228, 0.5, 0.8413]), [-2, 0, 1], atol=0.05)


def test_weights_that_are_overwritten_are_never_computed():
    state = {f"{i}.weight": ty.asarray(np.zeros((64, 64), np.float32)) for i in range(400)}
    before = ty.metrics()
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in state))
    model.load_state_dict(state)
    ty.sync()
    spent = ty.metrics() - before
    assert spent.kernels_run == spent.bytes_allocated == 0


def test_every_run_draws_the_same_weights():
    command = [sys.executable, "-c", "from tarry import nn; print(nn.Linear(2, 2).weight.tolist())"]
    assert subprocess.check_output(command) == subprocess.check_output(command)


def test_a_seed_decides_the_weights():
    def weights(seed):
        ty.random.seed(seed)
        return nn.Conv1d(2, 2, 2).weight.tolist(), nn.Embedding(2, 2).weight.tolist()

    assert weights(1) == weights(1) != weights(2)


def test_making_a_layer_changes_no_other_draw():
    ty.random.seed(3)
    nn.Linear(2, 2)
    assert ty.random.uniform(size=2).tolist() == ty.random.Generator(3).uniform(size=2).tolist()


def test_the_weights_of_different_seeds_are_independent():
    drawn = []
    for seed in (0, 1, 2, 1 << 40):
        ty.random.seed(seed)
        drawn.append(nn.Linear(400, 250).weight.numpy().ravel())
    assert np.abs(np.corrcoef(drawn) - np.eye(len(drawn))).max() < 0.02
