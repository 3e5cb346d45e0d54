"""Time greedy decoding and the reading of a prompt, beside llama.cpp and transformers.

Each entry has a process of its own, which is stopped while another is timed, and a rate is the
median over the rounds. Decoding counts from the first token to the last, and Tarry's first round
starts with empty caches. A prompt counts up to the token that follows it, from its second reading.

llama.cpp runs SmolLM2, converted from the same checkpoint, with flash attention and without.
transformers runs in float32 and in the checkpoint's dtype (`.auto`), if that is another. Each of
Tarry's formats is compared with the fastest entry of a peer whose weights are as wide.
`.a8` also rounds the activations to int8, as llama.cpp does for Q8_0 and Q4_0. GPT-2 is not
quantised.

When `transformers` takes part, it scores every text that the others wrote: a token's regret is how
far its logit lies below the highest. An entry with too much regret for its width has no figures,
and the exit status is 1.
"""

import statistics
import sys
from collections.abc import Iterable, Sequence

from benchmarks import assets, floors, report
from benchmarks.decoders import (
    LIBRARIES,
    ORACLE,
    OURS,
    SETTLING_TOKENS,
    Generation,
    LlamaCpp,
    Transformers,
)
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import Rivals, scratch_folder

MODELS = [assets.SMOLLM, assets.GPT2]
ROUNDS, TOKENS, PROMPT_TOKENS = 7, 128, 256
PROMPT = "Here is a long story. Once upon a time, in a village at the edge of a great forest,"
# The mean regret allowed, by the width of the weights. A token drawn at random has about 15.
REGRETS = {16: 0.02, 8: 0.1, 4: 0.6}
# Tarry computes in float32, like the oracle, so it may differ only where two logits tie.
EXACT_REGRET = 1e-5


def encode(model: str, text: str) -> list[int]:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(assets.checkpoint(model) / "tokenizer.json")).encode(text).ids


def measure(
    model: str, names: Sequence[str], rivals: Rivals, rounds: int, count: int, prompt_length: int
) -> Report:
    short = encode(model, PROMPT)
    long = (short * prompt_length)[:prompt_length]
    context = max(len(short) + count, len(long) + 1)
    for name in names:
        library, _, settings = LIBRARIES[name]
        if source := library.source(model, *settings):
            report.progress.print(f"loading {model} in {name}")
            rivals.start(name, library, source, context, *settings)
    report.progress.print("timing decoding")
    written = rivals.ask("decode", short, count, rounds=rounds)
    read = {}
    if long:
        report.progress.print("timing prompts")
        rivals.ask("read", long)
        read = rivals.ask("read", long, rounds=rounds)

    def regret(name: str) -> float:
        texts = {(tuple(short), tuple(x.tokens)) for x in written[name]}
        texts |= {(tuple(long), tuple(x.tokens)) for x in read.get(name, [])}
        return statistics.fmean(
            float(x)
            for prompt, tokens in texts
            for x in rivals[ORACLE].call("regrets", list(prompt), list(tokens))
        )

    results = {}
    footprints = rivals.ask("footprint")
    for name, [(weights, peak)] in footprints.items():
        found = regret(name) if ORACLE in footprints and name != ORACLE else None
        allowed = EXACT_REGRET if name == "tarry" else REGRETS[LIBRARIES[name].bits]
        if found is not None and not found <= allowed:
            rivals.fail(name, f"a mean regret of {found:.2g}, where {allowed} is allowed")
            continue
        results[name] = {
            "decoding": _rates(written[name]),
            "prompt": _rates(read.get(name, [])),
            "late_kernels": written[name][0].late_kernels,
            "regret": found,
            "weight_bytes": weights,
            "peak_bytes": peak,
        }
    return results


def _rates(generations: Sequence[Generation]) -> list[float]:
    return [x.tokens_per_second for x in generations]


