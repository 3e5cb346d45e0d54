"""Lazy code that comes back with other sizes, scalars and offsets."""

import random

import numpy as np
import pytest

import tarry as ty
from tarry.runtime import families

DATA = np.random.default_rng(0).random(40_000, np.float32)


def softmax(xp, x, n, offset, scale):
    weights = xp.exp(xp.reshape(x[offset : offset + 8 * n], (8, n)) * scale)
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def product(xp, x, n, offset, scale):
    return xp.reshape(x[offset : offset + 32 * n], (n, 32)) @ xp.reshape(x[:256], (32, 8)) * scale


STEPS = {
    "scale": lambda xp, x, n, offset, scale: x[offset : offset + n] * scale + 1,
    "sum": lambda xp, x, n, offset, scale: xp.sum(x[offset : offset + n] * scale),
    # At an offset of 0 there is no slice, and so the graph is another one.
    "tail": lambda xp, x, n, offset, scale: xp.sum(xp.asarray(DATA[: n + offset])[offset:] * scale),
    "softmax": softmax,
    "product": product,
}
LENGTHS = {
    "from 1": lambda step: 1 + step,
    "from 64": lambda step: 64 + step,
    "at random": lambda step: random.Random(step).randint(1, 1000),
}


def work_of(action):
    before = ty.metrics()
    action()
    return ty.metrics() - before


def built(function, *cases):
    """The programs that each call builds. Its result must be NumPy's."""

    def run(case):
        np.testing.assert_allclose(function(ty, *case).numpy(), function(np, *case), rtol=1e-4)

    return [work_of(lambda case=case: run(case)).programs_built for case in cases]


def ramp(xp, *shape):
    return xp.asarray(np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7)


@pytest.mark.parametrize(
    "length",
    ["from 1", *(pytest.param(each, marks=pytest.mark.slow) for each in list(LENGTHS)[1:])],
)
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.usefixtures("cold_backend")
def test_200_steps_compile_at_most_three_times_the_first(name, length):
    x, compiled = ty.asarray(DATA, device="cpu"), []
    before = ty.metrics()
    for step in range(200):
        case = (LENGTHS[length](step), step * 3 % 17, 0.5 + step / 100)
        found, expected = STEPS[name](ty, x, *case).numpy(), STEPS[name](np, DATA, *case)
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        compiled.append((ty.metrics() - before).kernels_compiled)
    assert 0 < compiled[-1] <= 3 * compiled[0]
    assert (ty.metrics() - before).programs_built <= 4


@pytest.mark.parametrize("rows", [1000, pytest.param(1 << 18, marks=pytest.mark.slow)])
def test_writing_one_row_after_another_builds_two_programs_and_moves_only_rows(rows):
    x, row = ty.zeros((rows, 1024), device="cpu").eval(), ty.ones(1024, device="cpu").eval()
    places = [step * 37 % rows for step in range(300)]
    before = ty.metrics()
    with ty.profile() as profile:
        for place in places:
            x[place] = row
            x.eval()
    work = ty.metrics() - before
    assert (work.programs_built, work.bytes_allocated) == (2, 0)
    assert sum(each.bytes_moved for each in profile.kernels) == 300 * 2 * 4096
    assert np.flatnonzero(x.numpy()[:, 5]).tolist() == sorted(places)


def test_a_guess_that_fails_is_dropped():
    def outer(xp, n, m):
        return ramp(xp, n, 1) * ramp(xp, m)

    assert built(outer, (5, 5), (6, 6), (9, 9), (7, 12), (30, 8), (8, 8)) == [1, 1, 0, 1, 0, 0]


def test_sizes_of_one_and_zero_widen_the_bounds():
    def total(xp, n):
        return xp.sum(ramp(xp, n, 5) * 2, axis=0)

    assert built(total, (8,), (9,), (2,), (1,), (0,), (7,), (1,)) == [1, 1, 0, 1, 1, 0, 0]


def test_an_axis_that_is_stretched_only_sometimes():
    def added(xp, *shape):
        return xp.broadcast_to(ramp(xp, *shape), (6, 7, 5)) + 1

    assert built(added, (1, 5), (7, 1), (7, 5), (1, 1), (1, 5)) == [1, 1, 1, 1, 0]


def test_relations_let_the_general_program_fuse_as_the_first_did():
    def stencil(n):
        x = ramp(ty, n, 40).to_device("cpu").eval()
        y = ty.reshape(x[2:] - 2 * x[1:-1] + ty.roll(x, 1, axis=0)[:-2], (-1,)) * 3
        return work_of(y.eval)

    works = [stencil(n) for n in (50, 60, 75, 33)]
    assert [work.programs_built for work in works] == [1, 1, 0, 0]
    assert len({work.kernels_run for work in works}) == 1


def test_an_index_error_has_the_extent_of_its_own_call():
    for n in (5, 6, 9):
        picked = ramp(ty, n)[ty.arange(2) * 7]
        if n > 7:
            assert picked.tolist() == [0, 0]
        else:
            with pytest.raises(IndexError, match=f"index 7 .* size {n}"):
                picked.tolist()


def test_host_calls_are_generalised_too():
    def spectrum(xp, n):
        return xp.abs(xp.fft.rfft(ramp(xp, n) + 1, n=2 * n)) + 1

    assert built(spectrum, (8,), (9,), (20,), (33,)) == [1, 1, 0, 0]


def test_a_new_magnitude_gets_a_plan_of_its_own(monkeypatch):
    monkeypatch.setattr(families, "LARGE_RUN", 1000)

    def total(xp, *shape):
        return xp.sum(ramp(xp, *shape), axis=1)

    small, large, short = [(8, 9), (12, 7), (9, 9)], [(70, 90), (80, 77)], [(900, 3), (950, 3)]
    assert built(total, *small, *large, *short, (11, 11)) == [1, 1, 0, 1, 0, 1, 0, 0]


def test_many_runs_at_a_new_magnitude_earn_a_plan(monkeypatch):
    monkeypatch.setattr(families, "MISPLANNED_WORK", 3000)
    cases = [(n,) for n in (8, 9, 1000, 1001, 1002, 1003)]
    assert built(lambda xp, n: ramp(xp, n) + 1, *cases) == [1, 1, 0, 0, 1, 0]


def test_a_size_that_keeps_recurring_gets_its_own_program_once(monkeypatch):
    monkeypatch.setattr(families, "RECURRING_WORK", 300)
    cases = [(90,), *[(100,)] * 6, (90,), (110,)]
    assert built(lambda xp, n: ramp(xp, n) + 1, *cases) == [1, 1, 0, 0, 1, 0, 0, 0, 0]
