"""`tarry classify`: the likeliest labels of each image."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.cli.pretrained import add_device, on_device, wrong_kind
from tarry.cli.terminal import count, note, progress, write
from tarry.models.checkpoint import weight_files
from tarry.models.files import locate
from tarry.models.images import Preprocessor, read_image
from tarry.models.loading import build, load_weights
from tarry.models.resnet import ResNet

SUMMARY = "give the likeliest labels of each image"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument(
        "images", metavar="IMAGE", nargs="+", help="an image file; - is standard input"
    )
    parser.add_argument(
        "--top", type=int, default=5, metavar="N", help="how many labels to give (default: 5)"
    )
    parser.add_argument(
        "--json", action="store_true", help='print a JSON list of {"image", "labels"} objects'
    )
    add_device(parser)


@on_device
def run(options: argparse.Namespace) -> None:
    if options.top < 1:
        raise ty.ArgumentError(f"--top must be at least 1, not {options.top}")
    files = locate(options.model)
    model = build(files)
    if not isinstance(model, ResNet):
        raise wrong_kind(files.name, model, "classify")
    preprocessor = Preprocessor.read(files, model.num_channels)

    @functools.cache
    def load() -> None:
        """Put off until there is an image, so that a mistyped name costs no download."""
        paths = weight_files(files)
        with progress("Loading weights") as advance:
            load_weights(model, files.name, paths, advance)

    entries: list[dict[str, Any]] = []
    for name in options.images:
        file, label = (sys.stdin.buffer, "standard input") if name == "-" else (name, name)
        try:
            pixels = preprocessor.pixels(read_image(file, label, model.num_channels))
        except ty.FileError as error:
            if len(options.images) == 1:
                raise
            # One bad file in a folder of photos should not cost the rest.
            note(f"tarry: {error.message}")
            entries.append({"image": name, "error": error.message})
            continue
        load()
        labels = _likeliest(model, pixels, options.top)
        entries.append({"image": name, "labels": labels})
        if not options.json:
            write("".join([f"{name}\n", *(f"  {x['score']:.4f}  {x['label']}\n" for x in labels)]))
    if options.json:
        write("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")
    if failures := sum("error" in entry for entry in entries):
        raise ty.FileError(f"could not read {failures} of {count(len(entries), 'image')}")


def _likeliest(model: ResNet, pixels: NDArray[Any], top: int) -> list[dict[str, Any]]:
    logits = model(pixels)
    if not np.isfinite(logits.numpy()).all():
        raise ty.ModelError("the logits hold NaN or infinity: check the model's weights")
    scores = model.scores(logits).numpy()
    # By logits, since scores can round to a tie. A score has just the digits that float32 needs.
    return [
        {"label": model.labels[number], "score": float(str(scores[number]))}
        for number in np.argsort(-logits.numpy(), kind="stable")[:top]
    ]
