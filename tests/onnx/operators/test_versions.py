"""The converters against the specification's own record of each version."""

import inspect

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx import defs, helper

import tarry.onnx.operators  # noqa: F401
from tarry.onnx import table
from tests.onnx.operators.nodes import fixed, run

OLDEST = 11


def schemas_in_force():
    """Each version of each converted operator that some opset from `OLDEST` on uses."""
    found = {}
    for domain, name in table.TABLE:
        for opset in range(OLDEST, defs.onnx_opset_version() + 1):
            if schema := table.schema_of(domain, name, opset):
                found[name, schema.since_version] = schema
    return [found[key] for key in sorted(found)]


def converter_of(schema):
    found = table.find(schema.domain, schema.name, schema.since_version)
    return found and found[0]


def _as_stored(value):
    return helper.get_attribute_value(helper.make_attribute("name", value))


def test_every_version_has_a_converter():
    missing = [(s.name, s.since_version) for s in schemas_in_force() if not converter_of(s)]
    assert missing == []


def test_converters_take_every_attribute_with_its_default():
    faults = []
    for schema in filter(converter_of, schemas_in_force()):
        parameters = inspect.signature(converter_of(schema)).parameters
        for name, attribute in schema.attributes.items():
            if name not in parameters:
                faults.append((schema.name, schema.since_version, name))
            elif attribute.default_value.type and parameters[name].default is not None:
                default, ours = (
                    helper.get_attribute_value(attribute.default_value),
                    parameters[name],
                )
                if _as_stored(ours.default) != default:
                    faults.append((schema.name, schema.since_version, name, default))
    assert faults == []


@pytest.mark.parametrize(("opset", "share"), [(11, 0.25), (12, 0.25), (13, 0.5)])
def test_softmax_changed_its_rows_in_opset_13(opset, share):
    x = np.zeros((1, 2, 2), np.float32)
    assert run("Softmax", opset, x, axis=1).tolist() == np.full(x.shape, share).tolist()
    np.testing.assert_allclose(run("LogSoftmax", opset, x, axis=1), np.log(share), rtol=1e-6)
    assert run("Hardmax", opset, x, axis=1).mean() == share


def test_group_norm_once_had_a_scale_for_each_group():
    x, values = np.float32([[[1], [3], [8], [4]]]), np.float32([2, 10])
    old = run("GroupNormalization", 18, x, values, values, num_groups=2, epsilon=0.0)
    new = run("GroupNormalization", 21, x, *[values.repeat(2)] * 2, num_groups=2, epsilon=0.0)
    assert old.ravel().tolist() == new.ravel().tolist() == [0, 4, 20, 0]


def test_the_hamming_window_changed_its_coefficients():
    edges = [run("HammingWindow", opset, fixed(4))[0] for opset in (17, 29)]
    assert edges == pytest.approx([4 / 46, 0.08], rel=1e-6)


@pytest.mark.parametrize(("opset", "expected"), [(23, 3), (24, 2)])
def test_a_short_attention_mask_was_broadcast_and_is_now_padded(opset, expected):
    x, values = np.zeros((1, 1, 2, 1), np.float32), np.float32([[[[2], [4]]]])
    result = run("Attention", opset, x, x, values, np.ones((2, 1), bool))
    assert result.ravel().tolist() == [expected] * 2
