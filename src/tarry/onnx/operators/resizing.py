"""Resize, one axis at a time."""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    along,
    axes_of,
    converted,
    is_always,
    is_float,
    require_count,
    widened,
)
from tarry.onnx.operators.sampling import Mode, cubic_weight
from tarry.onnx.table import operator
from tarry.onnx.values import Unsupported

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

# A scale is taken for a fraction with at most this denominator, if that has the same float32.
_SIMPLE = 1 << 12
# Each tap of a filter is a gather of its own up to here. A longer filter is one gather and a sum.
_UNROLLED_TAPS = 4

_INTERPOLATIONS: dict[tuple[Transformation, str], dict[str, Any]] = {
    ("asymmetric", "floor"): {"mode": "nearest"},
    ("tf_half_pixel_for_nn", "floor"): {"mode": "nearest-exact"},
    ("half_pixel", "round_prefer_ceil"): {"mode": "nearest-exact"},
    ("half_pixel", "linear"): {"mode": "linear"},
    ("half_pixel", "cubic"): {"mode": "cubic"},
    ("align_corners", "linear"): {"mode": "linear", "align_corners": True},
    ("align_corners", "cubic"): {"mode": "cubic", "align_corners": True},
}


class _Axis(NamedTuple):
    """An axis that goes from `old` to `new` elements. Its scale is `up / down`."""

    old: int
    new: int
    up: int
    down: int
    start: float = 0.0
    end: float = 1.0


