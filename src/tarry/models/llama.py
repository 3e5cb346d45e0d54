"""Llama: pre-norm layers with RMS norms, rotary positions, grouped heads and a gated MLP."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry import nn
from tarry.models.config import MAX_LAYERS, Config
from tarry.models.decoder import Decoder, LayerCache
from tarry.models.parts import activation, merge_heads, rows_needed, split_heads

Rotation = Callable[[ty.Tensor], ty.Tensor]


class Llama(Decoder):
    def __init__(self, config: Config) -> None:
        config.assume(is_causal=True, sliding_window=None, rope_interleaved=False)
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.vocab_size = config.size("vocab_size")
        self.context_length = config.size("max_position_embeddings", 2048)
        self.layer_count = config.size("num_hidden_layers", limit=MAX_LAYERS)
        self.key_value_heads = config.size("num_key_value_heads", heads)
        config.quotient("num_attention_heads", heads, "num_key_value_heads", self.key_value_heads)
        self.head_size = (
            config.size("head_dim")
            if "head_dim" in config
            else config.quotient("hidden_size", width, "num_attention_heads", heads)
        )
        if self.head_size % 2:
            raise config.invalid("head_dim", "even, for the rotary embedding")
        self.model = Transformer(config, self.key_value_heads, self.head_size)
        self.lm_head = nn.Linear(width, self.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.model.embed_tokens.weight

    def hidden_states(
        self,
        ids: ty.Tensor,
        position: int,
        caches: Sequence[LayerCache | None],
        last_only: bool = False,
    ) -> ty.Tensor:
        return self.model(ids, position, caches, last_only)

    def logits(self, hidden: ty.Tensor) -> ty.Tensor:
        return self.lm_head(hidden)

    @property
    def token_table(self) -> ty.Tensor:
        return self.model.embed_tokens.weight

    def parameter_name(self, key: str) -> str | None:
        if key.endswith("rotary_emb.inv_freq"):
            return None
        return f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key

    def needs_eight_bits(self, name: str) -> bool:
        # With grouped heads the values' projection is small, and several heads repeat its errors.
        attention = self.model.layers[0].self_attn
        is_grouped = attention.v_proj.out_features < attention.q_proj.out_features
        return is_grouped and name.endswith(".v_proj.weight")


class Transformer(nn.Module):
    def __init__(self, config: Config, key_value_heads: int, head_size: int) -> None:
        self.embed_tokens = nn.Embedding(config.size("vocab_size"), config.size("hidden_size"))
        self.layers = [
            Layer(config, key_value_heads, head_size)
            for _ in range(config.size("num_hidden_layers"))
        ]
        self.norm = _norm(config)
        self.rotary_emb = nn.RotaryEmbedding(head_size, frequencies=_frequencies(config, head_size))

    def forward(
        self,
        ids: ty.Tensor,
        position: int,
        caches: Sequence[LayerCache | None],
        last_only: bool = False,
    ) -> ty.Tensor:
        rotate = self.rotary_emb.at(position, ids.shape[1])
        hidden = self.embed_tokens(ids)
        for layer, cache in zip(self.layers, caches):
            hidden = layer(hidden, rotate, position, cache, last_only and layer is self.layers[-1])
        return self.norm(hidden)


class Layer(nn.Module):
    def __init__(self, config: Config, key_value_heads: int, head_size: int) -> None:
        self.self_attn = Attention(config, key_value_heads, head_size)
        self.mlp = GatedMLP(config)
        self.input_layernorm = _norm(config)
        self.post_attention_layernorm = _norm(config)

    def forward(
        self,
        hidden: ty.Tensor,
        rotate: Rotation,
        position: int,
        cache: LayerCache | None,
        last_only: bool = False,
    ) -> ty.Tensor:
        attended = self.self_attn(self.input_layernorm(hidden), rotate, position, cache, last_only)
        hidden = rows_needed(hidden, last_only) + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Attention(nn.Module):
    def __init__(self, config: Config, key_value_heads: int, head_size: int) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        bias = config.flag("attention_bias", False)
        self.head_size = head_size
        self.q_proj = nn.Linear(width, heads * head_size, bias)
        self.k_proj = nn.Linear(width, key_value_heads * head_size, bias)
        self.v_proj = nn.Linear(width, key_value_heads * head_size, bias)
        self.o_proj = nn.Linear(heads * head_size, width, bias)

    def forward(
        self,
        hidden: ty.Tensor,
        rotate: Rotation,
        position: int,
        cache: LayerCache | None,
        last_only: bool = False,
    ) -> ty.Tensor:
        query = rows_needed(rotate(split_heads(self.q_proj(hidden), self.head_size)), last_only)
        key = rotate(split_heads(self.k_proj(hidden), self.head_size))
        value = split_heads(self.v_proj(hidden), self.head_size)
        if cache is not None:
            key, value = cache.extend(position, key, value)
        attended = nn.scaled_dot_product_attention(query, key, value, causal=True)
        return self.o_proj(merge_heads(attended))


class GatedMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        bias = config.flag("mlp_bias", False)
        self.gate_proj = nn.Linear(width, inner, bias)
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.activation = activation(config, "hidden_act", "silu")

    def forward(self, hidden: ty.Tensor) -> ty.Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


def _norm(config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(config.size("hidden_size"), eps=config.number("rms_norm_eps", 1e-6))


def _frequencies(config: Config, head_size: int) -> NDArray[Any]:
    """Radians per position for each pair of features, slowed if the context was stretched."""
    # Version 5 of transformers gathered `rope_theta` and `rope_scaling` into `rope_parameters`.
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    config.assume(partial_rotary_factor=1)
    rope.assume(partial_rotary_factor=1, full_attention=None)
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)

    kinds = ("default", "linear", "llama3")
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", kinds, "default")
    if kind == "default":
        return frequencies
    slowed = frequencies / rope.number("factor")
    if kind == "linear":
        return slowed
    # Llama 3 slows the pairs that turned few times within the original context, keeps those that
    # turned many times, and blends the ones between.
    key = "original_max_position_embeddings"
    original = config.size(key, rope.size(key, config.size("max_position_embeddings", 2048)))
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    kept = np.interp(frequencies * original / (2 * math.pi), [few, many], [0.0, 1.0])
    return np.asarray(kept * frequencies + (1 - kept) * slowed)
