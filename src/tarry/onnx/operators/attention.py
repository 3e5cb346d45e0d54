"""Attention, and the rotary embedding."""

from __future__ import annotations

import functools
from typing import Literal

import tarry as ty
from tarry import Tensor, nn
from tarry.onnx.interpreter import Subgraph
from tarry.onnx.operators.common import (
    along,
    converted,
    is_always,
    positions,
    require_rank,
    widened,
)
from tarry.onnx.table import operator
from tarry.onnx.values import Operand, dtype_of, tensor_of


def _by_head(x: Tensor, heads: int | None, name: str) -> Tensor:
    """`(batch, heads, length, width)`, from that or from `(batch, length, heads * width)`."""
    require_rank("the input", x, 3, 4)
    if x.ndim == 4:
        return x
    if not heads:
        raise ty.ArgumentError(f"an input with three axes needs {name}")
    return ty.moveaxis(ty.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _merged(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return ty.reshape(ty.moveaxis(x, 1, 2), (batch, length, heads * width))


def _lengthened(mask: Tensor, keys: int) -> Tensor:
    """A mask that hides the keys that it stops short of."""
    if mask.ndim == 0 or is_always(missing := keys - mask.shape[-1], 0):
        return mask
    hidden = False if mask.dtype == ty.bool else -ty.inf
    return ty.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, missing)], constant_values=hidden)


def _whole_mask(mask: Tensor | None, conditions: list[Tensor]) -> Tensor | None:
    """One mask, bool or to be added."""
    if not conditions:
        return mask
    is_seen = functools.reduce(ty.logical_and, conditions)
    if mask is None:
        return is_seen
    return is_seen & mask if mask.dtype == ty.bool else ty.where(is_seen, mask, -ty.inf)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the queries' heads that share it."""
    return ty.repeat(x, query.shape[1] // x.shape[1], axis=1)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return query @ _for_each_head(key, query).mT * scale


def _stages(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, softcap: float
) -> list[Tensor]:
    """The scores as they are multiplied, capped, masked and normalised."""
    raw = _scores(query, key, scale)
    masked = capped = ty.tanh(raw / softcap) * softcap if softcap > 0 else raw
    if mask is not None:
        masked = ty.where(mask, capped, -ty.inf) if mask.dtype == ty.bool else capped + mask
    is_blind = ty.all(masked == -ty.inf, axis=-1, keepdims=True)
    return [raw, capped, masked, ty.where(is_blind, 0, ty.softmax(masked))]


@operator("Attention", 23, 25)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    opset: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    dtype, is_merged = query.dtype, query.ndim == 3
    query = _by_head(query, q_num_heads, "q_num_heads")
    key, value = (_by_head(each, kv_num_heads, "kv_num_heads") for each in (key, value))
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise ty.ArgumentError("past_key and past_value go together, and not with nonpad_kv_seqlen")

    places = positions(query.shape[2], 2, 4)
    if past_key is not None and past_value is not None:
        places = places + past_key.shape[2]
        key, value = ty.concat([past_key, key], axis=2), ty.concat([past_value, value], axis=2)
    keys, conditions = positions(key.shape[2], 3, 4), []
    if lengths is not None:
        places = places + along(lengths, 0, 4) - query.shape[2]
        conditions.append(keys < along(lengths, 0, 4))
    if is_causal or right_window_size >= 0:
        conditions.append(keys - places <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(places - keys <= left_window_size)
    if mask is not None and mask.dtype not in (ty.bool, ty.float64):
        mask = converted(mask, ty.float32)
    if mask is not None and opset >= 24:
        # Before, a last axis of 1 was broadcast.
        mask = _lengthened(mask, key.shape[2])
    mask = _whole_mask(mask, conditions)

    is_double = softmax_precision is not None and dtype_of(softmax_precision) == ty.float64
    q, k, v = (converted(x, ty.float64) if is_double else widened(x) for x in (query, key, value))
    if softcap > 0 or outputs > 3:
        stages = _stages(q, k, mask, scale, softcap)
        result = stages[-1] @ _for_each_head(v, q)
        shown = [converted(stages[qk_matmul_output_mode], dtype)]
    else:
        result, shown = nn.scaled_dot_product_attention(q, k, v, mask, scale=scale), []
    return converted(_merged(result) if is_merged else result, dtype), key, value, *shown


def _modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
    if modifier is None:
        return x
    (result,) = modifier(x)
    if not isinstance(result, Operand) or result.shape != x.shape:
        raise ty.ShapeError(f"a modifier must give one tensor of the shape {x.shape}")
    return tensor_of(result)


@operator("FlexAttention", 1, 1, "ai.onnx.preview")
def flexible_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    for name, each in (("Q", query), ("K", key), ("V", value)):
        require_rank(name, each, 4)
    scores = _scores(widened(query), widened(key), scale)
    if softmax_precision is not None:
        scores = converted(scores, dtype_of(softmax_precision))
    weights = _modified(ty.softmax(_modified(scores, score_mod)), prob_mod)
    return converted(weights @ _for_each_head(widened(value), query), query.dtype)


@operator("RotaryEmbedding", 23, 23)
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    places: Tensor | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads, "num_heads")
    turning = rotary_embedding_dim or heads.shape[3]
    if places is not None:
        cosines, sines = cosines[places], sines[places]
    require_rank("the cosine of each position", cosines, 3)
    # The two of a pair lie along an axis of their own, so a flip swaps them.
    axis, shape = (4, (turning // 2, 2)) if interleaved else (3, (2, turning // 2))
    pairs = ty.reshape(widened(heads[..., :turning]), (*heads.shape[:3], *shape))
    cosines, sines = (ty.expand_dims(each, axis=(1, axis)) for each in (cosines, sines))
    sines = ty.where(positions(2, axis, 5) == 0, -sines, sines)
    turned = pairs * cosines + ty.flip(pairs, axis=axis) * sines
    result = converted(ty.reshape(turned, (*heads.shape[:3], turning)), x.dtype)
    if not is_always(heads.shape[3] - turning, 0):
        result = ty.concat([result, heads[..., turning:]], axis=3)
    return _merged(result) if x.ndim == 3 else result
