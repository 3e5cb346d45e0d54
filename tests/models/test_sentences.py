import numpy as np
import pytest

import tarry as ty
from tarry import models
from tarry.models import sentences
from tarry.models.files import locate
from tarry.models.sentences import Recipe
from tarry.models.tokenizer import Tokenizer
from tests.models import tiny

TEXTS = [tiny.word_ids(text) for text in ("cat", "the dog ran on a mat", "a cat sat", "dog")]


def test_every_pooling_mode_ignores_padding_and_keeps_the_order(tmp_path, monkeypatch):
    weights = tiny.write_model(tmp_path, "bert")
    monkeypatch.setattr(sentences, "BATCH_TOKENS", 24)
    vectors = sentences.embed(models.load(tmp_path), Recipe(32, tuple(sentences.POOLING)), TEXTS)
    for ids, vector in zip(TEXTS, vectors, strict=True):
        h, n = tiny.bert(weights, ids), len(ids)
        weighted = np.average(h, axis=0, weights=np.arange(1, n + 1))
        pooled = [h[0], h.max(0), h.mean(0), h.sum(0) / np.sqrt(n), weighted, h[-1]]
        tiny.assert_close(vector, np.concatenate(pooled))


def test_batches_hold_each_text_once_within_the_budget():
    lengths = np.random.default_rng(0).integers(1, 3000, 300).tolist()
    batches = list(sentences._batches(lengths))
    assert sorted(index for batch in batches for index in batch) == list(range(300))
    for batch in batches:
        assert lengths[batch[0]] == max(lengths[index] for index in batch)
        assert len(batch) == 1 or len(batch) * lengths[batch[0]] <= sentences.BATCH_TOKENS


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, ("cls", "mean")),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}, ("max",)),
        ({"pooling_mode": "lasttoken"}, ("lasttoken",)),
        ({"pooling_mode": ["mean", "cls"]}, ("mean", "cls")),
    ],
)
def test_old_and_new_pooling_files(tmp_path, pooling, modes):
    tiny.write_pooling(tmp_path, pooling, after=["Normalize"], max_seq_length=9)
    assert Recipe.read(locate(tmp_path), 32) == Recipe(9, modes, normalize=True, is_declared=True)


def test_the_length_limit_falls_back_on_the_tokenizer_and_then_the_context(tmp_path):
    tiny.write_pooling(tmp_path, {})
    for declared, expected in [(12, 12), (10**30, 32)]:
        tiny.write_json(tmp_path / "tokenizer_config.json", {"model_max_length": declared})
        assert Recipe.read(locate(tmp_path), 32).max_tokens == expected


def test_the_default_prompt_and_lower_case_apply(tmp_path):
    tiny.write_model(tmp_path, "bert")
    tiny.write_pooling(tmp_path, {}, do_lower_case=True)
    settings = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    tiny.write_json(tmp_path / "config_sentence_transformers.json", settings)
    files = locate(tmp_path)
    encoded = Recipe.read(files, 32).tokenize(Tokenizer(files), "CAT")
    assert encoded == (tiny.word_ids("the cat"), False)
    tiny.write_pooling(tmp_path, {"include_prompt": False})
    with pytest.raises(ty.ModelError, match="include_prompt"):
        Recipe.read(files, 32)


@pytest.mark.parametrize(
    ("pooling", "after", "named"),
    [
        ({}, ["Dense", "Normalize"], "Dense"),
        ({"pooling_mode": "median"}, [], "median"),
        ({"pooling_mode_median_tokens": True}, [], "pooling_mode_median_tokens"),
    ],
)
def test_an_unimplemented_step_is_named(tmp_path, pooling, after, named):
    tiny.write_pooling(tmp_path, pooling, after)
    with pytest.raises(ty.ModelError, match=f"does not implement .*{named}"):
        Recipe.read(locate(tmp_path), 32)
