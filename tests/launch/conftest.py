import sys

import pytest

from tests.support.launching import Launcher


@pytest.fixture
def launcher(tmp_path):
    if sys.platform != "linux":
        pytest.skip("what is left behind is found through /proc")
    with Launcher(tmp_path) as launcher:
        yield launcher
