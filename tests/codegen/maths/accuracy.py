"""Measures the error of the maths routines. As a program, it prints the table in the docs.

python -m tests.codegen.maths.accuracy
"""

import re
from functools import cache

import mpmath
import numpy as np

from tarry.codegen.maths import (
    error_function,
    exponential,
    inverse_trigonometric,
    logarithm,
    power,
    trigonometric,
)
from tarry.codegen.maths.floats import at_most, bits_of
from tarry.core.dtypes import float32, float64
from tests.codegen.harness import TARGETS, random_bits, run

ROUTINES = {
    name: getattr(module, name)
    for module, names in {
        exponential: "exp expm1 sinh cosh tanh",
        logarithm: "log log2 log10 log1p asinh acosh atanh",
        trigonometric: "sin cos tan",
        inverse_trigonometric: "asin acos atan atan2",
        error_function: "erf",
        power: "power",
    }.items()
    for name in names.split()
}
BINARY = ("atan2", "power")
UNARY = tuple(name for name in ROUTINES if name not in BINARY)
HAS_WIDE_FLOAT = np.finfo(np.longdouble).nmant > 60


def stated_error(name, dtype):
    figures = re.findall(r"([\d.]+) ULP in (float\d+)", ROUTINES[name].__doc__)
    return {width: float(figure) for figure, width in figures}[np.dtype(dtype).name]


def _erf(x):
    if x == 0:
        return x  # mpmath's zero has no sign.
    if not np.isfinite(x):
        return np.sign(x)
    with mpmath.workprec(80):
        return type(x)(str(mpmath.erf(float(x))))


def oracle(name, *operands):
    """The true result, in a type with at least 11 more bits."""
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        operands = [operand.astype(wide) for operand in operands]
        if name == "erf":
            return np.array([_erf(x) for x in operands[0]], wide)
        return getattr(np, name)(*operands)


def errors(actual, exact):
    """In units of the last place of `exact`. Infinity counts as the float after the largest."""
    info = np.finfo(actual.dtype)
    beyond = np.ldexp(exact.dtype.type(1), info.maxexp)
    with np.errstate(all="ignore"):
        found, true = (np.clip(x.astype(exact.dtype), -beyond, beyond) for x in (actual, exact))
        _, exponent = np.frexp(np.clip(abs(true), info.smallest_normal, info.max))
        error = np.ldexp(abs(found - true), info.nmant + 1 - exponent)
    return np.where(np.isnan(found) & np.isnan(true), 0, np.nan_to_num(error, nan=np.inf))


def _spread(rng, dtype, count):
    """Every exponent, the ranges where routines switch formula or overflow, and close to 1."""
    info = np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    parts = [
        *(rng.uniform(-reach, reach, count) for reach in (1, 2, 7, 1.2 * np.log(info.max))),
        signs * 2 ** rng.uniform(-30, 40, count),
        signs * (1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count)),
        signs * 2 ** rng.uniform(info.minexp - info.nmant, info.minexp + 4, count),
    ]
    return np.concatenate([random_bits(rng, dtype, count), *(x.astype(dtype) for x in parts)])


def arguments(name, dtype, count, seed=0):
    """About `count` seeded arguments."""
    rng = np.random.default_rng(seed)
    x = _spread(rng, dtype, count // 8)
    if name == "atan2":
        return x, rng.permutation(x)
    if name == "power":
        # Most exponents are chosen to spread the result over the whole range.
        with np.errstate(all="ignore"):
            reach = 1.06 * np.log(np.finfo(dtype).max)
            y = (rng.uniform(-reach, reach, len(x)) / np.log(abs(x))).astype(dtype)
            y = np.where(x < 0, np.rint(y), y)
        y[::10] = rng.choice([-1, 0.5, 2, 3], len(y[::10]))
        return x, np.where(rng.random(len(x)) < 0.8, y, rng.permutation(x))
    if name in ("sin", "cos", "tan"):
        quarters = np.rint(2 ** rng.uniform(0, 40, count // 8)).astype(np.longdouble)
        return (np.concatenate([x, (quarters * np.arccos(np.longdouble(0))).astype(dtype)]),)
    return (x,)


def sampled_error(name, dtype, count, seed=0):
    """The greatest error on each target, and its arguments."""
    # mpmath is a hundred times slower than NumPy.
    operands = arguments(name, dtype, count // 40 if name == "erf" else count, seed)
    exact = oracle(name, *operands)
    worst = {}
    for label, target in TARGETS.items():
        error = errors(run(ROUTINES[name], *operands, target=target), exact)
        worst[label] = float(error.max()), [operand[error.argmax()] for operand in operands]
    return worst


@cache
def _error_against_float64(name):
    def error(x):
        found, true = ROUTINES[name](x).to(float64), ROUTINES[name](x.to(float64))
        # The cap keeps overflow out of the difference.
        found, true = (at_most(abs(each), 2.0**127) for each in (found, true))
        binade = (bits_of(true.max(2.0**-126)) & 0x7FF << 52).bitcast(float64)
        return (abs(found - true) / binade * 2.0**23).max(0).to(float32)

    return error


def exhaustive_error(name, target):
    """The greatest error in size over every float32 from 2^-26 to 2^19, of either sign.

    The oracle is the float64 routine, which is quick enough and is itself checked by sampling.
    """
    block = np.arange(1 << 17, dtype=np.uint32)
    magnitudes = range((127 - 26) << 23, (127 + 19) << 23, len(block))
    function = _error_against_float64(name)
    return max(
        float(run(function, (block + (sign + start)).view(np.float32), target=target).max())
        for sign in (0, 1 << 31)
        for start in magnitudes
    )


def main():
    for name in ROUTINES:
        cells = [f"`{name}`"]
        for dtype in (np.float32, np.float64):
            sampled = sampled_error(name, dtype, 4_000_000)
            cells.append(f"{stated_error(name, dtype):g}")
            for label, target in TARGETS.items():
                worst, _ = sampled[label]
                if dtype is np.float32 and name in UNARY:
                    worst = max(worst, exhaustive_error(name, target))
                cells.append(f"{worst:.2f}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
