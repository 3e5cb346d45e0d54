import pytest

import tarry as ty
from tests.onnx import node_cases


@pytest.mark.slow
@pytest.mark.minutes
def test_most_node_tests_pass_and_the_rest_are_refused_by_name():
    refused, failures, numeric = set(), {}, 0
    for case in node_cases.all_cases():
        numeric += node_cases.is_numeric(case)
        try:
            refusal = node_cases.refusal_of(case)
        except (AssertionError, ty.TarryError) as error:
            failures[case.name] = str(error)
            continue
        if refusal and node_cases.is_numeric(case):
            refused.add(case.name)
    assert not failures
    assert numeric > 1500
    assert len(refused) <= 0.2 * numeric
