import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tarry.cli import main
from tests.models import tiny, tiny_resnet

PHOTO = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


@pytest.fixture
def classify(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTO).save("a photo.png")
    tiny_resnet.write(tmp_path)
    return lambda *arguments: (main(["classify", str(tmp_path), *arguments]), *capsys.readouterr())


def logits(folder):
    pixels = (PHOTO[2:18, 7:23] / 255 - [0.5, 0.4, 0.3]) / 0.25
    values = tiny_resnet.logits(tiny_resnet.write(folder), pixels.transpose(2, 0, 1)[None])[0]
    return sorted(zip(values, ["cat", "dog", "émeu"]), reverse=True)


def test_the_likeliest_labels_come_first(classify, tmp_path):
    ranked = logits(tmp_path)
    total = sum(np.exp(value) for value, _ in ranked)
    lines = [f"  {np.exp(value) / total:.4f}  {label}\n" for value, label in ranked]
    assert classify("a photo.png") == (0, "".join(["a photo.png\n", *lines]), "")
    assert classify("a photo.png", "--top", "1", "a photo.png")[1] == f"a photo.png\n{lines[0]}" * 2


def test_independent_labels_from_standard_input(classify, tmp_path, monkeypatch):
    (value, label), *_ = logits(tmp_path)
    tiny_resnet.write(tmp_path, problem_type="multi_label_classification")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("a photo.png").read_bytes())))
    best = {"label": label, "score": pytest.approx(1 / (1 + np.exp(-value)), abs=1e-5)}
    assert json.loads(classify("-", "--json", "--top=1")[1]) == [{"image": "-", "labels": [best]}]


def test_a_bad_file_does_not_cost_the_others(classify):
    status, out, err = classify("missing.jpg", "a photo.png", "config.json", "--json")
    assert status == 1 and "could not read 2 of 3 images" in err
    missing, good, text = json.loads(out)
    assert len(good["labels"]) == 3
    assert "No such file" in missing["error"] and "config.json is not an image" in text["error"]


def test_mistakes_are_found_before_the_weights_are_read(classify, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    message = "tarry: error: cannot read missing.jpg: No such file or directory\n"
    assert classify("missing.jpg") == (1, "", message)
    assert "--top must be at least 1" in classify("a photo.png", "--top", "0")[2]
    (tmp_path / "preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in classify("a photo.png")[2]
    tiny.write_model(tmp_path, "bert")
    assert "try `tarry embed`" in classify("a photo.png")[2]
