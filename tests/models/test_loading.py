import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tarry as ty
from tarry import models, nn
from tests.models import tiny


def assert_holds(model, weights, prefix=""):
    parameters = dict(model.named_parameters())
    assert parameters.keys() == {prefix + name for name in weights}
    for name, weight in weights.items():
        np.testing.assert_array_equal(parameters[prefix + name].numpy(), weight.astype(np.float32))


def test_a_loaded_model_is_a_module_in_eval_mode_with_tied_weights(tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    model = models.load(str(tmp_path))
    assert isinstance(model, nn.Module)
    assert not model.training and not model.model.layers[1].mlp.training
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_holds(model, weights)


@pytest.mark.parametrize(("stored", "name"), [(ml_dtypes.bfloat16, "bfloat16"), ("f2", "float16")])
def test_sixteen_bit_weights_stay_sixteen_bits_and_compute_in_float32(tmp_path, stored, name):
    weights = tiny.write_model(tmp_path, "llama", tiny.random_weights("llama", stored))
    before = ty.metrics()
    model = models.load(tmp_path)
    spent = ty.metrics() - before
    assert spent.kernels_run == 0
    assert spent.bytes_allocated < 1.05 * sum(weight.nbytes for weight in weights.values())
    for _, parameter in model.named_parameters():
        assert (parameter.dtype, parameter.storage_dtype) == (ty.float32, getattr(ty, name))
    assert list(model.generate([1, 2, 3], 6)) == tiny.greedy("llama", weights, [1, 2, 3], 6)


def test_a_model_loads_onto_a_device(tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    model = models.load(tmp_path, device="reference")
    tiny.assert_close(model([1, 2, 3]), tiny.llama(weights, [1, 2, 3]))
    assert model([1]).device.kind == "reference"
    assert list(model.generate([1, 2, 3], 4)) == tiny.greedy("llama", weights, [1, 2, 3], 4)


def write_shards(folder, weights):
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file(
            {name: weights[name] for name in weights if places[name] == shard}, folder / shard
        )
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": places})


def test_shards_load(tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    write_shards(tmp_path, weights)
    assert_holds(models.load(tmp_path), weights)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ty.FileError, match=r"has no part-1\.safetensors"):
        models.load(tmp_path)


def test_a_bad_shard_or_index_is_named_before_any_tensor_is_read(tmp_path):
    write_shards(tmp_path, tiny.write_model(tmp_path, "llama"))
    shard = tmp_path / "part-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    before = ty.metrics()
    with pytest.raises(ty.FileError, match=r"part-2\.safetensors is cut off"):
        models.load(tmp_path)
    assert (ty.metrics() - before).bytes_allocated < 1000
    shard.write_bytes((tmp_path / "part-0.safetensors").read_bytes())
    with pytest.raises(ty.FileError, match=r"part-2\.safetensors holds a second tensor"):
        models.load(tmp_path)
    tiny.write_json(tmp_path / "model.safetensors.index.json", {})
    with pytest.raises(ty.FileError, match="lists no shards"):
        models.load(tmp_path)


def test_a_file_whose_data_is_not_aligned_loads(tmp_path):
    weights = tiny.write_model(tmp_path, "gpt2")
    data = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    shifted = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (tmp_path / "model.safetensors").write_bytes(shifted)
    assert_holds(models.load(tmp_path), weights, prefix="transformer.")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_gpt2_holds_a_row_for_each_output_and_survives_saving(tmp_path, dtype):
    weights = tiny.write_model(tmp_path, "gpt2", tiny.random_weights("gpt2", dtype))
    model = models.load(tmp_path)
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert weight.shape == (16, 64) and weight.is_contiguous("F")
    assert weight.storage_dtype == (ty.float16 if dtype is np.float16 else ty.float32)
    ty.save(tmp_path / "model.safetensors", model.state_dict())
    assert_holds(models.load(tmp_path), weights, prefix="transformer.")


def test_an_index_cannot_name_a_file_outside_the_folder(tmp_path):
    folder = tmp_path / "model"
    tiny.write_model(folder, "llama")
    outside = (folder / "model.safetensors").rename(tmp_path / "other.safetensors")
    for name in ("../other.safetensors", str(outside)):
        tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": {"a": name}})
        with pytest.raises(ty.FileError, match="outside its own folder"):
            models.load(folder)


def test_a_shard_whose_name_no_file_can_have_is_missing(tmp_path):
    tiny.write_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    tiny.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "x" * 400}})
    with pytest.raises(ty.FileError, match="a shard that"):
        models.load(tmp_path)


