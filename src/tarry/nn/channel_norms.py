"""Layers that normalise `(batch, channels, *space)` and scale each channel.

Their statistics are broadcast against the input as it lies, so a result keeps its memory order.
"""

from __future__ import annotations

import math
from typing import ClassVar

import tarry as ty
from tarry.nn import checks
from tarry.nn.module import Module


def _moments(x: ty.Tensor, axes: tuple[int, ...]) -> tuple[ty.Tensor, ty.Tensor]:
    """The mean and the variance, without `axes`."""
    mean = ty.mean(x, axis=axes, keepdims=True)
    deviations = x - mean
    return ty.squeeze(mean, axis=axes), ty.mean(deviations * deviations, axis=axes)


def _against(values: ty.Tensor, x: ty.Tensor) -> ty.Tensor:
    """Values for each channel, or for each sample's, with unit axes for the space of `x`."""
    return values[(..., *[None] * (x.ndim - 2))]


class _ChannelNorm(Module):
    def __init__(self, channels: int, eps: float, affine: bool, bias: bool) -> None:
        self.eps, self.affine = checks.epsilon(self, eps), affine
        self.weight = ty.ones(channels) if affine else None
        self.bias = ty.zeros(channels) if affine and bias else None

    def _scale(self, variance: ty.Tensor) -> ty.Tensor:
        scale = ty.rsqrt(variance + self.eps)
        return scale if self.weight is None else scale * self.weight

    def _normalised(self, x: ty.Tensor, mean: ty.Tensor, variance: ty.Tensor) -> ty.Tensor:
        result = (x - _against(mean, x)) * _against(self._scale(variance), x)
        return result if self.bias is None else result + _against(self.bias, x)


