"""Convolution, pooling and resizing as their definitions, in NumPy, one place at a time."""

import itertools
import math

import numpy as np

import tarry as ty


def channels_last(array):
    return ty.moveaxis(ty.asarray(np.moveaxis(array, 1, -1).copy()), -1, 1)


def _links(inputs, outputs, window, stride, padding, dilation):
    """Each place of a convolution's result, with each tap and the input that it falls on."""
    for place, tap in itertools.product(np.ndindex(*outputs), np.ndindex(*window)):
        source = np.multiply(place, stride) + np.multiply(tap, dilation) - [b for b, _ in padding]
        if (source >= 0).all() and (source < inputs).all():
            yield (..., *place), (..., *tap), (..., *source)


def _dense(weight, groups):
    rows, columns = len(weight) // groups, weight.shape[1]
    dense = np.zeros((rows * groups, columns * groups, *weight.shape[2:]))
    for group in range(groups):
        mine = slice(group * rows, (group + 1) * rows)
        dense[mine, group * columns : (group + 1) * columns] = weight[mine]
    return dense


def conv(x, weight, *, stride, padding, dilation, groups):
    window, dense = weight.shape[2:], _dense(weight, groups)
    spans = (np.array(window) - 1) * dilation + 1
    outputs = (x.shape[2:] + np.sum(padding, axis=1) - spans) // stride + 1
    result = np.zeros((len(x), len(weight), *outputs))
    for place, tap, source in _links(x.shape[2:], outputs, window, stride, padding, dilation):
        result[place] += x[source] @ dense[tap].T
    return result


def conv_transpose(x, weight, *, stride, padding, output_padding, dilation, groups):
    window, dense = weight.shape[2:], _dense(weight, groups)
    spans = (np.array(window) - 1) * dilation + 1
    outputs = (np.array(x.shape[2:]) - 1) * stride + spans - np.sum(padding, 1) + output_padding
    result = np.zeros((len(x), dense.shape[1], *outputs))
    for place, tap, target in _links(outputs, x.shape[2:], window, stride, padding, dilation):
        result[target] += x[place] @ dense[tap]
    return result


def pool(kind, x, window, *, stride, padding, dilation, ceil_mode, count_include_pad=True):
    """A pool over a box is one pool after another along each axis."""
    for axis, (taps, step, (before, after), gap) in enumerate(
        zip(window, stride, padding, dilation), 2
    ):
        size, lines = x.shape[axis], []
        moves = (before + size + after - (taps - 1) * gap - 1) / step
        for place in range((math.ceil(moves) if ceil_mode else math.floor(moves)) + 1):
            sources = [place * step - before + tap * gap for tap in range(taps)]
            if ceil_mode and sources[0] >= size:
                break
            values = np.take(x, np.array([s for s in sources if 0 <= s < size], int), axis)
            count = sum(s < size + after for s in sources)
            if kind == "max":
                lines.append(values.max(axis, initial=-np.inf))
            else:
                with np.errstate(invalid="ignore"):
                    lines.append(
                        values.sum(axis) / (count if count_include_pad else values.shape[axis])
                    )
        x = np.stack(lines, axis)
    return x


def _cubic(distance, a):
    d = abs(distance)
    return np.polyval([a + 2, -a - 3, 0, 1] if d < 1 else [a, -5 * a, 8 * a, -4 * a], d) * (d < 2)


def _shares(old, new, place, mode, align_corners, antialias):
    shares = np.zeros(old)
    if mode == "area":
        shares[place * old // new : -(-(place + 1) * old // new)] = 1
    elif mode.startswith("nearest"):
        shares[(2 * place + (mode == "nearest-exact")) * old // (2 * new)] = 1
    else:
        centre = (place + 0.5) * old / new - 0.5
        if align_corners:
            centre = place * (old - 1) / max(new - 1, 1)
        for source in range(old) if antialias else range(-3, old + 3):
            distance = (source - centre) / (max(old / new, 1) if antialias else 1)
            shares[np.clip(source, 0, old - 1)] += (
                max(1 - abs(distance), 0)
                if mode == "linear"
                else _cubic(distance, -0.5 if antialias else -0.75)
            )
    return shares / shares.sum()


def interpolate(x, size, *, mode, align_corners=False, antialias=False):
    for axis, (old, new) in enumerate(zip(x.shape[2:], size), 2):
        matrix = [_shares(old, new, k, mode, align_corners, antialias) for k in range(new)]
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x
