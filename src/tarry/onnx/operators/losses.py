"""Losses over class labels."""

from __future__ import annotations

from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.activations import log_softmax
from tarry.onnx.operators.common import axis_of, converted, widened
from tarry.onnx.table import operator

Reduction = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss", 12, 22)
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    if x.ndim < 2 or labels.shape != (x.shape[0], *x.shape[2:]):
        raise ty.ShapeError(f"labels of shape {labels.shape} do not fit scores of shape {x.shape}")
    labels = converted(labels, ty.int64)
    counts = ty.ones_like(labels, dtype=ty.bool) if ignore_index is None else labels != ignore_index
    labels = ty.where(counts, labels, 0)
    chosen = widened(ty.take_along_axis(x, labels[:, None], axis=1)[:, 0])
    shares = ty.ones_like(chosen) if weights is None else widened(weights[labels])
    losses = ty.where(counts, -chosen * shares, 0)
    if reduction != "none":
        losses = ty.sum(losses)
    if reduction == "mean":
        losses = losses / ty.sum(ty.where(counts, shares, 0))
    return converted(losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss", 12, 13)
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(widened(scores), axis_of(1, scores.ndim))
    loss = negative_log_likelihood(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return converted(loss, scores.dtype), converted(logs, scores.dtype)
