"""From a model's files to a module that is ready to run."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import tarry as ty
from tarry.models.bert import Bert
from tarry.models.checkpoint import (
    Progress,
    as_weight,
    is_quantized,
    read_weights,
    weight_files,
)
from tarry.models.config import Config
from tarry.models.decoder import Decoder
from tarry.models.files import ModelFiles, locate
from tarry.models.gpt2 import GPT2
from tarry.models.llama import Llama
from tarry.models.parts import Pretrained
from tarry.models.resnet import ResNet
from tarry.nn import initial, quantized

ARCHITECTURES: dict[str, type[Pretrained]] = {
    "llama": Llama,
    "gpt2": GPT2,
    "bert": Bert,
    "resnet": ResNet,
}


def load(
    hub_name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    device: Any = None,
    *,
    quantize_activations: bool = False,
) -> Any:
    """A Llama, GPT-2, BERT or ResNet model with its weights: a `tarry.nn.Module` in eval mode.

    A decoder gives logits from `model(input_ids)` and token ids from `model.generate(ids)`. An
    encoder gives its last hidden state from `model(input_ids, attention_mask)`, and a classifier
    logits from `model(pixels)`. `quantize` is "int8", "int4" or "float8", and
    `quantize_activations` also rounds the inputs of products, as in `nn.quantize`.

    >>> from tarry import models
    >>> model = models.load("openai-community/gpt2")  # doctest: +SKIP
    >>> list(model.generate([15496, 11], max_tokens=3))  # doctest: +SKIP
    [314, 1101, 7926]
    """
    check_quantization(quantize, quantize_activations)
    with ty.options(**({} if device is None else {"device": device})):
        files = locate(hub_name_or_folder)
        model = build(files)
        load_weights(model, files.name, weight_files(files), None, quantize, quantize_activations)
    return model


def check_quantization(quantize: str | None, activations: bool) -> None:
    if quantize is not None:
        quantized.format_dtype(quantize, activations)
    elif activations:
        raise ty.ArgumentError("quantised activations need weights quantised to int8 or int4")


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
    activations: bool = False,
) -> None:
    if len(paths) == 1 and is_quantized(paths[0]):
        _load_quantized(model, name, paths[0], quantize, activations)
        return
    matrices = _matrices(model, quantize)
    by_name = {name: matrix for matrix in matrices for name in matrix.names}
    encoded = {}

    def convert(name: str, array: NDArray[Any]) -> ty.Tensor:
        matrix = by_name.get(name)
        if matrix is None or array.shape != matrix.layers[0].weight.shape:
            return _laid_out(model, name, array)
        # The floats are never copied. What is checked against the model stays a lazy tensor.
        encoded[matrix.names[0]] = codes, scales = matrix.encode(array)
        rows = quantized.decode(codes, scales, ty.float32)
        return rows.T if matrix.is_transposed else rows

    with ty.options(eager=False):
        _assign(model, name, read_weights(paths, model.parameter_name, convert, progress))
    for matrix in matrices:
        matrix.install(*encoded[matrix.names[0]], activations)


def _matrices(model: Pretrained, quantize: str | None) -> list[quantized.Matrix]:
    matrices = quantized.matrices(model, quantized.format_dtype(quantize)) if quantize else []
    for matrix in matrices:
        if matrix.format == ty.int4 and model.needs_eight_bits(matrix.names[0]):
            matrix.format = ty.int8
    return matrices


def _laid_out(model: Pretrained, name: str, array: NDArray[Any]) -> ty.Tensor:
    if array.ndim == 2 and model.is_transposed_in_memory(name):
        return as_weight(_row_major(array.T)).T
    return as_weight(array)


# Several times as fast as NumPy's copy of a transposed matrix.
_row_major: Callable[[Any], ty.Tensor] = ty.compile(ty.Tensor.copy)


def _load_quantized(
    model: Pretrained, name: str, path: Path, quantize: str | None, activations: bool
) -> None:
    """Load what `ty.save` made of a quantised model's `state_dict()`."""
    saved = ty.load(path)
    if not isinstance(saved, dict) or not all(isinstance(x, ty.Tensor) for x in saved.values()):
        raise ty.FileError(f"{path} should hold a model's state_dict(), and nothing around it")
    found = set()
    for matrix in quantized.matrices(model, ty.int8):
        codes = saved.get(f"{matrix.names[0].removesuffix('weight')}codes")
        if codes is not None and codes.dtype in quantized.FORMATS.values():
            matrix.format = codes.dtype
            matrix.install(*matrix.blank(), activations)
            found.add(codes.dtype)
    # Every format has some int8, so that counts only if it is alone.
    if quantize and (found - {ty.int8} or found) != {quantized.FORMATS[quantize]}:
        raise ty.ModelError(f"{name} is already quantised, and not to {quantize}")
    _assign(model, name, saved)


def _assign(model: Pretrained, name: str, weights: dict[str, ty.Tensor]) -> None:
    try:
        model.load_state_dict(weights, assign=True)
    except ty.ModelError as error:
        _, _, problems = error.message.partition("\n")
        raise ty.ModelError(
            f"the weights of {name} do not fit its config.json\n{problems}"
        ) from None