def test_old_and_prefixed_names_load(tmp_path):
    weights = tiny.random_weights("bert")
    saved = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in weights.items()
    }
    saved |= {"cls.predictions.bias": np.ones(3), "bert.embeddings.position_ids": np.arange(3)}
    tiny.write_model(tmp_path, "bert", saved)
    assert_holds(models.load(tmp_path), weights)

    weights = tiny.random_weights("gpt2")
    tiny.write_model(tmp_path, "gpt2", weights | {"h.0.attn.bias": np.ones(3, bool)})
    assert_holds(models.load(tmp_path), weights, prefix="transformer.")


def test_a_tied_head_may_be_saved_but_not_differ(tmp_path):
    weights = tiny.random_weights("llama")
    table = weights["model.embed_tokens.weight"]
    tiny.write_model(tmp_path, "llama", weights | {"lm_head.weight": table})
    assert_holds(models.load(tmp_path), weights)
    tiny.write_model(tmp_path, "llama", weights | {"lm_head.weight": -table})
    with pytest.raises(ty.ModelError, match="tied but unequal"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 3}, r"missing: 'model\.layers\.2\..* and 4 more"),
        ({"num_hidden_layers": 1}, r"unexpected: 'model\.layers\.1\."),
        ({"tie_word_embeddings": False}, r"missing: 'lm_head\.weight'"),
        ({"vocab_size": 1 << 24}, r"has shape \(260, 16\) but should have \(16777216, 16\)"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, options, message):
    tiny.write_model(tmp_path, "llama", **options)
    with pytest.raises(ty.ModelError, match=message):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "option", "value", "named"),
    [
        ("llama", "model_type", "mamba", 'model_type = "mamba"'),
        ("llama", "quantization_config", {"bits": 4}, "quantization_config"),
        ("llama", "auto_map", {"AutoModelForCausalLM": "code.Model"}, "auto_map"),
        ("llama", "hidden_act", "xielu", 'hidden_act = "xielu"'),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}, 'type = "dynamic"'),
        ("llama", "rope_parameters", {"rope_type": "yarn"}, 'rope_type = "yarn"'),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("llama", "rope_interleaved", True, "rope_interleaved = true"),
        ("llama", "sliding_window", 128, "sliding_window = 128"),
        ("llama", "is_causal", False, "is_causal = false"),
        ("gpt2", "add_cross_attention", True, "add_cross_attention"),
        ("gpt2", "pruned_heads", {"0": [1]}, "pruned_heads"),
        ("bert", "position_embedding_type", "relative_key", "position_embedding_type"),
        ("bert", "is_decoder", True, "is_decoder"),
    ],
)
def test_an_unimplemented_option_is_named(tmp_path, kind, option, value, named):
    tiny.write_model(tmp_path, kind, **{option: value})
    with pytest.raises(ty.ModelError, match=f"does not implement {named}"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("hidden_size", None),
        ("hidden_size", "16"),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 0),
        ("num_key_value_heads", 3),
        ("head_dim", 3),
        ("rms_norm_eps", -1),
        ("mlp_bias", "no"),
        ("rope_scaling", 2),
        ("eos_token_id", "</s>"),
        ("model_type", None),
    ],
)
def test_an_invalid_option_is_named(tmp_path, option, value):
    tiny.write_model(tmp_path, "llama", **{option: value})
    with pytest.raises(ty.ModelError, match=option):
        models.load(tmp_path)


def test_a_config_saved_on_windows_loads(tmp_path):
    weights = tiny.write_model(tmp_path, "llama")
    config = tmp_path / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2)
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_holds(models.load(tmp_path), weights)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "cut off or damaged"),
        ("model.safetensors", lambda data: data[:100], "cut off or damaged"),
        ("model.safetensors", lambda data: b"", "cut off or damaged"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/", "Git LFS"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: b"[]", "should be a JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, damage, message):
    tiny.write_model(tmp_path, "llama")
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ty.TarryError, match=f"{file} .*{message}"):
        models.load(tmp_path)


def test_a_pickle_is_never_read(tmp_path):
    tiny.write_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ty.FileError, match="reads only safetensors"):
        models.load(tmp_path)


def test_quantised_weights_are_refused(tmp_path):
    tiny.write_model(tmp_path, "llama", tiny.random_weights("llama", np.int8))
    with pytest.raises(ty.ModelError, match="does not implement I8 weights"):
        models.load(tmp_path)


def test_a_wrong_path_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(ty.FileError, match=r"has no config\.json"):
        models.load(tmp_path)
    with pytest.raises(ty.FileError, match="there is no folder"):
        models.load(str(tmp_path / "absent"))
    tiny.write_model(tmp_path, "llama")
    with pytest.raises(ty.FileError, match="is a file: give the folder"):
        models.load(tmp_path / "model.safetensors")
