"""From a model's files to a module that is ready to run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tarry as ty
from tarry.models.bert import Bert
from tarry.models.checkpoint import Progress, read_weights, weight_files
from tarry.models.config import Config
from tarry.models.decoder import Decoder
from tarry.models.files import ModelFiles, locate
from tarry.models.gpt2 import GPT2
from tarry.models.llama import Llama
from tarry.models.parts import Pretrained
from tarry.nn import initial

ARCHITECTURES: dict[str, type[Pretrained]] = {"llama": Llama, "gpt2": GPT2, "bert": Bert}


def load(
    hub_name_or_folder: str | os.PathLike[str], quantize: str | None = None, device: Any = None
) -> Any:
    """A Llama, GPT-2 or BERT model with its weights: a `tarry.nn.Module` in eval mode.

    A decoder gives logits from `model(input_ids)` and token ids from `model.generate(ids)`. An
    encoder gives its last hidden state from `model(input_ids, attention_mask)`.

    >>> from tarry import models
    >>> model = models.load("openai-community/gpt2")  # doctest: +SKIP
    >>> list(model.generate([15496, 11], max_tokens=3))  # doctest: +SKIP
    [314, 1101, 7926]
    """
    if quantize is not None:
        raise ty.ModelError(f"Tarry does not implement quantize={quantize!r} (it has only None)")
    with ty.options(**({} if device is None else {"device": device})):
        files = locate(hub_name_or_folder)
        model = build(files)
        load_weights(model, files.name, weight_files(files))
    return model


def build(files: ModelFiles) -> Pretrained:
    """The model that config.json describes, before anything large is downloaded or read."""
    config = Config.read(files.require("config.json"))
    architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    config.assume(quantization_config=None, per_layer_config=None, pruned_heads={})
    if any(name.startswith("AutoModel") for name in config.section("auto_map")):
        raise config.unimplemented("auto_map", "it never runs code that comes with a model")
    with initial.placeholders():
        model = architecture(config)
    if isinstance(model, Decoder):
        generation = Config.read(files.find("generation_config.json"))
        settings = generation if "eos_token_id" in generation else config
        model.eos_token_ids = settings.token_ids("eos_token_id")
    return model.eval()


def load_weights(
    model: Pretrained, name: str, paths: list[Path], progress: Progress | None = None
) -> None:
    weights = read_weights(paths, model.parameter_name, progress)
    try:
        model.load_state_dict(weights, assign=True)
    except ty.ModelError as error:
        _, _, problems = error.message.partition("\n")
        raise ty.ModelError(
            f"the weights of {name} do not fit its config.json\n{problems}"
        ) from None
