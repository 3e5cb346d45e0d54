"""Neural-network layers, with PyTorch's parameter names and layouts."""

import typing

from tarry.nn import advice, init
from tarry.nn.activations import GELU, LeakyReLU, ReLU, ReLU6, Sigmoid, SiLU, Tanh
from tarry.nn.attention import RotaryEmbedding, scaled_dot_product_attention
from tarry.nn.channel_norms import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from tarry.nn.containers import ModuleList, Sequential
from tarry.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from tarry.nn.layers import Dropout, Embedding, Flatten, Identity, Linear
from tarry.nn.losses import cross_entropy
from tarry.nn.module import Module
from tarry.nn.normalization import LayerNorm, RMSNorm
from tarry.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Upsample,
)
from tarry.nn.quantized import quantize

__all__ = [
    "GELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "ModuleList",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "RotaryEmbedding",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "Upsample",
    "cross_entropy",
    "init",
    "quantize",
    "scaled_dot_product_attention",
]

if not typing.TYPE_CHECKING:
    __getattr__ = advice.for_missing_names(__name__, advice.LAYERS)
