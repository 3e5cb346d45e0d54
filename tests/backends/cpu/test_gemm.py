import numpy as np
import pytest

import tarry as ty
from tests.support.counting import arrays, checked

SHAPES = [(5, 7, 13), (11, 257, 17), (263, 33, 275), (64, 600, 5), (1, 300, 45), (3, 300, 45)]


def whole_numbers(*shapes, dtype):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("flip_left", [False, True])
@pytest.mark.parametrize("flip_right", [False, True])
def test_every_transposition_at_edge_sizes(flip_left, flip_right):
    for rows, depth, columns in SHAPES:
        shapes = (rows, depth)[:: 1 - 2 * flip_left], (depth, columns)[:: 1 - 2 * flip_right]
        checked(
            lambda xp, a, b: (a.T if flip_left else a) @ (b.T if flip_right else b),
            *whole_numbers(*shapes, dtype=np.float32),
            rtol=0,
        )


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, np.int32, np.int64])
def test_other_dtypes(dtype):
    checked(lambda xp, a, b: a @ b, *whole_numbers((37, 300), (300, 41), dtype=dtype), rtol=0)


def test_on_every_target(each_target):
    checked(
        lambda xp, a, b: a @ b.T, *whole_numbers((37, 300), (71, 300), dtype=np.float32), rtol=0
    )


@pytest.mark.parametrize(
    "shapes", [[(3, 2, 9, 20), (20, 31)], [(3, 1, 9, 20), (2, 20, 31)], [(9, 20), (3, 20, 31)]]
)
def test_batches_broadcast(shapes):
    checked(lambda xp, a, b: a @ b, *arrays(*shapes))


def test_a_result_stored_in_another_order():
    def heads(xp, x, w):
        return xp.permute_dims(xp.reshape(x @ w, (2, 21, 3, 16)), (0, 2, 3, 1)).copy()

    assert checked(heads, *arrays((2, 21, 40), (40, 48))).kernels_run == 1


def test_infinities_and_nans_stay_in_their_own_rows_and_columns():
    a, b = arrays((13, 20), (20, 19))
    a[12, 3], b[5, 18] = np.inf, np.nan
    product = (ty.asarray(a) @ ty.asarray(b)).numpy()
    expected = (a[:, :, None] * b).sum(axis=1)
    assert np.array_equal(np.isnan(product), np.isnan(expected))
    assert np.array_equal(np.isinf(product), np.isinf(expected))


@pytest.mark.parametrize("rows", [5, 8, 17, 40])
def test_few_rows_times_transposed_weights(rows):
    def layer(xp, x, w, b):
        return xp.abs(x @ w.T + b)

    checked(layer, *whole_numbers((rows, 600), (301, 600), (301,), dtype=np.float32), rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(5001, 7), (5001, 101), (4200, 256), (5, 300, 77)])
def test_deep_and_symmetric_products(shape, dtype):
    x, y = whole_numbers(shape, shape, dtype=dtype)
    checked(lambda xp, x: (x - 1).mT @ (x - 1) + xp.arange(shape[-1]), x, rtol=0)
    checked(lambda xp, x, y: x.mT @ y, x, y, rtol=0)


def test_a_deep_product_with_a_factor_broadcast_along_the_depth():
    inputs = whole_numbers((64, 1), (20_001, 6), dtype=np.float32)
    checked(lambda xp, a, b: xp.broadcast_to(a, (64, 20_001)) @ b, *inputs, rtol=0)


@pytest.mark.parametrize("rows", [*range(5, 12), 23, 25, 27, 28, 49])
def test_every_way_of_ending_a_strip(rows):
    checked(lambda xp, a, b: a @ b, *whole_numbers((rows, 19), (19, 40), dtype=np.float32), rtol=0)


@pytest.mark.parametrize(("features", "packings"), [(192, 1), (197, 3)])
def test_products_that_share_a_factor_pack_it_once(features, packings):
    # 192 is a whole number of panels on every target.
    inputs = whole_numbers((features, 400), (400, 400), (390, 400), dtype=np.float32)
    used = checked(lambda xp, w, x, y: (x @ w.T, y @ w.T), *inputs, rtol=0)
    assert used.kernels_run == packings + 2


MASKS = {
    "causal": lambda xp, rows, columns, given: columns <= rows,
    "the future": lambda xp, rows, columns, given: columns > rows + 40,
    "a band": lambda xp, rows, columns, given: xp.abs(columns - rows) < 9,
    "padding": lambda xp, rows, columns, given: columns < 33,
    "nothing": lambda xp, rows, columns, given: columns < 0,
    "an array": lambda xp, rows, columns, given: given,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(77, 24, 131), (30, 700, 600)])
def test_sums_that_a_mask_discards(mask, rows, depth, columns, each_target):
    def masked(xp, a, b, given):
        kept = MASKS[mask](xp, xp.arange(rows)[:, None], xp.arange(columns), given)
        return xp.where(kept, a @ b.T * 2, -1), xp.where(kept, 3, (a + 1) @ b.T)

    # Lone elements, so that some strips need a panel for the sake of one sum.
    given = np.random.default_rng(0).random((rows, columns)) < 0.002
    factors = whole_numbers((rows, depth), (columns, depth), dtype=np.float32)
    checked(masked, *factors, given, rtol=0)


def test_a_masked_product_that_is_also_needed_whole():
    def twice(xp, a, b):
        product = a @ b
        kept = xp.where(xp.arange(90) < 5, product, 0)
        return kept + product, product, xp.where(product > 0, product, 1)

    checked(twice, *whole_numbers((50, 20), (20, 90), dtype=np.float32), rtol=0)


@pytest.mark.parametrize(("features", "dtype"), [(576, np.float32), (211, np.float16)])
@pytest.mark.parametrize("tokens", [64, 65, 128, 129, 256])
def test_a_linear_layer_on_either_side_of_being_turned(tokens, features, dtype):
    inputs = whole_numbers((tokens, 600), (features, 600), dtype=dtype)
    checked(lambda xp, x, w: xp.astype(x, xp.float32) @ xp.astype(w, xp.float32).T, *inputs, rtol=0)


def test_a_factor_laid_out_ahead_at_any_size():
    tokens = ty.Dim("tokens")
    (weight,) = whole_numbers((1200, 1100), dtype=np.float32)
    held = ty.asarray(weight)
    linear = ty.compile(lambda x: x @ held.T, args=[ty.InputInfo((tokens, 1100), ty.float32)])
    for count in (0, 1, 16, 37):
        (x,) = whole_numbers((count, 1100), dtype=np.float32)
        np.testing.assert_array_equal(linear(x).numpy(), x @ weight.T)


def test_a_cropped_reshape_does_not_cost_a_product_its_tiles():
    a, b = (ty.asarray(each) for each in arrays((40, 30), (30, 50)))
    assert "in tiles of" in str(ty.explain((a @ b).reshape(-1)[3:-3] + 1))
    assert "1 kernel" in str(ty.explain((a @ b).reshape(-1) + 1))


def test_a_few_rows_over_a_wide_row_major_factor():
    checked(lambda xp, a, b: a @ b, *whole_numbers((7, 203), (203, 1030), dtype=np.float32), rtol=0)


def test_a_kernel_streams_only_a_few_matrices_past_one_vector():
    x, *weights = arrays((1, 40), *[(30, 40)] * 9)
    assert checked(lambda xp, x, *ws: tuple(x @ w.T for w in ws), x, *weights).kernels_run == 3
