"""Fourier transforms, and the windows and filter banks that go with them."""

from __future__ import annotations

import math

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.operators.common import axis_of, converted, positions, require_rank, widened
from tarry.onnx.table import operator
from tarry.onnx.values import dtype_of


def _signal(x: Tensor) -> Tensor:
    """ONNX holds a signal with a last axis for its real part and, if it has one, its imaginary."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ty.ShapeError(f"a signal's last axis has 1 or 2 parts, and its shape is {x.shape}")
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + x[..., 1] * 1j


def _parts(x: Tensor, dtype: ty.DType) -> Tensor:
    return converted(ty.stack([x.real, x.imag], axis=-1), dtype)


def _forward(signal: Tensor, length: int | None, axis: int, onesided: int) -> Tensor:
    if onesided and ty.isdtype(signal.dtype, "complex floating"):
        raise ty.ArgumentError("only a real signal has a one-sided transform")
    return (ty.fft.rfft if onesided else ty.fft.fft)(signal, length, axis)


@operator("DFT", 20, 20)
def transform(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    /,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal, axis = _signal(x), axis_of(-2 if axis is None else axis, x.ndim)
    if not inverse:
        return _parts(_forward(signal, length, axis, onesided), x.dtype)
    if onesided:
        return converted(ty.fft.irfft(signal, length, axis)[..., None], x.dtype)
    return _parts(ty.fft.ifft(signal, length, axis), x.dtype)


@operator("DFT", 17, 17)
def transform_17(
    x: Tensor, length: int | None = None, /, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return transform(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", 17, 17)
def short_time_transform(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    /,
    *,
    onesided: int = 1,
) -> Tensor:
    require_rank("the signal", x, 2, 3)
    # PyTorch's exporter leaves the last axis off a real signal.
    signal = widened(x) if x.ndim == 2 else _signal(x)
    if length is None:
        length = signal.shape[1] if window is None else window.size
    if step < 1:
        raise ty.ArgumentError(f"frame_step must be at least 1, not {step}")
    count = (signal.shape[1] - length) // step + 1
    frames = signal[:, positions(count, 0, 2) * step + positions(length, 1, 2)]
    if window is not None:
        frames = frames * ty.reshape(widened(window), (length,))
    return _parts(_forward(frames, None, -1, onesided), x.dtype)


def _cosine_sum(size: int, terms: tuple[float, ...], periodic: int, code: int) -> Tensor:
    angles = converted(ty.arange(size), ty.float64) * (2 * math.pi) / (size - (not periodic))
    total = ty.full_like(angles, terms[0])
    for harmonic, term in enumerate(terms[1:], 1):
        total = total + term * ty.cos(harmonic * angles)
    return converted(total, dtype_of(code))


@operator("HannWindow", 17, 17)
def hann_window(size: int, /, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator("BlackmanWindow", 17, 17)
def blackman_window(size: int, /, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("HammingWindow", 17, 17)
def hamming_window_17(size: int, /, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (25 / 46, -21 / 46), periodic, output_datatype)


@operator("HammingWindow", 29, 29)
def hamming_window(
    size: int,
    /,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@operator("MelWeightMatrix", 17, 17)
def mel_filters(
    bands: int, length: int, rate: int, low: float, high: float, /, *, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    corners = bands + 2
    first, last = (math.log1p(hertz / 700) for hertz in (low, high))
    hertz = 700 * np.expm1(first + (last - first) / corners * np.arange(corners))
    edges = ty.asarray((length + 1) * hertz // rate)
    left, middle, right = edges[:-2], edges[1:-1], edges[2:]
    bins = converted(positions(length // 2 + 1, 0, 2), ty.float64)
    slopes = ty.where(
        bins < middle, (bins - left) / (middle - left), (right - bins) / (right - middle)
    )
    weights = ty.where(bins == middle, 1, ty.maximum(slopes, 0))
    return converted(weights, dtype_of(output_datatype))
