"""The node tests that the onnx package ships, and what becomes of each.

`python -m tests.onnx.node_cases Conv Gemm` reports on those that use any of these operators.
"""

import collections
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import tarry as ty
from tarry.onnx import backend

RANDOM = re.compile("bernoulli|random|multinomial|training_dropout(?!_zero_ratio)")
# These graphs spell out log(sum(exp(x))), where the sum is 1 + 3e-8 in float32 or 1 + 8e-18 in
# float64 and so rounds to 1. Their stored answers are the operator's, which neither ONNX Runtime
# nor ONNX's own evaluator gives. That evaluator is the oracle here.
UNATTAINABLE = re.compile(r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded.*")


@functools.cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if not RANDOM.search(case.name)]


def is_numeric(case):
    graph = case.model.graph
    return all(
        each.type.HasField("tensor_type")
        and each.type.tensor_type.elem_type != onnx.TensorProto.STRING
        for each in (*graph.input, *graph.output)
    )


def _plain(value):
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _compare(expected, found, case):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        for pair in zip(expected, found, strict=True):
            _compare(*pair, case)
    else:
        assert found.dtype == expected.dtype, f"{found.dtype}, not {expected.dtype}"
        if expected.dtype.isbuiltin == 2 and expected.dtype.name != "bfloat16":
            expected, found = expected.astype(np.float32), found.astype(np.float32)
        Runner.assert_similar_outputs([expected], [found], case.rtol, case.atol)


def outcome_of(case):
    """Whether it passed, is refused and why, or is one of the few known to differ."""
    outcome = "passed"
    try:
        prepared = backend.prepare(case.model)
        for data in case.data_sets:
            inputs, expected = (_plain(list(each)) for each in data)
            found = list(prepared.run(inputs))
            try:
                _compare(expected, found, case)
            except AssertionError:
                if not UNATTAINABLE.fullmatch(case.name):
                    raise
                outcome = "differs"
                named = {port.name: x for port, x in zip(case.model.graph.input, inputs)}
                _compare(ReferenceEvaluator(case.model).run(None, named), found, case)
    except ty.ModelError as error:
        if "not implemented" not in error.message:
            raise
        return "refused", error.message.partition("\n")[2]
    return outcome, ""


def report(cases, wanted):
    """`wanted` holds operators, or parts of the tests' names."""
    counts = collections.Counter()
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node}
        if wanted and not any(each in operators or each in case.name for each in wanted):
            continue
        try:
            outcome, text = outcome_of(case)
        except Exception as error:
            cause = f" from {error.__cause__!r}" if error.__cause__ else ""
            outcome, text = "FAILED", f"{type(error).__name__}: {error}{cause}"
        counts[outcome if is_numeric(case) else f"{outcome} (not numeric)"] += 1
        if outcome != "passed":
            print(outcome, case.name, " ".join(text.split())[:300], flush=True)
    print(dict(counts))


if __name__ == "__main__":
    report(all_cases(), sys.argv[1:])
