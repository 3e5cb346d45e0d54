"""From a model's files to a module that is ready to run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import tarry as ty
from tarry.models.bert import Bert
from tarry.models.checkpoint import (
    Progress,
    as_weight,
    is_saved_by_tarry,
    read_weights,
    weight_files,
)
from tarry.models.config import Config
from tarry.models.decoder import Decoder
from tarry.models.files import ModelFiles, locate
from tarry.models.gpt2 import GPT2
from tarry.models.llama import Llama
from tarry.models.parts import Pretrained
from tarry.nn import initial, quantized

ARCHITECTURES: dict[str, type[Pretrained]] = {"llama": Llama, "gpt2": GPT2, "bert": Bert}


def load(
    hub_name_or_folder: str | os.PathLike[str], quantize: str | None = None, device: Any = None
) -> Any:
    """A Llama, GPT-2 or BERT model with its weights: a `tarry.nn.Module` in eval mode.

    A decoder gives logits from `model(input_ids)` and token ids from `model.generate(ids)`. An
    encoder gives its last hidden state from `model(input_ids, attention_mask)`.
    `quantize` is "int8", "int4" or "float8", as for `nn.quantize`.

    >>> from tarry import models
    >>> model = models.load("openai-community/gpt2")  # doctest: +SKIP
    >>> list(model.generate([15496, 11], max_tokens=3))  # doctest: +SKIP
    [314, 1101, 7926]
    """
    if quantize is not None:
        quantized.format_dtype(quantize)
    with ty.options(**({} if device is None else {"device": device})):
        files = locate(hub_name_or_folder)
        model = build(files)
        load_weights(model, files.name, weight_files(files), quantize=quantize)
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
    model: Pretrained,
    name: str,
    paths: list[Path],
    progress: Progress | None = None,
    quantize: str | None = None,
) -> None:
    if len(paths) == 1 and is_saved_by_tarry(paths[0]):
        _load_saved(model, name, paths[0], quantize)
        return
    matrices = quantized.matrices(model, quantize) if quantize else []
    by_name = {name: matrix for matrix in matrices for name in matrix.names}
    encoded = {}

    def convert(name: str, array: NDArray[Any]) -> ty.Tensor:
        matrix = by_name.get(name)
        if matrix is None or array.shape != matrix.layers[0].weight.shape:
            return as_weight(array)
        # The floats are never copied. What is checked against the model stays a lazy tensor.
        encoded[matrix.names[0]] = codes, scales = matrix.encode(array)
        rows = quantized.decode(codes, scales, ty.float32)
        return rows.T if matrix.is_transposed else rows

    with ty.options(eager=False):
        _assign(model, name, read_weights(paths, model.parameter_name, convert, progress))
    for matrix in matrices:
        matrix.install(*encoded[matrix.names[0]])


def _load_saved(model: Pretrained, name: str, path: Path, quantize: str | None) -> None:
    """Load what `ty.save` made of a model's `state_dict()`, which may be quantised already."""
    saved = ty.load(path)
    if not isinstance(saved, dict) or not all(
        isinstance(key, str) and isinstance(x, ty.Tensor) for key, x in saved.items()
    ):
        raise ty.FileError(f"{path} should hold a model's state_dict(), and nothing around it")
    dtypes = {x.dtype for key, x in saved.items() if key.endswith(".codes")}
    if not dtypes:
        renamed = ((model.parameter_name(key), x) for key, x in saved.items())
        _assign(model, name, {key: _widened(x) for key, x in renamed if key is not None})
        if quantize:
            quantized.quantize(model, quantize)
        return
    # Tables are int8 in every format, so any other dtype tells which this is.
    found = next((key for key in ("int4", "float8") if quantized.FORMATS[key] in dtypes), "int8")
    if quantize not in (None, found):
        raise ty.ModelError(f"{name} is quantised to {found}: for {quantize}, load the original")
    for matrix in quantized.matrices(model, found):
        matrix.install(*matrix.blank())
    _assign(model, name, saved)


def _widened(x: ty.Tensor) -> ty.Tensor:
    is_float32 = x.dtype == ty.float32 or not ty.isdtype(x.dtype, "real floating")
    return x if is_float32 else as_weight(x.numpy())


def _assign(model: Pretrained, name: str, weights: dict[str, ty.Tensor]) -> None:
    try:
        model.load_state_dict(weights, assign=True)
    except ty.ModelError as error:
        _, _, problems = error.message.partition("\n")
        raise ty.ModelError(
            f"the weights of {name} do not fit its config.json\n{problems}"
        ) from None
