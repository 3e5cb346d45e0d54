import errno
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


def test_a_npy_file_has_the_rows_in_the_order_of_the_lines(embed, tmp_path, monkeypatch):
    monkeypatch.setattr("tarry.models.sentences.BATCH_TOKENS", 16)
    texts = ["cat", *TEXTS, "dog", "a cat sat", "on a mat the dog ran"]
    (tmp_path / "texts").write_text("\n".join(texts))
    output = tmp_path / "out.NPY"
    assert embed("--file", str(tmp_path / "texts"), "-o", str(output)) == (0, "", "")
    assert np.load(output).dtype == np.float32
    tiny.assert_close(np.load(output), unit(means(texts)))


def test_a_failed_write_keeps_the_older_file(embed, tmp_path, monkeypatch):
    def fill_the_disk(file, *arguments, **keywords):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    output = tmp_path / "out.npy"
    output.write_bytes(b"older")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(np, "save", fill_the_disk)
    status, _, err = embed("cat", "-o", str(output))
    assert status == 1 and "out.npy: No space left" in err
    assert output.read_bytes() == b"older" and set(tmp_path.iterdir()) == before


def test_writing_through_a_link_keeps_the_link_and_the_mode(embed, tmp_path):
    target, link = tmp_path / "private.npy", tmp_path / "link.npy"
    target.touch(0o600)
    link.symlink_to(target)
    assert embed("cat", "-o", str(link))[0] == 0
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert np.load(target).shape == (1, 16)


@pytest.mark.parametrize(
    ("name", "message"),
    [("out.txt", "must end in .npy"), ("absent/out.npy", "no folder"), ("a.npy", "is a folder")],
)
def test_a_bad_output_is_refused_before_the_model_loads(embed, tmp_path, name, message):
    (tmp_path / "a.npy").mkdir()
    (tmp_path / "config.json").unlink()
    status, _, err = embed("cat", "-o", str(tmp_path / name))
    assert status == 1 and message in err


def test_quantised_embeddings_are_close(embed):
    vectors = np.loadtxt(io.StringIO(embed(*TEXTS, "--quantize", "int8")[1]))
    assert 1e-4 < np.abs(vectors - unit(means(TEXTS))).max() < 0.05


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
