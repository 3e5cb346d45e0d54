"""The two models that the benchmarks time, as their exporters wrote them."""

import numpy as np
import pytest

import tarry as ty
import tarry.onnx
from benchmarks.assets import MINILM, RESNET
from benchmarks.inference import Case
from benchmarks.networks import OnnxRuntime

pytestmark = [pytest.mark.slow, pytest.mark.peers]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [(MINILM, [(1, 1), (1, 16), (3, 7), (2, 40), (1, 512)]), (RESNET, [(1, 3, 224, 224)])],
)
def test_it_agrees_with_onnx_runtime_and_no_call_compiles(name, shapes):
    path = OnnxRuntime.source(name)
    start = ty.metrics()
    ours, theirs = tarry.onnx.load(path), OnnxRuntime(path)
    loaded = ty.metrics()
    assert (loaded - start).bytes_allocated < 1.1 * path.stat().st_size
    for shape in shapes:
        inputs = Case(name, shape).inputs()
        (result,) = ours(inputs).values()
        np.testing.assert_allclose(result.numpy(), theirs.run(inputs), rtol=0, atol=1e-4)
    spent = ty.metrics() - loaded
    assert (spent.traces, spent.programs_built, spent.kernels_compiled) == (0, 0, 0)
