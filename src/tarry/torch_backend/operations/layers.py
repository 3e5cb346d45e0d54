"""Matrix products, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tarry as ty
from tarry import nn
from tarry.torch_backend.operations.elementwise import scaled
from tarry.torch_backend.table import Call, lowers, widened


@lowers("mm bmm mv dot")
def product(call: Call, x: ty.Tensor, y: ty.Tensor) -> ty.Tensor:
    return call.operand(x) @ call.operand(y)  # type: ignore[no-any-return]


@lowers("addmm baddbmm addmv")
def product_plus(
    call: Call, bias: ty.Tensor, x: ty.Tensor, y: ty.Tensor, beta: Any, alpha: Any
) -> ty.Tensor:
    result: ty.Tensor = scaled(call, product(call, x, y), call.factor(alpha))
    # A bias that is scaled by zero is not read, so its NaNs do not spread.
    return result if beta == 0 else result + scaled(call, call.operand(bias), call.factor(beta))


def _affine(x: ty.Tensor, weight: ty.Tensor | None, bias: ty.Tensor | None) -> ty.Tensor:
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def _standardised(
    x: ty.Tensor, axes: tuple[int, ...], eps: float
) -> tuple[ty.Tensor, ty.Tensor, ty.Tensor]:
    """Also the mean and the reciprocal of the deviation, which gradients are made from."""
    x = widened(x)
    mean = ty.mean(x, axis=axes, keepdims=True)
    centred = x - mean
    scale = ty.rsqrt(ty.mean(centred * centred, axis=axes, keepdims=True) + eps)
    return centred * scale, mean, scale


def _by_channel(values: ty.Tensor | None, x: ty.Tensor) -> Any:
    return None if values is None else widened(values)[(..., *[None] * (x.ndim - 2))]


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: ty.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[ty.Tensor, ...]:
    x, mean, scale = _standardised(x, tuple(range(-len(shape), 0)), eps)
    return _affine(x, weight, bias), mean, scale


@lowers("native_group_norm")
def group_norm(
    call: Call,
    x: ty.Tensor,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[ty.Tensor, ...]:
    # Only the channels are split, so a channels-last input is read where it lies.
    grouped = ty.reshape(x, (x.shape[0], groups, channels // groups, *x.shape[2:]))
    grouped, *statistics = _standardised(grouped, tuple(range(2, grouped.ndim)), eps)
    result = _affine(ty.reshape(grouped, x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return result, *(ty.reshape(each, (x.shape[0], groups)) for each in statistics)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: ty.Tensor,
    weight: Any,
    bias: Any,
    mean: ty.Tensor,
    variance: ty.Tensor,
    momentum: float,
    eps: float,
) -> tuple[ty.Tensor, ...]:
    scale = _affine(ty.rsqrt(widened(variance) + eps), weight, None)
    result = _affine(widened(x) - _by_channel(mean, x), _by_channel(scale, x), _by_channel(bias, x))
    return result, ty.zeros(0), ty.zeros(0)


def _visible(query: ty.Tensor, key: ty.Tensor) -> ty.Tensor:
    """PyTorch's causal queries are the first positions of the keys, and Tarry's are the last."""
    rows = ty.iota((query.shape[-2], 1), 0, ty.int32)
    return ty.iota((1, key.shape[-2]), 1, ty.int32) <= rows


def _attend(
    query: ty.Tensor, key: ty.Tensor, value: ty.Tensor, causal: bool, mask: Any, scale: Any
) -> ty.Tensor:
    if causal and query.shape[-2] != key.shape[-2]:
        causal, mask = False, ty.where(_visible(query, key), 0 if mask is None else mask, -math.inf)
    return nn.scaled_dot_product_attention(query, key, value, mask, causal=causal, scale=scale)


def _log_totals(query: ty.Tensor, key: ty.Tensor, causal: bool, mask: Any, scale: Any) -> ty.Tensor:
    key = ty.repeat(widened(key), query.shape[1] // key.shape[1], axis=1)
    scores = widened(query) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + widened(mask)
    scores = ty.where(_visible(query, key), scores, -math.inf) if causal else scores
    totals = ty.logsumexp(scores, axis=-1)
    return ty.where(totals == -math.inf, 0, totals)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    query: ty.Tensor,
    key: ty.Tensor,
    value: ty.Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Any,
    scale: float | None,
) -> tuple[ty.Tensor, ty.Tensor | None]:
    totals = _log_totals(query, key, causal, attn_mask, scale) if 1 in call.used else None
    return _attend(query, key, value, causal, attn_mask, scale), totals


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    call: Call,
    cotangent: ty.Tensor,
    query: ty.Tensor,
    key: ty.Tensor,
    value: ty.Tensor,
    result: ty.Tensor,
    log_totals: ty.Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Any,
    scale: float | None,
) -> tuple[ty.Tensor, ...]:
    _, pull_back = ty.vjp(lambda *xs: _attend(*xs, causal, attn_mask, scale), query, key, value)  # type: ignore[call-arg]
    return pull_back(cotangent)
