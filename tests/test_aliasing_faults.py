"""Faults of aliasing, shape rewriting and indexing, at sizes for vector and threaded code."""

import numpy as np
import pytest

import tarry as ty

SIDE = 331


def settle(x):
    return x.eval() if isinstance(x, ty.Tensor) else x


def pending_reads_precede_a_write(xp, x):
    doubled, row, total = x * 2, x[5] + 0, xp.sum(x, axis=0)
    x[3:9] = -1
    settle(x)
    x[xp.asarray([5, 0])] = -2
    return settle(x), doubled, row, total


def writes_reach_views_made_before_an_evaluation(xp, x):
    y = x + 1
    flat, corner = xp.reshape(y, (-1,)), y.T[1:, ::-1]
    settle(flat), settle(corner)
    corner[corner > 900] = 0
    flat[::7] += 3
    return y, flat, corner


def kernels_read_what_they_overwrite(xp, x):
    x += x.T
    settle(x)
    x[1:] -= x[:-1]
    settle(x)
    x[...] = x[::-1, ::-1]
    settle(x)
    x -= x[7].copy()
    settle(x)
    x[xp.arange(SIDE)[::-1]] = x.copy() if xp is np else x
    return (x,)


def equal_values_keep_separate_storage(xp, x):
    results = [x + 1, x + 1, x.copy(), xp.roll(x, 0), xp.concat([x]), xp.tile(x, (1, 1))]
    if xp is ty:
        ty.eval(results)
    for place, each in enumerate(results):
        each[place] = -place
        settle(each)
    return x, *results


def padding_and_joining_surround_the_whole_producer(xp, x):
    padded = xp.pad(x[:40].T + 1, ((1, 2), (3, 0)))
    joined = xp.concat([x[:3] - 5, x[::-1] * 2], axis=0)
    return padded * 3 + 1, xp.reshape(joined.T, (-1,))[1::5] + 1, xp.reshape(padded, (-1,))[::-2]


@pytest.mark.parametrize("mode", ["lazy", "eager", "compiled", "shared"])
@pytest.mark.parametrize(
    "program",
    [
        pending_reads_precede_a_write,
        writes_reach_views_made_before_an_evaluation,
        kernels_read_what_they_overwrite,
        equal_values_keep_separate_storage,
        padding_and_joining_surround_the_whole_producer,
    ],
)
def test_agrees_with_numpy(program, mode):
    array = np.random.default_rng(0).integers(0, 1000, (SIDE, SIDE))
    expected = program(np, array.copy())
    run = ty.compile(program) if mode == "compiled" else program
    # The second time, every program comes from the cache.
    for _ in range(2):
        with ty.options(device="cpu", threads=2, eager=mode == "eager"):
            x = ty.from_dlpack(array.copy()) if mode == "shared" else ty.asarray(array)
            for ours, theirs in zip(run(ty, x), expected, strict=True):
                np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
