import pytest

import tarry as ty
from tests.onnx import node_cases


@pytest.mark.slow
@pytest.mark.minutes
def test_most_node_tests_pass_and_the_rest_are_refused_by_name():
    outcomes, failures = [], {}
    for case in node_cases.all_cases():
        try:
            outcome, _ = node_cases.outcome_of(case)
        except (AssertionError, ty.TarryError) as error:
            failures[case.name] = str(error)
        else:
            outcomes += [outcome] * node_cases.is_numeric(case)
    assert not failures
    assert len(outcomes) > 2000
    assert outcomes.count("passed") >= 0.9 * len(outcomes)
