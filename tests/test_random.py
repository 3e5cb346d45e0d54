import copy
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty
from tarry.frontend import record
from tarry.frontend.formulas import Term
from tarry.frontend.threefry import threefry
from tarry.random import Generator

COUNT = 100_000
# Counter, key and result, from the known-answer tests of the authors' Random123 library.
KNOWN_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]


def whole(words):
    return words[0] | words[1] << 32


def at(seed, counter):
    generator = Generator()
    generator.set_state([seed, counter])
    return generator


def block(seed, counter):
    return at(seed, counter).integers(2**64, dtype=ty.uint64).item()


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_known_answers(counter, key, expected, device):
    def words(values):
        return [Term(record.read(ty.full(37, value, ty.uint32))) for value in values]

    with ty.options(device=device):
        for word, wanted in zip(threefry(words(key), words(counter)), expected):
            assert set(record.result(word.node, ty.Device.of(device)).tolist()) == {wanted}


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_the_stream_is_frozen(counter, key, expected):
    state, bits = (whole(key), whole(counter)), whole(expected)
    following = block(state[0], (state[1] + 1) % 2**64)
    assert block(*state) == bits
    assert at(*state).uniform().item() == (bits >> 40) / 2**24
    assert at(*state).uniform(dtype=ty.float64).item() == (bits >> 11) / 2**53

    def box_muller(chance, turn):
        return math.sqrt(-2 * math.log(chance)) * math.cos(2 * math.pi * turn)

    single = box_muller((expected[0] + 0.5) / 2**32, (bits >> 40) / 2**24)
    double = box_muller((bits + 0.5) / 2**64, (following >> 11) / 2**53)
    assert at(*state).normal().item() == pytest.approx(single, abs=2e-6)
    assert at(*state).normal(dtype=ty.float64).item() == pytest.approx(double, abs=1e-14)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 7), (-(2**63), 2**62 + 12345), (5, 2**63)])
def test_integers_scale_128_bits_exactly(low, high):
    blocks = [at(3, k).integers(2**64, size=200, dtype=ty.uint64).tolist() for k in (0, 1)]
    expected = [low + ((a << 64 | b) * (high - low) >> 128) for a, b in zip(*blocks)]
    assert Generator(3).integers(low, high, size=200).tolist() == expected


def distance(values, cumulative):
    """Kolmogorov and Smirnov's statistic, which is above 1.95 once in a thousand."""
    chances = np.vectorize(cumulative)(np.sort(values.numpy().astype(np.float64)))
    return np.abs(chances - np.arange(len(chances)) / len(chances)).max() * math.sqrt(len(chances))


@pytest.mark.parametrize("dtype", [ty.float32, ty.float64])
def test_distributions(dtype):
    generator = Generator(0)
    flat, bell = (
        generator.uniform(2, 6, COUNT, dtype=dtype),
        generator.normal(1, 3, COUNT, dtype=dtype),
    )
    assert distance(flat, lambda x: (x - 2) / 4) < 1.95
    assert distance(bell, lambda x: (1 + math.erf((x - 1) / 3 / math.sqrt(2))) / 2) < 1.95
    neighbour = Generator(1).uniform(2, 6, COUNT, dtype=dtype).numpy()
    series = [flat.numpy(), np.roll(flat.numpy(), 1), bell.numpy(), neighbour]
    assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 4 / math.sqrt(COUNT)


def assert_frequencies(values, chances):
    counts, expected = np.bincount(values, minlength=len(chances)), len(values) * np.array(chances)
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


def test_categorical_follows_the_softmax_even_of_large_logits():
    logits = ty.asarray([[0.0, -ty.inf, 2.0], [1e7, 1e7 + 1, 1e7]])
    draws = Generator(0).categorical(logits.T, axis=0, size=(COUNT, 2)).numpy()
    for column, chances in zip(draws.T, ty.softmax(logits).tolist()):
        assert_frequencies(column, chances)


def test_every_permutation_is_as_likely():
    generator = Generator(0)
    draw = ty.compile(lambda: generator.permutation(3))
    orders = np.array([draw().tolist() for _ in range(1200)])
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1], [1 / 6] * 6)
    x = ty.arange(12).reshape(3, 4)
    assert Generator(5).permutation(x, axis=1)[0].tolist() == Generator(5).permutation(4).tolist()


@pytest.mark.parametrize("dtype", [ty.bfloat16, ty.float16])
def test_rounding_never_reaches_the_open_end(dtype):
    assert Generator(0).uniform(size=COUNT, dtype=dtype).max().item() < 1


def test_a_range_too_wide_for_its_dtype():
    draws = Generator(0).uniform(-3e38, 3e38, size=100).numpy()
    np.testing.assert_allclose(draws / 3e38, Generator(0).uniform(-1, 1, 100).numpy(), atol=1e-6)


