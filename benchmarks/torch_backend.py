"""Time transformers' unmodified models under torch.compile: Tarry beside the default back end.

Each back end has a new process and an empty cache for each model, and is stopped while another is
timed. The first call includes Dynamo's tracing. A warm time is the median over the rounds of each
round's median call, in float32 and without gradients.

The first and last results are checked against eager PyTorch. A back end that gets one wrong has no
time, nor has Tarry if it leaves an operation to PyTorch, and the exit status is then 1.
"""

import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import assets, report
from benchmarks.inference import TOLERANCE, judged
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import Rivals, median_call, scratch_folder

ROUNDS = 7
ROUND_SECONDS = 0.4

OURS, DEFAULT, ORACLE = "tarry", "inductor", "eager"
LIBRARIES = (OURS, DEFAULT, ORACLE)


class Case(NamedTuple):
    model: str
    loader: str
    shape: tuple[int, ...]

    def inputs(self) -> dict[str, np.ndarray]:
        draws = np.random.default_rng(0)
        if len(self.shape) == 4:
            return {"pixel_values": draws.standard_normal(self.shape, np.float32)}
        # The end is padding, so that the mask is checked too.
        mask = np.broadcast_to(np.arange(self.shape[1]) < self.shape[1] - 5, self.shape)
        return {
            "input_ids": draws.integers(1000, 30000, self.shape),
            "attention_mask": mask.astype(np.int64),
        }


_CLASSIFIER, _IMAGE = "AutoModelForImageClassification", (1, 3, 224, 224)
CASES = {
    "bert-1x128": Case("google-bert/bert-base-uncased", "AutoModel", (1, 128)),
    "gpt2-1x128": Case(assets.GPT2, "AutoModelForCausalLM", (1, 128)),
    "resnet-50": Case(assets.RESNET, _CLASSIFIER, _IMAGE),
    "vit-base": Case("google/vit-base-patch16-224", _CLASSIFIER, _IMAGE),
}


class Model:
    """One model under one back end. It lives in a worker."""

    def __init__(self, folder: Path, case: Case, backend: str) -> None:
        import torch
        import transformers

        warnings.filterwarnings("error", module="tarry")
        torch.set_num_threads(report.cores())
        torch.set_grad_enabled(False)
        self.model = getattr(transformers, case.loader).from_pretrained(folder)
        self.inputs = {name: torch.from_numpy(x) for name, x in case.inputs().items()}
        self.run()  # The weights are read from their file here, at no back end's expense.
        start = time.perf_counter()
        if backend != ORACLE:
            self.model = torch.compile(self.model, backend=backend)
        result = self.run()
        self.first = time.perf_counter() - start, result

    def run(self) -> np.ndarray:
        return self.model(**self.inputs)[0].numpy()

    def first_call(self) -> tuple[float, np.ndarray]:
        return self.first

    def round(self, duration: float) -> float:
        return median_call(self.run, [], duration)


def measure(rivals: Rivals, rounds: int) -> Report:
    times = rivals.ask("round", ROUND_SECONDS, rounds=rounds)
    first = rivals.ask("first_call")
    last = {name: result for name, [result] in rivals.ask("run").items()}
    return judged(rivals, first, times, last, last[ORACLE], TOLERANCE) if ORACLE in last else {}


def run(
    selected: Iterable[str] = CASES, libraries: Iterable[str] = LIBRARIES, rounds: int = ROUNDS
) -> Report:
    names, results, failures = list(dict.fromkeys([*libraries, ORACLE])), {}, []
    for label in selected:
        case = CASES[label]
        folder = assets.download(case.model, "config.json", "model.safetensors")
        with scratch_folder() as caches, Rivals(caches) as rivals:
            for name in names:
                report.progress.print(f"starting {label} in {name}")
                rivals.start(name, Model, folder, case, name)
            results[label] = measure(rivals, rounds)
            failures += [f"{label} in {name}: {why}" for name, why in rivals.failures.items()]
    return {"libraries": names, "cases": results, "failures": failures}


def render(results: Report) -> list[str]:
    names = results["libraries"]

    def rows(field: str, scale: float) -> Iterable[list[str]]:
        for label, measured in results["cases"].items():
            times = {name: each[field] for name, each in measured.items()}
            speed_up = times[DEFAULT] / times[OURS] if {OURS, DEFAULT} <= times.keys() else None
            yield [label, *(figure(times.get(name), scale) for name in names), ratio(speed_up)]

    header = ["", *names, f"vs {DEFAULT}"]
    return [
        table("A warm call under torch.compile, ms", header, rows("median", 1e3)),
        table("The first call, from empty caches, s", header, rows("first_call", 1)),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.torch_backend", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-c", "--cases", CASES)
    flags = parser.parse_args(argv)
    return report.publish(
        parser, flags, lambda: run(flags.cases, flags.libraries, flags.rounds), render
    )


if __name__ == "__main__":
    sys.exit(main())
