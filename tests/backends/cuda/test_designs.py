"""At the sizes of real models, NVIDIA's compiler keeps the designed kernels in registers."""

import re

import pytest

import tarry as ty
from tarry import nn
from tarry.backends.cuda.attention import IN_FLIGHT
from tests.support.gpu.programs import compiled


def quantised(x, codes, scales):
    return x @ ty.dequantize(codes, scales, x.dtype, 1, block_size=32).T


def gemv(rows, dtype):
    weights = ((14336, 4096), dtype), ((14336, 128), ty.bfloat16)
    return "Gemv", quantised, [((rows, 4096), ty.float32), *weights]


def attention(heads, width, dtype):
    cache = (4, 8, 4096, width), dtype
    return (
        "OneQuery",
        nn.scaled_dot_product_attention,
        [((4, heads, 1, width), dtype), cache, cache],
    )


def convolution(dtype):
    return "Tiled", ty.conv, [((32, 128, 58, 58), dtype), ((128, 128, 3, 3), dtype)]


CASES = {
    "int4": gemv(1, ty.int4),
    "int8 rows": gemv(8, ty.int8),
    "float8": gemv(2, ty.float8),
    "grouped heads": attention(64, 128, ty.bfloat16),
    "wide heads": attention(32, 256, ty.float64),
    "convolution": convolution(ty.float32),
    "float64 convolution": convolution(ty.float64),
    "sort": ("SortStep", ty.argsort, [((1 << 24,), ty.float64)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_nothing_is_spilled_and_weights_come_in_vectors(watcher, name):
    kind, function, inputs = CASES[name]
    ty.compile(lambda *each: function(*each), args=[ty.InputInfo(*each) for each in inputs])
    step = watcher.steps[watcher.kinds.index(kind)]
    for plan in step.plans:
        ptx, figures = compiled(plan.source())
        assert ".local" not in ptx
        assert figures["spill"] == figures["stack"] == 0
        vectors = len(re.findall(r"ld\.global\.(v4\..32|v2\..64)", ptx))
        if kind == "Gemv":
            assert vectors == step.design.rounds(step.design.lanes) * step.design.team_columns
        if kind == "OneQuery":
            assert vectors == 2 * IN_FLIGHT
        if name == "int4":
            assert "cvt.rn.f32.s" not in ptx