@pytest.mark.parametrize("logits", [[0.0, ty.nan], [0.0, ty.inf], [-ty.inf, -ty.inf]])
def test_logits_that_give_no_distribution(logits):
    with pytest.raises(ValueError, match=r"(?s)cannot draw from logits.*test_random\.py"):
        Generator(0).categorical(ty.asarray(logits)).item()


def test_parameters_broadcast():
    draws = Generator(0).normal(ty.asarray([0.0, 100.0]), 0.01, size=(3, 2))
    assert ty.round(draws).tolist() == [[0, 100]] * 3


def test_a_draw_is_settled_at_its_call_and_not_by_how_it_is_cut_up():
    generator = Generator(9)
    first, second = generator.uniform(size=3), generator.uniform(size=(2, 2))
    later = second.reshape(-1).tolist()
    assert first.tolist() + later == Generator(9).uniform(size=7, device="reference").tolist()


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_compiled_draws_are_fresh_and_the_same_as_lazy_ones(device):
    def draw(x, scale):
        noise = ty.random.normal(0, scale, x.shape) + ty.random.uniform(size=x.shape)
        return x + noise, ty.random.integers(x.shape[0], size=2)

    def run(function):
        ty.random.seed(4)
        with ty.options(device=device):
            calls = [function(ty.zeros(n), n / 2) for n in (4, 4, 4, 4, 6, 9, 12)]
        return [[x.tolist() for x in call] for call in calls], ty.random.get_state().tolist()

    before = ty.metrics()
    calls, state = run(ty.compile(draw))
    assert (ty.metrics() - before).traces <= 2
    assert (calls, state) == run(draw)
    assert len({tuple(call[0]) for call in calls}) == len(calls)


def test_seeding_inside_a_compiled_function_happens_at_every_call():
    def draw(seed):
        ty.random.seed(seed)
        return ty.random.uniform(size=2), Generator(seed + 1).uniform(size=2)

    fast = ty.compile(draw)
    for seed in (1, 2, 1, 2**63 - 2):
        assert [x.tolist() for x in fast(seed)] == [x.tolist() for x in draw(seed)]


def test_first_use_may_be_inside_a_compiled_function():
    program = (
        "import sys, tarry as ty; assert 'tarry.random' not in sys.modules\n"
        "draw = ty.compile(lambda: ty.random.uniform(size=4, device='reference'))\n"
        "assert len({tuple(draw().tolist()) for _ in range(4)}) == 4"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_loop_of_draws_stops_compiling():
    generator = Generator(0)
    for _ in range(3):
        generator.uniform(size=50).eval()
    before = ty.metrics()
    for _ in range(20):
        generator.uniform(size=50).eval()
    used = ty.metrics() - before
    assert (used.kernels_compiled, used.kernels_run) == (0, 20)


def test_threads_never_get_the_same_blocks():
    generator = Generator(0)
    with ThreadPoolExecutor(4) as pool:
        draws = pool.map(lambda _: generator.uniform(dtype=ty.float64).item(), range(100))
    assert len(set(draws)) == 100


def test_a_copy_goes_its_own_way():
    generator = Generator(0)
    assert copy.deepcopy(generator).uniform().item() == generator.uniform().item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.seed(-1), "from 0 to 2"),
        (lambda g: g.seed(1.5), "is an integer"),
        (lambda g: g.set_state(ty.zeros(2)), r"uint64\[2\]"),
        (lambda g: g.uniform((2, 3)), "size="),
        (lambda g: g.uniform(shape=2), "no parameter shape="),
        (lambda g: ty.random.randn(2), r"use ty\.random\.normal"),
        (lambda g: g.uniform(dtype=ty.int8), "real floats"),
        (lambda g: g.normal(0, -1), "cannot be negative"),
        (lambda g: g.normal(ty.zeros(3), size=2), "do not broadcast"),
        (lambda g: g.integers(3, 3), "no integer"),
        (lambda g: g.integers(300, dtype=ty.uint8), "does not fit"),
        (lambda g: g.categorical(ty.zeros(0)), "nothing to choose"),
    ],
)
def test_a_mistake_draws_nothing(call, message):
    generator = Generator(1)
    with pytest.raises(ty.TarryError, match=message):
        call(generator)
    assert generator.get_state().tolist() == [1, 0]


@pytest.mark.parametrize("seeding", [Generator, Generator(0).seed])
def test_a_seed_from_the_system_is_not_frozen_into_a_trace(seeding):
    with pytest.raises(ty.TraceError, match="the same at every call"):
        ty.compile(lambda x: (seeding(), x)[1])(ty.ones(2))


def test_one_draw_is_not_spread_over_all_the_elements():
    generator = Generator(0)
    with pytest.raises(ty.TraceError, match="the same draw"):
        ty.elementwise(lambda a: a + generator.uniform())(ty.ones(2))
    assert generator.uniform().item() == Generator(0).uniform().item()
