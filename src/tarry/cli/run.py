"""`tarry run`: show what a saved executable or an ONNX model takes, or run it on .npy files."""

from __future__ import annotations

import argparse
import json
import re
import time
import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

import numpy as np

import tarry as ty
from tarry.cli import saving
from tarry.cli.terminal import note, write
from tarry.core import tree
from tarry.core.sizes import Symbol
from tarry.frontend.record import describe
from tarry.transforms.declared import span

if TYPE_CHECKING:
    from tarry.onnx import Model

SUMMARY = "show the signature of a saved executable or an ONNX model, or run it on .npy files"

_NUMBER = re.compile(r"true|false|-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file from Executable.save, or a .onnx file")
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        help="a .npy file for each tensor and a number for each int, in order or as NAME=INPUT",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        type=Path,
        help="write the results to a .npy, .npz or .safetensors file instead of printing them",
    )
    parser.add_argument("--run", action="store_true", help="run one that takes no arguments")
    parser.add_argument("--device", help="where to run it, such as cpu or cuda")


def run(options: argparse.Namespace) -> None:
    output: Path | None = options.output
    if output and output.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise ty.ArgumentError(f"the output must end in .npy, .npz or .safetensors: {output}")
    if output:
        saving.check_writable(output)
    only_shows = not (options.inputs or output or options.run)
    if Path(options.file).suffix.lower() == ".onnx":
        from tarry import onnx

        model = onnx.load(options.file, options.device)
        if only_shows:
            write("".join(f"input {name}: {kind}\n" for name, kind in model.inputs.items()))
            write("".join(f"output {name}: {kind}\n" for name, kind in model.outputs.items()))
            return
        results, seconds = _run_model(model, options)
    else:
        executable = ty.Executable.load(options.file, options.device)
        if only_shows:
            write(_summary(executable))
            return
        results, seconds = _run_executable(executable, options)
    if output:
        _store(output, results)
    else:
        write("".join(map(_shown, results, results.values())))
    note(f"ran in {seconds * 1000:.3g} ms")


def _run_executable(
    executable: ty.Executable, options: argparse.Namespace
) -> tuple[dict[str, Any], float]:
    declared = executable._declaration
    texts = _assigned(options.inputs, declared.labels)
    inputs = {
        label: _integer(texts[label], label)
        if isinstance(leaf, Symbol)
        else _array(texts[label], options.device)
        for label, leaf in zip(declared.labels, declared.leaves)
    }
    start = time.perf_counter()
    returned = executable(*tree.unflatten(declared.structure, inputs.values()))
    seconds = time.perf_counter() - start
    written = {f"argument.{label}": inputs[label] for label in executable._written_labels()}
    return _named({"result": returned}) | written, seconds


def _run_model(model: Model, options: argparse.Namespace) -> tuple[dict[str, Any], float]:
    named = {text.partition("=")[0] for text in options.inputs}
    labels = [*model.inputs, *(name for name in model.defaults if name in named)]
    inputs = {
        label: json.loads(text) if _NUMBER.fullmatch(text) else _array(text, options.device)
        for label, text in _assigned(options.inputs, labels).items()
    }
    start = time.perf_counter()
    returned = model(inputs)
    return _named(returned), time.perf_counter() - start


def _named(returned: dict[str, Any]) -> dict[str, Any]:
    leaves, structure = tree.flatten(returned)
    names = [".".join(map(str, path)) for path in tree.paths(structure)]
    return {name: leaf for name, leaf in zip(names, leaves) if leaf is not None}


def _summary(executable: ty.Executable) -> str:
    lines = [str(executable.signature)]
    lines += [f"{symbol} is {span(symbol)}" for symbol in executable._declaration.symbols]
    lines += [f"it writes to {label}" for label in executable._written_labels()]
    if executable.metadata:
        lines.append(f"metadata: {json.dumps(executable.metadata, ensure_ascii=False)}")
    return "".join(f"{line}\n" for line in lines)


def _assigned(texts: list[str], labels: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    unnamed = []
    for text in texts:
        label, sign, value = text.partition("=")
        if not sign or (label not in labels and Path(text).exists()):
            unnamed.append(text)
        elif label not in labels or label in named:
            raise ty.ArgumentError(f"give each of {', '.join(labels)} once, not {label}")
        else:
            named[label] = value
    if len(texts) != len(labels):
        wanted = ", ".join(labels) or "no inputs"
        raise ty.ArgumentError(f"it takes {wanted}, and the command gives {len(texts)}")
    return named | dict(zip((label for label in labels if label not in named), unnamed))


def _integer(text: str, label: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ty.ArgumentError(f"{label} is an integer, not {text!r}") from None


def _array(path: str, device: str | None) -> ty.Tensor:
    try:
        # Mapping it checks the length before any memory is spent on what the header claims.
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise ty.FileError(f"cannot read {path}: {(error.strerror or '').lower()}") from None
    except (EOFError, SyntaxError, TokenError, ValueError) as error:
        raise ty.FileError(f"{path} is not a whole .npy file of numbers: {error}") from None
    return ty.asarray(np.asarray(array), device=device)


def _plain(value: Any) -> Any:
    """An array in a dtype that NumPy's own files have."""
    array = np.asarray(value)
    if isinstance(value, ty.Tensor) and array.dtype.isbuiltin == 2:
        return array.astype(np.float32 if value.dtype.is_float else np.int8)
    return array


def _shown(name: str, value: Any) -> str:
    if not isinstance(value, ty.Tensor):
        return f"{name}: {value!r}\n"
    return f"{name}: {describe(value)}\n{np.array2string(_plain(value), separator=', ')}\n"


def _store(path: Path, results: dict[str, Any]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        ty.save(path, results)
        return
    if suffix == ".npy" and len(results) != 1:
        raise ty.ArgumentError(f"a .npy file holds one result, not {len(results)}: use .npz")
    arrays = {name: _plain(value) for name, value in results.items()}
    with saving.replacing(path) as file:
        if suffix == ".npy":
            np.save(file, arrays.popitem()[1], allow_pickle=False)
        else:
            # `np.savez` would take an output named "file" for an argument of its own.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, array, allow_pickle=False)
