"""Runs one array program on NumPy and on Tarry, and compares all that it shows."""

import math
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import tarry as ty

MAX_ELEMENTS = 600_000


class Input(NamedTuple):
    shape: tuple
    dtype: str
    seed: int
    style: str = "whole"
    """Small "whole" numbers, those with some "special" floats, or "rough" floats that round."""

    def array(self):
        rng = np.random.default_rng(self.seed)
        values = np.array(rng.integers(0 if self.dtype[0] in "ub" else -4, 5, self.shape), float)
        if self.dtype == "bool":
            return np.asarray(values > 2)
        if self.dtype.startswith("float") and self.style == "rough":
            values += rng.random(self.shape)
        if self.dtype.startswith("float") and self.style == "special" and values.size:
            values.flat[rng.integers(values.size, size=2)] = rng.choice(SPECIALS, 2)
        return values.astype(self.dtype)


SPECIALS = [np.nan, np.inf, -np.inf, -0.0]


class UnsuitableError(Exception):
    """NumPy's answer here is not the only right one, or the work is too large."""


class ExactNumPy:
    """NumPy, but refusing whatever Tarry may rightly round or define in another way."""

    def __getattr__(self, name):
        return getattr(np, name)

    def require_exact(self, terms, total, grain):
        """Sums of these terms, whose magnitudes add up to `total`, must be exact in any order."""
        if terms.dtype.kind == "f":
            is_whole = not (_magnitudes(terms) / grain % 1).any()
            if not is_whole or np.any(total / grain**2 > 2 ** np.finfo(terms.dtype).nmant):
                raise UnsuitableError

    def sum(self, x, axis=None, keepdims=False):
        self.require_exact(x, _magnitudes(x).sum(axis), 0.5)
        return np.sum(x, axis=axis, keepdims=keepdims)

    def mean(self, x, axis=None, keepdims=False):
        self.sum(x, axis)
        return np.mean(x, axis=axis, keepdims=keepdims)

    def cumulative_sum(self, x, axis, include_initial):
        self.sum(x, axis)
        return np.cumulative_sum(x, axis=axis, include_initial=include_initial)

    def sliding_window_view(self, x, window, axis):
        return np.lib.stride_tricks.sliding_window_view(x, window, axis)

    def matmul(self, a, b):
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if math.prod((*batch, *a.shape[-2:-1], *b.shape[1:][-1:])) > MAX_ELEMENTS:
            raise UnsuitableError
        total = _magnitudes(a) @ _magnitudes(b)
        for operand in (a, b):
            self.require_exact(operand.astype(np.result_type(a, b)), total, 0.5)
        return np.matmul(a, b)

    def astype(self, x, dtype):
        if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            limits, wide = np.iinfo(dtype), np.asarray(x, np.float64)
            if not ((wide >= limits.min) & (wide < limits.max)).all():
                raise UnsuitableError
        return np.array(x, dtype)


class RoundingNumPy(ExactNumPy):
    """For programs whose results are only compared with each other, and so may round."""

    def require_exact(self, terms, total, grain):
        pass


def _magnitudes(x):
    return np.abs(np.nan_to_num(np.asarray(x, np.float64), nan=0, posinf=0, neginf=0))


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


class Log:
    """What a program shows while it runs, as (value, is approximate) pairs."""

    def __init__(self, copy=np.array, snapshot=np.array):
        self.copy, self.snapshot, self.entries = copy, snapshot, []

    def see(self, x):
        """Evaluate `x` now, and keep nothing of Tarry's."""
        self.entries.append((self.copy(x), False))

    def hold(self, x):
        """Evaluate `x` now, and keep a view of its memory, which must never change."""
        self.entries.append((self.snapshot(x), False))

    def near(self, x):
        """As `see`, for a value that passed through a maths routine."""
        self.entries.append((self.copy(x), True))


def on_numpy(program, inputs, namespace=None):
    log, arrays = Log(), [each.array() for each in inputs]
    with quietly():
        results = program(namespace or ExactNumPy(), log, *arrays)
    return log.entries + [(each, False) for each in [*results, *arrays]]


def lazily(program):
    def run(inputs):
        log, tensors = Log(snapshot=np.asarray), [ty.asarray(each.array()) for each in inputs]
        results = program(ty, log, *tensors)
        # Half are computed together, and the rest one at a time.
        ty.eval(results[::2])
        return [value for value, _ in log.entries] + [*results, *tensors]

    return run


def compiled(program):
    def copy(x):
        return ty.asarray(x, copy=True)

    @ty.compile
    def traced(*tensors):
        log = Log(copy, copy)
        results = program(ty, log, *tensors)
        return [value for value, _ in log.entries] + results

    def run(inputs):
        tensors = [ty.asarray(each.array()) for each in inputs]
        return [*traced(*tensors), *tensors]

    return run


def compare(program, calls, mode=lazily, **options):
    """Check `program(xp, log, *arrays)` against NumPy for each list of inputs in `calls`."""
    with ty.options(**options):
        run = mode(program)
        for call, inputs in enumerate(calls):
            expected = on_numpy(program, inputs)
            found = [np.asarray(each) for each in run(inputs)]
            for position, (ours, (theirs, is_near)) in enumerate(zip(found, expected, strict=True)):
                place = f"result {position} of call {call}"
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), place
                if is_near:
                    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-30, err_msg=place)
                else:
                    np.testing.assert_array_equal(ours, theirs, err_msg=place)


def compare_threads(program, calls, mode=lazily, **options):
    """Check that the number of threads changes no bit."""
    for inputs in calls:
        outcomes = []
        for threads in (1, 2, 7):
            with ty.options(threads=threads, **options):
                outcomes.append([np.asarray(each).tobytes() for each in mode(program)(inputs)])
        for position, results in enumerate(zip(*outcomes)):
            assert len(set(results)) == 1, f"result {position} depends on the number of threads"
