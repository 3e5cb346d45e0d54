import pytest

from tarry.core.device import CPU, REFERENCE
from tarry.core.errors import ArgumentError
from tarry.core.source import here
from tarry.ir import build
from tarry.runtime.backends import KINDS
from tarry.runtime.explain import explain
from tests.support.nodes import apply, data, is_settled, read, total


def test_trace_shows_values_and_lines():
    x = apply("multiply", data([1.0, 2.0]), 2.5)
    x.source = here()
    assert explain([x], REFERENCE, "trace").splitlines() == [
        "%0: float64[2] = data()",
        "%1: float64[2] = scalar(2.5)",
        f"%2: float64[2] = multiply(%0, %1)  # test_explain.py:{x.source.line}",
        "return %2",
    ]


def test_ir_shows_the_program_that_would_run_and_runs_nothing():
    kept = apply("exp", data([0.0, 0.0]))
    result = total(kept)
    assert explain([result], REFERENCE, "ir").splitlines() == [
        "%0: float64[2] = parameter(position=0)",
        "%1: float64[2] = exp(%0)",
        "%2: float64[] = reduce(%1, axes=(0,), combiner=add, result=0)",
        "return %2, %1",
    ]
    assert not is_settled(result)
    assert read(result).item() == 2.0


def test_checks_are_gone_after_the_passes():
    checked = build.check_index(data([1, 2]), 3, 0)
    assert "check_index(%0, extent=3, axis=0)" in explain([checked], REFERENCE, "trace")
    assert "check_index" not in explain([checked], REFERENCE, "ir")


def test_evaluated_data():
    assert explain([data([1])], REFERENCE, "ir").endswith("parameter(position=0)\nreturn %0")


def test_an_unknown_stage_lists_the_valid_ones():
    with pytest.raises(ArgumentError, match=r"no stage 'asm' on the reference .* 'trace', 'ir'"):
        explain([data([1])], REFERENCE, "asm")


@pytest.mark.parametrize("stage", KINDS["cpu"].stages)
def test_the_cpu_has_every_stage_that_is_listed_for_it(stage):
    assert "add" in explain([apply("add", data([1.0, 2.0]), 1.0)], CPU, stage)