def run(
    models: Iterable[str] = MODELS,
    libraries: Iterable[str] = LIBRARIES,
    rounds: int = ROUNDS,
    count: int = TOKENS,
    prompt_length: int = PROMPT_TOKENS,
) -> Report:
    names = list(dict.fromkeys(libraries))
    processor = floors.Processor(report.cores())
    results, failures, bandwidths = {}, [], []
    for model in dict.fromkeys(models):
        bandwidths.append(processor.bandwidths(floors.MEMORY_FOOTPRINT)["read"])
        with scratch_folder() as caches, Rivals(caches) as rivals:
            results[model] = measure(model, names, rivals, rounds, count, prompt_length)
        failures += [f"{model} in {name}: {why}" for name, why in rivals.failures.items()]
    bandwidths.append(processor.bandwidths(floors.MEMORY_FOOTPRINT)["read"])
    return {
        "tokens": count,
        "prompt_tokens": prompt_length,
        "bandwidth": max(bandwidths),
        "models": results,
        "failures": failures,
    }


def rate(entry: Report, task: str) -> float | None:
    return statistics.median(entry[task]) if entry[task] else None


def speed_up(entries: Report, ours: str, peer: type, task: str) -> float | None:
    """How many times as fast `ours` is as the peer's fastest entry with weights as wide."""
    wanted = peer, LIBRARIES[ours].bits
    theirs = [rate(x, task) for name, x in entries.items() if LIBRARIES[name][:2] == wanted]
    return rate(entries[ours], task) / max(theirs) if any(theirs) else None


def render(results: Report) -> list[str]:
    def row(name: str, entry: Report) -> list[str]:
        decoding, weights, peak = (
            rate(entry, "decoding"),
            entry["weight_bytes"],
            entry["peak_bytes"],
        )
        return [
            name,
            figure(decoding),
            f"{decoding * weights / results['bandwidth']:.0%}",
            figure(rate(entry, "prompt")),
            figure(weights, 1e-6),
            figure(peak and peak - weights, 1e-6),
            "-" if entry["regret"] is None else f"{entry['regret']:.4f}",
        ]

    header = ["", "decoding, tokens/s", "of the limit", "prompt, tokens/s", "weights, MB"]
    header += ["peak above them, MB", "regret"]
    sections = [
        table(model, header, (row(*item) for item in entries.items()))
        for model, entries in results["models"].items()
    ]
    peers = {"llama.cpp": LlamaCpp, "transformers": Transformers}
    columns = [(task, peer) for task in ("decoding", "prompt") for peer in peers]
    comparisons = (
        [
            f"{model.partition('/')[2]} in {name}",
            *(ratio(speed_up(entries, name, peers[peer], task)) for task, peer in columns),
            str(entries[name]["late_kernels"]),
        ]
        for model, entries in results["models"].items()
        for name in entries
        if name in OURS
    )
    late = f"compiles after token {SETTLING_TOKENS}"
    header = ["", *(f"{task} vs {peer}" for task, peer in columns), late]
    return [
        *sections,
        f"Decoding is over {results['tokens']} tokens, and the prompt has "
        f"{results['prompt_tokens']}. The limit is to read each weight once a token at\n"
        f"{figure(results['bandwidth'], 1e-9)} GB/s, the best rate measured in this run. The peak "
        "is the whole process's since it started, and\nincludes loading and the key-value cache.",
        table("Times as fast as the peer's best with weights as wide", header, comparisons),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = report.make_parser("benchmarks.decode", __doc__)
    report.add_timing_flags(parser, LIBRARIES, ROUNDS)
    report.add_selection(parser, "-m", "--models", MODELS)
    parser.add_argument(
        "-t",
        "--tokens",
        type=report.positive,
        default=TOKENS,
        metavar="N",
        help=f"default: {TOKENS}",
    )
    parser.add_argument(
        "-p",
        "--prompt-tokens",
        type=int,
        choices=range(1024),
        default=PROMPT_TOKENS,
        metavar="N",
        help=f"default: {PROMPT_TOKENS}; 0 times no prompt",
    )
    flags = parser.parse_args(argv)
    if flags.tokens <= SETTLING_TOKENS:
        parser.error(f"--tokens must be more than {SETTLING_TOKENS}")
    return report.publish(
        parser,
        flags,
        lambda: run(flags.models, flags.libraries, flags.rounds, flags.tokens, flags.prompt_tokens),
        render,
    )


if __name__ == "__main__":
    sys.exit(main())
