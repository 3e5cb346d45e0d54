"""Choosing among a detector's boxes."""

from __future__ import annotations

from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import positions, require_rank
from tarry.onnx.table import operator


def _corners(boxes: Tensor, is_centred: bool) -> tuple[Tensor, Tensor]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centred:
        return first - second / 2, first + second / 2
    return ty.minimum(first, second), ty.maximum(first, second)


def _overlaps(low: Tensor, high: Tensor, chosen: Tensor) -> Tensor:
    """Intersection over union, of every box with the one chosen for each image and class."""
    own_low, own_high = (ty.take_along_axis(x, chosen[..., None], axis=2) for x in (low, high))
    shared = ty.prod(ty.relu(ty.minimum(high, own_high) - ty.maximum(low, own_low)), axis=3)
    union = ty.prod(high - low, axis=3) + ty.prod(own_high - own_low, axis=3) - shared
    return ty.where(shared > 0, shared / union, 0)


@operator("NonMaxSuppression", 10, 11)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    /,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """Each round takes the best box that is left, for all images and classes at once.

    How many rounds there are depends on the data, so the model is recorded anew for each call.
    """
    require_rank("the scores", scores, 3)
    if boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ty.ShapeError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")
    low, high = _corners(boxes[:, None], bool(center_point_box))
    limit = 0.0 if overlap is None else ty.reshape(overlap, ())
    is_left = ~ty.isnan(scores) if least_score is None else scores > ty.reshape(least_score, ())
    # A score of minus infinity must still beat a box that is out.
    scores = ty.maximum(scores, ty.finfo(scores.dtype).min)
    rounds: list[Tensor] = []
    while len(rounds) < (most or 0) and ty.any(is_left):
        best = ty.argmax(ty.where(is_left, scores, -ty.inf), axis=2, keepdims=True)
        rounds.append(ty.where(ty.any(is_left, axis=2, keepdims=True), best, -1))
        is_other = positions(scores.shape[2], 2, 3) != best
        is_left = is_left & is_other & (_overlaps(low, high, best) <= limit)
        ty.eval(rounds[-1], is_left)
    if not rounds:
        return ty.zeros((0, 3), ty.int64)
    chosen = ty.concat(rounds, axis=2)
    images, classes, turns = ty.nonzero(chosen >= 0)
    return ty.stack([images, classes, chosen[images, classes, turns]], axis=1)
