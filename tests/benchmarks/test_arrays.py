import json

import numpy as np
import pytest

from benchmarks import arrays, workloads
from benchmarks.libraries import LIBRARIES, NumPy


@pytest.mark.parametrize(
    "results",
    [
        [np.float32([1, 2.001])],
        [np.float32([1, np.nan])],
        [np.float32([[1, 2]])],
        [np.float64([1, 2])],
        [],
    ],
    ids=["value", "nan", "shape", "dtype", "count"],
)
def test_a_wrong_result_is_caught(results):
    with pytest.raises(arrays.WrongResultError):
        arrays.check(results, [np.float64([1, 2])], "float32")


def test_a_library_that_gets_it_wrong_has_no_time(tmp_path):
    # The squares overflow in float32, and not in the oracle's float64.
    inputs = [np.float32([[1e30], [-1e30]])]
    measured, failures = arrays.measure(
        workloads.column_zscore, inputs, {"numpy": NumPy}, rounds=1, caches={"numpy": tmp_path}
    )
    assert measured == {}
    assert failures["numpy"].startswith("wrong by")


def test_geometric_means_take_each_workloads_fastest_peer():
    def timed(seconds):
        return {name: arrays.Measurement(0, 0, 0, median) for name, median in seconds.items()}

    results = {
        "a": timed({"ty.compile": 1, "ty.lazy": 0.1, "torch": 2, "jax.jit": 8}),
        "b": timed({"ty.compile": 2, "torch": 64, "jax.jit": 16}),
        "c": timed({"torch": 1, "jax.jit": 1}),
    }
    means = arrays.summarise(results, "median")["geometric_means"]["ty.compile"]
    assert means["jax.jit"] == pytest.approx({"mean": 8, "worst": 8, "workloads": 2})
    assert means["fastest peer"] == pytest.approx({"mean": 4, "worst": 2, "workloads": 2})


@pytest.mark.parametrize(
    "libraries",
    [["ty.compile", "ty.lazy", "numpy"], pytest.param(list(LIBRARIES), marks=pytest.mark.peers)],
    ids=["numpy", "peers"],
)
def test_the_command_reports_every_library(libraries, capsys):
    assert arrays.main(["-w", "stencil", "-l", *libraries, "-r", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    measured = report["workloads"]["stencil"]
    assert list(measured) == libraries
    assert all(len(found["rounds"]) == 2 for found in measured.values())
    assert measured["ty.compile"]["kernels"] == measured["ty.lazy"]["kernels"] == 1
    assert "ty.lazy, warm call" in arrays.render(report)[-1]