class GroupNorm(_ChannelNorm):
    """Centres and scales each sample's groups of channels, then applies `weight` and `bias`.

    >>> from tarry import nn
    >>> nn.GroupNorm(2, 4, eps=0.0)(ty.asarray([[1.0, 3.0, 20.0, 4.0]])).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = checks.size(self, "num_groups", num_groups, least=1)
        self.num_channels = checks.size(self, "num_channels", num_channels)
        if num_channels % num_groups:
            raise ty.ArgumentError(
                f"GroupNorm's num_channels ({num_channels}) must be a multiple of num_groups "
                f"({num_groups})"
            )
        super().__init__(self.num_channels, eps, affine, bias)

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        if x.ndim < 2 or x.shape[1] != self.num_channels:
            raise checks.misshapen(self, x, f"(batch, {self.num_channels}, ...)")
        wide = checks.widened("GroupNorm", x)
        members = self.num_channels // self.num_groups
        grouped = ty.reshape(wide, (x.shape[0], self.num_groups, members, *x.shape[2:]))
        moments = _moments(grouped, tuple(range(2, grouped.ndim)))
        mean, variance = (ty.repeat(each, members, axis=1) for each in moments)
        return self._normalised(wide, mean, variance).astype(x.dtype, copy=False)


class _TrackingNorm(_ChannelNorm):
    """A norm that can keep running statistics while it trains, and use them afterwards."""

    # PyTorch too loads checkpoints that lack it. Only `momentum=None` reads it.
    _optional = ("num_batches_tracked",)

    running_mean: ty.Tensor | None
    running_var: ty.Tensor | None
    num_batches_tracked: ty.Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = count = checks.size(self, "num_features", num_features)
        if momentum is not None:
            checks.fraction(type(self).__name__, "momentum", momentum)
        self.momentum = momentum
        self.track_running_stats = tracks = track_running_stats
        super().__init__(count, eps, affine, bias)
        self.register_buffer("running_mean", ty.zeros(count) if tracks else None)
        self.register_buffer("running_var", ty.ones(count) if tracks else None)
        self.register_buffer("num_batches_tracked", ty.zeros((), ty.int64) if tracks else None)

    def _over(self, x: ty.Tensor, axes: tuple[int, ...]) -> ty.Tensor:
        name = type(self).__name__
        wide = checks.widened(name, x)
        if self.training or self.running_mean is None or self.running_var is None:
            count = math.prod(x.shape[axis] for axis in axes)
            if count in (0, 1):
                raise ty.ShapeError(
                    f"{name} needs more than one value to find a variance, and shape {x.shape} "
                    "has too few for each channel"
                    + (
                        ": call .eval() to use the running statistics"
                        if self.running_var is not None
                        else ""
                    )
                )
            mean, variance = _moments(wide, axes)
            if self.training and self.track_running_stats:
                self._track(mean, variance * (count / (count - 1)))
        else:
            mean, variance = (
                checks.widened(name, each) for each in (self.running_mean, self.running_var)
            )
        return self._normalised(wide, mean, variance).astype(x.dtype, copy=False)

    def _track(self, mean: ty.Tensor, variance: ty.Tensor) -> None:
        raise NotImplementedError

    def _blend(self, mean: ty.Tensor, variance: ty.Tensor, share: float | ty.Tensor) -> None:
        for running, value in (self.running_mean, mean), (self.running_var, variance):
            if running is not None:
                running[...] = running * (1 - share) + ty.stop_gradient(value) * share


class _BatchNorm(_TrackingNorm):
    _ranks: ClassVar[tuple[int, ...]]

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        x = ty.asarray(x)
        if x.ndim - 2 not in self._ranks or x.shape[1] != self.num_features:
            layouts = (checks.layout(rank, self.num_features) for rank in self._ranks)
            raise checks.misshapen(self, x, " or ".join(layouts))
        return self._over(x, (0, *range(2, x.ndim)))

    def _track(self, mean: ty.Tensor, variance: ty.Tensor) -> None:
        if (batches := self.num_batches_tracked) is not None:
            batches += 1
            share = 1 / batches.astype(mean.dtype) if self.momentum is None else self.momentum
            self._blend(mean, variance, share)


class _InstanceNorm(_TrackingNorm):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, x: ty.Tensor) -> ty.Tensor:
        space = tuple(range(2, 2 + self._rank))
        return checks.on_batch(
            self, x, self._rank, self.num_features, lambda batch: self._over(batch, space)
        )

    def _track(self, mean: ty.Tensor, variance: ty.Tensor) -> None:
        # As in PyTorch, batches are not counted, and without a momentum nothing moves.
        if self.momentum is not None and mean.shape[0] != 0:
            self._blend(ty.mean(mean, axis=0), ty.mean(variance, axis=0), self.momentum)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `(batch, channels)` or `(batch, channels, length)`.

    In training it uses the batch's statistics, and moves the running ones towards them in place.
    In eval mode it uses the running ones, and fuses into the kernel that makes its input.

    >>> from tarry import nn
    >>> norm = nn.BatchNorm1d(1, eps=0.0, momentum=0.5)
    >>> norm(ty.asarray([[1.0], [3.0]])).tolist(), norm.running_mean.tolist()
    ([[-1.0], [1.0]], [1.0])
    """

    _ranks = (0, 1)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for `(batch, channels, height, width)`.

    >>> from tarry import nn
    >>> nn.BatchNorm2d(3)(ty.ones((2, 3, 4, 4))).shape
    (2, 3, 4, 4)
    """

    _ranks = (2,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for `(batch, channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.BatchNorm3d(3)(ty.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 4, 4, 4)
    """

    _ranks = (3,)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, length)`.

    >>> from tarry import nn
    >>> nn.InstanceNorm1d(3)(ty.ones((2, 3, 4))).shape
    (2, 3, 4)
    """

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, height, width)`.

    >>> from tarry import nn
    >>> nn.InstanceNorm2d(3)(ty.ones((2, 3, 4, 4))).shape
    (2, 3, 4, 4)
    """

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, depth, height, width)`.

    >>> from tarry import nn
    >>> nn.InstanceNorm3d(3)(ty.ones((2, 3, 4, 4, 4))).shape
    (2, 3, 4, 4, 4)
    """

    _rank = 3
