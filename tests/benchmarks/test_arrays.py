import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import arrays, workloads
from benchmarks.applications import APPLICATIONS, CORE, Input, Workload
from benchmarks.libraries import COMPILED, LIBRARIES, NumPy, as_arrays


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


def test_integers_are_exact_unless_they_are_rounded_from_floats():
    results, expected = [np.uint8([0, 255])], [np.uint8([1, 255])]
    assert arrays.check(results, expected, "uint8", rounding=1) == 1
    with pytest.raises(arrays.WrongResultError):
        arrays.check(results, expected, "uint8")


def test_the_core_workloads_keep_their_inputs():
    _, shapes, dtype = workloads.WORKLOADS["mlp"]
    assert all(map(np.array_equal, CORE["mlp"].inputs(), workloads.inputs(shapes, dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_tarry_gets_each_application_right(name):
    workload, library = APPLICATIONS[name], LIBRARIES[COMPILED]()
    inputs = workload.inputs()
    results = as_arrays(library.prepare(workload.program)(*map(library.place, inputs)))
    expected = arrays.answers(workload, inputs)
    error = arrays.check(results, expected, workload.result_dtype, workload.rounding)
    assert error <= arrays.TOLERANCES.get(workload.result_dtype, workload.rounding)


def problems_of(workload, expected, runners):
    found = arrays.measure(workload, workload.inputs(), expected, runners, rounds=1)
    assert set(found["measured"]) == set(runners.libraries) - set(found["problems"])
    return {name: problem["kind"] for name, problem in found["problems"].items()}


def test_a_library_that_gets_it_wrong_has_no_time(tmp_path):
    workload = Workload(workloads.softmax, [Input((2,))])
    with arrays.Runners({"numpy": NumPy}, tmp_path) as runners:
        assert problems_of(workload, [np.ones(2)], runners) == {"numpy": "wrong"}


def test_only_a_peer_is_excused_a_workload_and_it_goes_on_to_the_next(tmp_path):
    mismatched = Workload(workloads.matmul, [Input((2, 3))] * 2)
    square = Workload(workloads.matmul, [Input((3, 3))] * 2)
    with arrays.Runners({COMPILED: NumPy, "numpy": NumPy}, tmp_path) as runners:
        assert problems_of(mismatched, [], runners) == {COMPILED: "failed", "numpy": "cannot run"}
        assert problems_of(square, arrays.answers(square, square.inputs()), runners) == {}


def test_only_a_library_that_is_slow_to_start_keeps_its_process(tmp_path, monkeypatch):
    monkeypatch.setattr(NumPy, "is_slow_to_start", True)
    with arrays.Runners({"numpy": NumPy}, tmp_path) as runners:
        worker = runners["numpy"]
        runners.end_workload()
        assert runners["numpy"] is worker
        monkeypatch.undo()
        runners.end_workload()
        assert worker.is_closed


@pytest.mark.slow
@pytest.mark.parametrize(
    "libraries",
    [["ty.compile", "ty.lazy", "numpy"], pytest.param(list(LIBRARIES), marks=pytest.mark.peers)],
    ids=["numpy", "peers"],
)
def test_the_command_reports_every_library(libraries, tmp_path, capsys):
    saved, text, picture = (tmp_path / name for name in ("run.json", "tables.md", "chart.svg"))
    files = ["--save", saved, "--markdown", text, "--chart", picture]
    assert arrays.main(["-w", "rms_norm_bf16", "-l", *libraries, "-r", "2", *map(str, files)]) == 0
    report = json.loads(saved.read_text())
    [workload] = report["workloads"]
    measured = workload["measured"]
    assert list(measured) == list(report["overhead"]["measured"]) == libraries
    assert all(len(found["rounds"]) == 2 for found in measured.values())
    assert measured["ty.compile"]["kernels"] == measured["ty.lazy"]["kernels"] == 1
    assert workload["floor"]["bytes"] == 2 * (2 * 2048 * 2048 + 2048)
    if sys.platform == "linux":  # NumPy holds several float32 copies at once.
        assert measured["numpy"]["peak_bytes"] > 4 * 2048 * 2048
    assert "rms_norm_bf16" in ElementTree.parse(picture).getroot().itertext()
    assert capsys.readouterr().out == text.read_text(encoding="utf-8")

    assert arrays.main(["--from-json", str(saved)]) == 0
    assert capsys.readouterr().out == text.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--chart", "absent/chart.svg", "cannot write"),
        ("--from-json", "absent.json", "cannot read"),
        ("--from-json", "other.json", "was not saved by"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(flag, name, message, tmp_path, capsys):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit):
        arrays.main([flag, str(tmp_path / name)])
    assert message in capsys.readouterr().err
