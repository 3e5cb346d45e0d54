import numpy as np
import pytest

import tarry as ty
from benchmarks import workloads
from tests.support.counting import arrays, checked

WORKLOADS = {
    "bias_gelu": ([(67, 301), (301,)], 1),
    "haversine": ([(1001,)] * 4, 1),
    "adam_step": ([(1001,)] * 4, 1),
    "softmax": ([(67, 301)], 1),
    "layer_norm": ([(67, 301), (301,), (301,)], 1),
    "add_transposed": ([(67, 301), (301, 67)], 1),
    "stencil": ([(67, 301)], 1),
    "nearest_centre": ([(301, 16), (64, 16)], 1),
    "nbody": ([(301, 3), (301,)], 1),
    "matmul": ([(67, 301), (301, 45)], 1),
    "mlp": ([(20, 48), (48, 70), (70,), (70, 48)], 2),
    "attention": ([(3, 50, 16)] * 3, 3),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_take_the_fewest_kernels(name):
    shapes, kernels = WORKLOADS[name]
    assert checked(workloads.WORKLOADS[name][0], *arrays(*shapes)).kernels_run <= kernels


@pytest.mark.parametrize("name", ["bias_gelu", "adam_step", "stencil", "softmax", "layer_norm"])
def test_one_kernel_at_the_benchmark_sizes(name):
    function, shapes, dtype = workloads.WORKLOADS[name]
    assert checked(function, *workloads.inputs(shapes, dtype)).kernels_run == 1


def test_a_broadcast_product_is_never_stored():
    used = checked(workloads.nbody, *arrays((600, 3), (600,)))
    assert used.bytes_allocated < 600 * 600


def test_a_row_kernel_computes_a_costly_value_once():
    x = ty.asarray(*arrays((64, 256)))
    text = str(ty.explain(workloads.softmax(ty, x)))
    assert [line.split()[1] for line in text.splitlines() if "stage" in line] == [
        "maximum",
        "table",
        "add",
    ]


def test_a_costly_value_is_stored_rather_than_repeated_by_a_broadcast():
    used = checked(lambda xp, x, b: x + xp.exp(b), *arrays((300, 200), (200,)))
    assert used.kernels_run == 2


def test_outputs_that_read_the_same_array_share_a_kernel():
    used = checked(lambda xp, a, b: (a + b, a * b, xp.sin(a)), *arrays((999,), (999,)))
    assert used.kernels_run == 1


def test_a_product_takes_its_casts_scale_and_epilogue():
    def layer(xp, x, w, b, residual):
        return xp.tanh((x * 0.5) @ xp.astype(w, x.dtype).T + b) + residual

    x, w, b, residual = arrays((40, 64), (50, 64), (50,), (40, 50))
    assert checked(layer, x / 32, w.astype(np.float16), b, residual).kernels_run == 1


def test_two_products_with_one_vector_share_a_kernel():
    def gated(xp, x, gate, up):
        return xp.tanh(x @ gate.T / 64) * (x @ up.T)

    assert checked(gated, *arrays((1, 64), (200, 64), (200, 64))).kernels_run == 1


def test_a_product_that_two_kernels_read_is_computed_once():
    def both(xp, a, b):
        product = a @ b
        return xp.sum(product, axis=0), xp.sum(product, axis=1)

    text = str(ty.explain(both(ty, *map(ty.asarray, arrays((40, 64), (64, 50))))))
    assert text.count("packed") == 1


def test_a_long_chain_is_cut_into_kernels_that_repeat():
    def chain(xp, x):
        for _ in range(200):
            x = xp.sin(x) + 0.25
        return x

    used = checked(chain, *arrays((50,)))
    assert used.kernels_run > 4
    assert used.kernels_compiled + used.kernels_loaded <= 3


def test_without_fusion_each_operation_is_a_kernel():
    with ty.options(fuse=False):
        assert checked(lambda xp, x: xp.exp(x.T * 2) + 1, *arrays((9, 11))).kernels_run == 3


def test_a_reshape_of_transposed_data_is_read_without_division():
    x = ty.asarray(*arrays((6, 40, 32)))
    merged = ty.reshape(ty.permute_dims(x, (1, 0, 2)), (40, 192)) + 1
    assert "6 x 32" in str(ty.explain(merged))
    assert np.array_equal(merged.numpy(), x.numpy().transpose(1, 0, 2).reshape(40, 192) + 1)


def test_independent_reductions_of_one_array_share_a_pass():
    def moments(xp, x):
        return xp.min(x, axis=1), xp.max(x, axis=1), xp.sum(x * x, axis=1)

    (x,) = arrays((40, 300))
    assert checked(moments, x).kernels_run == 1
    assert str(ty.explain(moments(ty, ty.asarray(x)))).count("stage") == 1
    assert checked(lambda xp, x: xp.max(x) - xp.min(x), *arrays((400_000,))).kernels_run == 2


def test_a_stencil_that_wraps_around_stores_no_shifted_copy():
    def laplacian(xp, u):
        return sum(xp.roll(u, shift, axis=axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u

    (u,) = arrays((90, 70))
    assert checked(laplacian, u).bytes_allocated == u.nbytes


def test_a_reversed_read_of_a_concatenation():
    def program(xp, a, b):
        return xp.concat([xp.exp(a), b, a * 2])[-3:1:-1] + 1

    assert checked(program, *arrays((37,), (21,))).bytes_allocated == 4 * 91


def test_stacked_columns_are_written_by_one_kernel():
    def polar(xp, r, angle):
        return xp.stack([r * xp.cos(angle), r * xp.sin(angle)], axis=-1)

    assert checked(polar, *arrays((99,), (99,))).kernels_run == 1


def test_one_query_reads_grouped_keys_where_they_lie():
    def weights(xp, q, k):
        scores = xp.reshape(q, (3, 3, 1, 64)) @ k[:, :100].mT[:, None]
        return workloads.softmax(xp, xp.reshape(scores, (9, 1, 100)) / 8)

    assert checked(weights, *arrays((9, 1, 64), (3, 180, 64))).kernels_run == 1
