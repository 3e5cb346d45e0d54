"""GPT-2: pre-norm layers with layer norms, learned positions and one fused input projection."""

from __future__ import annotations

from collections.abc import Sequence

import tarry as ty
from tarry import nn
from tarry.models.config import MAX_LAYERS, Config
from tarry.models.decoder import Decoder, LayerCache
from tarry.models.parts import activation, merge_heads, rows_needed, split_heads
from tarry.nn.quantized import QuantizedLayer


class GPT2(Decoder):
    def __init__(self, config: Config) -> None:
        config.assume(is_causal=True, add_cross_attention=False)
        width = config.size("n_embd")
        self.vocab_size = config.size("vocab_size")
        self.context_length = config.size("n_positions")
        self.layer_count = config.size("n_layer", limit=MAX_LAYERS)
        self.key_value_heads = config.size("n_head")
        self.head_size = config.quotient("n_embd", width, "n_head", self.key_value_heads)
        self.transformer = Transformer(config, self.head_size)
        self.lm_head = nn.Linear(width, self.vocab_size, bias=False)
        if config.flag("tie_word_embeddings", True):
            self.lm_head.weight = self.transformer.wte.weight

    def hidden_states(
        self,
        ids: ty.Tensor,
        position: int,
        caches: Sequence[LayerCache | None],
        last_only: bool = False,
    ) -> ty.Tensor:
        return self.transformer(ids, position, caches, last_only)

    def logits(self, hidden: ty.Tensor) -> ty.Tensor:
        return self.lm_head(hidden)

    @property
    def token_table(self) -> ty.Tensor:
        return self.transformer.wte.weight

    def parameter_name(self, key: str) -> str | None:
        if key.endswith((".attn.bias", ".attn.masked_bias")):  # The causal mask, saved as data.
            return None
        return f"transformer.{key}" if key.startswith(("wte.", "wpe.", "h.", "ln_f.")) else key

    def is_transposed_in_memory(self, name: str) -> bool:
        # One token's product streams fastest when each output's weights lie together.
        return name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))


class Transformer(nn.Module):
    def __init__(self, config: Config, head_size: int) -> None:
        self.wte = nn.Embedding(config.size("vocab_size"), config.size("n_embd"))
        self.wpe = nn.Embedding(config.size("n_positions"), config.size("n_embd"))
        self.h = [Layer(config, head_size, index) for index in range(config.size("n_layer"))]
        self.ln_f = _norm(config)

    def forward(
        self,
        ids: ty.Tensor,
        position: int,
        caches: Sequence[LayerCache | None],
        last_only: bool = False,
    ) -> ty.Tensor:
        hidden = self.wte(ids) + self.wpe.weight[position : position + ids.shape[1]]
        for layer, cache in zip(self.h, caches):
            hidden = layer(hidden, position, cache, last_only and layer is self.h[-1])
        return self.ln_f(hidden)


class Layer(nn.Module):
    def __init__(self, config: Config, head_size: int, index: int) -> None:
        self.ln_1 = _norm(config)
        self.attn = Attention(config, head_size, index)
        self.ln_2 = _norm(config)
        self.mlp = MLP(config)

    def forward(
        self, hidden: ty.Tensor, position: int, cache: LayerCache | None, last_only: bool = False
    ) -> ty.Tensor:
        attended = self.attn(self.ln_1(hidden), position, cache, last_only)
        hidden = rows_needed(hidden, last_only) + attended
        return hidden + self.mlp(self.ln_2(hidden))


class Attention(nn.Module):
    def __init__(self, config: Config, head_size: int, index: int) -> None:
        width = config.size("n_embd")
        self.head_size = head_size
        self.scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            self.scale /= index + 1
        self.c_attn = Projection(width, 3 * width)
        self.c_proj = Projection(width, width)

    def forward(
        self, hidden: ty.Tensor, position: int, cache: LayerCache | None, last_only: bool = False
    ) -> ty.Tensor:
        query, key, value = ty.split(split_heads(self.c_attn(hidden), self.head_size), 3, axis=1)
        query = rows_needed(query, last_only)
        if cache is not None:
            key, value = cache.extend(position, key, value)
        attended = nn.scaled_dot_product_attention(query, key, value, causal=True, scale=self.scale)
        return self.c_proj(merge_heads(attended))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config.size("n_embd")
        inner = config.size("n_inner", 4 * width)
        self.c_fc = Projection(width, inner)
        self.c_proj = Projection(inner, width)
        self.activation = activation(config, "activation_function", "gelu_new")

    def forward(self, hidden: ty.Tensor) -> ty.Tensor:
        return self.c_proj(self.activation(self.c_fc(hidden)))


class Projection(nn.Module):
    """A linear layer whose weight has shape `(inputs, outputs)`, as GPT-2's checkpoints keep it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = ty.zeros((inputs, outputs))
        self.bias = ty.zeros(outputs)

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return x @ self.weight + self.bias


class QuantizedProjection(QuantizedLayer, Projection):
    is_transposed = True

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return self.product(x) + self.bias


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("n_embd"), eps=config.number("layer_norm_epsilon", 1e-5))
