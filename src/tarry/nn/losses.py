"""Losses."""

from __future__ import annotations

from typing import Literal

import tarry as ty
from tarry.nn import checks


def cross_entropy(
    logits: ty.Tensor,
    target: ty.Tensor,
    /,
    weight: ty.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> ty.Tensor:
    """Minus the log of the probability that `softmax(logits)` gives to the target, as in PyTorch.

    The classes run along `axis`, by default the second, or the only one. `target` holds class
    numbers, in the shape of `logits` without that axis, or else probabilities in its whole shape.
    A target of `ignore_index` adds nothing, and is left out of the mean. `weight` has a factor for
    each class. The result is at least float32.

    >>> from tarry import nn
    >>> logits = ty.asarray([[1000.0, 0.0], [0.0, 1000.0], [5.0, 5.0]])
    >>> nn.cross_entropy(logits, ty.asarray([0, 0, -100])).item()
    500.0
    """
    if reduction not in ("mean", "sum", "none"):
        raise ty.ArgumentError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    checks.fraction("cross_entropy", "label_smoothing", label_smoothing)
    logits = checks.widened("cross_entropy", ty.asarray(logits))
    target = ty.asarray(target, device=logits.device)
    axis = min(logits.ndim - 1, 1) if axis is None else axis
    surprises = -ty.moveaxis(ty.log_softmax(logits, axis=axis), axis, -1)
    classes = surprises.shape[-1]
    if weight is not None:
        weight = ty.asarray(weight, dtype=logits.dtype, device=logits.device)
        if weight.shape != (classes,):
            raise ty.ShapeError(
                f"cross_entropy takes a weight for each of the {classes} classes, "
                f"not shape {weight.shape}"
            )
        surprises = surprises * weight

    is_labels = ty.isdtype(target.dtype, "integral")
    if is_labels and target.shape == surprises.shape[:-1]:
        losses, shares = _of_labels(surprises, target, weight, ignore_index, label_smoothing)
    elif ty.isdtype(target.dtype, "real floating") and target.shape == logits.shape:
        wanted = ty.moveaxis(target, axis, -1).astype(logits.dtype, copy=False)
        if label_smoothing:
            wanted = wanted * (1 - label_smoothing) + label_smoothing / max(classes, 1)
        losses = ty.sum(wanted * surprises, axis=-1)
        shares = ty.ones_like(losses)
    else:
        is_last = is_labels and target.shape == logits.shape[:-1]
        raise ty.ShapeError(
            f"with classes on axis {axis} of logits {logits.shape}, the target is integers "
            f"of shape {surprises.shape[:-1]} or probabilities of shape {logits.shape}, not "
            f"{target.dtype} of shape {target.shape}"
            + (": if the classes are last, pass axis=-1" if is_last else "")
        )
    if reduction == "none":
        return losses
    return ty.sum(losses) if reduction == "sum" else ty.sum(losses) / ty.sum(shares)


def _of_labels(
    surprises: ty.Tensor,
    labels: ty.Tensor,
    weight: ty.Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[ty.Tensor, ty.Tensor]:
    """Each label's loss, and how much it counts for in a mean."""
    labels = labels.astype(ty.int64, copy=False)
    is_ignored = labels == ignore_index
    labels = checks.from_the_start(ty.where(is_ignored, 0, labels), surprises.shape[-1])
    losses = ty.take_along_axis(surprises, labels[..., None], axis=-1)[..., 0]
    if smoothing:
        losses = losses * (1 - smoothing) + ty.mean(surprises, axis=-1) * smoothing
    shares = ty.ones_like(losses) if weight is None else weight[labels]
    return ty.where(is_ignored, 0.0, losses), ty.where(is_ignored, 0.0, shares)
