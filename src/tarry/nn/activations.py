"""Activations as modules. `Sequential` takes the plain functions too."""

from __future__ import annotations

from typing import Literal

import tarry as ty
from tarry.nn.module import Module


class _MaybeInPlace(Module):
    """`inplace` is for code from PyTorch. It saves nothing, since activations fuse anyway."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        if not self.inplace:
            return self._activate(x)
        x[...] = self._activate(x)
        return x

    def _activate(self, x: ty.Tensor) -> ty.Tensor:
        raise NotImplementedError


class ReLU(_MaybeInPlace):
    """`ty.relu`.

    >>> from tarry import nn
    >>> nn.ReLU()(ty.asarray([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    def _activate(self, x: ty.Tensor) -> ty.Tensor:
        return ty.relu(x)


class ReLU6(_MaybeInPlace):
    """`ty.relu`, capped at 6.

    >>> from tarry import nn
    >>> nn.ReLU6()(ty.asarray([-1.0, 7.0])).tolist()
    [0.0, 6.0]
    """

    def _activate(self, x: ty.Tensor) -> ty.Tensor:
        return ty.where(x >= 6, 6, ty.relu(x))


class LeakyReLU(_MaybeInPlace):
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    >>> from tarry import nn
    >>> nn.LeakyReLU(0.5)(ty.asarray([-1.0, 2.0])).tolist()
    [-0.5, 2.0]
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def _activate(self, x: ty.Tensor) -> ty.Tensor:
        return ty.where(x > 0, x, x * self.negative_slope)


class SiLU(_MaybeInPlace):
    """`ty.silu`.

    >>> from tarry import nn
    >>> nn.SiLU()(ty.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """

    def _activate(self, x: ty.Tensor) -> ty.Tensor:
        return ty.silu(x)


class GELU(Module):
    """`ty.gelu`.

    >>> from tarry import nn
    >>> nn.GELU()(ty.asarray([0.0, 100.0])).tolist()
    [0.0, 100.0]
    """

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return ty.gelu(x, self.approximate)


class Sigmoid(Module):
    """`ty.sigmoid`.

    >>> from tarry import nn
    >>> nn.Sigmoid()(ty.asarray([0.0])).tolist()
    [0.5]
    """

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return ty.sigmoid(x)


class Tanh(Module):
    """`ty.tanh`.

    >>> from tarry import nn
    >>> nn.Tanh()(ty.asarray([0.0, 100.0])).tolist()
    [0.0, 1.0]
    """

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return ty.tanh(x)
