"""Time an AdamW step of an MLP and of a small transformer, beside PyTorch and JAX.

A step takes a batch that is already in the library's memory, updates the weights and returns the
loss as a Python float. PyTorch uses its fused AdamW and its own attention; torch.compile compiles
the model and the loss. JAX compiles the whole step, donates its state and uses its own attention.
Each library has a process for each model, which is stopped while another is timed. A time is the
median over the rounds of each round's median step.

Memory is the highest resident set, over what it was with the library loaded and no model. It counts
weights, optimiser state, activations, code and whatever a compiler keeps. It is taken up to the end
of the first step, and again over steps 2 to 20, once the allocator has given back what is free.

All start from the same weights and see the same batches. A library whose first 20 losses do not
follow those of PyTorch eager has no time, and the exit status is 1.
"""

import statistics
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks import report
from benchmarks.report import Report, figure, ratio, table
from benchmarks.trainers import COMPILED, EAGER, LIBRARIES, PEERS, Mlp, Runner, Transformer
from benchmarks.workers import Rivals, scratch_folder

ROUNDS = 9
ROUND_SECONDS = 0.4
CHECKED_STEPS = 20
TOLERANCE = 1e-3

CASES = {"mlp": Mlp(), "transformer": Transformer()}


def measure(rivals: Rivals, rounds: int) -> Report:
    first = {name: answer for name, [answer] in rivals.ask("first_steps").items()}
    for name, found in first.items():
        if EAGER not in first:
            rivals.fail(name, f"its losses could not be checked without {EAGER}")
            continue
        error = float(np.abs(np.subtract(found["losses"], first[EAGER]["losses"])).max())
        found["error"] = error
        if not error <= TOLERANCE:
            rivals.fail(name, f"a loss is out by {error:.1e}, where {TOLERANCE:.0e} is allowed")
    return {
        name: first[name] | {"median": statistics.median(times), "rounds": times}
        for name, times in rivals.ask("round", ROUND_SECONDS, rounds=rounds).items()
    }


def run(
    selected: Iterable[str] = CASES, libraries: Iterable[str] = LIBRARIES, rounds: int = ROUNDS
) -> Report:
    names, results, failures = list(dict.fromkeys([*libraries, EAGER])), {}, []
    for label in selected:
        report.progress.print(f"timing a step of the {label}")
        with scratch_folder() as caches, Rivals(caches) as rivals:
            for name in names:
                rivals.start(name, Runner, LIBRARIES[name], CASES[label], CHECKED_STEPS)
            results[label] = measure(rivals, rounds)
            failures += [f"{label} in {name}: {why}" for name, why in rivals.failures.items()]
    return {"libraries": names, "cases": results, "failures": failures}


def speed_up(measured: Report) -> float | None:
    """How many times as fast a compiled step is as that of the fastest peer."""
    theirs = [x["median"] for name, x in measured.items() if name in PEERS]
    return min(theirs) / measured[COMPILED]["median"] if theirs and COMPILED in measured else None


def render(results: Report) -> list[str]:
    names, cases = results["libraries"], results["cases"]

    def rows(field: str, scale: float) -> list[list[str]]:
        return [
            [label, *(figure(x[name][field], scale) if name in x else "-" for name in names)]
            for label, x in cases.items()
        ]

    warm = [[*row, ratio(speed_up(x))] for row, x in zip(rows("median", 1e3), cases.values())]
    first = [
        [*row, f"{x[COMPILED]['error']:.1e}" if COMPILED in x else "-"]
        for row, x in zip(rows("first_call", 1e3), cases.values())
    ]
    return [
        table("An AdamW step, ms", ["", *names, f"{COMPILED} vs the fastest peer"], warm),
        table("Peak memory in training, MB", ["", *names], rows("peak_bytes", 1e-6)),
        table(
            "Peak memory up to the end of the first step, with compiling, MB",
            ["", *names],
            rows("first_peak_bytes", 1e-6),
        ),
        table(
            "The first step, from empty caches, ms",
            ["", *names, "Tarry's losses differ from PyTorch's by"],
            first,
        ),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.training", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-c", "--cases", CASES)
    flags = parser.parse_args(argv)
    return report.publish(
        parser, flags, lambda: run(flags.cases, flags.libraries, flags.rounds), render
    )


if __name__ == "__main__":
    sys.exit(main())
