import numpy as np
import pytest

import tarry as ty
from benchmarks import workloads
from tests.support.counting import arrays, checked

PROGRAMS = {
    "bias_gelu": (workloads.bias_gelu, [(9, 77), (77,)]),
    "layer_norm": (workloads.layer_norm, [(9, 77), (77,), (77,)]),
    "attention": (workloads.attention, [(2, 37, 19)] * 3),
    "nbody": (workloads.nbody, [(37, 3), (37,)]),
    "nearest_centre": (workloads.nearest_centre, [(77, 12), (9, 12)]),
    "columns": (workloads.column_zscore, [(21, 147)]),
    "transposed": (workloads.add_transposed, [(37, 53), (53, 37)]),
    "reversed": (lambda xp, x: x[::-1, ::-1] + x, [(5, 41)]),
    "strided": (lambda xp, x: x[:123:3] + x[:82:2] + x[::7], [(287,)]),
    "argmax": (lambda xp, x: (xp.argmax(x, axis=0), xp.argmax(x, axis=1)), [(37, 83)]),
    "vector times matrix": (lambda xp, x, w: (x @ w, w @ x), [(83,), (83, 83)]),
    "gather": (lambda xp, x: x[xp.astype(x[:, 0] * 30, xp.int64)] * 2, [(37, 21)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_are_right_on_every_target(each_target, name):
    program, shapes = PROGRAMS[name]
    checked(program, *arrays(*shapes))


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_interleaved_bytes_on_every_target(each_target, stride):
    pixels = np.random.default_rng(0).integers(0, 256, (131, stride), np.uint8)
    x = ty.asarray(pixels)
    assert np.array_equal(x[:, -1].astype(ty.float32) - x[:, 0], pixels[:, -1] * 1.0 - pixels[:, 0])
    assert np.array_equal(x[:, -1] ^ x[:, 0], pixels[:, -1] ^ pixels[:, 0])


def test_float16_casts_on_every_target(each_target):
    values = np.array([2049.0, 70000.0, 1e-9, 6e-8, -0.1] * 7, np.float32)
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    assert np.array_equal(ty.asarray(values).astype(ty.float16).astype(ty.float32), expected)


def test_the_tail_of_a_loop_rounds_as_its_body_does():
    x = ty.asarray(np.full(8 * 5 + 7, 0.7312, np.float32))
    assert len(set(ty.tanh(ty.exp(x) * x).tolist())) == 1


def test_equal_rows_give_equal_sums():
    (row,) = arrays((1237,))
    assert len(set(ty.sum(ty.asarray(np.tile(row, (23, 1))), axis=1).tolist())) == 1


def test_new_sizes_offsets_and_scalars_reuse_the_code():
    def step(length):
        (x,) = arrays((length + 9, length))
        scale = 1 / length
        return checked(lambda xp, x: workloads.softmax(xp, x[length % 7 + 1 :] * scale), x)

    uses = [step(length) for length in range(100, 140)]
    assert sum(used.kernels_compiled + used.kernels_loaded for used in uses) <= 2


@pytest.mark.slow
def test_offsets_past_32_bits():
    x = ty.zeros((32770, 65536), dtype=ty.uint8).eval()
    x[-1] = 7
    maxima = ty.max(x.eval()[:, 1:], axis=1).numpy()
    assert maxima[-1] == 7
    assert not maxima[:-1].any()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
def test_division_by_an_inverted_scalar_is_exact_beside_every_multiple(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    divisors = [1, 3, 7, 49, limits.max, limits.max - 1, *rng.integers(1, limits.max, 20).tolist()]
    for divisor in divisors + [-each for each in divisors if limits.min and each > 1]:
        multiples = rng.integers(limits.min, limits.max, 300, endpoint=True) // divisor * divisor
        values = np.add.outer([*multiples, limits.min, limits.max], [-1, 0, 1])
        values = values.clip(limits.min, limits.max).astype(dtype)
        assert np.array_equal(ty.asarray(values) // divisor, values // divisor)
        assert np.array_equal(ty.asarray(values) % divisor, values % divisor)
