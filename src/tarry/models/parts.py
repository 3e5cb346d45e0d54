"""What the architectures share."""

from __future__ import annotations

from collections.abc import Callable

import tarry as ty
from tarry import nn
from tarry.models.config import Config


class Pretrained(nn.Module):
    """An architecture. Its parameters have the names that they have in transformers."""

    vocab_size: int
    context_length: int

    def __init__(self, config: Config) -> None:
        raise NotImplementedError

    @property
    def token_table(self) -> ty.Tensor:
        """The tokens' embeddings, whose device and dtype are those of the whole model."""
        raise NotImplementedError

    def parameter_name(self, key: str) -> str | None:
        """The parameter that a checkpoint's key stands for, or None if the model has no use for it.

        Checkpoints differ with the class and the version of transformers that saved them.
        """
        raise NotImplementedError

    def is_transposed_in_memory(self, name: str) -> bool:
        """Whether a parameter is best held as the transposed view of a row-major matrix."""
        return False

    def needs_eight_bits(self, name: str) -> bool:
        """Whether a weight would lose much in int4 and save little."""
        return False


def _gelu_tanh(x: ty.Tensor) -> ty.Tensor:
    return ty.gelu(x, approximate="tanh")


def activation(config: Config, key: str, default: str) -> Callable[[ty.Tensor], ty.Tensor]:
    functions: dict[str, Callable[[ty.Tensor], ty.Tensor]] = {
        "gelu": ty.gelu,
        "gelu_new": _gelu_tanh,
        "gelu_fast": _gelu_tanh,
        "gelu_pytorch_tanh": _gelu_tanh,
        "relu": ty.relu,
        "silu": ty.silu,
        "swish": ty.silu,
        "tanh": ty.tanh,
    }
    return functions[config.choice(key, functions, default)]


def rows_needed(x: ty.Tensor, last_only: bool) -> ty.Tensor:
    """`x`, of shape `(..., length, width)`, or only its last position."""
    return x[..., -1:, :] if last_only else x


def split_heads(x: ty.Tensor, head_size: int) -> ty.Tensor:
    """From `(batch, length, heads * head_size)` to `(batch, heads, length, head_size)`."""
    batch, length, width = x.shape
    heads = ty.reshape(x, (batch, length, width // head_size, head_size))
    return ty.permute_dims(heads, (0, 2, 1, 3))


def merge_heads(x: ty.Tensor) -> ty.Tensor:
    """The inverse of `split_heads`."""
    batch, heads, length, head_size = x.shape
    return ty.reshape(ty.permute_dims(x, (0, 2, 1, 3)), (batch, length, heads * head_size))
