"""Layers that normalise over the last axes. Each fuses into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import tarry as ty
from tarry.nn import checks
from tarry.nn.module import Module


class LayerNorm(Module):
    """Centres and scales to unit variance over the last axes, then applies `weight` and `bias`.

    >>> from tarry import nn
    >>> nn.LayerNorm(2, eps=0.0)(ty.asarray([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = shape = _shape(self, normalized_shape)
        self.eps = checks.epsilon(self, eps)
        self.weight = ty.ones(shape) if elementwise_affine else None
        self.bias = ty.zeros(shape) if elementwise_affine and bias else None

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        checks.trailing_shape(self, x, self.normalized_shape)
        axes = tuple(range(-len(self.normalized_shape), 0))
        wide = checks.widened("LayerNorm", x)
        result = _over_root_mean_square(
            wide - ty.mean(wide, axis=axes, keepdims=True), axes, self.eps
        )
        if self.weight is not None:
            result = result * self.weight
        if self.bias is not None:
            result = result + self.bias
        return result.astype(x.dtype, copy=False)


class RMSNorm(Module):
    """Divides by the root mean square over the last axes, then multiplies by `weight`.

    `eps` defaults to the machine epsilon of the dtype that it computes in.

    >>> from tarry import nn
    >>> nn.RMSNorm(2, eps=0.0)(ty.asarray([2.0, -2.0])).tolist()
    [1.0, -1.0]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape = shape = _shape(self, normalized_shape)
        self.eps = None if eps is None else checks.epsilon(self, eps)
        self.weight = ty.ones(shape) if elementwise_affine else None

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        checks.trailing_shape(self, x, self.normalized_shape)
        axes = tuple(range(-len(self.normalized_shape), 0))
        wide = checks.widened("RMSNorm", x)
        eps = ty.finfo(wide.dtype).eps if self.eps is None else self.eps
        result = _over_root_mean_square(wide, axes, eps)
        if self.weight is not None:
            result = result * self.weight
        return result.astype(x.dtype, copy=False)


def _over_root_mean_square(x: ty.Tensor, axes: tuple[int, ...], eps: float) -> ty.Tensor:
    return x * ty.rsqrt(ty.mean(x * x, axis=axes, keepdims=True) + eps)


def _shape(layer: Module, sizes: int | Sequence[int]) -> tuple[int, ...]:
    listed = sizes if isinstance(sizes, Sequence) else (sizes,)
    if not listed:
        raise ty.ArgumentError(f"{type(layer).__name__}'s normalized_shape needs at least one axis")
    return tuple(checks.size(layer, "normalized_shape", size) for size in listed)
