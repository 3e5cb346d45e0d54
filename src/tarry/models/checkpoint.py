"""Reading weights from safetensors files, whole or in shards."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tarry as ty
from tarry.models.config import Config
from tarry.models.files import ModelFiles

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_FORMATS = {"F16": ty.float16, "BF16": ty.bfloat16, "F32": ty.float32, "F64": ty.float64}

# Told how much of the work is done, and how much there is.
Progress: TypeAlias = Callable[[int, int], None]


def weight_files(files: ModelFiles) -> list[Path]:
    """The checkpoint's files, downloaded if need be."""
    if path := files.find(SINGLE):
        return [path]
    index = files.find(INDEX)
    if index is None and (path := files.fetch(SINGLE)):
        return [path]
    index = index or files.fetch(INDEX)
    if index is None:
        raise ty.FileError(
            f"{files.name} has no {SINGLE}. Tarry reads only safetensors, because loading a "
            "pickle such as pytorch_model.bin can run any code"
        )
    shards = Config.read(index).section("weight_map")
    names = sorted({shards.text(key) for key in shards})
    if not names:
        raise ty.FileError(f"{index} lists no shards in its weight_map")
    # Every name is checked before the first download starts.
    paths = [files.find(name) for name in names]
    return [
        path or files.require(name, f", a shard that {INDEX} lists")
        for name, path in zip(names, paths)
    ]


class Entry(NamedTuple):
    """Where one tensor is."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: ty.DType

    def read(self) -> NDArray[Any]:
        """The elements, mapped if they can be. The pages count as ours while this array lives."""
        dtype, count = self.dtype.numpy, math.prod(self.shape)
        with _reading(self.path):
            # Older files do not align their data, and kernels cannot read that where it lies.
            if count == 0 or self.start % dtype.itemsize:
                return np.fromfile(self.path, dtype, count, offset=self.start).reshape(self.shape)
            return np.asarray(np.memmap(str(self.path), dtype, "r", self.start, self.shape))


def is_quantized(path: Path) -> bool:
    """Whether `ty.save` wrote the file, from a quantised model."""
    _, header = _header(path)
    is_ours = "tarry.kind" in (header.get("__metadata__") or {})
    return is_ours and any(key.endswith(".codes") for key in header)


def read_weights(
    paths: list[Path],
    rename: Callable[[str], str | None],
    convert: Callable[[str, NDArray[Any]], ty.Tensor],
    progress: Progress | None = None,
) -> dict[str, ty.Tensor]:
    """Tensors under their new names, each made by `convert`. One given no name is never read."""
    entries = _entries(paths, rename)
    sizes = {name: math.prod(entry.shape) for name, entry in entries.items()}
    weights = {}
    done, total = 0, sum(sizes.values())
    # A tensor is briefly in memory twice, so the largest go first, while there is room.
    for name in sorted(entries, key=lambda name: -sizes[name]):
        weights[name] = convert(name, entries[name].read())
        done += sizes[name]
        if progress:
            progress(done, total)
    return weights


def as_weight(values: NDArray[Any] | ty.Tensor) -> ty.Tensor:
    """As float32. Decoding is bound by memory, so 16 bits stay 16, and widen in registers."""
    stored = ty.asarray(values)
    if stored.dtype in (ty.float16, ty.bfloat16):
        return stored.astype(ty.float32).stored_as(stored.dtype)
    return stored if stored.dtype == ty.float32 else stored.astype(ty.float32).eval()


def _entries(paths: list[Path], rename: Callable[[str], str | None]) -> dict[str, Entry]:
    """Every shard is checked before any tensor is read."""
    entries: dict[str, Entry] = {}
    for path in paths:
        start, header = _header(path)
        for key, fields in header.items():
            if key == "__metadata__" or (name := rename(key)) is None:
                continue
            if name in entries:
                raise ty.FileError(f"{path} holds a second tensor for {name!r}")
            if fields["dtype"] not in FLOAT_FORMATS:
                raise ty.ModelError(
                    f"Tarry does not implement {fields['dtype']} weights "
                    f"(it has {', '.join(FLOAT_FORMATS)}), such as {key!r} in {path}"
                )
            shape, dtype = tuple(fields["shape"]), FLOAT_FORMATS[fields["dtype"]]
            entries[name] = Entry(path, start + fields["data_offsets"][0], shape, dtype)
    return entries


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the table of it. safetensors checks it, but keeps the offsets."""
    from safetensors import safe_open

    with _reading(path), safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, ValueError) as error:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        if is_pointer:
            raise ty.FileError(f"{path} is only a Git LFS pointer: run `git lfs pull`") from None
        raise ty.FileError(
            f"{path} is cut off or damaged ({error}): delete {path.resolve()} and download it again"
            if path.is_symlink()
            else f"{path} is cut off or damaged ({error}): download it again"
        ) from None
    except OSError as error:
        raise ty.FileError(f"cannot read {path}: {error}") from None
