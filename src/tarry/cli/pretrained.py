"""What the commands that run a pretrained model share."""

from __future__ import annotations

import argparse

import tarry as ty
from tarry.models.bert import Bert
from tarry.models.decoder import Decoder
from tarry.models.parts import Pretrained
from tarry.models.resnet import ResNet
from tarry.nn.quantized import FORMATS

_KINDS = {
    Decoder: ("a decoder", "generate"),
    Bert: ("an encoder", "embed"),
    ResNet: ("an image classifier", "classify"),
}


def add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize", choices=list(FORMATS), help="round the weights to this format as they load"
    )


def wrong_kind(name: str, model: Pretrained, command: str) -> ty.ModelError:
    kind, suited = next(_KINDS[base] for base in _KINDS if isinstance(model, base))
    return ty.ModelError(f"{name} is {kind} and cannot {command}: try `tarry {suited}`")
