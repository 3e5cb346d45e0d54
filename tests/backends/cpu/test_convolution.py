"""The `conv` primitive, on whole numbers so that every order of summing gives the same answer."""

import itertools
import random
import re

import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes
from tarry.core.device import CPU
from tarry.ir import build
from tests.support.nodes import REFERENCE, apply, data, read


def whole_numbers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def by_definition(x, weight, strides, dilations):
    window = weight.shape[:-3]
    spans = [dilation * (taps - 1) + 1 for taps, dilation in zip(window, dilations)]
    counts = [(n - span) // step + 1 for n, span, step in zip(x.shape[1:], spans, strides)]
    result = np.zeros((len(x), *counts, x.shape[-2], weight.shape[-1]), x.dtype)
    for position in itertools.product(*map(range, counts)):
        region = [
            slice(at * stride, at * stride + span, dilation)
            for at, stride, span, dilation in zip(position, strides, spans, dilations)
        ]
        products = x[:, *region, :, :, None] * weight
        result[:, *position] = products.sum((*range(1, len(window) + 1), -2), dtype=x.dtype)
    return result


def as_checkpoints_hold_it(weight):
    """The same weight, as a view of memory that is ordered by group, feature, channel and tap."""
    axes = weight.ndim - 3
    order = (axes, axes + 2, axes + 1, *range(axes))
    return build.transpose(data(weight.transpose(order)), tuple(map(int, np.argsort(order))))


def check(shape, window, features, strides, dilations, dtype=np.float32, device=CPU):
    x = whole_numbers(shape, dtype)
    weight = whole_numbers((*window, *shape[-2:], features), dtype, seed=1)
    result = build.conv(data(x), as_checkpoints_hold_it(weight), strides, dilations)
    np.testing.assert_array_equal(
        read(result, device), by_definition(x, weight, strides, dilations)
    )


CASES = {
    "plain": ((2, 9, 11, 1, 20), (3, 3), 32, (1, 1), (1, 1)),
    "ragged features": ((1, 9, 8, 1, 7), (3, 2), 21, (2, 1), (1, 2)),
    "pointwise": ((3, 5, 5, 1, 40), (1, 1), 24, (1, 1), (1, 1)),
    "strided pointwise": ((1, 14, 14, 1, 16), (1, 1), 48, (2, 2), (1, 1)),
    "several blocks of depth": ((1, 7, 7, 1, 150), (3, 3), 16, (1, 1), (1, 1)),
    "cut into partial sums": ((1, 5, 6, 1, 480), (3, 3), 18, (1, 1), (1, 1)),
    "grouped": ((2, 8, 8, 3, 6), (3, 3), 10, (1, 2), (1, 1)),
    "depthwise": ((1, 10, 9, 19, 1), (3, 3), 1, (2, 2), (1, 1)),
    "large depthwise": ((2, 9, 17, 35, 1), (7, 7), 1, (1, 1), (1, 1)),
    "small groups": ((1, 6, 12, 18, 4), (3, 3), 4, (1, 1), (1, 1)),
    "one channel": ((2, 12, 12, 1, 1), (5, 5), 8, (1, 1), (1, 1)),
    "one axis": ((2, 40, 1, 9), (4,), 12, (3,), (2,)),
    "three axes": ((1, 5, 6, 5, 1, 4), (2, 3, 2), 9, (1, 1, 2), (2, 1, 1)),
}


@pytest.mark.parametrize("device", [CPU, REFERENCE])
@pytest.mark.parametrize("case", CASES)
def test_against_the_definition(case, device):
    check(*CASES[case], device=device)


def test_on_every_target(each_target):
    check(*CASES["ragged features"])


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (2, 2), (1, 2), (3, 1)])
@pytest.mark.parametrize("places", [5, 12, 13, 14, 16])
def test_neighbouring_places_that_share_a_window(places, stride, dilation):
    width = (places - 1) * stride + 4 * dilation + 1
    check((2, 4, width, 21, 1), (2, 5), 1, (1, stride), (1, dilation))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("channels", "features"), [(4, 4), (8, 8), (1, 8), (40, 4)])
def test_groups_whose_features_make_one_vector(channels, features, dtype, each_target):
    check((2, 5, 17, 3, channels), (3, 3), features, (2, 1), (1, 1), dtype)


def test_neighbouring_places_load_each_element_once():
    x, weight = ty.ones((1, 20, 22, 64)).eval(), ty.ones((64, 1, 7, 7)).eval()
    code = str(ty.explain(ty.conv(ty.permute_dims(x, (0, 3, 1, 2)), weight, groups=64), "llvm"))
    addresses = set(re.findall(r"load <\d+ x float>, ptr (%\w+)", code))
    indices = {re.search(rf"{each} = getelementptr (.*)", code)[1] for each in addresses}
    # Eight places under one line of the window read 14 elements and 7 weights.
    assert len(indices) == 14 + 7


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_other_dtypes(dtype):
    check(*CASES["grouped"], dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_random_shapes(seed):
    pick = random.Random(seed).choice
    axes = range(pick([1, 2, 2, 3]))
    window, strides, dilations = (
        tuple(pick(choices) for _ in axes) for choices in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    space = [d * (taps - 1) + pick([1, 2, 5, 9]) for taps, d in zip(window, dilations)]
    shape = (pick([1, 1, 3]), *space, pick([1, 1, 2, 9]), pick([1, 3, 8, 37]))
    check(shape, window, pick([1, 2, 4, 5, 8, 16, 41]), strides, dilations)


# Features that leave no panel part empty on any target, which would take more kernels to lay out.
WHOLE_PANELS = 192


def test_weights_are_laid_out_once_and_the_rest_fuses():
    x, weight = whole_numbers((1, 8, 8, 1, 16)), whole_numbers((3, 3, 1, 16, WHOLE_PANELS))
    image, held = data(x), as_checkpoints_hold_it(weight)
    wanted = by_definition(x, weight, (1, 1), (1, 1))
    residual, counts = data(wanted), []
    for _ in range(2):
        before = ty.metrics()
        result = apply(
            "maximum", apply("add", build.conv(image, held, (1, 1), (1, 1)), residual), 0.0
        )
        np.testing.assert_array_equal(read(result, CPU), np.maximum(2 * wanted, 0))
        counts.append((ty.metrics() - before).kernels_run)
    assert counts == [2, 1]


def test_a_result_goes_straight_into_the_padding_of_the_next():
    x, weight = whole_numbers((2, 8, 7, 1, 16)), whole_numbers((1, 1, 1, 16, WHOLE_PANELS))
    result = build.conv(data(x), data(weight), (1, 1), (1, 1))
    zeros = build.constant(0, (2, 10, 9, 1, WHOLE_PANELS), dtypes.float32)
    result = build.update_slice(zeros, result, (0, 1, 1, 0, 0), (1,) * 5)
    before = ty.metrics()
    padded = read(result, CPU)
    wanted = by_definition(x, weight, (1, 1), (1, 1))
    np.testing.assert_array_equal(padded, np.pad(wanted, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0)]))
    # The weights, the rows above and below, the columns on each side, and the product.
    assert (ty.metrics() - before).kernels_run == 4
