"""`tarry embed`: one vector for each text."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.cli import saving
from tarry.cli.pretrained import add_device, add_quantize, on_device, read_weights, wrong_kind
from tarry.cli.terminal import note, progress, write
from tarry.models import sentences
from tarry.models.bert import Bert
from tarry.models.files import locate
from tarry.models.loading import build
from tarry.models.tokenizer import Tokenizer

SUMMARY = "give a sentence embedding for each text"
PLACES_SHOWN = 5


class Text(NamedTuple):
    content: str
    place: str
    """Where the user would look for it, such as "line 7"."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    texts = parser.add_argument(
        "texts", metavar="TEXT", nargs="+", default=[], help="a text to embed; optional with --file"
    )
    # Unlike nargs="*", this still finds texts that come after an option.
    texts.required = False
    parser.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="F",
        help="also embed each line of this UTF-8 file that is not blank; - is standard input",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--json", action="store_true", help='print a JSON list of {"text", "embedding"} objects'
    )
    form.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        type=Path,
        help="write a .npy file with one row for each text, instead of printing",
    )
    add_quantize(parser)
    add_device(parser)


@on_device
def run(options: argparse.Namespace) -> None:
    output: Path | None = options.output
    if output:
        if output.suffix.lower() != ".npy":
            raise ty.ArgumentError(f"the output must end in .npy: {output}")
        saving.check_writable(output)
    texts = [Text(text, f"text {number}") for number, text in enumerate(options.texts, 1)]
    for text in texts:
        if not text.content.strip():
            raise ty.ArgumentError(f"{text.place} is empty")
    for name in options.file:
        texts += _lines(name)
    if not texts:
        raise ty.ArgumentError("there is nothing to embed: give a TEXT or --file")

    files = locate(options.model)
    model = build(files)
    if not isinstance(model, Bert):
        raise wrong_kind(files.name, model, "embed")
    recipe = sentences.Recipe.read(files, model.context_length)
    tokenizer = Tokenizer(files)
    with progress("Tokenizing") as advance:
        encoded = []
        for text in texts:
            encoded.append(recipe.tokenize(tokenizer, text.content))
            advance(len(encoded), len(texts))
    read_weights(model, files, options)

    if not recipe.is_declared:
        note(f"tarry: {files.name} has no modules.json, so each embedding is the tokens' mean")
    if cut := [text.place for text, (_, was_cut) in zip(texts, encoded) if was_cut]:
        rest = f" and {len(cut) - PLACES_SHOWN} more" if len(cut) > PLACES_SHOWN else ""
        places = ", ".join(cut[:PLACES_SHOWN]) + rest
        note(f"tarry: truncated to the model's limit of {recipe.max_tokens} tokens: {places}")
    with progress("Embedding") as advance:
        vectors = sentences.embed(model, recipe, [ids for ids, _ in encoded], advance)
    if not np.isfinite(vectors).all():
        raise ty.ModelError("the embeddings hold NaN or infinity: check the model's weights")
    if output:
        with saving.replacing(output) as file:
            np.save(file, vectors, allow_pickle=False)
    elif options.json:
        _print_json(texts, vectors)
    else:
        for vector in vectors:
            write(f"{_numbers(vector, ' ')}\n")


def _lines(name: str) -> list[Text]:
    label = "standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise ty.FileError(f"cannot read {label}: {error.strerror}") from None
    texts = []
    # Split as bytes, because `str.splitlines` also breaks at form feeds and Unicode's separators.
    for number, line in enumerate(data.splitlines(), 1):
        place = f"line {number} of {label}"
        try:
            content = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise ty.FileError(f"{place} is not UTF-8 text: save it as UTF-8") from None
        if "\0" in content:
            raise ty.FileError(f"{place} holds a NUL character, as UTF-16 does: save it as UTF-8")
        if content:
            texts.append(Text(content, place))
    if not texts:
        raise ty.FileError(f"{label} holds no text")
    return texts


def _print_json(texts: Sequence[Text], vectors: NDArray[Any]) -> None:
    for index, (text, vector) in enumerate(zip(texts, vectors)):
        entry = f'{{"text": {json.dumps(text.content)}, "embedding": [{_numbers(vector, ", ")}]}}'
        write(f"{',' if index else '['}\n{entry}")
    write("\n]\n")


def _numbers(vector: NDArray[Any], separator: str) -> str:
    """Each in the fewest digits that read back as the same float32."""
    return separator.join(map(str, vector))
