"""Random nodes at old and new opsets, against ONNX's reference and ONNX Runtime."""

import pytest

import tarry as ty

pytest.importorskip("onnx")

from tarry.onnx import backend
from tests.onnx.operators import array_families, network_families  # noqa: F401
from tests.onnx.operators.drawing import FAMILIES, Draw
from tests.onnx.operators.nodes import assert_agree, by_onnx_runtime, by_reference

# The batch size and the length of two calls, which one load has to serve.
SIZES = ((2, 7), (3, 10))
ORACLES = {"reference": by_reference, "onnxruntime": by_onnx_runtime}


def check(name, seed, oracle, device):
    family = FAMILIES[name]
    nodes = [family(Draw(seed, *sizes, oracle)) for sizes in SIZES]
    expected = list(map(ORACLES[oracle], nodes))
    prepared = backend.prepare(nodes[0].model(nodes[1]), device)
    traces = ty.metrics().traces
    for node, results in zip(nodes, expected):
        assert_agree(prepared.run(node.feeds()), results, node)
    assert not family.is_general or ty.metrics().traces == traces, f"{nodes[0]} fixed a size"


def names_for(oracle):
    return [name for name, family in FAMILIES.items() if oracle in family.oracles]


@pytest.mark.parametrize("name", names_for("reference"))
def test_agrees_with_the_reference(name):
    for seed in range(8):
        check(name, seed, "reference", "reference")


@pytest.mark.peers
@pytest.mark.parametrize("name", names_for("onnxruntime"))
def test_agrees_with_onnx_runtime(name):
    for seed in range(30):
        check(name, seed, "onnxruntime", "cpu" if seed < 3 else "reference")
