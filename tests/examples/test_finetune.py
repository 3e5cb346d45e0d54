import pytest
from tokenizers import Tokenizer

import tarry as ty
from examples import finetune
from tarry import models
from tests.models import tiny

TEXT = "The tide comes in, the tide goes out.\n" * 20


@pytest.fixture
def run(tmp_path):
    """A function that fine-tunes a tiny model on a file with the given bytes."""
    tiny.write_model(tmp_path / "model", "gpt2")

    def run(contents, *flags):
        (tmp_path / "text.txt").write_bytes(contents)
        given = [tmp_path / "text.txt", "--model", tmp_path / "model", "--length", 8, *flags]
        with ty.options(device="reference"):
            return finetune.main(list(map(str, given)))

    return run


def test_the_loss_falls_and_the_weights_are_saved(run, tmp_path):
    losses = run(TEXT.encode(), "--lr", 0.02, "--save", tmp_path / "tuned.safetensors")
    assert len(losses) == 30 and losses[-1] < losses[0] / 2
    model = models.load(tmp_path / "model")
    before = model.token_table.tolist()
    model.load_state_dict(ty.load(tmp_path / "tuned.safetensors"))
    assert model.token_table.tolist() != before


def test_a_file_from_windows_gives_the_same_losses(run):
    windows = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    assert run(windows, "--steps", 2) == run(TEXT.encode(), "--steps", 2)


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (TEXT.encode("utf-16"), [], "as UTF-8 text"),
        (TEXT.encode("utf-16-le"), [], "as UTF-8 text"),
        (b"short", [], "has 6 tokens"),
        (TEXT.encode(), ["--length", 500], "context"),
        (TEXT.encode(), ["--save", "no/such/file"], "no folder"),
        (TEXT.encode(), ["--save", "."], "takes a file"),
    ],
    ids=["utf-16", "utf-16 with no mark", "short", "long passages", "no folder", "a folder"],
)
def test_bad_input_is_named(run, capsys, contents, flags, message):
    with pytest.raises(SystemExit):
        run(contents, *flags)
    assert message in capsys.readouterr().err


def test_a_tokenizer_that_was_saved_with_a_length_reads_the_whole_text(run, tmp_path):
    expected, path = run(TEXT.encode(), "--steps", 2), str(tmp_path / "model/tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.enable_truncation(12)
    tokenizer.enable_padding(length=5000)
    tokenizer.save(path)
    assert run(TEXT.encode(), "--steps", 2) == expected


def test_a_model_that_cannot_be_tuned_is_named(run, tmp_path, capsys):
    tiny.write_model(tmp_path / "encoder", "bert")
    (tmp_path / "model/tokenizer.json").unlink()
    for name, message in ("encoder", "continues text"), ("model", "tokenizer.json"):
        with pytest.raises(SystemExit):
            run(TEXT.encode(), "--model", tmp_path / name)
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_distilgpt2_learns_a_text(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT)
    flags = ["--steps", "10", "--batch", "2", "--length", "24", "--lr", "3e-4"]
    losses = finetune.main([str(tmp_path / "text.txt"), *flags])
    assert losses[-1] < losses[0] / 4
    assert "the tide goes out." in capsys.readouterr().out
