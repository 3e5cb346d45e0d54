import gc
import weakref

import numpy as np
import pytest

import tarry as ty
from tarry import models
from tarry.models import decoder
from tests.models import tiny

PROMPT = [5, 200, 17, 3, 99]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    weights = tiny.write_model(folder, request.param)
    return request.param, weights, models.load(folder)


@pytest.fixture
def llama(tmp_path):
    return tiny.write_model(tmp_path, "llama"), models.load(tmp_path)


def test_logits_match_numpy(loaded):
    kind, weights, model = loaded
    batch = [PROMPT, PROMPT[::-1]]
    logits = model(batch)
    assert logits.dtype == ty.float32
    tiny.assert_close(logits, np.stack([tiny.DECODERS[kind](weights, ids) for ids in batch]))


def test_new_lengths_reuse_the_forward_pass(llama):
    weights, model = llama
    for length in (3, 4):
        model(list(range(length))).eval()
    before = ty.metrics()
    for length in (9, 2, 31):
        ids = np.arange(length, dtype=np.int64)
        tiny.assert_close(model(ids), tiny.llama(weights, ids))
    spent = ty.metrics() - before
    assert (spent.traces, spent.kernels_compiled) == (0, 0)


def test_greedy_tokens_match_numpy_without_a_cache(loaded):
    kind, weights, model = loaded
    expected = tiny.greedy(kind, weights, PROMPT, 24)
    assert len(set(expected)) > 8
    for ids in (PROMPT, [PROMPT], np.array(PROMPT, np.int32), ty.asarray([PROMPT])):
        tokens = list(model.generate(ids, max_tokens=24))
        assert tokens == expected
        assert {type(token) for token in tokens} == {int}


def test_nothing_is_traced_or_compiled_after_the_first_tokens(loaded):
    tokens = loaded[2].generate(PROMPT, max_tokens=50)
    for _ in range(3):
        next(tokens)
    before = ty.metrics()
    assert len(list(tokens)) == 47
    spent = ty.metrics() - before
    assert (spent.traces, spent.programs_built, spent.kernels_compiled) == (0, 0, 0)


def test_later_calls_reuse_the_steps_for_any_prompt_and_count(loaded):
    kind, weights, model = loaded
    list(model.generate(PROMPT, max_tokens=4))
    list(model.generate(PROMPT[:3], max_tokens=9))
    before = ty.metrics()
    for prompt, count in [(PROMPT * 3, 7), (PROMPT[:2], 2), (PROMPT[:1], 11)]:
        assert list(model.generate(prompt, count)) == tiny.greedy(kind, weights, prompt, count)
    spent = ty.metrics() - before
    assert (spent.traces, spent.kernels_compiled) == (0, 0)


def test_a_step_allocates_nothing_of_the_size_of_the_cache(llama):
    if ty.zeros(()).device.kind == "reference":
        pytest.skip("the reference back end never works in place")
    tokens = llama[1].generate(PROMPT, max_tokens=500)
    for _ in range(3):
        next(tokens)
    before = ty.metrics()
    next(tokens)
    one_layers_keys = 2 * 505 * 4 * 4
    assert (ty.metrics() - before).bytes_allocated < one_layers_keys / 2


@pytest.mark.parametrize("length", [8, 9, 11])
def test_a_long_prompt_is_read_in_chunks(llama, monkeypatch, length):
    weights, model = llama
    monkeypatch.setattr(decoder, "PROMPT_CHUNK", 4)
    prompt = list(range(20, 20 + length))
    assert list(model.generate(prompt, 4)) == tiny.greedy("llama", weights, prompt, 4)


def test_generating_can_fill_the_context_exactly(tmp_path):
    weights = tiny.write_model(tmp_path, "gpt2")
    prompt = list(range(60))
    assert list(models.load(tmp_path).generate(prompt, 4)) == tiny.greedy(
        "gpt2", weights, prompt, 4
    )


def test_two_generations_can_interleave(llama):
    weights, model = llama
    prompts = [PROMPT, PROMPT[::-1]]
    pairs = list(zip(*(model.generate(prompt, 8) for prompt in prompts)))
    assert pairs == list(zip(*(tiny.greedy("llama", weights, prompt, 8) for prompt in prompts)))


