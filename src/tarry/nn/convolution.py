"""Convolutions as layers. An input may come without its batch axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, TypeAlias

import tarry as ty
from tarry.nn import checks, initial
from tarry.nn.module import Module

PerAxis: TypeAlias = int | Sequence[int]

# PyTorch's names for the borders, and `ty.pad`'s.
_PAD_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class _Filters(Module):
    """What a convolution and its transpose share."""

    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        groups: int,
    ) -> None:
        self.in_channels = checks.size(self, "in_channels", in_channels)
        self.out_channels = checks.size(self, "out_channels", out_channels)
        self.kernel_size = checks.per_axis(self, "kernel_size", kernel_size, self._rank)
        self.stride = checks.per_axis(self, "stride", stride, self._rank)
        self.dilation = checks.per_axis(self, "dilation", dilation, self._rank)
        self.groups = checks.size(self, "groups", groups, least=1)
        if in_channels % groups or out_channels % groups:
            raise ty.ArgumentError(
                f"{type(self).__name__}'s in_channels ({in_channels}) and out_channels "
                f"({out_channels}) must be multiples of groups ({groups})"
            )

    def _draw(self, first: int, second: int, bias: bool) -> None:
        shape = (first, second // self.groups, *self.kernel_size)
        bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))
        self.weight = initial.uniform(shape, bound)
        self.bias = initial.uniform((self.out_channels,), bound) if bias else None

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return checks.on_batch(self, x, self._rank, self.in_channels, self._filter)

    def _filter(self, x: ty.Tensor) -> ty.Tensor:
        raise NotImplementedError


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | Literal["same", "valid"] = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        if padding_mode not in ("zeros", *_PAD_MODES):
            raise ty.ArgumentError(
                f"{name}'s padding_mode is 'zeros', 'reflect', 'replicate' or 'circular', "
                f"not {padding_mode!r}"
            )
        self.padding_mode = padding_mode
        self.padding: str | tuple[int, ...]
        if not isinstance(padding, str):
            self.padding = checks.per_axis(self, "padding", padding, self._rank, least=0)
        elif padding == "valid" or (padding == "same" and set(self.stride) == {1}):
            self.padding = padding
        else:
            raise ty.ArgumentError(
                f"{name}'s padding is numbers, 'valid', or 'same' with a stride of 1, "
                f"not {padding!r} with a stride of {stride}"
            )
        self._draw(self.out_channels, self.in_channels, bias)

    def _borders(self) -> list[tuple[int, int]]:
        if not isinstance(self.padding, str):
            return [(width, width) for width in self.padding]
        if self.padding == "valid":
            return [(0, 0)] * self._rank
        totals = [(taps - 1) * gap for taps, gap in zip(self.kernel_size, self.dilation)]
        return [(total // 2, total - total // 2) for total in totals]

    def _filter(self, x: ty.Tensor) -> ty.Tensor:
        has_zeros = self.padding_mode == "zeros"
        if not has_zeros:
            x = ty.pad(x, [(0, 0), (0, 0), *self._borders()], _PAD_MODES[self.padding_mode])
        return ty.conv(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self._borders() if has_zeros else 0,
            dilation=self.dilation,
            groups=self.groups,
        )


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = checks.per_axis(self, "padding", padding, self._rank, least=0)
        self.output_padding = checks.per_axis(
            self, "output_padding", output_padding, self._rank, least=0
        )
        self._draw(self.in_channels, self.out_channels, bias)

    def _filter(self, x: ty.Tensor) -> ty.Tensor:
        return ty.conv_transpose(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv1d(_Conv):
    """`ty.conv` of `(batch, in_channels, length)`.

    >>> from tarry import nn
    >>> nn.Conv1d(3, 8, 3)(ty.ones((2, 3, 6))).shape
    (2, 8, 4)
    """

    _rank = 1


class Conv2d(_Conv):
    """`ty.conv` of `(batch, in_channels, height, width)`.

    >>> from tarry import nn
    >>> nn.Conv2d(3, 8, 3)(ty.ones((2, 3, 6, 6))).shape
    (2, 8, 4, 4)
    """

    _rank = 2


class Conv3d(_Conv):
    """`ty.conv` of `(batch, in_channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.Conv3d(3, 8, 3)(ty.ones((2, 3, 6, 6, 6))).shape
    (2, 8, 4, 4, 4)
    """

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`ty.conv_transpose` of `(batch, in_channels, length)`.

    >>> from tarry import nn
    >>> nn.ConvTranspose1d(3, 8, 2, stride=2)(ty.ones((2, 3, 4))).shape
    (2, 8, 8)
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`ty.conv_transpose` of `(batch, in_channels, height, width)`.

    >>> from tarry import nn
    >>> nn.ConvTranspose2d(3, 8, 2, stride=2)(ty.ones((2, 3, 4, 4))).shape
    (2, 8, 8, 8)
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`ty.conv_transpose` of `(batch, in_channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.ConvTranspose3d(3, 8, 2, stride=2)(ty.ones((2, 3, 4, 4, 4))).shape
    (2, 8, 8, 8, 8)
    """

    _rank = 3
