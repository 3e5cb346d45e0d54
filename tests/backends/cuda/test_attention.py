"""Attention with one query has a kernel of its own, and with many it runs in strips."""

import numpy as np
import pytest

import tarry as ty
from tarry import models, nn
from tarry.backends.cuda import attention, strips
from tarry.core import sizes
from tarry.schedule.indexing import trips
from tests.models import tiny
from tests.support.gpu.watching import assert_close

slow = pytest.mark.slow
attend = nn.scaled_dot_product_attention


def operands(heads, groups, queries, keys, width, batch=2, dtype=ty.float32, value_width=None):
    generator = np.random.default_rng(0)
    shapes = (heads, queries, width), (groups, keys, width), (groups, keys, value_width or width)
    return [generator.normal(size=(batch, *shape)).astype(dtype.numpy) for shape in shapes]


def by_definition(query, key, value, allowed=True):
    query, key, value = (x.astype(np.float64) for x in (query, key, value))
    key, value = (x.repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
    weights = np.exp(query @ key.mT / np.sqrt(query.shape[-1])) * allowed
    return weights / weights.sum(-1, keepdims=True) @ value


@pytest.mark.parametrize(
    ("shape", "settings", "tolerance"),
    [
        ((6, 2, 1, 300, 32), {}, 2e-6),
        pytest.param((2, 2, 1, 5, 64), {}, 2e-6, marks=slow),
        pytest.param((8, 1, 1, 130, 128), {"dtype": ty.bfloat16}, 2**-8, marks=slow),
        pytest.param((11, 1, 1, 40, 24), {"value_width": 7}, 2e-6, marks=slow),
        pytest.param((4, 2, 3, 40, 200), {"batch": 1}, 2e-6, marks=slow),
        pytest.param((4, 2, 1, 140, 16), {"dtype": ty.float64}, 1e-14, marks=slow),
    ],
)
def test_few_queries_with_grouped_heads(watcher, shape, settings, tolerance):
    arrays = operands(*shape, **settings)
    assert_close(watcher.run(attend, *arrays), by_definition(*arrays), tolerance)
    assert watcher.kinds == ["OneQuery", "JoinShares"]
    heads, groups, queries, *_ = shape
    assert trips(watcher.steps[0].design.queries) == heads // groups * queries


def with_heads_merged(*operands):
    return ty.reshape(ty.permute_dims(attend(*operands), (0, 2, 1, 3)), (2, -1)) + 1


PAGES = np.arange(30)[::-1].copy()
FORMS = {
    "heads merged": with_heads_merged,
    "paged": lambda q, k, v: attend(q, k[:, :, PAGES], v[:, :, PAGES]),
    "unaligned": lambda q, k, v: attend(q[..., :8], k[..., 1:9], v[..., 3:11]),
    "int8 cache": lambda q, *cache: attend(q, *((x * 9).astype(ty.int8).eval() / 9 for x in cache)),
    "capped by hand": lambda q, k, v: ty.softmax(ty.tanh(k[0, 0] @ q[0, 0, 0])) @ v[0, 0],
}


@slow
@pytest.mark.parametrize("form", FORMS)
def test_other_ways_to_write_it(watcher, form):
    watcher.check(FORMS[form], *operands(4, 2, 1, 37, 16), tolerance=2e-6)
    assert "OneQuery" in watcher.kinds


@slow
def test_a_block_rescales_as_its_peak_rises(watcher, monkeypatch):
    monkeypatch.setattr(attention, "ENOUGH_BLOCKS", 2)
    watcher.index_limit = 100
    query, key, value = operands(2, 1, 1, 700, 8, batch=1)
    key *= np.linspace(1, 30, 700, dtype=np.float32)[:, None]
    assert_close(watcher.run(attend, query, key, value), by_definition(query, key, value), 2e-5)
    assert watcher.steps[0].design.blocks == 2


@pytest.mark.parametrize("is_masked", [True, pytest.param(False, marks=slow)])
def test_nan_and_infinities_are_kept(watcher, monkeypatch, is_masked):
    monkeypatch.setattr(attention, "ENOUGH_BLOCKS", 16)
    query, key, value = operands(1, 1, 1, 390, 8, batch=8)
    query[..., 0], bias = 1, np.zeros((8, 1, 1, 390), np.float32)
    key[0, 0, 200, 0], key[1, 0, -1, 0], value[2, 0, -1, 0] = np.nan, np.inf, np.inf
    bias[3], bias[4, ..., :300], bias[5, ..., 100:], bias[6, ..., 7] = [-np.inf] * 4
    value[6, 0, 7, 0] = np.nan

    def by_hand(query, key, value, bias):
        return ty.softmax(query @ key.mT + bias) @ value

    function = attend if is_masked else by_hand
    found = watcher.check(function, query, key, value, bias, tolerance=2e-6)[:, 0, 0]
    assert "OneQuery" in watcher.kinds
    assert np.isnan(found[[0, 1, 6], 0]).all() and found[2, 0] == np.inf
    assert (found[3] == 0).all() if is_masked else np.isnan(found[3]).all()
    assert np.isfinite(found[[4, 5, 7]]).all()


@slow
def test_one_program_for_every_length_of_a_cache(watcher):
    query, key, value = operands(4, 2, 1, 260, 16)
    step = ty.compile(
        lambda q, k, v, n: attend(q, k[..., :n, :], v[..., :n, :]),
        args=[
            *(ty.InputInfo(x.shape, ty.float32) for x in (query, key, value)),
            ty.Dim("n", max=260),
        ],
    )
    tensors = list(map(ty.asarray, (query, key, value)))
    for n in (1, 128, 129, 260):
        expected = by_definition(query, key[..., :n, :], value[..., :n, :])
        assert_close(step(*tensors, n).numpy(), expected, 2e-6)
    assert watcher.kinds == ["OneQuery", "JoinShares"]


@slow
def test_what_only_resembles_attention_is_left_alone(watcher):
    def with_weights(query, key, value):
        weights = ty.softmax(query @ key.mT)
        return weights @ value + weights[..., :8]

    def over_heads(query, key, value):
        return ty.softmax(query @ key.mT, axis=1) @ value

    def with_other_peak(query, key, value):
        scores = query @ key.mT
        weights = ty.exp(scores - ty.max(scores[..., :5], axis=-1, keepdims=True))
        return weights / ty.sum(weights, axis=-1, keepdims=True) @ value

    def with_keys_overwritten(query, key, value):
        key = (key + 0).eval()
        weights = ty.softmax(query @ key.mT)
        key[..., :20, :] = weights[..., 0, :20, None]
        return weights @ key

    for function in (with_weights, over_heads, with_other_peak, with_keys_overwritten):
        watcher.check(function, *operands(2, 2, 1, 40, 8), tolerance=2e-6)
        assert "OneQuery" not in watcher.kinds


@slow
def test_without_fusion_the_softmax_is_as_written(watcher):
    with ty.options(fuse=False):
        watcher.check(attend, *operands(2, 2, 1, 40, 8), tolerance=2e-6)
    assert "OneQuery" not in watcher.kinds


@slow
@pytest.mark.parametrize(("kind", "format"), [("llama", "int4"), ("gpt2", None)])
def test_decoders_reach_the_kernels(watcher, tmp_path, kind, format):
    tiny.write_model(tmp_path, kind)
    with ty.options(device="cpu"):
        expected = list(models.load(tmp_path, quantize=format).generate([1, 2, 3], 4))
    tokens = models.load(tmp_path, quantize=format, device="cuda").generate([1, 2, 3], 4)
    first = next(tokens)
    watcher.plans.clear()
    assert [first, *tokens] == expected
    layers, programs = 2, sum(len(planned.steps) > 10 for planned in watcher.plans)
    assert watcher.kinds.count("OneQuery") == layers * programs > 0
    # A product as small as these may be fused into the norm that follows it.
    assert watcher.kinds.count("Gemv") >= 4 * layers * programs


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr(strips, "STRIP_BYTES", 1 << 16)
    monkeypatch.setattr(strips, "TILE_ROWS", 48)


@slow
@pytest.mark.parametrize(("groups", "dtype"), [(4, ty.float32), (2, ty.float32), (2, ty.bfloat16)])
def test_many_queries_run_in_strips(watcher, small_strips, groups, dtype):
    arrays = operands(4, groups, 182, 184, 8, dtype=dtype)
    found = watcher.run(lambda *each: attend(*each, causal=True), *arrays)
    tolerance = 2e-6 if dtype is ty.float32 else 2**-8
    assert_close(found, by_definition(*arrays, np.tri(182, 184, 2)), tolerance)
    assert watcher.kinds == ["StripStep"]


def planned_attention(watcher, shape):
    watcher.plans.clear()
    inputs = [ty.InputInfo(shape, ty.float32)] * 3
    return ty.compile(lambda *each: attend(*each, causal=True), args=inputs)


@slow
def test_strips_of_any_length(watcher, small_strips):
    function = planned_attention(watcher, (2, 4, ty.Dim("length"), 8))
    for length in (0, 1, 48, 97):
        arrays = operands(4, 4, length, length, 8)
        expected = by_definition(*arrays, np.tri(length))
        assert_close(function(*map(ty.asarray, arrays)).numpy(), expected, 2e-6)
    assert watcher.kinds == ["StripStep"]


@pytest.mark.parametrize("heads", [1, 32])
def test_memory_is_linear_in_the_sequence(watcher, heads):
    for length in (1 << 13, 1 << 16, 1 << 18):
        planned_attention(watcher, (1, heads, length, 64))
        one_tile = heads * strips.TILE_ROWS * length * 4
        arena = sizes.evaluate(watcher.plans[0].memory.arena, {})
        assert arena <= 4 * max(strips.STRIP_BYTES, one_tile)
