"""Four virtual devices for the tests that need jax, and ways to look at what ran on them."""

import re
from collections import Counter

import pytest

import tarry as ty

LINE = ty.Mesh({"data": 4})
GRID = ty.Mesh({"data": 2, "model": 2})

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def pytest_collection_finish(session):
    # jax fixes its devices when any test first uses it. A variable would reach subprocesses too.
    if any("on_xla" in getattr(item, "fixturenames", ()) for item in session.items):
        import jax

        if jax.config.jax_num_cpu_devices != LINE.size:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", LINE.size)


@pytest.fixture
def on_xla():
    with ty.options(device="xla"):
        yield


def collectives(x):
    """How many of each kind the compiled program of a pending tensor or a function has."""
    return Counter(_COLLECTIVE.findall(ty.explain(x, "hlo")))
