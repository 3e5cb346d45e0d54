"""Time all-MiniLM-L6-v2 and ResNet-50 in float32, beside ONNX Runtime and transformers.

A call takes NumPy arrays and returns one. Each library has one process for each model, which serves
all of its shapes and is stopped while another is timed. A time is the median over the rounds of
each round's median call. ONNX Runtime runs MiniLM as exported and after its own tool for
transformers (`onnxruntime.fused`), and Tarry is compared with the faster at each shape.
`tarry` is the model in `tarry.models`, and `tarry.onnx` the exported file that ONNX Runtime runs.

The first and last results are checked against transformers in float32. A library that gets one
wrong has no time, and the exit status is 1.
"""

import hashlib
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import assets, report
from benchmarks.assets import MINILM, RESNET
from benchmarks.networks import IMPORTED, LIBRARIES, ONNX_RUNTIME, OURS, Inputs, Transformers
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import Rivals, scratch_folder

ROUNDS = 21
ROUND_SECONDS = 0.15
# Relative to the result's largest value.
TOLERANCE = 2e-5


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]

    def inputs(self) -> Inputs:
        draws = np.random.default_rng(0)
        if self.model == RESNET:
            return {"pixel_values": draws.standard_normal(self.shape, np.float32)}
        batch, length = self.shape
        # Every row but the first ends in some padding, so that the mask is checked too.
        mask = np.arange(length) < length - np.arange(batch)[:, None]
        return {
            "input_ids": draws.integers(1000, 30000, self.shape) * mask,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros(self.shape, np.int64),
        }


CASES = {
    "minilm-1x16": Case(MINILM, (1, 16)),
    "minilm-1x128": Case(MINILM, (1, 128)),
    "minilm-8x128": Case(MINILM, (8, 128)),
    "resnet-50": Case(RESNET, (1, 3, 224, 224)),
}


def answer_to(model: str, inputs: Inputs) -> np.ndarray:
    """What transformers gives."""
    folder = assets.checkpoint(model)
    digest = hashlib.sha256(b"".join(x.tobytes() for x in inputs.values())).hexdigest()
    return np.load(assets.made(folder, f"{digest[:16]}.npy", _save_answer, folder, inputs))


def _save_answer(path: Path, folder: Path, inputs: Inputs) -> None:
    np.save(path, Transformers(folder).run(inputs))


def error_of(result: np.ndarray, expected: np.ndarray) -> float:
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return float("inf")
    return float(np.abs(result - expected).max() / np.abs(expected).max())


def measure(inputs: Inputs, expected: np.ndarray, rivals: Rivals, rounds: int) -> Report:
    first = rivals.ask("answer", inputs)
    times = rivals.ask("round", inputs, ROUND_SECONDS, rounds=rounds)
    last = {name: result for name, [(_, result)] in rivals.ask("answer", inputs).items()}
    return judged(rivals, first, times, last, expected, TOLERANCE)


def judged(
    rivals: Rivals,
    first: dict[str, list[tuple[float, np.ndarray]]],
    times: dict[str, list[float]],
    last: dict[str, np.ndarray],
    expected: np.ndarray,
    tolerance: float,
) -> Report:
    """The figures of each library whose first and last results are right. The others fail."""
    measured = {}
    for name, last_result in last.items():
        [(first_call, first_result)] = first[name]
        error = float(np.max([error_of(x, expected) for x in (first_result, last_result)]))
        if error <= tolerance:
            measured[name] = {
                "median": statistics.median(times[name]),
                "rounds": times[name],
                "first_call": first_call,
                "error": error,
            }
        else:
            rivals.fail(name, f"wrong by {error:.1e}, where {tolerance:.0e} is allowed")
    return measured


def run(
    selected: Iterable[str] = CASES, libraries: Iterable[str] = LIBRARIES, rounds: int = ROUNDS
) -> Report:
    names, cases = list(dict.fromkeys(libraries)), {name: CASES[name] for name in selected}
    results, failures = {}, []
    for model in dict.fromkeys(case.model for case in cases.values()):
        with scratch_folder() as caches, Rivals(caches) as rivals:
            for name in names:
                if source := LIBRARIES[name].source(model):
                    rivals.start(name, LIBRARIES[name], source)
            for label, case in cases.items():
                if case.model == model:
                    report.progress.print(f"timing {label}")
                    inputs = case.inputs()
                    results[label] = measure(inputs, answer_to(model, inputs), rivals, rounds)
            failures += [f"{model} in {name}: {why}" for name, why in rivals.failures.items()]
    return {"libraries": names, "cases": results, "failures": failures}


def speed_up(measured: Report) -> float | None:
    """How many times as fast Tarry is as the faster form of ONNX Runtime."""
    theirs = [x["median"] for name, x in measured.items() if name in ONNX_RUNTIME]
    return min(theirs) / measured[OURS]["median"] if theirs and OURS in measured else None


def cost_of_importing(measured: Report) -> float | None:
    """How many times as long the ONNX file takes as the same model in `tarry.models`."""
    if OURS in measured and IMPORTED in measured:
        return measured[IMPORTED]["median"] / measured[OURS]["median"]
    return None


def render(results: Report) -> list[str]:
    names, cases = results["libraries"], results["cases"]

    def cells(measured: Report, field: str) -> list[str]:
        return [figure(measured[name][field], 1e3) if name in measured else "-" for name in names]

    warm = [
        [label, *cells(x, "median"), ratio(speed_up(x)), ratio(cost_of_importing(x))]
        for label, x in cases.items()
    ]
    minilm = [speed_up(cases.get(label, {})) for label, x in CASES.items() if x.model == MINILM]
    if all(minilm):
        mean = ratio(statistics.geometric_mean(minilm))
        warm.append(["MiniLM, geometric mean", *[""] * len(names), mean, ""])
    first = (
        [label, *cells(x, "first_call"), f"{x[OURS]['error']:.1e}" if OURS in x else "-"]
        for label, x in cases.items()
    )
    return [
        table(
            "A warm call in float32, ms",
            ["", *names, "vs ONNX Runtime", f"{IMPORTED} / {OURS}"],
            warm,
        ),
        table(
            "The first call at each shape, in this order from empty caches, ms",
            ["", *names, "Tarry's relative error"],
            first,
        ),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.inference", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-c", "--cases", CASES)
    flags = parser.parse_args(argv)
    return report.publish(
        parser, flags, lambda: run(flags.cases, flags.libraries, flags.rounds), render
    )


if __name__ == "__main__":
    sys.exit(main())
