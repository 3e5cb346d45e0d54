"""Neural-network layers, with PyTorch's parameter names and layouts."""

from tarry.nn.attention import RotaryEmbedding, scaled_dot_product_attention
from tarry.nn.layers import Embedding, Linear, Sequential
from tarry.nn.module import Module
from tarry.nn.normalization import LayerNorm, RMSNorm

__all__ = [
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "RotaryEmbedding",
    "Sequential",
    "scaled_dot_product_attention",
]