def _by_scale(extent: int, scale: float) -> _Axis:
    """The float32 for 0.7 is a little less, and yet ten elements are meant to become seven."""
    if not 0 < scale < ty.inf:
        raise ty.ArgumentError(f"a scale must be positive and finite, not {scale}")
    exact = Fraction(float(scale))
    simple = exact.limit_denominator(_SIMPLE)
    up, down = (simple if np.float32(simple) == np.float32(exact) else exact).as_integer_ratio()
    return _Axis(extent, extent * up // down, up, down)


def _by_sizes(extents: list[int], sizes: list[int], policy: Policy) -> list[_Axis]:
    if policy == "stretch":
        return [_Axis(old, new, new, old) for old, new in zip(extents, sizes)]
    choose = min if policy == "not_larger" else max
    scale = choose(Fraction(int(new), int(old)) for old, new in zip(extents, sizes))
    up, down = scale.as_integer_ratio()
    return [_Axis(old, (2 * old * up + down) // (2 * down), up, down) for old in extents]


def _sources(axis: _Axis, transformation: Transformation) -> Tensor:
    """Where each new element lies among the old. One division of integers keeps ties exact."""
    old, new, up, down, start, end = axis
    steps = converted(ty.arange(new), ty.float64)
    is_single, gaps = ty.full((), new) == 1, max(new - 1, 1)
    if transformation == "asymmetric":
        return steps * down / up
    if transformation == "align_corners":
        return steps * (old - 1) / gaps
    if transformation == "tf_crop_and_resize":
        spread = steps * (end - start) * (old - 1) / gaps + ty.full((), start, steps.dtype) * (
            old - 1
        )
        return ty.where(is_single, ty.full((), (start + end) / 2, steps.dtype) * (old - 1), spread)
    if transformation == "tf_half_pixel_for_nn":
        return (2 * steps + 1) * down / (2 * up)
    if transformation == "half_pixel_symmetric":
        return ((2 * steps + 1 - new) * down + (old - 1) * up) / (2 * up)
    centred = ((2 * steps + 1) * down - up) / (2 * up)
    return ty.where(is_single, 0, centred) if transformation == "pytorch_half_pixel" else centred


def _clamped(pixels: Tensor, extent: int) -> Tensor:
    return ty.minimum(ty.maximum(converted(pixels, ty.int64), 0), extent - 1)


def _nearest(sources: Tensor, rounding: Rounding) -> Tensor:
    if rounding == "round_prefer_floor":
        return ty.ceil(sources - 0.5)
    if rounding == "round_prefer_ceil":
        return ty.floor(sources + 0.5)
    return ty.floor(sources) if rounding == "floor" else ty.ceil(sources)


class _Filter(NamedTuple):
    mode: Mode
    cubic_coefficient: float
    antialias: bool
    excludes_outside: bool

    def taps(self, axis: _Axis, sources: Tensor) -> tuple[Tensor, Tensor]:
        """The old elements that each new one reads, and their weights, as `(new, taps)`."""
        reach, squeeze = 1 if self.mode == "linear" else 2, 1.0
        if self.antialias and 0 < int(axis.up) < int(axis.down):
            reach, squeeze = -(-reach * int(axis.down) // int(axis.up)), axis.up / axis.down
        pixels = ty.floor(sources)[:, None] + ty.arange(1 - reach, 1 + reach)
        distances = (pixels - sources[:, None]) * squeeze
        if self.mode == "linear":
            weights = ty.maximum(1 - abs(distances), 0)
        else:
            weights = cubic_weight(distances, self.cubic_coefficient)
        if self.excludes_outside:
            weights = ty.where((pixels >= 0) & (pixels < axis.old), weights, 0)
        if self.antialias or self.excludes_outside:
            total = ty.sum(weights, axis=1, keepdims=True)
            weights = weights / ty.where(total == 0, 1, total)
        return _clamped(pixels, axis.old), weights


def _filtered(x: Tensor, axis: int, pixels: Tensor, weights: Tensor) -> Tensor:
    weights = converted(weights, x.dtype)
    if pixels.shape[1] > _UNROLLED_TAPS:
        weights = weights[(..., *[None] * (x.ndim - 1 - axis))]
        return ty.sum(ty.take(x, pixels, axis=axis) * weights, axis=axis + 1)
    terms = [
        ty.take(x, pixel, axis=axis) * along(weight, axis, x.ndim)
        for pixel, weight in zip(ty.unstack(pixels, axis=1), ty.unstack(weights, axis=1))
    ]
    return functools.reduce(ty.add, terms)


def _is_unchanged(axis: _Axis, transformation: Transformation) -> bool:
    if transformation == "tf_crop_and_resize" and (axis.start, axis.end) != (0, 1):
        return False
    return is_always(axis.up - axis.down, 0)


def _as_interpolation(
    x: Tensor, plans: dict[int, _Axis], transformation: Transformation, manner: str
) -> Tensor | None:
    """The result by `ty.interpolate`, if that means the same. It keeps an image's memory order.

    `manner` is "linear", "cubic", or how the nearest element is chosen.
    """
    if not plans or min(plans) < 2 or any(is_always(size, 0) for size in x.shape[2:]):
        return None
    for plan in plans.values():
        if is_always(plan.new, 0) or not is_always(plan.new * plan.down - plan.old * plan.up, 0):
            return None
    is_whole = all(is_always(plan.down, 1) for plan in plans.values())
    # PyTorch's variant differs only for an axis that ends up with one element.
    is_long = all(is_always(min(plan.new, 2), 2) for plan in plans.values())
    if transformation == "half_pixel_symmetric" or (
        transformation == "pytorch_half_pixel" and (is_whole or is_long)
    ):
        transformation = "half_pixel"
    if manner == "round_prefer_floor" and is_whole:
        manner = "round_prefer_ceil"  # There are no ties.
    options = _INTERPOLATIONS.get((transformation, manner))
    size = [plans[axis].new if axis in plans else x.shape[axis] for axis in range(2, x.ndim)]
    return None if options is None else ty.interpolate(x, size, **options)


@operator("Resize", 11, 19)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    /,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    transformation, axes = coordinate_transformation_mode, axes_of(axes, x.ndim)
    extents = [x.shape[axis] for axis in axes]
    if bool(scales) == bool(sizes):
        raise ty.ArgumentError("one of scales and sizes is needed, and only one")
    require_count("scales or sizes", scales or sizes or [], len(axes))
    if sizes:
        plans = _by_sizes(extents, sizes, keep_aspect_ratio_policy)
    else:
        plans = list(map(_by_scale, extents, scales or []))
    is_cropping = transformation == "tf_crop_and_resize"
    if is_cropping and roi:
        require_count("roi", roi, 2 * len(axes))
        if scales and any(b - a != 1 for a, b in zip(roi, roi[len(axes) :])):
            # The specification's size for the result is not the one that its reference gives.
            raise Unsupported("scales rather than sizes, for a cropped region")
        plans = [plan._replace(start=a, end=b) for plan, a, b in zip(plans, roi, roi[len(axes) :])]

    changes = {k: plan for k, plan in zip(axes, plans) if not _is_unchanged(plan, transformation)}
    is_exact = mode == "nearest"
    is_plain = is_float(x) and not (antialias or exclude_outside) and cubic_coeff_a == -0.75
    if is_exact or is_plain:
        made = _as_interpolation(x, changes, transformation, nearest_mode if is_exact else mode)
        if made is not None:
            return made
    result = x if is_exact else widened(x) if is_float(x) else converted(x, ty.float64)
    kernel = _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    is_outside = ty.zeros((), ty.bool)
    for axis, plan in changes.items():
        sources = _sources(plan, transformation)
        if is_exact:
            result = ty.take(result, _clamped(_nearest(sources, nearest_mode), plan.old), axis=axis)
        else:
            result = _filtered(result, axis, *kernel.taps(plan, sources))
        is_outside = is_outside | along((sources < 0) | (sources > plan.old - 1), axis, x.ndim)
    if is_cropping:
        fill = converted(ty.full((), extrapolation_value, ty.float32), result.dtype)
        result = ty.where(is_outside, fill, result)
    return converted(result if is_exact or is_float(x) else ty.round(result), x.dtype)


@operator("Upsample", 9, 10)
def upsample(
    x: Tensor, scales: list[float], /, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    return resize(
        x,
        None,
        scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="floor",
    )
