"""Pooling and resizing as layers. A pool's input may come without its batch axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

import tarry as ty
from tarry.nn import checks
from tarry.nn.convolution import PerAxis
from tarry.nn.module import Module

# PyTorch's modes: `ty.interpolate`'s name for each, and the spatial axes that it is for.
_MODES: dict[
    str, tuple[Literal["nearest", "nearest-exact", "linear", "cubic", "area"], int | None]
] = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "area": ("area", None),
    "linear": ("linear", None),
    "cubic": ("cubic", None),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


class _Pool(Module):
    _rank: ClassVar[int]

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        return checks.on_batch(self, x, self._rank, None, self._pool)

    def _pool(self, x: ty.Tensor) -> ty.Tensor:
        raise NotImplementedError


class _WindowPool(_Pool):
    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, ceil_mode: bool
    ) -> None:
        self.kernel_size = checks.per_axis(self, "kernel_size", kernel_size, self._rank)
        stride = kernel_size if stride is None else stride
        self.stride = checks.per_axis(self, "stride", stride, self._rank)
        self.padding = checks.per_axis(self, "padding", padding, self._rank, least=0)
        self.ceil_mode = ceil_mode


class _MaxPool(_WindowPool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = checks.per_axis(self, "dilation", dilation, self._rank)

    def _pool(self, x: ty.Tensor) -> ty.Tensor:
        return ty.max_pool(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            ceil_mode=self.ceil_mode,
        )


class _AvgPool(_WindowPool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def _pool(self, x: ty.Tensor) -> ty.Tensor:
        return ty.avg_pool(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        listed = output_size if isinstance(output_size, Sequence) else [output_size] * self._rank
        checks.per_axis(self, "output_size", [1 if n is None else n for n in listed], self._rank)
        self.output_size = tuple(listed)

    def _pool(self, x: ty.Tensor) -> ty.Tensor:
        if set(self.output_size) == {1} and ty.isdtype(x.dtype, "real floating"):
            # One reduction, where resizing would take one for each axis.
            return ty.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)
        size = [old if new is None else new for old, new in zip(x.shape[2:], self.output_size)]
        return ty.interpolate(x, size, mode="area")


class MaxPool1d(_MaxPool):
    """`ty.max_pool` of `(batch, channels, length)`.

    >>> from tarry import nn
    >>> nn.MaxPool1d(2)(ty.ones((2, 3, 8))).shape
    (2, 3, 4)
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """`ty.max_pool` of `(batch, channels, height, width)`.

    >>> from tarry import nn
    >>> nn.MaxPool2d(2)(ty.ones((2, 3, 8, 8))).shape
    (2, 3, 4, 4)
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """`ty.max_pool` of `(batch, channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.MaxPool3d(2)(ty.ones((2, 3, 8, 8, 8))).shape
    (2, 3, 4, 4, 4)
    """

    _rank = 3


class AvgPool1d(_AvgPool):
    """`ty.avg_pool` of `(batch, channels, length)`.

    >>> from tarry import nn
    >>> nn.AvgPool1d(2)(ty.ones((2, 3, 8))).shape
    (2, 3, 4)
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """`ty.avg_pool` of `(batch, channels, height, width)`.

    >>> from tarry import nn
    >>> nn.AvgPool2d(2)(ty.ones((2, 3, 8, 8))).shape
    (2, 3, 4, 4)
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """`ty.avg_pool` of `(batch, channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.AvgPool3d(2)(ty.ones((2, 3, 8, 8, 8))).shape
    (2, 3, 4, 4, 4)
    """

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages `(batch, channels, length)` to `output_size`. None keeps a size.

    >>> from tarry import nn
    >>> nn.AdaptiveAvgPool1d(3)(ty.ones((2, 4, 8))).shape
    (2, 4, 3)
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages `(batch, channels, height, width)` to `output_size`. None keeps a size.

    >>> from tarry import nn
    >>> nn.AdaptiveAvgPool2d(3)(ty.ones((2, 4, 8, 8))).shape
    (2, 4, 3, 3)
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages `(batch, channels, depth, height, width)` to `output_size`. None keeps a size.

    >>> from tarry import nn
    >>> nn.AdaptiveAvgPool3d(3)(ty.ones((2, 4, 8, 8, 8))).shape
    (2, 4, 3, 3, 3)
    """

    _rank = 3


class Upsample(Module):
    """`ty.interpolate`, which here also takes the modes "bilinear", "trilinear" and "bicubic".

    >>> from tarry import nn
    >>> nn.Upsample(scale_factor=2, mode="bilinear")(ty.ones((1, 3, 4, 5))).shape
    (1, 3, 8, 10)
    """

    def __init__(
        self,
        size: PerAxis | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ty.ArgumentError("Upsample takes either size or scale_factor")
        if mode not in _MODES:
            raise ty.ArgumentError(f"Upsample's mode is one of {', '.join(_MODES)}, not {mode!r}")
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        mode, rank = _MODES[self.mode]
        if rank is not None and x.ndim != rank + 2:
            raise checks.misshapen(self, x, checks.layout(rank, None))
        return ty.interpolate(
            x,
            self.size,
            scale_factor=self.scale_factor,
            mode=mode,
            align_corners=bool(self.align_corners),
        )
