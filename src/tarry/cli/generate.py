"""`tarry generate`: stream a language model's reply to a prompt."""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Iterator

import tarry as ty
from tarry.cli.pretrained import add_device, add_quantize, on_device, read_weights, wrong_kind
from tarry.cli.terminal import count, note, progress, write
from tarry.models.chat import ChatTemplate
from tarry.models.decoder import Decoder
from tarry.models.files import locate
from tarry.models.loading import build
from tarry.models.tokenizer import Tokenizer

SUMMARY = "stream a language model's reply to a prompt"
DEFAULT_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("prompt", metavar="PROMPT", help="what to answer or to continue")
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"stop after N tokens (default: {DEFAULT_MAX_TOKENS}, or what the context has left)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="draw tokens at this temperature; 0 always takes the likeliest "
        "(default: 0, or 1 with --top-k or --top-p)",
    )
    # Scripts may abbreviate it so, which the flags below would make ambiguous.
    parser.add_argument("--t", dest="temperature", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="draw from the fewest tokens that hold this share of the probability",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="make the draws repeatable")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, without a chat template"
    )
    add_quantize(parser)
    add_device(parser)


@on_device
def run(options: argparse.Namespace) -> None:
    if not options.prompt:
        raise ty.ArgumentError("the prompt is empty")
    if options.max_tokens is not None and options.max_tokens < 1:
        raise ty.ArgumentError(f"--max-tokens must be at least 1, not {options.max_tokens}")
    files = locate(options.model)
    model = build(files)
    if not isinstance(model, Decoder):
        raise wrong_kind(files.name, model, "generate")
    tokenizer = Tokenizer(files)
    template = None if options.raw else ChatTemplate.find(files)
    if template is None:
        prompt = tokenizer.encode(options.prompt)
    else:
        conversation = template.render([{"role": "user", "content": options.prompt}])
        prompt = tokenizer.encode(conversation, add_special_tokens=False)

    room = model.context_length - len(prompt)
    if room < 1:
        raise ty.ArgumentError(
            f"the prompt has {len(prompt)} tokens, which leaves no room in the model's context of "
            f"{model.context_length}"
        )
    max_tokens = options.max_tokens or min(DEFAULT_MAX_TOKENS, room)
    # This checks the request now but computes only when read, so a bad one costs no download.
    tokens = model.generate(
        prompt,
        max_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed,
    )
    read_weights(model, files, options)

    started = time.perf_counter()
    with progress(f"Reading the prompt ({count(len(prompt), 'token')})"):
        first = next(tokens)
    arrivals: list[float] = []
    reply = itertools.takewhile(
        lambda token: token not in model.eos_token_ids,
        _timed(itertools.chain([first], tokens), arrivals),
    )
    try:
        for text in tokenizer.stream(reply, after=prompt if template is None else ()):
            write(text)
    finally:
        write("\n")
    note(_speed(len(prompt), started, arrivals))


def _timed(tokens: Iterator[int], arrivals: list[float]) -> Iterator[int]:
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token


def _speed(prompt_length: int, started: float, arrivals: list[float]) -> str:
    # The first token waits for the prompt, and the second for the decoding step to compile.
    marks = [started, *arrivals]
    steady = marks[min(2, len(arrivals) - 1) :]
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    return (
        f"{count(len(arrivals), 'token')} in {arrivals[-1] - started:.2f} s, "
        f"decoding at {rate:.1f} tokens/s; "
        f"the first took {arrivals[0] - started:.2f} s with a prompt of {prompt_length}"
    )
