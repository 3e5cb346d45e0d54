"""Time greedy decoding in Tarry beside transformers with its KV cache.

transformers runs in float32 and in the checkpoint's own dtype, and Tarry is compared with the
faster. Each has a process of its own, which is stopped while another is timed. A rate counts from
the first token to the last, so it leaves out the prompt, and is the median over the rounds. Tarry's
first round starts with empty caches. The exit status is 1 if a text ends early, or if Tarry's first
32 tokens are not those of transformers in float32.
"""

import os
import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import report
from benchmarks.report import Report, figure, ratio, table
from benchmarks.workers import Worker, WorkerError, interleave, scratch_folder

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
ROUNDS, TOKENS = 3, 200
PROMPT = "Here is a long story. Once upon a time, in a village at the edge of a great forest,"
# The prompt, the first step and the step that generalises its sizes may each compile.
SETTLING_TOKENS = 4
# Later on, two correct implementations may round a near tie differently and go separate ways.
CHECKED_TOKENS = 32
ORACLE = "transformers"


@dataclass
class Generation:
    tokens: list[int]
    tokens_per_second: float
    late_kernels: int | None
    """Kernels compiled after the settling tokens, if the library counts them."""


class Decoder(ABC):
    """One model in one library. It lives in a worker."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int) -> Iterator[int]: ...

    def kernels_compiled(self) -> int | None:
        return None

    def round(self, prompt: list[int], count: int) -> Generation:
        tokens, times, settled = [], [], None
        for token in self.generate(prompt, count):
            tokens.append(int(token))
            times.append(time.perf_counter())
            if len(tokens) == SETTLING_TOKENS:
                settled = self.kernels_compiled()
        if len(tokens) < count:
            raise ValueError(f"the text ended after {len(tokens)} of {count} tokens")
        late = None if settled is None else self.kernels_compiled() - settled
        return Generation(tokens, (count - 1) / (times[-1] - times[0]), late)


class Tarry(Decoder):
    def __init__(self, name: str) -> None:
        import tarry
        import tarry.models

        self.metrics = tarry.metrics
        self.model = tarry.models.load(name)
        # Like the loop that drives transformers, it must not stop at the end of a text.
        self.model.eos_token_ids = ()

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        return self.model.generate(prompt, max_tokens=count)

    def kernels_compiled(self) -> int:
        return self.metrics().kernels_compiled


class Transformers(Decoder):
    dtype = "float32"

    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=self.dtype, use_safetensors=True
        )

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        # The bare loop, which spares transformers the bookkeeping of its own `generate`.
        ids, cache = self.torch.tensor([prompt]), None
        with self.torch.inference_mode():
            for _ in range(count):
                output = self.model(ids, cache=cache, use_cache=True)
                ids, cache = output.logits[:, -1:].argmax(-1), output.cache
                yield ids.item()


class TransformersAsStored(Transformers):
    dtype = "auto"


LIBRARIES = {"tarry": Tarry, ORACLE: Transformers, "transformers.auto": TransformersAsStored}


def encode(model: str, text: str) -> list[int]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).encode(text).ids


def measure(
    model: str, names: Sequence[str], rounds: int, count: int, cache: Path
) -> tuple[dict[str, list[Generation]], dict[str, str]]:
    """The rounds of the libraries that finished, and why the others failed."""
    prompt = encode(model, PROMPT)
    workers: dict[str, Worker] = {}
    generations: dict[str, list[Generation]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    with ExitStack() as stack:
        for name in interleave(names, rounds):
            if name in failures:
                continue
            report.progress.print(f"timing {model} in {name}")
            try:
                if name not in workers:
                    workers[name] = stack.enter_context(Worker(cache))
                    workers[name].start(LIBRARIES[name], model)
                generations[name].append(workers[name].call("round", prompt, count))
            except WorkerError as error:
                failures[name] = str(error)
                del generations[name]
    return generations, failures


def summarise(generations: dict[str, list[Generation]]) -> Report:
    rounds = {name: [x.tokens_per_second for x in found] for name, found in generations.items()}
    rates = {name: statistics.median(found) for name, found in rounds.items()}
    peers = [rate for name, rate in rates.items() if name != "tarry"]
    ours = generations.get("tarry")
    same = None
    if ours and ORACLE in generations:
        expected = generations[ORACLE][0].tokens
        places = enumerate(zip(expected, *(x.tokens for x in ours)))
        same = next((place for place, tokens in places if len(set(tokens)) > 1), len(expected))
    return {
        "tokens_per_second": rates,
        "rounds": rounds,
        "speed_up": rates["tarry"] / max(peers) if ours and peers else None,
        "late_kernels": ours[0].late_kernels if ours else None,
        "same_tokens": same,
    }


def run(
    models: Iterable[str] = MODELS,
    libraries: Iterable[str] = LIBRARIES,
    rounds: int = ROUNDS,
    count: int = TOKENS,
) -> Report:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    names = list(dict.fromkeys(libraries))
    results, failures = {}, []
    for model in dict.fromkeys(models):
        with scratch_folder() as cache:
            generations, failed = measure(model, names, rounds, count, cache)
        summary = results[model] = summarise(generations)
        same = summary["same_tokens"]
        if same is not None and same < min(count, CHECKED_TOKENS):
            failed["tarry"] = f"token {same + 1} is not that of transformers in float32"
        failures += [f"{model} in {name}: {reason}" for name, reason in failed.items()]
    return {"libraries": names, "tokens": count, "models": results, "failures": failures}


def render(results: Report) -> list[str]:
    names = results["libraries"]

    def row(model: str, summary: Report) -> list[str]:
        rates = summary["tokens_per_second"]
        counts = summary["late_kernels"], summary["same_tokens"]
        return [
            model,
            *(figure(rates[name]) if name in rates else "failed" for name in names),
            ratio(summary["speed_up"]),
            *("-" if count is None else str(count) for count in counts),
        ]

    title = (
        f"Tokens per second over {results['tokens']} greedy tokens, without the prompt "
        "(transformers is float32, transformers.auto the checkpoint's dtype)"
    )
    late = f"compiles after token {SETTLING_TOKENS}"
    header = ["model", *names, "vs faster", late, "same tokens"]
    return [table(title, header, (row(*item) for item in results["models"].items()))]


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
    flags = parser.parse_args(argv)
    if flags.tokens <= SETTLING_TOKENS:
        parser.error(f"--tokens must be more than {SETTLING_TOKENS}")
    return report.publish(
        parser,
        flags,
        lambda: run(flags.models, flags.libraries, flags.rounds, flags.tokens),
        render,
    )


if __name__ == "__main__":
    sys.exit(main())
