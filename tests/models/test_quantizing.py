import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tarry as ty
from benchmarks import perplexity
from tarry import models, nn
from tarry.nn.quantized import QuantizedLayer
from tests.models import tiny

IDS = [2, 5, 17, 30, 3]
FORMATS = ["int8", "int4", "float8"]
ORACLES = {**tiny.DECODERS, "bert": tiny.bert}


def rounded(model, original):
    """The checkpoint that the model's codes stand for, each weight checked against the original."""
    weights = dict(original)
    for name, layer in model.named_modules():
        key = f"{name.removeprefix('transformer.')}.weight"
        if isinstance(layer, QuantizedLayer) and key in original:
            weights[key] = layer.weight.numpy()
            exact = original[key].astype(np.float32)
            assert 0 < np.linalg.norm(weights[key] - exact) < 0.11 * np.linalg.norm(exact)
    return weights


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ORACLES)
def test_every_matrix_is_quantised_and_the_model_computes_with_it(tmp_path, kind, format):
    original = tiny.write_model(tmp_path, kind, tiny.random_weights(kind, ml_dtypes.bfloat16))
    model = models.load(tmp_path, format, device="cpu" if format == "int4" else "reference")
    floats = [x for name, x in model.named_parameters() if not name.endswith(("codes", "scales"))]
    assert {x.ndim for x in floats} == {1}
    assert getattr(ty, format) in {x.dtype for x in model.parameters()}
    weights = rounded(model, original)
    tiny.assert_close(model(IDS), ORACLES[kind](weights, IDS))
    if kind != "bert":
        assert model.lm_head.codes.dtype == ty.int8
        assert list(model.generate(IDS, 5)) == tiny.greedy(kind, weights, IDS, 5)


def test_quantising_later_gives_the_same_codes(tmp_path):
    tiny.write_model(tmp_path, "gpt2")
    early = models.load(tmp_path, "int4").state_dict()
    late = nn.quantize(models.load(tmp_path), "int4").state_dict()
    assert early.keys() == late.keys()
    assert all(early[name].tolist() == late[name].tolist() for name in early)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_saved_state_loads_from_a_folder_or_into_a_model(tmp_path, kind, format):
    with ty.options(device="reference"):
        tiny.write_model(tmp_path, kind, tiny.random_weights(kind, seed=1))
        other = models.load(tmp_path, format)
        tiny.write_model(tmp_path, kind)
        model = models.load(tmp_path, format)
        ty.save(tmp_path / "model.safetensors", model.state_dict())
        other.load_state_dict(ty.load(tmp_path / "model.safetensors"))
        for loaded in (other, models.load(tmp_path), models.load(tmp_path, format)):
            assert loaded(IDS).tolist() == model(IDS).tolist()
            assert len(list(loaded.parameters())) == len(list(model.parameters()))
        for wrong in set(FORMATS) - {format}:
            with pytest.raises(ty.ModelError, match=f"already quantised, and not to {wrong}"):
                models.load(tmp_path, wrong)


def test_a_model_saved_by_the_first_version_loads(tmp_path):
    """The sample is `tiny`'s Llama as int4. It must never be written again."""
    original = tiny.write_model(tmp_path, "llama")
    shutil.copy(Path(__file__).with_name("llama-int4.safetensors"), tmp_path / "model.safetensors")
    model = models.load(tmp_path, device="reference")
    tiny.assert_close(model(IDS), tiny.llama(rounded(model, original), IDS))
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.codes.dtype, attention.v_proj.codes.dtype) == (ty.int4, ty.int8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.0.mlp.up_proj.weight": np.ones((24, 15), "f4")}, "but should have"),
        ({"model.layers.0.mlp.up_proj.weight": np.ones(3, "f4")}, "but should have"),
        ({"lm_head.weight": np.ones((260, 16), "f4")}, "tied but unequal"),
        ({"model.embed_tokens.weight": None}, r"missing: 'model\.embed_tokens\.weight'"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    weights = {
        name: x for name, x in (tiny.random_weights("llama") | change).items() if x is not None
    }
    tiny.write_model(tmp_path, "llama", weights)
    with pytest.raises(ty.ModelError, match=message):
        models.load(tmp_path, "int4", device="reference")


def test_quantised_activations_are_close_and_only_on_request(tmp_path):
    weights = tiny.write_model(tmp_path, "gpt2")
    with ty.options(device="reference"):
        model = models.load(tmp_path, "int8", quantize_activations=True)
        expected = tiny.gpt2(rounded(model, weights), IDS)
        assert 1e-4 < np.abs(model(IDS).numpy() - expected).max() / np.abs(expected).max() < 0.02
    with pytest.raises(ValueError, match="need weights quantised to int8 or int4"):
        models.load(tmp_path, quantize_activations=True)


def test_an_unknown_format_is_refused_before_any_file_is_read(tmp_path):
    with pytest.raises(ValueError, match="not to 'Q4_0'"):
        models.load(tmp_path / "absent", quantize="Q4_0")


def test_perplexity_is_the_inverse_of_the_mean_likelihood(tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    texts, chances = [IDS, [9, 4, 7]], []
    for ids in texts:
        odds = np.exp(tiny.llama(weights, ids))
        chances += [row[token] / row.sum() for row, token in zip(odds, ids[1:])]
    found = perplexity.perplexity(models.load(tmp_path, device="reference"), texts)
    assert found == pytest.approx(np.prod(chances) ** (-1 / 6), rel=1e-4)


@pytest.mark.slow
def test_the_formats_hold_their_limits_on_the_opening_of_the_text():
    results = perplexity.run(perplexity.MODEL, [*FORMATS, "int4+a8"], count=2)
    assert results["failures"] == [], results["formats"]
    assert all(results["formats"][format]["cost"] != 0 for format in FORMATS)


PEAK = """
import sys, numpy as np, tarry.models
model = tarry.models.load(sys.argv[1], sys.argv[2] or None)
for length in (1000, 900):
    list(model.generate(np.arange(length), 4))
weights = sum(x.storage_dtype.nbytes(x.size) for x in model.parameters())
cache = model.layer_count * 2 * model.key_value_heads * 1004 * model.head_size * 4
[peak] = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(int(peak) * 1024 - weights - cache)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "format"), [(perplexity.MODEL, ""), ("openai-community/gpt2", "int4")]
)
def test_the_peak_is_within_250_megabytes_of_the_weights_and_the_cache(
    name, format, record_property
):
    excess = int(subprocess.check_output([sys.executable, "-c", PEAK, name, format]))
    record_property("excess", excess)
    assert excess < 250e6
