import json

import numpy as np
import pytest

from benchmarks import __main__ as whole
from benchmarks import inference, startup
from benchmarks.networks import Network
from benchmarks.workers import Rivals


class Scaler(Network):
    def __init__(self, factor):
        self.factor = np.float32(factor)

    def run(self, inputs):
        return inputs["x"] * self.factor


def test_a_library_that_is_wrong_or_fails_has_no_time_and_the_others_go_on(tmp_path):
    x = np.float32([1, 2])
    with Rivals(tmp_path) as rivals:
        for name, factor in {"broken": "?", "wrong": 2.001, "nan": "nan", "right": 2}.items():
            rivals.start(name, Scaler, factor)
        measured = inference.measure({"x": x}, 2 * x, rivals, rounds=2)
    assert list(measured) == ["right"]
    assert len(measured["right"]["rounds"]) == 2
    assert sorted(rivals.failures) == ["broken", "nan", "wrong"]


def test_tarry_is_compared_with_the_faster_form_of_onnx_runtime():
    times = {"tarry": 2, "onnxruntime": 6, "onnxruntime.fused": 3, "transformers": 1}
    assert inference.speed_up({name: {"median": x} for name, x in times.items()}) == 1.5
    assert inference.speed_up({"tarry": {"median": 2}}) is None


@pytest.mark.slow
@pytest.mark.peers
def test_the_parts_are_saved_and_reported_together(tmp_path, capsys):
    calls, start = str(tmp_path / "inference.json"), str(tmp_path / "startup.json")
    assert inference.main(["-c", "minilm-1x16", "-l", "tarry", "-r", "1", "--save", calls]) == 0
    assert startup.main(["-l", "tarry", "-r", "1", "--save", start]) == 0
    tables = [x for x in capsys.readouterr().out.splitlines() if x.startswith("|")]
    assert whole.main(["-p", "inference", "startup", "--reuse", calls, start]) == 0
    assert [x for x in capsys.readouterr().out.splitlines() if x.startswith("|")] == tables
    [stages] = json.loads((tmp_path / "startup.json").read_text())["rounds"]["tarry"]
    assert min(stages) > 0
