"""PyTorch, and a check of a function under the back end against the same function without it."""

import copy
import warnings

import pytest

import tarry as ty


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def compiled(torch, monkeypatch):
    """`torch.compile` with the back end. To leave an operation to PyTorch is an error."""
    from tarry.torch_backend import notices

    monkeypatch.setattr(notices, "given", set())
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="tarry")
        yield lambda fn, **how: torch.compile(fn, backend="tarry", **{"fullgraph": True, **how})
    torch.compiler.reset()


@pytest.fixture
def agrees(torch, compiled):
    """Results must have eager's values, dtypes and strides, and arguments end up as eager's do."""

    def check(function, *inputs, **tolerances):
        copies = copy.deepcopy(inputs)
        before = ty.metrics()
        found = compiled(function)(*inputs)
        assert (ty.metrics() - before).programs_run
        torch.testing.assert_close(
            (found, inputs),
            (function(*copies), copies),
            check_stride=True,
            equal_nan=True,
            **tolerances,
        )
        return found

    return check
