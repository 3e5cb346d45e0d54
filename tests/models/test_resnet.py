import json

import numpy as np
import pytest

import tarry as ty
from tarry import models
from tests.models import tiny_resnet

PIXELS = np.random.default_rng(0).normal(size=(2, 3, 21, 18)).astype(np.float32)
VARIANTS = [
    {},
    {"layer_type": "basic", "downsample_in_first_stage": True},
    {"downsample_in_bottleneck": True},
]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_logits(tmp_path, options):
    weights = tiny_resnet.write(tmp_path, **options)
    model = models.load(tmp_path, device="reference" if options else "cpu")
    wanted = tiny_resnet.logits(weights, PIXELS, **options)
    np.testing.assert_allclose(model(PIXELS), wanted, atol=1e-5)
    assert model.labels == ("cat", "dog", "émeu")


def test_new_batch_and_image_sizes_stop_tracing(tmp_path):
    weights = tiny_resnet.write(tmp_path)
    model, rng = models.load(tmp_path, device="reference"), np.random.default_rng(0)
    for step, size in enumerate([(2, 40, 48), (3, 50, 45), (4, 61, 57), (5, 42, 70), (2, 47, 39)]):
        pixels = rng.normal(size=(size[0], 3, *size[1:]))
        before = ty.metrics()
        np.testing.assert_allclose(model(pixels), tiny_resnet.logits(weights, pixels), atol=1e-5)
        assert step < 3 or (ty.metrics() - before).traces == 0
    np.testing.assert_allclose(model(pixels[0]), model(pixels)[0], atol=1e-6)


def test_wrong_pixels(tmp_path):
    tiny_resnet.write(tmp_path)
    model = models.load(tmp_path)
    with pytest.raises(ty.ShapeError, match=r"\(batch, 3, height, width\), not \(8, 8, 3\)"):
        model(np.zeros((8, 8, 3)))
    with pytest.raises(ty.DTypeError, match="must be floats, not uint8"):
        model(np.zeros((3, 8, 8), np.uint8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depths": [1]}, "a count for each of hidden_sizes"),
        ({"depths": [1000, 1000]}, "at most 1024"),
        ({"hidden_sizes": 8}, "a list of integers"),
        ({"layer_type": "wide"}, "it has basic, bottleneck"),
        ({"architectures": ["ResNetModel"]}, "it has ResNetForImageClassification"),
        ({"id2label": {"0": "cat", "2": "dog"}}, "1 should be a string, but is missing"),
        ({"embedding_size": 5}, "do not fit its config.json"),
    ],
)
def test_a_bad_config(tmp_path, options, message):
    tiny_resnet.write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny_resnet.CONFIG | options))
    with pytest.raises(ty.ModelError, match=message):
        models.load(tmp_path)


@pytest.mark.peers
@pytest.mark.parametrize(
    "options",
    [*VARIANTS, {"hidden_act": "gelu"}, {"hidden_act": "silu", "layer_type": "basic"}],
    ids=str,
)
def test_against_transformers(tmp_path, options):
    tiny_resnet.write(tmp_path, **options)
    compare_with_transformers(tmp_path, PIXELS, "reference")


@pytest.mark.peers
@pytest.mark.slow
def test_resnet_50_against_transformers():
    pixels = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)
    compare_with_transformers("microsoft/resnet-50", pixels, "cpu")


def compare_with_transformers(name, pixels, device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.ResNetForImageClassification.from_pretrained(name)
    ours = models.load(name, device=device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    with torch.no_grad():
        np.testing.assert_allclose(ours(pixels), theirs(torch.asarray(pixels)).logits, atol=5e-5)
