"""BERT: post-norm layers in which every token attends to every other."""

from __future__ import annotations

from typing import Any

import tarry as ty
from tarry import nn
from tarry.models.config import MAX_LAYERS, Config
from tarry.models.inputs import Tokens
from tarry.models.parts import Pretrained, activation, merge_heads, split_heads

# What follows the last hidden state in one task or another, and index tables saved as data.
UNUSED = (
    "pooler.",
    "cls.",
    "classifier.",
    "qa_outputs.",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
)


class Bert(Pretrained):
    def __init__(self, config: Config) -> None:
        config.assume(
            position_embedding_type="absolute",
            is_decoder=False,
            is_causal=False,
            add_cross_attention=False,
        )
        self.vocab_size = config.size("vocab_size")
        self.context_length = config.size("max_position_embeddings", 512)
        self.embeddings = Embeddings(config, self.context_length)
        layer_count = config.size("num_hidden_layers", limit=MAX_LAYERS)
        self.encoder = {"layer": [Layer(config) for _ in range(layer_count)]}

    def forward(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None
    ) -> ty.Tensor:
        """The last hidden state, of shape `(batch, length, hidden_size)`.

        `attention_mask` is 1 at tokens and 0 at padding. Ids with no batch axis give none.
        """
        tokens = Tokens.of(input_ids, self)
        types = tokens.types(token_type_ids, self.embeddings.token_type_embeddings.num_embeddings)
        return tokens.as_given(_hidden_states(self, tokens.ids, tokens.mask(attention_mask), types))

    def hidden_states(
        self, ids: ty.Tensor, mask: ty.Tensor | None, types: ty.Tensor | None
    ) -> ty.Tensor:
        hidden = self.embeddings(ids, types)
        visible = None if mask is None else mask[:, None, None, :]
        for layer in self.encoder["layer"]:
            hidden = layer(hidden, visible)
        return hidden

    @property
    def token_table(self) -> ty.Tensor:
        return self.embeddings.word_embeddings.weight

    def parameter_name(self, key: str) -> str | None:
        name = key.removeprefix("bert.")
        if name.startswith(UNUSED):
            return None
        # The first checkpoints were converted from TensorFlow, and kept its names.
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


_hidden_states = ty.compile(Bert.hidden_states)


class Embeddings(nn.Module):
    def __init__(self, config: Config, context_length: int) -> None:
        width = config.size("hidden_size")
        self.word_embeddings = nn.Embedding(config.size("vocab_size"), width)
        self.position_embeddings = nn.Embedding(context_length, width)
        self.token_type_embeddings = nn.Embedding(config.size("type_vocab_size", 2), width)
        self.LayerNorm = _norm(config)

    def forward(self, ids: ty.Tensor, types: ty.Tensor | None) -> ty.Tensor:
        by_type = self.token_type_embeddings
        tokens = self.word_embeddings(ids) + (
            by_type.weight[0] if types is None else by_type(types)
        )
        return self.LayerNorm(tokens + self.position_embeddings.weight[: ids.shape[1]])


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.attention = AttentionBlock(config)
        self.intermediate = {"dense": nn.Linear(width, inner)}
        self.output = Output(config, inner)
        self.activation = activation(config, "hidden_act", "gelu")

    def forward(self, hidden: ty.Tensor, mask: ty.Tensor | None) -> ty.Tensor:
        hidden = self.attention(hidden, mask)
        return self.output(self.activation(self.intermediate["dense"](hidden)), hidden)


class AttentionBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self = Attention(config)
        self.output = Output(config, config.size("hidden_size"))

    def forward(self, hidden: ty.Tensor, mask: ty.Tensor | None) -> ty.Tensor:
        return self.output(self.self(hidden, mask), hidden)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.head_size = config.quotient("hidden_size", width, "num_attention_heads", heads)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def forward(self, hidden: ty.Tensor, mask: ty.Tensor | None) -> ty.Tensor:
        query = split_heads(self.query(hidden), self.head_size)
        key = split_heads(self.key(hidden), self.head_size)
        value = split_heads(self.value(hidden), self.head_size)
        return merge_heads(nn.scaled_dot_product_attention(query, key, value, mask))


class Output(nn.Module):
    """The end of each half of a layer: project, add the residual, normalise."""

    def __init__(self, config: Config, in_features: int) -> None:
        self.dense = nn.Linear(in_features, config.size("hidden_size"))
        self.LayerNorm = _norm(config)

    def forward(self, x: ty.Tensor, residual: ty.Tensor) -> ty.Tensor:
        return self.LayerNorm(self.dense(x) + residual)


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("hidden_size"), eps=config.number("layer_norm_eps", 1e-12))
