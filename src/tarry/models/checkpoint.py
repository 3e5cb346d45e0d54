"""Reading weights from safetensors files, whole or in shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import tarry as ty
from tarry.models.config import Config
from tarry.models.files import ModelFiles

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_FORMATS = ("F16", "BF16", "F32", "F64")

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
    names = {shards.text(key) for key in shards}
    return [files.require(name) for name in sorted(names)]


def read_weights(
    paths: list[Path],
    rename: Callable[[str], str | None],
    progress: Progress | None = None,
) -> dict[str, ty.Tensor]:
    """float32 tensors under their new names. One that `rename` gives no name is never read."""
    from safetensors import safe_open

    with ExitStack() as stack:
        places: dict[str, tuple[int, Path, Any, str]] = {}
        for path in paths:
            with _reading(path):
                # A mapped file would stay resident beside the copies, doubling the peak.
                file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if (name := rename(key)) is None:
                    continue
                if name in places:
                    raise ty.FileError(f"{path} holds a second tensor for {name!r}")
                header = file.get_slice(key)
                if header.get_dtype() not in FLOAT_FORMATS:
                    raise ty.ModelError(
                        f"Tarry does not implement {header.get_dtype()} weights "
                        f"(it has {', '.join(FLOAT_FORMATS)}), such as {key!r} in {path}"
                    )
                if header.get_dtype() == "BF16":
                    # Importing it teaches NumPy bfloat16, and can take longer than a whole load.
                    import ml_dtypes  # noqa: F401
                places[name] = (math.prod(header.get_shape()), path, file, key)

        weights = {}
        done, total = 0, sum(size for size, *_ in places.values())
        # A tensor is briefly in memory twice, so the largest go first, while there is room.
        for name, (size, path, file, key) in sorted(places.items(), key=lambda item: -item[1][0]):
            with _reading(path):
                weights[name] = _as_weight(ty.asarray(file.get_tensor(key)))
            done += size
            if progress:
                progress(done, total)
        return weights


def _as_weight(stored: ty.Tensor) -> ty.Tensor:
    """Decoding is bound by memory, so 16-bit weights stay 16 bits and widen in registers."""
    if stored.dtype in (ty.float16, ty.bfloat16):
        return stored.astype(ty.float32).stored_as(stored.dtype)
    return stored if stored.dtype == ty.float32 else stored.astype(ty.float32).eval()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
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
