"""A Llama checkpoint in llama.cpp's format, at 16 bits and through its own quantiser."""

import ctypes
import json
from pathlib import Path

import numpy as np

from benchmarks import assets

FORMATS = ["f16", "q8_0", "q4_0"]
# llama.cpp rounds activations, keys and values to float16.
TOLERANCE = 1e-2


def find(folder: Path, format: str) -> Path:
    halves = assets.made(folder, "f16.gguf", _convert, folder)
    return assets.made(folder, f"{format}.gguf", _quantise, halves, format)


def _convert(path: Path, folder: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  (It teaches NumPy the checkpoint's bfloat16.)
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_bytes())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    # Every library is given token ids.
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head together, and llama.cpp neighbours.
            halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = weight.astype(np.float32).astype(np.float16 if weight.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _check(path, folder)


def _check(path: Path, folder: Path) -> None:
    import llama_cpp
    import torch
    from transformers import AutoModelForCausalLM

    ids = np.random.default_rng(0).integers(1000, 10_000, 64).tolist()
    converted = llama_cpp.Llama(str(path), logits_all=True, verbose=False)
    converted.eval(ids)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = original(torch.tensor([ids])).logits[0].detach().numpy()
    error = np.abs(converted.scores[: len(ids)] - expected).max() / np.abs(expected).max()
    print(f"llama.cpp's logits differ from those of transformers by {error:.1e} of the largest")
    if not error <= TOLERANCE:
        raise RuntimeError("the converted model does not agree with transformers")


def _quantise(path: Path, halves: Path, format: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format.upper()}")
    if llama_cpp.llama_model_quantize(bytes(halves), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {halves}")
