"""Conversions, against exact arithmetic on Python's numbers."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tarry.core import dtypes
from tests.codegen.harness import TARGETS, assert_same, random_bits, rule, run, wrapped

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def round_once(value, info):
    if value == 0 or not math.isfinite(value):
        return float(value)
    place = Fraction(2) ** (max(math.frexp(value)[1] - 1, info.minexp) - info.nmant)
    rounded = abs(round(Fraction(value) / place)) * place
    return math.copysign(math.inf if rounded > float(info.max) else rounded, value)


@np.errstate(invalid="ignore")
def converted(x, source, dtype):
    values = (x.astype(np.float64) if source.is_float else x).tolist()
    if dtype is dtypes.bool_:
        return np.array([value != 0 for value in values])
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        return np.array([round_once(value, info) for value in values]).astype(dtype.numpy)
    if source.is_float:
        values = [0 if math.isnan(v) else min(max(v, dtype.lowest), dtype.highest) for v in values]
    return wrapped(map(int, values), dtype)


@cache
def samples(source):
    """Random elements, each integer type's limits, and the neighbours of each float type's ties."""
    if source is dtypes.bool_:
        return np.array([False, True])
    points = [2**k for k in (0, 7, 8, 15, 16, 31, 32, 53, 63, 64)] + [
        0,
        448,
        464,
        57344,
        61440,
        65504,
        65520,
    ]
    for digits in (3, 4, 8, 11, 24):
        points += [(2**digits + odd) << shift for odd in (1, 3) for shift in (0, 4, 19, 38, 52)]
    points += [-point for point in points]
    if source.is_integer:
        centres = wrapped(points, source)
    else:
        tiny = [odd * 2.0**k for odd in (1, 3, -5) for k in (-10, -17, -25, -134, -150)]
        others = [-0.0, 0.5, -0.5, 2.5, -2.5, 2.0**128 - 2.0**119, math.inf, -math.inf, math.nan]
        with np.errstate(over="ignore"):
            centres = np.array([*map(float, points), *tiny, *others]).astype(source.numpy)
    bits = centres.view(f"u{source.itemsize}")
    around = np.concatenate([bits - 1, bits, bits + 1]).view(source.numpy)
    return np.concatenate([around, random_bits(np.random.default_rng(0), source.numpy, 300)])


@pytest.mark.parametrize("dtype", dtypes.NATIVE, ids=repr)
@pytest.mark.parametrize("source", dtypes.NATIVE, ids=repr)
def test_convert(source, dtype):
    x = samples(source)
    expected = converted(x, source, dtype)
    for target in TARGETS.values():
        assert_same(run(rule("convert", dtype), x, target=target), expected, x)
    assert_same(run(rule("convert", dtype), x, lanes=1), expected, x)


@each_target
@pytest.mark.parametrize("dtype", [d for d in dtypes.FLOATS if d.is_narrow_float], ids=repr)
def test_every_narrow_float_and_every_tie_between_two(dtype, target):
    narrow = np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = x.astype(dtype.numpy)
    assert_same(run(rule("convert", dtypes.float32), narrow, target=target), wide, narrow)
    assert_same(run(rule("convert", dtype), x, target=target), expected, x)


@pytest.mark.parametrize("source", dtypes.NATIVE[1:], ids=repr)
def test_bitcast_keeps_every_bit(source):
    x = samples(source)
    for dtype in dtypes.NATIVE[1:]:
        if dtype.bits == source.bits:
            result = run(rule("bitcast", dtype), x)
            assert (result.dtype, result.tobytes()) == (dtype.numpy, x.tobytes())
