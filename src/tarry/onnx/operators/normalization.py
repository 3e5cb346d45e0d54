"""Normalisations. All work in float32 at the least."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import along, axes_of, axis_of, converted, widened
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported, dtype_of

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32 attribute holds it.


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return converted(x, ty.float64) if dtype_of(stash_type) == ty.float64 else widened(x)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    mean = ty.mean(x, axis=tuple(axes), keepdims=True)
    deviations = x - mean
    return mean, deviations, ty.mean(deviations * deviations, axis=tuple(axes), keepdims=True)


@operator("LayerNormalization", 17, 17)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(axis_of(axis, x.ndim), x.ndim)
    mean, deviations, variance = _moments(_stashed(x, stash_type), axes)
    factor, stash = ty.rsqrt(variance + epsilon), dtype_of(stash_type)
    result = converted(deviations * factor, x.dtype) * scale
    result = result if bias is None else result + bias
    return result, converted(mean, stash), converted(factor, stash)


@operator("RMSNormalization", 23, 23)
def rms_norm(
    x: Tensor, scale: Tensor, /, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    wide, axes = _stashed(x, stash_type), tuple(range(axis_of(axis, x.ndim), x.ndim))
    units = wide * ty.rsqrt(ty.mean(wide * wide, axis=axes, keepdims=True) + epsilon)
    return converted(converted(units, x.dtype) * scale, scale.dtype)


def _by_channel(
    deviations: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    rank = deviations.ndim
    factor = ty.rsqrt(widened(variance) + epsilon) * along(scale, 1, rank)
    return deviations * factor + along(bias, 1, rank)


@operator("BatchNormalization", 9, 15)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    wide = widened(x if x.ndim > 1 else x[:, None])
    if training_mode:
        own_mean, deviations, own_variance = _moments(wide, [0, *range(2, wide.ndim)])
        running = [
            converted(widened(old) * momentum + ty.flatten(new) * (1 - momentum), old.dtype)
            for old, new in ((mean, own_mean), (variance, own_variance))
        ]
    elif outputs > 1:
        raise Unsupported("statistics as outputs, without training_mode")
    else:
        deviations, own_variance = wide - along(mean, 1, wide.ndim), along(variance, 1, wide.ndim)
        running = []
    result = converted(_by_channel(deviations, own_variance, scale, bias, epsilon), x.dtype)
    return (result if x.ndim > 1 else result[:, 0], *running)


@operator("InstanceNormalization", 6, 22)
def instance_norm(
    x: Tensor, scale: Tensor, bias: Tensor, /, *, epsilon: float = _EPSILON
) -> Tensor:
    _, deviations, variance = _moments(widened(x), range(2, x.ndim))
    return converted(_by_channel(deviations, variance, scale, bias, epsilon), x.dtype)


@operator("GroupNormalization", 18, 21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    /,
    *,
    epsilon: float = _EPSILON,
    num_groups: int,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ty.ShapeError(f"the channels of shape {x.shape} do not make {num_groups} groups")
    wide, members = _stashed(x, stash_type), x.shape[1] // num_groups
    if opset < 21:
        # These were once given for each group.
        scale, bias = ty.repeat(scale, members), ty.repeat(bias, members)
    grouped = ty.reshape(wide, (x.shape[0], num_groups, members, *x.shape[2:]))
    mean, _, variance = _moments(grouped, range(2, grouped.ndim))
    mean, variance = (ty.repeat(each[:, :, 0], members, axis=1) for each in (mean, variance))
    return converted(_by_channel(wide - mean, variance, scale, bias, epsilon), x.dtype)


@operator("MeanVarianceNormalization", 9, 29)
def standardise(x: Tensor, /, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    chosen = axes_of([0, 2, 3] if axes is None else axes or None, x.ndim)
    _, deviations, variance = _moments(widened(x), chosen)
    return converted(deviations / (ty.sqrt(variance) + epsilon), x.dtype)


@operator("LpNormalization", 1, 22)
def unit_norm(x: Tensor, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    """A row of zeros stays so. Dividing by the peak first keeps the squares in range."""
    wide = widened(x)
    peak = ty.reduce(abs(wide), 0, ty.maximum, axis, keepdims=True)
    scaled = wide / ty.where((peak > 0) & ty.isfinite(peak), peak, 1)
    total = ty.sum(abs(scaled) ** p, axis=axis, keepdims=True)
    norm = total if p == 1 else ty.sqrt(total)
    return converted(scaled / ty.where(norm == 0, 1, norm), x.dtype)


@operator("LRN", 1, 13)
def local_response_norm(
    x: Tensor, /, *, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    wide = widened(x)
    batch, channels = x.shape[0], x.shape[axis_of(1, x.ndim)]
    # Pooling runs along the channels, as if they were the rows of an image.
    squares = ty.reshape(wide * wide, (batch, 1, channels, math.prod(x.shape[2:])))
    borders = [((size - 1) // 2, size // 2), (0, 0)]
    means = ty.reshape(ty.avg_pool(squares, (size, 1), stride=1, padding=borders), x.shape)
    return converted(wide / (bias + alpha * means) ** beta, x.dtype)
