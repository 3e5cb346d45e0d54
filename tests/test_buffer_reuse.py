"""Memory is overwritten only when nothing could tell, and is overwritten when nothing could."""

import numpy as np
import pytest

import tarry as ty

# Within one vector, and large enough for vectors, tiles and threads.
SIDES = [3, 419]


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def device(request):
    with ty.options(device=request.param):
        yield request.param


def ramp(side):
    return np.arange(side * side, dtype=np.float32).reshape(side, side) % 251


def assert_same(tensor, array):
    np.testing.assert_array_equal(np.asarray(tensor), array, strict=True)


def add_one(x):
    x += 1


def set_row(x):
    x[1] = -1


WITNESSES = {
    "a pending result": lambda xp, x: x * 2,
    "a pending copy": lambda xp, x: xp.asarray(x, copy=True),
    "a pending copy of a view": lambda xp, x: xp.asarray(x.T, copy=True),
    "a pending reduction": lambda xp, x: xp.sum(x, axis=0),
    "an element": lambda xp, x: x[1, 1],
    "an evaluated copy": lambda xp, x: evaluated(xp.reshape(x, (-1,), copy=True)),
    "an evaluated neutral operation": lambda xp, x: evaluated(x * 1),
    "a snapshot": lambda xp, x: x.copy() if xp is np else np.asarray(x),
    "a snapshot of a view": lambda xp, x: x[1].copy() if xp is np else np.asarray(x[1]),
}


def evaluated(x):
    return x.eval() if isinstance(x, ty.Tensor) else x


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("update", [add_one, set_row])
@pytest.mark.parametrize("witness", WITNESSES.values(), ids=WITNESSES)
@pytest.mark.parametrize("how", [lambda update: update, ty.compile], ids=["lazy", "compiled"])
def test_an_earlier_read_never_sees_a_write(witness, update, side, how):
    x, expected, run = ty.asarray(ramp(side)), ramp(side), how(update)
    # Once with nobody looking, so that a program which works in place is in the cache.
    run(x)
    x.eval()
    update(expected)
    seen, expected_seen = witness(ty, x), witness(np, expected)
    run(x)
    update(expected)
    assert_same(x, expected)
    assert_same(seen, expected_seen)


@pytest.mark.parametrize("side", SIDES)
def test_views_still_alias_after_an_update_in_place(side):
    x, expected = ty.asarray(ramp(side)), ramp(side)
    pairs = [(each, each.T[::-1], each.reshape(-1)[1::2]) for each in (x, expected)]
    for position in (0, 1, 2, 0):
        for views in pairs:
            add_one(views[position])
        ty.eval(pairs[0][position])
    for ours, theirs in zip(*pairs):
        assert_same(ours, theirs)


OVERLAPS = [
    "x += x.T",
    "x[1:] += x[:-1]",
    "x[:, :-1] = x[:, 1:]",
    "x[:, 1:] = x[:, :-1]",
    "x[...] = x[::-1, ::-1]",
    "x -= x[0]",
    "x -= xp.max(x, axis=0)",
    "x -= xp.max(x, axis=1, keepdims=True)",
    "x[...] = (x % 3) @ (x % 2)",
    "x[0], x[1] = x[1] + 0, x[0] + 0",
    "x[...] = x[xp.arange(x.shape[0]) // 2]",
    "x[...] = xp.concat([x[1:], x[:1]])",
]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("statement", OVERLAPS)
def test_an_update_never_overwrites_what_it_has_yet_to_read(statement, side):
    x, expected = ty.asarray(ramp(side)), ramp(side)
    exec(statement, {"xp": ty, "x": x})
    exec(statement, {"xp": np, "x": expected})
    assert_same(x, expected)


@pytest.mark.parametrize("side", SIDES)
def test_equal_results_are_separate_tensors(side):
    x = ty.asarray(ramp(side))
    a, b, c = x * x, x * x, x.reshape(-1) * 1
    ty.eval(a, b, c)
    for changed in (a, c):
        add_one(changed)
        changed.eval()
    assert_same(a, ramp(side) ** 2 + 1)
    assert_same(b, ramp(side) ** 2)
    assert_same(x, ramp(side))


@pytest.mark.parametrize("update", [add_one, set_row])
def test_an_update_that_nobody_could_see_allocates_nothing_of_its_size(device, update):
    if device == "reference":
        pytest.skip("the reference back end always copies")
    x = ty.asarray(ramp(419))
    before = ty.metrics()
    for _ in range(3):
        update(x)
        float(x.sum())
    work = ty.metrics() - before
    assert work.bytes_allocated < ramp(419).nbytes / 10
    assert work.programs_built == 1
