"""Tiny random checkpoints, and the same architectures written again in float64 NumPy."""

import json
import math

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONFIGS = {
    "llama": {
        "vocab_size": 260,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500,
        "tie_word_embeddings": True,
    },
    "gpt2": {"vocab_size": 260, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "bert": {
        "vocab_size": 40,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
    },
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
BOS, EOS = 256, 257


def shapes(kind):
    if kind == "llama":
        layer = {
            "input_layernorm.weight": (16,),
            "post_attention_layernorm.weight": (16,),
            "self_attn.q_proj.weight": (16, 16),
            "self_attn.k_proj.weight": (8, 16),
            "self_attn.v_proj.weight": (8, 16),
            "self_attn.o_proj.weight": (16, 16),
            "mlp.gate_proj.weight": (24, 16),
            "mlp.up_proj.weight": (24, 16),
            "mlp.down_proj.weight": (16, 24),
        }
        rest = {"model.embed_tokens.weight": (260, 16), "model.norm.weight": (16,)}
        return rest | _twice("model.layers", layer)
    if kind == "gpt2":
        layer = {"ln_1": (16,), "ln_2": (16,), "attn.c_attn": (16, 48), "attn.c_proj": (16, 16)}
        layer |= {"mlp.c_fc": (16, 64), "mlp.c_proj": (64, 16)}
        rest = {"wte.weight": (260, 16), "wpe.weight": (64, 16)}
        return rest | _with_biases({"ln_f": (16,)} | _twice("h", layer), axis=-1)
    layer = {f"attention.self.{name}": (16, 16) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (16, 16), "attention.output.LayerNorm": (16,)}
    layer |= {"intermediate.dense": (24, 16), "output.dense": (16, 24), "output.LayerNorm": (16,)}
    tables = {"word": 40, "position": 32, "token_type": 2}
    rest = {f"embeddings.{name}_embeddings.weight": (rows, 16) for name, rows in tables.items()}
    return rest | _with_biases({"embeddings.LayerNorm": (16,)} | _twice("encoder.layer", layer), 0)


def _twice(prefix, layer):
    return {f"{prefix}.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}


def _with_biases(layers, axis):
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": (shape[axis],) for name, shape in layers.items()}


def random_weights(kind, dtype=np.float32, seed=0):
    draws = np.random.default_rng(seed)
    # Small biases and strong positions keep greedy decoding from settling on one token.
    scales = {name: 0.1 for name in shapes(kind) if name.endswith("bias")} | {"wpe.weight": 10.0}
    return {
        name: draws.normal(0, scales.get(name, 0.7), shape).astype(dtype)
        for name, shape in shapes(kind).items()
    }


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_model(folder, kind, weights=None, **options):
    """A folder with a config, weights and a tokenizer. Returns the weights."""
    weights = random_weights(kind) if weights is None else weights
    write_json(folder / "config.json", {"model_type": kind, **CONFIGS[kind], **options})
    save_file(weights, folder / "model.safetensors")
    (word_tokenizer() if kind == "bert" else byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return weights


def write_pooling(folder, pooling, after=(), **transformer):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(after, "2")
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", transformer)


def byte_tokenizer():
    """One token for each byte, then <s> and </s>. It starts each text with <s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return tokenizer


def word_tokenizer():
    tokenizer = Tokenizer(models.WordPiece({w: i for i, w in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    # Real files carry such leftovers, which must not be obeyed.
    tokenizer.enable_padding(length=20)
    tokenizer.enable_truncation(4)
    return tokenizer


def word_ids(text):
    return [2, *(WORDS.index(word) if word in WORDS else 1 for word in text.split()), 3]


def attend(query, key, value, heads, allowed):
    """One sequence, one head at a time. Inputs are (length, heads * size)."""
    size = query.shape[1] // heads
    group = query.shape[1] // key.shape[1]
    results = []
    for head in range(heads):
        own = slice(head * size, (head + 1) * size)
        shared = slice(head // group * size, (head // group + 1) * size)
        scores = np.where(allowed, query[:, own] @ key[:, shared].T / math.sqrt(size), -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        results.append(weights / weights.sum(1, keepdims=True) @ value[:, shared])
    return np.hstack(results)


def layer_norm(x, w, name, eps):
    unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps)
    return unit * w[f"{name}.weight"] + w[f"{name}.bias"]


def llama(weights, ids):
    w = {name.removeprefix("model."): x.astype(np.float64) for name, x in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def rotate(x):
        halves = x.reshape(len(ids), -1, 2, 2)
        turn = np.exp(1j * np.outer(np.arange(len(ids)), 500.0 ** -np.array([0, 0.5])))
        turned = (halves[:, :, 0] + 1j * halves[:, :, 1]) * turn[:, None]
        return np.stack([turned.real, turned.imag], axis=2).reshape(x.shape)

    x = w["embed_tokens.weight"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (h @ w[f"{layer}.self_attn.{name}_proj.weight"].T for name in "qkv")
        mixed = attend(rotate(q), rotate(k), v, 4, np.tri(len(ids), dtype=bool))
        x = x + mixed @ w[f"{layer}.self_attn.o_proj.weight"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{name}_proj.weight"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj.weight"].T
    return norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T


def gpt2(weights, ids):
    w = {name: x.astype(np.float64) for name, x in weights.items()}

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for layer in ("h.0", "h.1"):
        fused = dense(layer_norm(x, w, f"{layer}.ln_1", 1e-5), f"{layer}.attn.c_attn")
        mixed = attend(*np.hsplit(fused, 3), 2, np.tri(len(ids), dtype=bool))
        x = x + dense(mixed, f"{layer}.attn.c_proj")
        h = dense(layer_norm(x, w, f"{layer}.ln_2", 1e-5), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        x = x + dense(h, f"{layer}.mlp.c_proj")
    return layer_norm(x, w, "ln_f", 1e-5) @ w["wte.weight"].T


def bert(weights, ids, types=0):
    """Hidden states of one sequence with no padding."""
    w = {name: x.astype(np.float64) for name, x in weights.items()}

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def finish(h, x, name):
        return layer_norm(x + dense(h, f"{name}.dense"), w, f"{name}.LayerNorm", 1e-12)

    rows = {"word": ids, "position": np.arange(len(ids)), "token_type": types}
    x = sum(w[f"embeddings.{name}_embeddings.weight"][index] for name, index in rows.items())
    x = layer_norm(x, w, "embeddings.LayerNorm", 1e-12)
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (dense(x, f"{layer}.attention.self.{n}") for n in ("query", "key", "value"))
        x = finish(attend(q, k, v, 2, True), x, f"{layer}.attention.output")
        h = dense(x, f"{layer}.intermediate.dense")
        x = finish(h / 2 * (1 + np.vectorize(math.erf)(h / math.sqrt(2))), x, f"{layer}.output")
    return x


DECODERS = {"llama": llama, "gpt2": gpt2}


def greedy(kind, weights, prompt, count):
    """With no cache: the whole sequence is computed again for each token."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(DECODERS[kind](weights, ids)[-1].argmax()))
    return ids[len(prompt) :]


def assert_close(actual, expected, share=1e-4):
    """Within a share of the largest expected value."""
    actual = np.asarray(actual)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())
