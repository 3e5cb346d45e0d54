"""Matrix products reach cuBLASLt in every layout, with as few kernels around them as can be."""

import random

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda import products
from tests.support.gpu import machine
from tests.support.gpu.watching import assert_close, whole_numbers

ALONE = ["ProductStep"]


@pytest.mark.parametrize("dtype", [ty.float32, ty.float64, ty.float16, ty.bfloat16])
@pytest.mark.parametrize("turns", list(np.ndindex(2, 2)), ids=str)
def test_every_transposition_needs_no_kernel(watcher, turns, dtype):
    shapes = [shape[:: -1 if turn else 1] for shape, turn in zip([(37, 19), (19, 29)], turns)]
    left, right = whole_numbers(*shapes, dtype=dtype)
    found = watcher.run(
        lambda a, b: (a.T if turns[0] else a) @ (b.T if turns[1] else b), left, right
    )
    left, right = (x.astype(np.float64).T if t else x for x, t in zip((left, right), turns))
    assert_close(found, left.astype(np.float64) @ right.astype(np.float64))
    assert watcher.kinds == ALONE


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b, [(3, 33, 9), (3, 9, 40)]),
        (lambda a, b: a @ b, [(2, 3, 33, 9), (9, 40)]),
        (lambda a, b: a @ b, [(33, 9), (3, 9, 40)]),
        (lambda a, b: a[:, 1:34] @ b, [(3, 40, 9), (9, 40)]),
        (lambda a, b: a[1:, 3:12] @ b[2:11, 1:], [(34, 15), (11, 41)]),
        (lambda a, b: a[::2] @ b.mT[:, ::3], [(66, 9), (90, 9)]),
        (lambda a, b: ty.permute_dims(a, (1, 0, 2)) @ b, [(33, 3, 9), (3, 9, 40)]),
        (lambda a, b: a @ b[:, None], [(2, 3, 33, 9), (2, 9, 40)]),
        (lambda a, b: a @ a.T, [(33, 9), (1,)]),
    ],
)
def test_batches_and_views_are_read_in_place(watcher, function, shapes):
    watcher.check(function, *whole_numbers(*shapes))
    assert watcher.kinds == ALONE


def test_an_extent_whose_bounds_allow_it_to_be_negative(watcher):
    def function(a, b):
        return a @ b[1:, 16:80].T

    m, k, n = map(ty.Dim, "mkn")
    infos = [ty.InputInfo(shape, ty.float32) for shape in [(m, k), (k, n)]]
    compiled = ty.compile(function, args=infos)
    assert watcher.kinds[-1] == "ProductStep"
    for shapes in [[(33, 64), (64, 96)], [(2, 4), (4, 20)], [(2, 0), (0, 9)]]:
        arrays = whole_numbers(*shapes)
        assert_close(compiled(*map(ty.asarray, arrays)).numpy(), function(*arrays))


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_product_is_written_straight_into_a_slice(watcher, is_turned):
    def update(a, b, c):
        c = c + 1
        (c.T if is_turned else c)[3:36, 1:41] = a @ b
        return c

    watcher.check(update, *whole_numbers((33, 9), (9, 40), (45, 45)))
    assert watcher.kinds == ["Generated", "ProductStep"]


@pytest.mark.parametrize(
    ("function", "shapes", "kinds"),
    [
        (lambda a, b: ty.relu(a @ b + b[0]), [(33, 9), (9, 40)], "PG"),
        (lambda a, b: (a * 2) @ b, [(33, 9), (9, 40)], "GP"),
        (lambda a, b: a[::-1] @ b[:, ::2], [(33, 9), (9, 80)], "GGP"),
        (lambda a, b: a @ b, [(2, 1, 33, 9), (3, 9, 10)], "GPG"),
        (lambda a, b: a[ty.argmax(b, axis=0)] @ b, [(33, 9), (9, 40)], None),
        (lambda a, b: ty.broadcast_to(a, (33, 9)) @ b, [(33, 1), (9, 40)], "GP"),
        (lambda a, b: ty.ones((33, 9)) @ b + a, [(33, 1), (9, 40)], None),
        (lambda a, b: ty.broadcast_to(a @ b, (2, 33, 40)) + 1, [(33, 9), (9, 40)], None),
    ],
)
def test_the_rest_is_split_into_kernels(watcher, function, shapes, kinds):
    watcher.check(function, *whole_numbers(*shapes))
    assert kinds in (None, "".join(kind[0] for kind in watcher.kinds))


@pytest.mark.parametrize("dtype", [ty.float32, pytest.param(ty.bfloat16, marks=pytest.mark.slow)])
def test_a_row_kernel_takes_over_the_epilogue(watcher, dtype):
    def layer(a, b, residual):
        x = a @ b + b[0] + residual
        return x - ty.max(x, axis=-1, keepdims=True)

    watcher.check(layer, *whole_numbers((33, 9), (9, 40), (33, 40), dtype=dtype))
    assert watcher.kinds == ["ProductStep", "Generated"]


