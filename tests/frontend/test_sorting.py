import numpy as np
import pytest

import tarry as ty
from tests.support.against_numpy import agrees, agrees_compiled, assert_same, sample

DTYPES = ["bool", "int8", "int64", "uint8", "uint64", "float16", "float32", "float64"]


def extremes(dtype):
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        edges = [np.nan, 0.0, -0.0, np.inf, -np.nan, -np.inf, info.max, info.min, 0.0, -0.0]
        edges += [info.smallest_subnormal, -info.smallest_subnormal]
    else:
        edges = [] if dtype == "bool" else [np.iinfo(dtype).max, np.iinfo(dtype).min]
    return np.concatenate([np.array(edges, dtype), sample(50, dtype)])


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_order_is_stable_with_nan_last_and_the_zeros_equal(dtype, device):
    values = extremes(dtype)
    x = ty.asarray(values, device=device)
    assert_same(ty.argsort(x), np.argsort(values, stable=True))
    assert ty.sort(x).numpy().tobytes() == np.sort(values, stable=True).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_descending_order_keeps_equal_elements_in_place(dtype):
    values = extremes(dtype)
    expected = len(values) - 1 - np.argsort(values[::-1], stable=True)[::-1]
    assert_same(ty.argsort(ty.asarray(values), descending=True), expected)


@pytest.mark.parametrize("dtype", [ty.bfloat16, ty.float8_e4m3fn, ty.float8_e5m2, ty.int4])
def test_dtypes_that_numpy_lacks(dtype):
    assert ty.sort(ty.asarray([3, -8, 0, 7, -1]).astype(dtype)).tolist() == [-8, -1, 0, 3, 7]


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 0, 2), (1, 1, 1)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(shape, axis):
    agrees(
        lambda xp, x: (xp.sort(x.T, axis=axis), xp.argsort(x, axis=axis, stable=True)),
        sample(shape),
    )


@pytest.mark.parametrize("k", [0, 2, 6])
@pytest.mark.parametrize("largest", [True, False])
def test_topk(k, largest):
    values = sample((6, 3))
    best = np.argsort(-values if largest else values, axis=0, stable=True)[:k]
    found = ty.topk(ty.asarray(values), k, axis=0, largest=largest)
    assert_same(found, (np.take_along_axis(values, best, 0), best))


def stable_top(values, k, largest):
    """Along the last axis. Ranks can be negated whatever the dtype, and put NaN last."""
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    return np.argsort(-ranks if largest else ranks, stable=True)[..., :k]


@pytest.mark.parametrize(
    ("largest", "device"), [(True, "cpu"), (True, "reference"), (False, "reference")]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_topk_of_long_rows_with_ties_and_extreme_values(dtype, largest, device):
    rng, edges = np.random.default_rng(0), extremes(dtype)
    values = rng.integers(0, 100, (6, 1031)).astype(dtype)
    values[0] = edges[0]
    values[1] = rng.choice(edges, 1031)
    values[2, rng.permutation(1031)[: len(edges)]] = edges
    values[3, -len(edges) :] = edges
    values[4].sort()
    best = stable_top(values, 9, largest)
    found = ty.topk(ty.asarray(values, device=device), 9, largest=largest)
    assert_same(found, (np.take_along_axis(values, best, 1), best))


def test_topk_as_lengths_and_counts_vary():
    rng = np.random.default_rng(0)
    for length, k in [(512, 1), (512, 8), (511, 8), *rng.integers((512, 1), (5000, 12), (25, 2))]:
        values = rng.integers(0, 300, (length, 2), np.int32)
        found = ty.topk(ty.asarray(values, device="cpu"), int(k), axis=0).indices
        assert_same(found, stable_top(values.T, k, True).T)


def test_topk_of_long_rows_in_batches_of_any_size():
    rng, rows = np.random.default_rng(0), ty.InputInfo((ty.Dim("rows"), 700), ty.float32)
    top = ty.compile(lambda x: ty.topk(x, 3).indices, args=[rows])
    for count in (0, 1, 5):
        values = rng.standard_normal((count, 700), np.float32)
        assert_same(top(values), stable_top(values, 3, True))


def test_topk_does_not_sort_a_long_row():
    values = np.random.default_rng(0).standard_normal(100_000, np.float32)
    x = ty.asarray(values, device="cpu").eval()
    before = ty.metrics()
    ty.topk(x, 5).indices.eval()
    # A sort would store an int64 position for every element.
    assert (ty.metrics() - before).bytes_allocated < 8 * values.size


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_searchsorted_with_extreme_values(dtype, side):
    values = extremes(dtype)
    agrees(lambda xp, a, b: xp.searchsorted(a, b, side=side), np.sort(values[::2]), values)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("length", [0, 1, 255, 256, 257])
def test_searchsorted_at_lengths_where_the_steps_change(length, device):
    with ty.options(device=device):
        agrees(
            lambda xp, a, b: xp.searchsorted(a, b, side="right"),
            np.arange(length),
            np.arange(-2, 260).reshape(2, -1),
        )


def test_searchsorted_takes_a_sorter_and_a_number():
    agrees(lambda xp, x: xp.searchsorted(x, 0.5, sorter=xp.argsort(x)), sample(20))


def test_symbolic_sizes():
    def program(xp, x):
        return xp.sort(x, axis=0), xp.searchsorted(xp.sort(x[:, 0]), x)

    with ty.options(device="cpu"):
        agrees_compiled(program, lambda n: [sample((n, 3), seed=n)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.topk(x, 4), "k must be from 0 to 3"),
        (lambda x: ty.topk(x, -1), "k must be from 0 to 3"),
        (lambda x: ty.searchsorted(x, x), "looks in a vector"),
        (lambda x: ty.searchsorted(x[0], x, side="up"), "'left' or 'right'"),
        (lambda x: ty.searchsorted(x[0], x, sorter=ty.arange(2)), "sorter has shape"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call(ty.zeros((2, 3)))
