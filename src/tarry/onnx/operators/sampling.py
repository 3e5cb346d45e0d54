"""Reading an image between its pixels, at points that are themselves computed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import (
    along,
    converted,
    is_float,
    positions,
    require_rank,
    widened,
)
from tarry.onnx.table import operator

Mode = Literal["linear", "nearest", "cubic"]
Padding = Literal["zeros", "border", "reflection"]

# Far outside any image, and far from where an int64 would wrap.
_FAR = float(1 << 40)


def cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic convolution kernel."""
    d = abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return ty.where(d <= 1, near, ty.where(d >= 2, 0, far))


def _taps(point: Tensor, mode: Mode) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that a point reads, and their weights."""
    point = ty.clip(point, -_FAR, _FAR)
    if mode == "nearest":
        return [(converted(ty.round(point), ty.int64), ty.ones_like(point))]
    pixel, fraction = converted(ty.floor(point), ty.int64), point - ty.floor(point)
    if mode == "linear":
        return [(pixel, 1 - fraction), (pixel + 1, fraction)]
    return [(pixel + step, cubic_weight(fraction - step)) for step in (-1, 0, 1, 2)]


def _reflected(pixel: Tensor, extent: int, align_corners: bool) -> Tensor:
    """Mirrored about the middles of the end pixels, or else about their outer edges."""
    if align_corners:
        period = max(2 * extent - 2, 1)
        return ty.minimum(pixel % period, -pixel % period)
    return ty.minimum(pixel % (2 * extent), (-1 - pixel) % (2 * extent))


def sampled(
    x: Tensor, points: Sequence[Tensor], mode: Mode, padding: Padding, align_corners: bool = False
) -> Tensor:
    """`(batch, channels, *places)` from an image and each axis's `(batch, *places)` coordinates."""
    images = positions(x.shape[0], 0, points[0].ndim)
    pixels_first = ty.moveaxis(x, 1, -1)
    terms = []
    for taps in itertools.product(*[_taps(point, mode) for point in points]):
        key, is_inside = [images], ty.ones((), ty.bool)
        for (pixel, _), extent in zip(taps, x.shape[2:]):
            if padding == "reflection":
                pixel = _reflected(pixel, extent, align_corners)
            key.append(ty.minimum(ty.maximum(pixel, 0), extent - 1))
            is_inside = is_inside & (key[-1] == pixel)
        values = pixels_first[tuple(key)]
        if padding == "zeros":
            values = ty.where(is_inside[..., None], values, ty.zeros((), x.dtype))
        if mode != "nearest":
            values = values * functools.reduce(ty.multiply, [w for _, w in taps])[..., None]
        terms.append(values)
    return ty.moveaxis(functools.reduce(ty.add, terms), -1, 1)


@operator("GridSample", 20, 22)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    /,
    *,
    align_corners: int = 0,
    mode: Mode = "linear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    require_rank("the grid", grid, x.ndim)
    if grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise ty.ShapeError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    # The grid has the innermost axis first, and runs from -1 to 1.
    points = [
        (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        for unit, extent in zip(ty.unstack(widened(grid), axis=-1)[::-1], x.shape[2:])
    ]
    image = widened(x) if is_float(x) or mode == "nearest" else converted(x, ty.float64)
    return converted(sampled(image, points, mode, padding_mode, bool(align_corners)), x.dtype)


@operator("GridSample", 16, 16)
def grid_sample_16(
    x: Tensor,
    grid: Tensor,
    /,
    *,
    align_corners: int = 0,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    modes: dict[str, Mode] = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
    return grid_sample(
        x, grid, align_corners=align_corners, mode=modes[mode], padding_mode=padding_mode
    )


@operator("AffineGrid", 20, 20)
def affine_grid(theta: Tensor, size: list[int], /, *, align_corners: int = 0) -> Tensor:
    rank = len(size) - 2
    matrices = ty.reshape(widened(theta), (size[0], *[1] * rank, rank, rank + 1))
    grid = matrices[..., rank]
    for axis, extent in enumerate(size[2:]):
        steps = converted(positions(extent, 1 + axis, rank + 2), matrices.dtype)
        if align_corners:
            units = 2 * steps / max(extent - 1, 1) - 1
        else:
            units = (2 * steps + 1) / extent - 1
        grid = grid + matrices[..., rank - 1 - axis] * units
    return converted(grid, theta.dtype)


def _bin_taps(
    start: Tensor, length: Tensor, bins: int, extent: int, sampling_ratio: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Along one axis of some regions: pixels and their weights, as `(regions, bins, samples, 2)`.

    With them come which samples exist, and how many each region has in a bin.
    """
    width = length / bins
    if sampling_ratio > 0:
        counts, steps = ty.full_like(width, sampling_ratio), ty.arange(sampling_ratio)
    else:
        # Every region gets room for as many samples as the largest takes.
        counts = ty.ceil(width)
        most = ty.reduce(converted(counts, ty.int64), 1, ty.maximum, keepdims=True)
        steps = ty.cumulative_sum(ty.repeat(ty.ones(1, ty.int64), most)) - 1
    start, width, counts = (along(each, 0, 4) for each in (start, width, counts))
    samples = converted(along(steps, 2, 4), start.dtype)
    point = start + positions(bins, 1, 4) * width + (samples + 0.5) * width / counts
    exists = samples < counts
    is_inside = exists & (point >= -1) & (point <= extent)
    point = ty.minimum(ty.maximum(ty.where(is_inside, point, 0), 0), extent - 1)
    sides, fraction = positions(2, 3, 4), point - ty.floor(point)
    pixels = ty.minimum(converted(point, ty.int64) + sides, extent - 1)
    weights = ty.where(is_inside, ty.where(sides == 1, fraction, 1 - fraction), 0)
    return pixels, weights, exists, ty.maximum(counts, 0)


@operator("RoiAlign", 16, 22)
def region_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    /,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    require_rank("the input", x, 4)
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = ty.reshape(widened(regions), (images.size, 2, 2)) * spatial_scale - 0.5 * is_centred
    starts, lengths = corners[:, 0], corners[:, 1] - corners[:, 0]
    if not is_centred:
        lengths = ty.maximum(lengths, 1)
    rows = _bin_taps(starts[:, 1], lengths[:, 1], output_height, x.shape[2], sampling_ratio)
    columns = _bin_taps(starts[:, 0], lengths[:, 0], output_width, x.shape[3], sampling_ratio)
    # The axes are the region, three for the rows, three for the columns, and the channel.
    row, row_weight, row_exists, height = (each[..., None, None, None] for each in rows)
    column, column_weight, column_exists, width = (each[:, None, None, None] for each in columns)
    values = widened(ty.moveaxis(x, 1, -1)[along(images, 0, 7), row, column])
    terms, taps = values * (row_weight * column_weight)[..., None], (2, 3, 5, 6)
    counts = along(height * width, 0, 4)
    if mode == "avg":
        result = ty.sum(terms, axis=taps) / ty.maximum(counts, 1)
    else:
        terms = ty.where((row_exists & column_exists)[..., None], terms, -ty.inf)
        result = ty.where(counts > 0, ty.reduce(terms, -ty.inf, ty.maximum, taps), 0)
    return converted(ty.moveaxis(result, -1, 1), x.dtype)


@operator("RoiAlign", 10, 10)
def region_align_10(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    /,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    return region_align(
        x,
        regions,
        images,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )
