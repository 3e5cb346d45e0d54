"""Fit the polynomials of the maths routines and write them to codegen/maths/coefficients.py.

    python scripts/fit_polynomials.py

Each is a weighted minimax fit by the Remez exchange. The weight turns an error in the polynomial
into the relative error of the routine's result. Coefficients are rounded one at a time, lowest
first, and the rest are fitted again, so that they make up for the rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import mpmath as mp

OUTPUT = Path(__file__).parents[1] / "src/tarry/codegen/maths/coefficients.py"
PRECISIONS = {"float32": 24, "float64": 53}
GRID_POINTS = 400
mp.mp.dps = 200


@dataclass(frozen=True)
class Fit:
    name: str
    formula: str
    interval: tuple[float, float]
    terms: dict[str, int]
    sample: Callable
    """From a point of the interval to the polynomial's variable, its ideal value and the weight."""


def exp(r):
    return r, (mp.expm1(r) - r) / r**2, r**2 / mp.exp(r)


def expm1(r):
    return r, (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)


def coth(r):
    return r**2, (r * mp.coth(r) - 1) / r**2, r**2


def sinh(x):
    return x**2, (mp.sinh(x) - x) / x**3, x**3 / mp.sinh(x)


def log(s):
    return s**2, 2 * (mp.atanh(s) - s) / s**3, s**2 / 2


def log_tail(s):
    return s**2, 2 * (mp.atanh(s) - s - s**3 / 3) / s**5, s**4 / 2


def sin(r):
    return r**2, (mp.sin(r) - r) / r**3, r**3 / mp.sin(r)


def cot(r):
    return r**2, (r * mp.cot(r) - 1) / r**2, r * mp.tan(r)


def asin(x):
    return x**2, (mp.asin(x) - x) / x**3, x**3 / mp.asin(x)


def atan(x):
    return x**2, (mp.atan(x) - x) / x**3, x**3 / mp.atan(x)


def erf_root(x):
    root = mp.root(mp.erfc(x), 8)
    return x, 8 * (1 - root) / x - 1, x * root**7 / mp.erf(x)


def erf_near(x):
    return x**2, mp.erf(x) / x - 1, x / mp.erf(x)


def erf_far(x):
    return x - 1, mp.log(mp.erfc(x)), mp.erfc(x) / mp.erf(x)


def both(single, double):
    return {"float32": single, "float64": double}


# A reduced argument strays a little past its ideal interval, as the multiple taken off it comes
# from a rounded product.
FITS = [
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", (-0.6932, 0.6932), both(6, 12), exp),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r)", (-0.3466, 0.3466), both(5, 11), expm1),
    Fit("COTH", "r coth(r) = 1 + r^2 P(r^2)", (0, 0.1733), both(2, 5), coth),
    Fit("SINH", "sinh(x) = x + x^3 P(x^2)", (0, 1), both(3, 7), sinh),
    Fit("LOG", "2 atanh(s) = 2 s + s^3 P(s^2)", (0, 0.1716), both(3, 7), log),
    Fit(
        "LOG_TAIL", "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)", (0, 0.1716), {"float64": 7}, log_tail
    ),
    Fit("SIN", "sin(r) = r + r^3 P(r^2)", (0, 1.6), both(4, 8), sin),
    Fit("COT", "r cot(r) = 1 + r^2 P(r^2)", (0, 0.81), both(4, 9), cot),
    Fit("ASIN", "asin(x) = x + x^3 P(x^2)", (0, 0.5), both(5, 12), asin),
    Fit("ATAN", "atan(x) = x + x^3 P(x^2)", (0, 1), both(8, 20), atan),
    Fit("ERF_ROOT", "8 (1 - erfc(x)^(1/8)) = x + x P(x)", (0, 4), {"float32": 8}, erf_root),
    Fit("ERF_NEAR", "erf(x) = x + x P(x^2)", (0, 1), {"float64": 12}, erf_near),
    Fit("ERF_FAR", "log(erfc(x)) = P(x - 1)", (1, 6), {"float64": 18}, erf_far),
]


def errors_of(coefficients, samples):
    return [weight * (mp.polyval(coefficients[::-1], x) - y) for x, y, weight in samples]


def alternating_peaks(errors, count, level):
    """The positions of `count` errors that alternate in sign and are at least `level`."""

    def size(position):
        return abs(errors[position])

    large = (position for position in range(len(errors)) if size(position) > 0.999 * level)
    runs = groupby(large, key=lambda position: errors[position] > 0)
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        peaks.remove(min(peaks[0], peaks[-1], key=size))
    return peaks


def remez(samples, terms):
    """The coefficients, lowest first, with the least greatest weighted error."""
    reference = [(2 * k + 1) * len(samples) // (2 * terms + 2) for k in range(terms + 1)]
    attempts = []
    # The exchange wanders when an earlier rounding sets the error, so the best attempt is kept.
    for _ in range(30):
        points = [samples[position] for position in reference]
        rows = [
            [x**power for power in range(terms)] + [(-1) ** k / weight]
            for k, (x, _, weight) in enumerate(points)
        ]
        *coefficients, level = mp.lu_solve(rows, [y for _, y, _ in points])
        errors = errors_of(coefficients, samples)
        worst = max(map(abs, errors))
        attempts.append((worst, coefficients))
        if worst <= 1.01 * abs(level):
            break
        reference = alternating_peaks(errors, terms + 1, abs(level))
    return min(attempts)[1]


def solve(fit, terms, precision):
    """Coefficients of `precision` bits, and the relative error that they leave."""
    low, high = fit.interval
    nodes = (mp.cospi(mp.mpf(2 * k + 1) / (2 * GRID_POINTS)) for k in range(GRID_POINTS))
    points = (fit.sample(low + (high - low) * (1 - node) / 2) for node in nodes)
    samples = rest = [(x, y, abs(weight)) for x, y, weight in points]
    coefficients = []
    for remaining in range(terms, 0, -1):
        lowest = mp.mpf(remez(rest, remaining)[0], prec=precision)
        coefficients.append(lowest)
        rest = [(x, (y - lowest) / x, weight * abs(x)) for x, y, weight in rest]
    return coefficients, max(map(abs, errors_of(coefficients, samples)))


def table(fit):
    low, high = fit.interval
    yield f"# {fit.formula} on [{low}, {high}]"
    yield f"{fit.name} = {{"
    for dtype, terms in fit.terms.items():
        coefficients, error = solve(fit, terms, PRECISIONS[dtype])
        yield f"    {dtype}: (  # relative error {float(error):.1e}"
        yield from (f"        {float(coefficient)!r}," for coefficient in coefficients)
        yield "    ),"
    yield "}"


def inverse_pi():
    with mp.workprec(1400):
        digits = int(mp.ldexp(1 / mp.pi, 64 * 19))
    yield "# The binary digits of 1 / pi, after 128 zeros."
    yield "INVERSE_PI_WORDS = ("
    yield from (f"    0x{(digits >> 64 * k) % 2**64:016X}," for k in reversed(range(21)))
    yield ")"


def main():
    sections = [
        ['"""Coefficients, lowest power first. Written by scripts/fit_polynomials.py."""'],
        ["from tarry.core.dtypes import float32, float64"],
        *map(table, FITS),
        inverse_pi(),
    ]
    OUTPUT.write_text("\n\n".join("\n".join(lines) for lines in sections) + "\n")


if __name__ == "__main__":
    main()
