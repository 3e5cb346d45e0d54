"""ResNet: stages of residual blocks, and a linear classifier on the average of the last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tarry as ty
from tarry import nn
from tarry.models.config import MAX_LAYERS, MAX_SIZE, Config
from tarry.models.parts import Pretrained, activation

Activation: TypeAlias = Callable[[ty.Tensor], ty.Tensor]

# How many times narrower a bottleneck is than its block.
REDUCTION = 4
CLASSIFIER = "ResNetForImageClassification"
PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")
MAX_LABELS = 1 << 20


class Labels(tuple[str, ...]):
    """The name of each class. As a type of its own it is one value to `compile`, not a thousand."""


class ResNet(Pretrained):
    def __init__(self, config: Config) -> None:
        if "architectures" in config and config.get("architectures") != [CLASSIFIER]:
            raise config.unimplemented("architectures", f"it has {CLASSIFIER}")
        widths = _sizes(config, "hidden_sizes", [256, 512, 1024, 2048], MAX_SIZE)
        depths = _sizes(config, "depths", [3, 4, 6, 3], MAX_LAYERS)
        if len(depths) != len(widths) or sum(depths) > MAX_LAYERS:
            raise config.invalid(
                "depths", f"a count for each of hidden_sizes, with at most {MAX_LAYERS} in all"
            )
        self.num_channels = config.size("num_channels", 3)
        self.labels = _labels(config)
        usual = PROBLEMS[0] if len(self.labels) > 1 else PROBLEMS[1]
        self.problem_type = config.choice("problem_type", PROBLEMS, usual)
        self.resnet = Backbone(config, self.num_channels, widths, depths)
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(widths[-1], len(self.labels)))

    def forward(self, pixel_values: Any) -> ty.Tensor:
        """Logits of shape `(batch, labels)`, for floats of `(batch, channels, height, width)`.

        An image with no batch axis gives none.
        """
        weight = self.classifier[1].weight
        pixels = ty.asarray(pixel_values, device=weight.device)
        if pixels.ndim not in (3, 4) or pixels.shape[-3] != self.num_channels:
            raise ty.ShapeError(
                f"pixel_values must have shape (batch, {self.num_channels}, height, width), "
                f"not {pixels.shape}"
            )
        if not ty.isdtype(pixels.dtype, "real floating"):
            raise ty.DTypeError(
                f"pixel_values must be floats, not {pixels.dtype}: scale and normalise them as the "
                "model's preprocessor_config.json says"
            )
        pixels = pixels.astype(weight.dtype, copy=False)
        return _logits(self, pixels) if pixels.ndim == 4 else _logits(self, pixels[None])[0]

    def logits(self, pixels: ty.Tensor) -> ty.Tensor:
        logits: ty.Tensor = self.classifier(self.resnet(pixels))
        return logits

    def scores(self, logits: ty.Tensor) -> ty.Tensor:
        """What the logits stand for: shares of one label, a chance for each, or plain values."""
        if self.problem_type == "regression":
            return logits
        return ty.softmax(logits) if self.problem_type == PROBLEMS[0] else ty.sigmoid(logits)

    def parameter_name(self, key: str) -> str | None:
        return None if key.endswith(".num_batches_tracked") else key


_logits = ty.compile(ResNet.logits)


class Backbone(nn.Module):
    def __init__(self, config: Config, channels: int, widths: list[int], depths: list[int]) -> None:
        width = config.size("embedding_size", 64)
        stem = ConvLayer(channels, width, 7, 2, activation(config, "hidden_act", "relu"))
        self.embedder = nn.Sequential({"embedder": stem, "pooler": nn.MaxPool2d(3, 2, padding=1)})
        stride = 2 if config.flag("downsample_in_first_stage", False) else 1
        stages = []
        for outputs, depth in zip(widths, depths):
            blocks = [Block(config, width, outputs, stride)]
            blocks += [Block(config, outputs, outputs, 1) for _ in range(depth - 1)]
            stages.append({"layers": nn.Sequential(*blocks)})
            width, stride = outputs, 2
        self.encoder = {"stages": stages}
        self.pooler = nn.AdaptiveAvgPool2d(1)

    def forward(self, pixels: ty.Tensor) -> ty.Tensor:
        hidden = self.embedder(pixels)
        for stage in self.encoder["stages"]:
            hidden = stage["layers"](hidden)
        return self.pooler(hidden)


class Block(nn.Module):
    """Two 3 x 3 convolutions, or a narrow one between two 1 x 1, added to the input."""

    def __init__(self, config: Config, inputs: int, outputs: int, stride: int) -> None:
        # As in transformers, hidden_act follows the sum. Inside a block it is always ReLU.
        self.activation = activation(config, "hidden_act", "relu")
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else ConvLayer(inputs, outputs, 1, stride)
        if config.choice("layer_type", ("basic", "bottleneck"), "bottleneck") == "basic":
            layers = [
                ConvLayer(inputs, outputs, 3, stride, ty.relu),
                ConvLayer(outputs, outputs, 3, 1),
            ]
        else:
            narrow = outputs // REDUCTION
            is_early = config.flag("downsample_in_bottleneck", False)
            layers = [
                ConvLayer(inputs, narrow, 1, stride if is_early else 1, ty.relu),
                ConvLayer(narrow, narrow, 3, 1 if is_early else stride, ty.relu),
                ConvLayer(narrow, outputs, 1, 1),
            ]
        self.layer = nn.Sequential(*layers)

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return self.activation(self.layer(x) + self.shortcut(x))


class ConvLayer(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, window: int, stride: int, act: Activation | None = None
    ) -> None:
        self.convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)
        self.activation = act

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = self.normalization(self.convolution(x))
        return x if self.activation is None else self.activation(x)


def _sizes(config: Config, key: str, default: list[int], limit: int) -> list[int]:
    values = config.get(key, default)
    is_list = isinstance(values, list) and values
    if not is_list or any(type(each) is not int or not 1 <= each <= limit for each in values):
        raise config.invalid(key, f"a list of integers from 1 to {limit}")
    return list(values)


def _labels(config: Config) -> Labels:
    if "id2label" not in config:
        return Labels(
            f"LABEL_{number}" for number in range(config.size("num_labels", 2, MAX_LABELS))
        )
    names = config.section("id2label")
    return Labels(names.text(str(number)) for number in range(max(len(list(names)), 1)))
