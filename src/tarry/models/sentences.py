"""Sentence embeddings, pooled as a model's sentence-transformers files say."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.bert import Bert
from tarry.models.checkpoint import Progress
from tarry.models.config import Config, read_json
from tarry.models.files import ModelFiles
from tarry.models.inputs import Tokens
from tarry.models.tokenizer import Tokenizer

# Tokens in one batch, padding included: enough rows for a matmul, and activations of a few MB.
BATCH_TOKENS = 2048


def _first(hidden: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    return hidden[:, 0]


def _max(hidden: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    return ty.max(ty.where(mask > 0, hidden, -math.inf), axis=1)


def _mean(hidden: ty.Tensor, weights: ty.Tensor) -> ty.Tensor:
    return ty.sum(hidden * weights, axis=1) / ty.sum(weights, axis=1)


def _sum_over_root_length(hidden: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    return ty.sum(hidden * mask, axis=1) / ty.sqrt(ty.sum(mask, axis=1))


def _mean_weighted_by_position(hidden: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    return _mean(hidden, mask * (ty.iota_like(mask, axis=1) + 1))


def _last(hidden: ty.Tensor, mask: ty.Tensor) -> ty.Tensor:
    is_last = ty.iota_like(mask, axis=1) + 1 == ty.sum(mask, axis=1, keepdims=True)
    return ty.sum(ty.where(is_last, hidden, 0.0), axis=1)


# Each takes hidden states `(batch, length, width)`, padded on the right, and a mask of ones and
# zeros `(batch, length, 1)`. Older files choose by these flags, and join the results in this order.
POOLING: dict[str, tuple[str, Callable[[ty.Tensor, ty.Tensor], ty.Tensor]]] = {
    "cls": ("pooling_mode_cls_token", _first),
    "max": ("pooling_mode_max_tokens", _max),
    "mean": ("pooling_mode_mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", _sum_over_root_length),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _mean_weighted_by_position),
    "lasttoken": ("pooling_mode_lasttoken", _last),
}


@dataclass(frozen=True)
class Recipe:
    """How a model turns a text into one vector. The defaults are for a model that does not say."""

    max_tokens: int
    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    lower_case: bool = False
    prefix: str = ""
    is_declared: bool = False

    @staticmethod
    def read(files: ModelFiles, context_length: int) -> Recipe:
        modules_path = files.fetch("modules.json")
        # A tokenizer with no limit writes 1e30 here.
        limit = Config.read(files.find("tokenizer_config.json")).number("model_max_length", 1e30)
        max_tokens = math.ceil(min(limit, context_length))
        if modules_path is None:
            return Recipe(max_tokens)

        listed = read_json(modules_path)
        if not isinstance(listed, list):
            raise ty.ModelError(f"{modules_path} should be a JSON list")
        modules = [Config(entry, str(modules_path)) for entry in listed]
        kinds = [_module_kind(module) for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise ty.ModelError(
                f"Tarry does not implement the modules {kinds} (it has Transformer, then Pooling, "
                f"then optionally Normalize), which are listed in {modules_path}"
            )
        modules[0].assume(path="")
        transformer = Config.read(files.find("sentence_bert_config.json"))
        transformer.assume(transformer_task="feature-extraction", processing_kwargs={})
        pooling = Config.read(files.require(f"{modules[1].text('path') or '.'}/config.json"))
        settings = Config.read(files.find("config_sentence_transformers.json"))
        settings.assume(truncate_dim=None)
        prefix = ""
        if "default_prompt_name" in settings:
            prefix = settings.section("prompts").text(settings.text("default_prompt_name"))
        if prefix:
            pooling.assume(include_prompt=True)
        return Recipe(
            max_tokens=min(transformer.size("max_seq_length", max_tokens), context_length),
            modes=_pooling_modes(pooling),
            normalize="Normalize" in kinds,
            lower_case=transformer.flag("do_lower_case", False),
            prefix=prefix,
            is_declared=True,
        )

    def tokenize(self, tokenizer: Tokenizer, text: str) -> tuple[list[int], bool]:
        """The text's ids, and whether it was cut to fit."""
        text = (self.prefix + text).strip()
        return tokenizer.encode_at_most(text.lower() if self.lower_case else text, self.max_tokens)


def _module_kind(module: Config) -> str:
    """The class's name, whose package moves between versions; a foreign class keeps its path."""
    name = module.text("type")
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _pooling_modes(pooling: Config) -> tuple[str, ...]:
    if "pooling_mode" in pooling:
        named = pooling.get("pooling_mode")
        modes = tuple(named) if isinstance(named, list) else (named,)
        if not modes or any(not isinstance(mode, str) or mode not in POOLING for mode in modes):
            raise pooling.unimplemented("pooling_mode", f"it has {', '.join(POOLING)}")
        return modes
    flags = {flag: mode for mode, (flag, _) in POOLING.items()}
    unknown = [key for key in pooling if key.startswith("pooling_mode_") and key not in flags]
    pooling.assume(**dict.fromkeys(unknown, False))
    return tuple(mode for flag, mode in flags.items() if pooling.flag(flag, False)) or ("mean",)


def embed(
    model: Bert, recipe: Recipe, texts: Sequence[Sequence[int]], progress: Progress | None = None
) -> NDArray[Any]:
    """One row for each tokenized text, in their order."""
    width = model.token_table.shape[1] * len(recipe.modes)
    rows, done = np.empty((len(texts), width), np.float32), 0
    for batch in _batches([len(ids) for ids in texts]):
        ids = np.zeros((len(batch), len(texts[batch[0]])), np.int64)
        mask = np.zeros(ids.shape, bool)
        for row, index in enumerate(batch):
            ids[row, : len(texts[index])] = texts[index]
            mask[row, : len(texts[index])] = True
        tokens = Tokens.of(ids, model)
        visible = ty.asarray(mask, device=tokens.ids.device)
        vectors = _embed_batch(model, tokens.ids, visible, recipe.modes, recipe.normalize)
        rows[batch] = vectors.numpy()
        done += len(batch)
        if progress:
            progress(done, len(texts))
    return rows


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of texts of like length, so that little is padding. Each batch's longest is first."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(1, BATCH_TOKENS // max(1, lengths[order[start]]))
        yield order[start : start + count]
        start += count


@ty.compile
def _embed_batch(
    model: Bert, ids: ty.Tensor, mask: ty.Tensor, modes: tuple[str, ...], normalize: bool
) -> ty.Tensor:
    hidden = model.hidden_states(ids, mask, None)
    weights = mask[:, :, None].astype(hidden.dtype)
    vectors = ty.concat([POOLING[mode][1](hidden, weights) for mode in modes], axis=-1)
    if normalize:
        lengths = ty.sqrt(ty.sum(vectors * vectors, axis=-1, keepdims=True))
        vectors = vectors / ty.maximum(lengths, 1e-12)
    return vectors
