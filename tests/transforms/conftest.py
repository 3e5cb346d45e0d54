import pytest

import tarry as ty


@pytest.fixture
def traces():
    """A function that gives how many traces the test has made so far."""
    before = ty.metrics()
    return lambda: (ty.metrics() - before).traces


@pytest.fixture
def on_reference():
    with ty.options(device="reference"):
        yield
