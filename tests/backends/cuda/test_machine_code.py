"""What NVRTC and ptxas make of the workloads, at their full sizes, for sm_90."""

import re
from functools import partial

import pytest

import tarry as ty
from benchmarks.workloads import WORKLOADS
from tarry.backends.cuda import nvrtc
from tarry.core.dtypes import bfloat16
from tests.support.gpu.programs import calls_of, compiled, plan, strategies

# The strategy of each launch.
EXPECTED = {
    "bias_gelu": ["Points"],
    "haversine": ["Points"],
    "adam_step": ["Points"],
    "softmax": ["Rows"],
    "layer_norm": ["Rows"],
    "column_zscore": [*["Columns"] * 4, "Points"],
    "add_transposed": ["Tiles"],
    "stencil": ["Points"],
    "nearest_centre": ["Columns"],
    "nbody": ["Columns", "Points"],
}
VECTORISED = ["bias_gelu", "haversine", "adam_step", "softmax", "layer_norm", "column_zscore"]


def planned(name, dtype=None):
    function, shapes, usual = WORKLOADS[name]
    return plan(partial(function, ty), *shapes, dtype=dtype or usual)


def accesses(ptx):
    """The kind and the bits of each access to an array. Constant tables are read with `.nc`."""
    found = re.findall(r"\b(ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return [(kind, int(lanes or 1) * int(bits)) for kind, lanes, bits in found]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(pytest.param(n, None, marks=[pytest.mark.slow] * (n != "layer_norm")) for n in EXPECTED),
        *(
            pytest.param(name, bfloat16.numpy, marks=pytest.mark.slow)
            for name in ("bias_gelu", "softmax", "layer_norm")
        ),
    ],
    ids=str,
)
def test_workloads_stay_in_registers_and_use_16_byte_accesses(name, dtype):
    made = planned(name, dtype)
    assert strategies(made) == EXPECTED[name]
    for call in calls_of(made):
        ptx, figures = compiled(call.plan.source())
        assert figures["spill"] == figures["stack"] == 0 and ".local" not in ptx
        # That leaves room for half of the threads that a multiprocessor can hold.
        assert figures["registers"] <= 64
        assert not re.search(r"\b(div|rem)\.[su]\d", ptx) and "atom." not in ptx
        if name in VECTORISED:
            assert {bits for _, bits in accesses(ptx)} == {128}


def test_softmax_reads_its_row_once_and_finds_each_exponential_once():
    (call,) = calls_of(planned("softmax"))
    ptx, _ = compiled(call.plan.source())
    held = 1024 // call.block[0]
    assert accesses(ptx) == [("ld", 128)] * (held // 4) + [("st", 128)] * (held // 4)
    assert call.plan.source().count("= exp_float32(") == held and "shfl.sync.bfly" in ptx


def test_no_multiply_add_is_formed_across_operations():
    (call,) = calls_of(plan(lambda x, y, z: x * y + z, *[(100,)] * 3))
    ptx, _ = compiled(call.plan.source())
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma" not in ptx


@pytest.mark.slow
def test_bfloat16_compiles_for_a_gpu_that_cannot_round_to_it():
    (call,) = calls_of(plan(lambda x: x * x, (100,), dtype=bfloat16.numpy))
    assert "cvt.rn.bf16x2" in compiled(call.plan.source())[0]
    assert nvrtc.compile_source(call.plan.source(), 75)