def test_new_weights_are_seen_by_the_compiled_steps(llama):
    _, model = llama
    list(model.generate(PROMPT, 6))
    other = tiny.random_weights("llama", seed=1)
    model.load_state_dict(other)
    assert list(model.generate(PROMPT, 6)) == tiny.greedy("llama", other, PROMPT, 6)


def test_the_compiled_steps_do_not_keep_a_model_alive(tmp_path):
    tiny.write_model(tmp_path, "llama")
    model = models.load(tmp_path)
    list(model.generate(PROMPT, 3))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generating_ends_with_an_end_of_sequence_id(tmp_path, file):
    expected = tiny.greedy("llama", tiny.random_weights("llama"), PROMPT, 24)
    last = list(dict.fromkeys(expected))[2]
    if file == "config.json":
        tiny.write_model(tmp_path, "llama", eos_token_id=last)
    else:
        tiny.write_model(tmp_path, "llama", eos_token_id=expected[0])
        tiny.write_json(tmp_path / file, {"eos_token_id": [259, last]})
    assert list(models.load(tmp_path).generate(PROMPT, 24)) == expected[: expected.index(last) + 1]


def test_sampling_repeats_with_a_seed_and_cools_to_greedy(llama):
    weights, model = llama
    first, again, other = (
        list(model.generate(PROMPT, 12, temperature=2.0, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other
    cold = list(model.generate(PROMPT, 12, temperature=1e-320))
    assert cold == tiny.greedy("llama", weights, PROMPT, 12)


def test_top_k_and_top_p_narrow_the_draws(llama):
    weights, model = llama
    greedy = tiny.greedy("llama", weights, PROMPT, 12)
    assert list(model.generate(PROMPT, 12, temperature=9.0, top_k=1)) == greedy
    assert list(model.generate(PROMPT, 12, temperature=9.0, top_p=1e-9)) == greedy
    ids = [*PROMPT, *model.generate(PROMPT, 12, top_k=3, seed=0)]
    best = np.argsort(tiny.llama(weights, ids))[len(PROMPT) - 1 : -1, -3:]
    assert all(token in row for token, row in zip(ids[len(PROMPT) :], best))
    assert ids[len(PROMPT) :] != greedy


def test_zero_tokens_yield_nothing(llama):
    assert list(llama[1].generate(PROMPT, 0)) == []


def test_nan_weights_are_reported(llama):
    _, model = llama
    model.model.norm.weight[3] = float("nan")
    with pytest.raises(ty.ModelError, match="logits hold nan"):
        next(model.generate(PROMPT))


def test_a_model_runs_inside_the_callers_compiled_function(llama):
    weights, model = llama
    last = ty.compile(lambda ids: model(ids)[-1])
    tiny.assert_close(last(np.array(PROMPT)), tiny.llama(weights, PROMPT)[-1])
    with pytest.raises(IndexError):
        last(np.array([1, 2, 3, 4, 260])).eval()


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([], ValueError, "input_ids is empty"),
        ([1, 260], IndexError, r"input_ids\[1\] is 260, but the model's ids run from 0 to 259"),
        ([[1, -1]], IndexError, r"input_ids\[0, 1\] is -1"),
        ([1.0], TypeError, "must be integers, not float32"),
        ("Hello", TypeError, "through a tokenizer"),
        ([[[1]]], ValueError, r"not \(1, 1, 1\)"),
        ([1] * 513, ValueError, "513 tokens, but the model's context holds 512"),
    ],
)
def test_bad_ids_are_refused_at_the_call(llama, ids, error, message):
    for call in (llama[1], llama[1].generate):
        with pytest.raises(error, match=message) as caught:
            call(ids)
        assert "test_decoder.py" in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [[1], [2]]}, "not a batch of 2"),
        ({"max_tokens": 508}, "there is room for 507 new ones"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"max_tokens": 2.5}, "max_tokens must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_k": 0.9}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_p": 90}, "top_p must be"),
        ({"top_p": float("nan")}, "top_p must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_requests_are_refused_at_the_call(llama, arguments, message):
    with pytest.raises(ValueError, match=message):
        llama[1].generate(**{"ids": PROMPT, **arguments})
