"""Time MiniLM's first answer from the start of a process, beside ONNX Runtime's.

Both run `benchmarks/first_answer.py`: import, load the model from local files, tokenise a sentence
and embed it. `tarry.cold` has an empty kernel cache every time. For all of them, the model's files
are in the page cache and Python's bytecode is cached, as it is after `pip install`. A time is the
median over the rounds. The embeddings are checked against transformers.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks import assets, first_answer, networks, report
from benchmarks.assets import MINILM
from benchmarks.inference import TOLERANCE, answer_to, error_of
from benchmarks.networks import ONNX_RUNTIME
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import NO_TELEMETRY, interleave, scratch_folder, with_bytecode

ROUNDS = 7
WARM, COLD = "tarry", "tarry.cold"
LIBRARIES = [WARM, COLD, *ONNX_RUNTIME]
STAGES = ["Python, NumPy and the tokenizer", "import", "load", "first call"]


def expected() -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(assets.checkpoint(MINILM) / "tokenizer.json"))
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(first_answer.SENTENCE).ids])
    return answer_to(MINILM, {"input_ids": ids})[0].mean(axis=0)


def launch(name: str, scratch: Path) -> tuple[list[float], np.ndarray]:
    """The seconds that each stage took in a fresh process, and the embedding."""
    source = networks.LIBRARIES[name.removesuffix(".cold")].source(MINILM)
    tokenizer = assets.checkpoint(MINILM) / "tokenizer.json"
    arguments = [name.partition(".")[0], source, tokenizer, str(report.cores())]
    cache = tempfile.mkdtemp(dir=scratch) if name == COLD else str(scratch / "kernels")
    environment = with_bytecode() | NO_TELEMETRY | {"TARRY_CACHE_DIR": cache}
    start = time.monotonic()  # One clock for every process.
    command = [sys.executable, "-P", first_answer.__file__, *arguments]
    numbers = np.array(subprocess.check_output(command, env=environment).split(), np.float64)
    ends, embedding = np.split(numbers, [len(STAGES)])
    return np.diff(ends, prepend=start).tolist(), embedding.astype(np.float32)


def run(libraries: Iterable[str] = LIBRARIES, rounds: int = ROUNDS) -> Report:
    answer = expected()
    times: dict[str, list[list[float]]] = {name: [] for name in libraries}
    failures: dict[str, str] = {}
    report.progress.print("timing the first answer")
    with scratch_folder() as scratch:
        # The extra round fills the caches.
        for name in interleave(list(times), 1 + rounds):
            if name in failures:
                continue
            try:
                stages, embedding = launch(name, scratch)
            except subprocess.CalledProcessError as error:
                failures[name] = f"the process ended with status {error.returncode}"
                continue
            times[name].append(stages)
            if not (wrong_by := error_of(embedding, answer)) <= TOLERANCE:
                failures[name] = f"wrong by {wrong_by:.1e}, where {TOLERANCE:.0e} is allowed"
    return {
        "rounds": {name: found[1:] for name, found in times.items() if name not in failures},
        "failures": [f"the first answer in {name}: {why}" for name, why in failures.items()],
    }


def render(results: Report) -> list[str]:
    totals = {name: statistics.median(map(sum, x)) for name, x in results["rounds"].items()}
    theirs = min((x for name, x in totals.items() if name in ONNX_RUNTIME), default=None)
    rows = (
        [
            name,
            *(figure(statistics.median(stage), 1e3) for stage in zip(*rounds)),
            figure(totals[name], 1e3),
            ratio(theirs and totals[name] / theirs),
        ]
        for name, rounds in results["rounds"].items()
    )
    header = ["", *STAGES, "in all", "times as long"]
    return [table("MiniLM's first answer from the start of the process, ms", header, rows)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.startup", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    flags = parser.parse_args(argv)
    return report.publish(parser, flags, lambda: run(flags.libraries, flags.rounds), render)


if __name__ == "__main__":
    sys.exit(main())
