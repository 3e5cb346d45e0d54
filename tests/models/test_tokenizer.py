import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

import tarry as ty
from tarry.models.files import locate
from tarry.models.tokenizer import Tokenizer
from tests.models import tiny


def saved(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(locate(folder))


def test_streaming_gives_whole_characters_as_soon_as_they_are_complete(tmp_path):
    tokenizer = saved(tmp_path, tiny.byte_tokenizer())
    assert list(tokenizer.stream(tokenizer.encode("aé日🙂 b"))) == list("aé日🙂 b")


def test_streaming_any_ids_equals_decoding_them_at_once(tmp_path):
    tokenizer = saved(tmp_path, tiny.byte_tokenizer())
    for ids in np.random.default_rng(0).integers(0, 260, (200, 12)).tolist():
        assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids)


def test_streaming_keeps_the_spaces_of_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["▁one", "▁two", "<0xC3>", "<0xA9>", "<0xFF>"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [])
    source = tokenizers.Tokenizer(model)
    source.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    source.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = saved(tmp_path, source)
    assert list(tokenizer.stream([0, 5, 1])) == ["one", " two"]
    assert list(tokenizer.stream([1, 2, 3], after=[0])) == [" two", "é"]
    assert "".join(tokenizer.stream([2, 3, 4, 0])) == "é\ufffd one"


def test_truncation_keeps_the_special_tokens_and_ignores_saved_settings(tmp_path):
    tokenizer = saved(tmp_path, tiny.word_tokenizer())
    text = "the cat sat on a mat"
    assert tokenizer.encode(text) == tiny.word_ids(text)
    assert tokenizer.encode_at_most(text, 8) == (tiny.word_ids(text), False)
    assert tokenizer.encode_at_most(text, 7) == (tiny.word_ids("the cat sat on a"), True)


def test_bad_text_and_bad_files_are_named(tmp_path):
    with pytest.raises(ty.FileError, match=r"has no tokenizer\.json"):
        Tokenizer(locate(tmp_path))
    with pytest.raises(ty.ArgumentError, match="not valid UTF-8 at character 4"):
        saved(tmp_path, tiny.byte_tokenizer()).encode("caf\udce9")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ty.FileError, match="is not a tokenizer"):
        Tokenizer(locate(tmp_path))
