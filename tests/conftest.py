"""Set-up that every test shares."""

import tempfile

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cpu.backend import CpuBackend
from tarry.core.device import CPU
from tarry.frontend import storage
from tarry.runtime import backends, build_log, evaluate
from tarry.runtime.disk_cache import DiskCache
from tarry.runtime.program_cache import CACHE_NODES, ProgramCache


def pytest_configure(config):
    # Before any back end is made, so that nothing touches the user's own cache.
    folder = tempfile.TemporaryDirectory(prefix="tarry-tests-")
    patch = pytest.MonkeyPatch()
    patch.setenv("TARRY_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(items):
    # A test that takes minutes starts first, or the other processes would idle at the end.
    items.sort(key=lambda item: item.get_closest_marker("minutes") is None)


@pytest.fixture(autouse=True, scope="session")
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(ty=ty, np=np)


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    """Which program a graph gets depends on what ran before, so each test starts afresh."""
    monkeypatch.setattr(evaluate, "cache", ProgramCache(CACHE_NODES))
    # And `ty.sync()` must not find what an earlier test left unread.
    monkeypatch.setattr(storage._thread, "pending", storage._Pending())


@pytest.fixture
def cold_backend(monkeypatch, tmp_path):
    """A CPU back end that has compiled nothing, in memory or on disk."""
    backend = CpuBackend(DiskCache(tmp_path / "cache"))
    backend._pool = backends.backend_for(CPU)._pool
    monkeypatch.setitem(backends._made, "cpu", backend)
    monkeypatch.setattr(build_log, "_logged", {})
