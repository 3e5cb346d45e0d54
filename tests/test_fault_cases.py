"""Each known kind of fault, in every way of running, against NumPy."""

import numpy as np
import pytest

import tarry as ty
from tests import fault_cases

CASES = [name for name in vars(fault_cases) if name.startswith("case_")]
MODES = {
    "fused": {"device": "cpu"},
    "unfused": {"device": "cpu", "fuse": False},
    "eager": {"device": "cpu", "eager": True},
    "reference": {"device": "reference"},
}


def results(name, xp):
    outcome = getattr(fault_cases, name)(xp)
    return [np.asarray(each) for each in (outcome if isinstance(outcome, tuple) else [outcome])]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name, mode):
    with np.errstate(all="ignore"):
        expected = results(name, np)
    tolerance = 1e-5 if name in fault_cases.APPROXIMATE else 0
    # The second time, every program comes from the cache.
    for _ in range(2):
        with ty.options(**MODES[mode]):
            found = results(name, ty)
        for ours, theirs in zip(found, expected, strict=True):
            if tolerance:
                np.testing.assert_allclose(ours, theirs, rtol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)
