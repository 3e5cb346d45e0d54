"""What the commands that run a pretrained model share."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import tarry as ty
from tarry.cli.terminal import progress
from tarry.models.bert import Bert
from tarry.models.checkpoint import weight_files
from tarry.models.decoder import Decoder
from tarry.models.files import ModelFiles
from tarry.models.loading import check_quantization, load_weights
from tarry.models.parts import Pretrained
from tarry.models.resnet import ResNet
from tarry.nn.quantized import FORMATS

Command = Callable[[argparse.Namespace], None]

_KINDS = {
    Decoder: ("a decoder", "generate"),
    Bert: ("an encoder", "embed"),
    ResNet: ("an image classifier", "classify"),
}


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="where to run the model, such as cpu, cuda or cuda:1")


def on_device(run: Command) -> Command:
    """The command, with the device that the flag of `add_device` names as the default."""

    @functools.wraps(run)
    def placed(options: argparse.Namespace) -> None:
        with ty.options(**({} if options.device is None else {"device": options.device})) as chosen:
            # So that a GPU that cannot be used costs no download.
            ty.asarray(0, device="cpu").to_device(chosen.device)
            run(options)

    return placed


def add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize", choices=list(FORMATS), help="round the weights to this format as they load"
    )
    parser.add_argument(
        "--quantize-activations",
        action="store_true",
        help="with int8 or int4 weights, round the inputs of products to int8 too",
    )


def read_weights(model: Pretrained, files: ModelFiles, options: argparse.Namespace) -> None:
    """Download and load the weights as the flags of `add_quantize` say, showing progress."""
    check_quantization(options.quantize, options.quantize_activations)
    paths = weight_files(files)
    with progress("Loading weights") as advance:
        load_weights(
            model, files.name, paths, advance, options.quantize, options.quantize_activations
        )


def wrong_kind(name: str, model: Pretrained, command: str) -> ty.ModelError:
    kind, suited = next(_KINDS[base] for base in _KINDS if isinstance(model, base))
    return ty.ModelError(f"{name} is {kind} and cannot {command}: try `tarry {suited}`")
