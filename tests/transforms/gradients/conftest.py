import pytest

import tarry as ty


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    """What is recorded is the same on any device, and this one has no kernels to compile."""
    with ty.options(device="reference"):
        yield