@pytest.mark.slow
def test_an_epilogue_stays_ahead_of_an_update_to_its_operand(watcher):
    def layer(a, b, residual):
        residual = (residual + 1).eval()
        x = a @ b + residual
        residual[:5] = 7
        return x - ty.max(x + residual, axis=-1, keepdims=True)

    watcher.check(layer, *whole_numbers((33, 9), (9, 40), (33, 40)))


@pytest.mark.parametrize("dtype", [ty.float16, ty.bfloat16])
def test_halves_accumulate_in_float32(watcher, dtype):
    # Half of the sum is 2049, which neither half can hold.
    left = np.zeros((32, 16), dtype.numpy)
    left[:, [0, 1, 8]] = 2048, 1, -2048
    assert (watcher.run(ty.matmul, left, np.ones((16, 32), dtype.numpy)) == 1).all()
    widened = watcher.run(lambda a: a.astype(ty.float32) @ a.astype(ty.float32).T, left)
    assert (widened == 2 * 2048**2 + 1).all()
    assert watcher.kinds == ALONE


@machine.needs_emulator
def test_tf32_is_only_used_when_asked_for(watcher):
    left, right = np.full((32, 8), 1 + 2**-20, np.float32), np.eye(8, 32, dtype=np.float32)
    assert watcher.run(ty.matmul, left, right)[0, 0] == left[0, 0]
    with ty.options(tf32=True):
        assert watcher.run(ty.matmul, left, right)[0, 0] == 1
        assert watcher.run(ty.matmul, left.astype(float), right.astype(float))[0, 0] == left[0, 0]


@machine.needs_emulator
def test_one_program_serves_every_size_and_chooses_each_algorithm_once(watcher):
    batch, rows, depth, columns = map(ty.Dim, ("batch", "rows", "depth", "columns"))
    shapes = [(batch, rows, depth), (batch, depth, columns)]
    product = ty.compile(ty.matmul, args=[ty.InputInfo(shape, ty.float32) for shape in shapes])
    cases = [(2, 5, 7, 3), (1, 1, 1, 1), (0, 3, 2, 3), (2, 0, 2, 3), (2, 3, 0, 3), (2, 3, 2, 0)]
    chosen = []
    for b, m, k, n in cases * 3:
        left, right = whole_numbers((b, m, k), (b, k, n))
        assert_close(product(ty.asarray(left), ty.asarray(right)).numpy(), left @ right)
        chosen.append(len(watcher.gpu.blas.algorithms))
    assert watcher.kinds == ALONE
    assert chosen[-1] == chosen[len(cases)]


def test_products_are_replayed_in_a_graph(watcher):
    x, weight = whole_numbers((33, 12), (12, 12))
    layers = ty.compile(lambda x, w: ty.relu(ty.relu(x @ w) @ w) @ w + 1)
    for step in range(5):
        expected = np.maximum(np.maximum((x + step) @ weight, 0) @ weight, 0) @ weight + 1
        assert_close(layers(ty.asarray(x + step), ty.asarray(weight)).numpy(), expected)
    assert watcher.gpu.calls["cuGraphLaunch"] > 0
    assert watcher.gpu.calls["cuStreamEndCapture"] > 0


def test_a_long_batch_goes_in_pieces(watcher, monkeypatch):
    monkeypatch.setattr(products, "LARGEST_BATCH", 2)
    watcher.check(ty.matmul, *whole_numbers((5, 27, 7), (5, 7, 29)))
    assert [call.routine.batch for call in watcher.steps[0].calls({})] == [2, 2, 1]


def test_an_axis_that_cublaslt_cannot_count_is_refused(watcher, monkeypatch):
    monkeypatch.setattr(products, "LARGEST_EXTENT", 39)
    with pytest.raises(ty.TarryError, match="axes of up to 39 elements, not 40"):
        watcher.run(ty.matmul, *whole_numbers((33, 9), (9, 40)))


def random_view(choices, shape):
    """The shape of an array, and a function that views it as one of `shape`."""
    order = choices.sample(range(len(shape)), len(shape))
    steps = [choices.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    margins = [choices.choice([0, 0, 1, 3]) for _ in shape]
    stored = tuple(shape[axis] * abs(step) + m for axis, step, m in zip(order, steps, margins))

    def view(x):
        x = x[tuple(slice(margin, None) for margin in margins)]
        x = x[tuple(slice(None, None, step) for step in steps)]
        return ty.permute_dims(x, tuple(map(int, np.argsort(order))))

    return stored, view


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(watcher, seed):
    choices = random.Random(seed)
    m, k, n = (choices.choice([5, 12, 33, 40]) for _ in range(3))
    batch = [choices.choice([2, 3]) for _ in range(choices.randrange(3))]
    (left, as_left), (right, as_right) = (
        random_view(choices, [*(choices.choice([1, b, b]) for b in batch), *matrix])
        for matrix in ((m, k), (k, n))
    )
    order = tuple(choices.sample(range(len(batch) + 2), len(batch) + 2))
    dtype = choices.choice([ty.float32, ty.float32, ty.bfloat16, ty.int32])

    def function(a, b):
        return ty.reshape(ty.permute_dims(as_left(a) @ as_right(b), order), (-1,))

    watcher.check(function, *whole_numbers(left, right, dtype=dtype))
