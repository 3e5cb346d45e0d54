"""Kernels with no shared fold: vectors, tails, gathers, windows and transposes."""

import numpy as np
import pytest

import tarry as ty
from tarry.backends.cuda.indices import inverse_of
from tarry.core import dtypes
from tests.support.gpu.programs import calls_of, check, plan, strategies, whole_numbers

slow = pytest.mark.slow


@pytest.mark.parametrize("donate", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("shape", [(131, 144), (131, 141)])
def test_the_last_block_is_partial_with_vectors_and_without(shape, donate):
    made = check(lambda x, b: x * 2 + b, *whole_numbers(shape, shape[1:]), donate=donate)
    (call,) = calls_of(made)
    assert ("uint32x4" in call.plan.source()) == (shape[1] % 4 == 0)


@slow
@pytest.mark.parametrize("dtype", dtypes.NATIVE, ids=str)
def test_vectors_of_every_dtype(dtype):
    def program(x, mask):
        return ty.where(mask, x, x[0]), ty.astype(x, ty.int8)

    x, mask = whole_numbers((70, 256), (70, 256), low=0)
    check(program, x.astype(dtype.numpy), mask > 1)


@pytest.mark.parametrize("start", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)])
def test_int4_is_read_from_either_half_of_a_byte(gpu, start):
    (codes,) = whole_numbers(20_002, dtype=dtypes.int4.numpy, low=-8, high=8)
    found = ty.astype(ty.asarray(codes, device="cuda")[start : start + 20_000], ty.float32)
    assert np.array_equal(found.numpy(), codes[start : start + 20_000].astype(np.float32))


def test_a_result_overwrites_an_operand_of_another_dtype():
    def program(x, y):
        return ty.astype(y, ty.int32), ty.astype(x, ty.float32) + y

    (x,), (y,) = whole_numbers(17_000, dtype=np.int32), whole_numbers(17_000, low=5, high=9)
    assert check(program, x, y, donate=True).memory.overwritten


MOVEMENTS = {
    "rows by index": lambda x: x[ty.asarray(np.arange(200) * 7 % 120)],
    "columns by index": lambda x: x[:, ty.asarray(np.arange(200) * 7 % 150)],
    "backwards": lambda x: x[::-1, ::-1] + x,
    "a reshape that divides": lambda x: ty.reshape(x.T[1:], (-1,))[::-1][3:] + 1,
    "a stencil": lambda x: x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, 2:],
    "pooling": lambda x: ty.max_pool(ty.stack([x] * 4)[None], 3, stride=2, padding=1),
    "short folds": lambda x: (lambda y: y - ty.max(y, axis=1, keepdims=True))(x.reshape(-1, 3)),
    "positions": lambda x: x + ty.iota((120, 152), axis=1) * ty.iota((120, 152), axis=0),
}


@slow
@pytest.mark.parametrize("name", MOVEMENTS)
def test_movement(name):
    made = check(MOVEMENTS[name], *whole_numbers((120, 152)))
    assert set(strategies(made)) == {"Points"}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((131, 133), np.float32),
        pytest.param((3, 64, 96), np.float64, marks=slow),
        pytest.param((17, 2, 500), np.uint8, marks=slow),
        pytest.param((500, 35), np.bool_, marks=slow),
    ],
)
def test_transposed_operands_go_through_tiles(shape, dtype):
    def program(x, y, z):
        turn = tuple(reversed(range(x.ndim)))
        return ty.maximum(ty.maximum(x, ty.permute_dims(y, turn)), ty.permute_dims(z[::-1], turn))

    arrays = whole_numbers(shape, shape[::-1], shape[::-1], dtype=dtype, low=0)
    assert strategies(check(program, *arrays, donate=True)) == ["Tiles"]


@slow
def test_a_kernel_may_have_more_than_4_kib_of_parameters():
    made = check(
        lambda x: tuple(x * (k + 0.5) for k in range(260)), *whole_numbers(9), with_nvrtc=True
    )
    (call,) = calls_of(made)
    assert len(call.addresses) + len(call.scalars) > 512


def test_new_sizes_offsets_and_scalars_reuse_the_code():
    def sources(program, shapes):
        return {call.plan for shape in shapes for call in calls_of(plan(program, shape))}

    shapes = [(rows, columns) for rows in (7, 40, 300) for columns in (9, 12, 300, 301, 1000)]
    assert len(sources(lambda x: x[1:] * len(x) + x[0], shapes)) == 3
    assert len(sources(lambda x: ty.softmax(x), shapes)) == 3


def test_division_by_multiplying_is_exact_beside_every_boundary():
    generator, top = np.random.default_rng(0), 2**31 - 1
    powers = [2**k + step for k in range(1, 31) for step in (-1, 0, 1)]
    for divisor in [*range(1, 200), *powers, top, *map(int, generator.integers(1, top, 200))]:
        shift, multiplier = divmod(inverse_of(divisor), 2**32)
        last = top // divisor * divisor
        for n in (0, divisor - 1, divisor, last - 1, last, top):
            total = (n * multiplier >> 32) + n
            assert total < 2**32 and total >> shift == n // divisor
