"""Set-up that every test shares."""

import tempfile

import pytest


def pytest_configure(config):
    # Before any test module is imported, so that nothing touches the user's own cache.
    folder = tempfile.TemporaryDirectory(prefix="tarry-tests-")
    patch = pytest.MonkeyPatch()
    patch.setenv("TARRY_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
