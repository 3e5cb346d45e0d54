import io
import json

import numpy as np
import pytest

from tarry.cli import main
from tests.models import tiny

TEXTS = ["the cat", "a dog ran on the mat"]


@pytest.fixture
def embed(tmp_path, capsys):
    tiny.write_model(tmp_path, "bert")
    tiny.write_pooling(tmp_path, {"pooling_mode": "mean"}, after=["Normalize"], max_seq_length=8)
    return lambda *arguments: (main(["embed", str(tmp_path), *arguments]), *capsys.readouterr())


def means(texts):
    weights = tiny.random_weights("bert")
    return np.stack([tiny.bert(weights, tiny.word_ids(text)).mean(0) for text in texts])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_one_line_of_numbers_for_each_text(embed):
    status, out, err = embed(*TEXTS)
    assert (status, err) == (0, "")
    tiny.assert_close(np.loadtxt(io.StringIO(out)), unit(means(TEXTS)))


def test_json_holds_the_texts_as_they_are(embed):
    texts = ['[bold]"é"[/]', "the cat"]
    entries = json.loads(embed("--json", *texts)[1])
    assert [entry["text"] for entry in entries] == texts
    tiny.assert_close([entries[1]["embedding"]], unit(means(texts[1:])))


@pytest.mark.parametrize(
    "content",
    [
        b"the cat\na dog ran on the mat",
        b"\xef\xbb\xbfthe cat\r\na dog ran on the mat\r\n",
        b"the cat\ra dog ran on the mat\r",
        b"\xef\xbb\xbf\n\nthe cat  \n \t\na dog ran on the mat\n\n",
    ],
)
def test_a_file_however_it_was_saved(embed, tmp_path, content):
    (tmp_path / "texts.TXT").write_bytes(content)
    assert embed("--json", "--file", str(tmp_path / "texts.TXT")) == embed("--json", *TEXTS)


def test_standard_input_follows_the_arguments(embed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("a\u2028cat\n".encode())))
    entries = json.loads(embed("dog", "--file", "-", "--json")[1])
    assert [entry["text"] for entry in entries] == ["dog", "a\u2028cat"]


def test_truncation_is_reported(embed):
    status, out, err = embed(TEXTS[0], TEXTS[1] + " cat")
    assert (status, err) == (0, "tarry: truncated to the model's limit of 8 tokens: text 2\n")
    tiny.assert_close(np.loadtxt(io.StringIO(out)), unit(means(TEXTS)))


def test_a_plain_encoder_is_pooled_by_the_mean_and_says_so(embed, tmp_path):
    (tmp_path / "modules.json").unlink()
    status, out, err = embed(*TEXTS)
    assert status == 0 and "has no modules.json" in err
    tiny.assert_close(np.loadtxt(io.StringIO(out)), means(TEXTS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\r\n \n", "holds no text"),
        ("cat\ncafé".encode("cp1252"), "line 2 of"),
        ("cat".encode("utf-16"), "save it as UTF-8"),
        ("cat".encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named(embed, tmp_path, content, message):
    if content is not None:
        (tmp_path / "texts").write_bytes(content)
    status, out, err = embed("--file", str(tmp_path / "texts"))
    assert (status, out) == (1, "") and message in err


def test_nothing_to_embed_and_the_wrong_kind_of_model(embed, tmp_path):
    assert "nothing to embed" in embed()[2]
    assert "text 2 is empty" in embed("cat", " ")[2]
    tiny.write_model(tmp_path, "llama")
    assert "try `tarry generate`" in embed("cat")[2]
