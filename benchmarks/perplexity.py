"""How much each quantised format costs a language model, as perplexity on a fixed text.

The text is cut into windows that are read separately. Every token of a window but the first is
scored. Nothing is timed, so the figures are the same on any machine, up to rounding.

opticks.txt is the opening of the first book of Isaac Newton's Opticks (fourth edition, 1730), which
is in the public domain. It was transcribed by Suzanne Lybarger, Steve Harris, Josephine Paolucci
and the Online Distributed Proofreading Team, and is taken unchanged from the Go distribution's
src/testdata/Isaac.Newton-Opticks.txt.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tarry as ty
from benchmarks import report
from benchmarks.report import Report, progress, table
from tarry import models
from tarry.models.files import locate
from tarry.models.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("opticks.txt")
WINDOW, WINDOWS = 512, 16
BASELINE = "float32"
# The most that each format may add to the perplexity. "+a8" quantises activations too.
LIMITS = {"int8": 0.01, "int8+a8": 0.01, "float8": 0.04, "int4": 0.25, "int4+a8": 0.25}


def windows(name: str, count: int) -> list[list[int]]:
    ids = Tokenizer(locate(name)).encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=False)
    if len(ids) < count * WINDOW:
        raise ty.ArgumentError(f"the text fills {len(ids) // WINDOW} windows, not {count}")
    return [ids[start : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]


def perplexity(model: Any, texts: Sequence[Sequence[int]]) -> float:
    """The exponential of the mean surprise at each token, given those before it in its text."""
    total = 0.0
    for ids in texts:
        logits = model(ids[:-1])
        following = ty.asarray(ids[1:], device=logits.device)[:, None]
        scores = ty.take_along_axis(ty.log_softmax(logits, axis=-1), following, axis=-1)
        total -= float(ty.sum(scores))
    return math.exp(total / sum(len(ids) - 1 for ids in texts))


def weight_bytes(model: Any) -> int:
    return sum(x.storage_dtype.nbytes(x.size) for _, x in model.named_parameters())


def run(name: str, formats: Sequence[str], count: int) -> Report:
    texts, rows = windows(name, count), {}
    for format in dict.fromkeys([BASELINE, *formats]):
        progress.print(f"{format}: reading {count} windows of {WINDOW} tokens")
        weights, plus, _ = format.partition("+")
        quantize = None if format == BASELINE else weights
        model = models.load(name, quantize, quantize_activations=bool(plus))
        rows[format] = {"perplexity": perplexity(model, texts), "bytes": weight_bytes(model)}
        rows[format]["cost"] = rows[format]["perplexity"] / rows[BASELINE]["perplexity"] - 1
    failures = [
        f"{format} adds {row['cost']:.2%}, and its limit is {LIMITS[format]:.0%}"
        for format, row in rows.items()
        if not row["cost"] <= LIMITS.get(format, 0)
    ]
    return {"model": name, "tokens": count * (WINDOW - 1), "formats": rows, "failures": failures}


def render(results: Report) -> list[str]:
    title = f"{results['model']}: perplexity over {results['tokens']} tokens"
    rows = (
        [format, f"{x['bytes'] / 1e6:.0f}", f"{x['perplexity']:.3f}", f"{x['cost']:+.2%}"]
        for format, x in results["formats"].items()
    )
    return [table(title, ["format", "weights, MB", "perplexity", "change"], rows)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.perplexity", __doc__)
    parser.add_argument("-m", "--model", default=MODEL, help=f"default: {MODEL}")
    report.add_selection(parser, "-f", "--formats", LIMITS)
    parser.add_argument(
        "--windows", type=report.positive, default=WINDOWS, metavar="N", help=f"default: {WINDOWS}"
    )
    flags = parser.parse_args(arguments)
    try:
        return report.publish(
            parser, flags, lambda: run(flags.model, flags.formats, flags.windows), render
        )
    except ty.TarryError as error:
        parser.error(error.message)


if __name__ == "__main__":
    sys.exit(main())
