"""A checkpoint's folder: what in it is ours, and the one rename that commits a save.

Each save has a subfolder of its own, and the index names the one that counts. Until a new index
has replaced the old, nothing that the old one names is touched.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tarry.core.errors import ArgumentError, FileError
from tarry.ir.file_form import require, typed
from tarry.transforms import archive

INDEX = "tarry-checkpoint.safetensors"
SUBFOLDER = re.compile(r"tarry-shards-[0-9a-f]{16}")
SHARD_FILE = re.compile(r"rank-[0-9]+-[0-9]+\.safetensors")
# Besides those, a kill can leave the temporary files of `archive.write` and of safetensors.
_LEFT_OVER = re.compile(rf"{re.escape(INDEX)}|\.tarry-[0-9a-f]{{16}}\.partial|\.tmp\w{{6}}")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")

NAMES_SHOWN = 5


def located(folder: archive.PathLike) -> Path:
    """A save makes whatever folders are missing, so a name meant otherwise would seem to work."""
    name = archive.as_path(folder)
    if not name or "\0" in name:
        raise ArgumentError(f"{name!r} is not the name of a folder: the current one is '.'")
    if _URL.match(name):
        raise ArgumentError(
            f"{name} is a URL, and a checkpoint is a folder: mount that storage, or copy the folder"
        )
    return Path(os.path.expanduser(name))


def listing(names: Sequence[str]) -> str:
    """The first few of a checkpoint's tensors, for a message."""
    rest = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(repr(name) if name else "the root" for name in names[:NAMES_SHOWN]) + rest


def shard_file(rank: int, number: int) -> str:
    return f"rank-{rank}-{number}.safetensors"


def read_index(folder: Path) -> dict[str, Any] | None:
    """None if no save has been committed there."""
    try:
        (folder / INDEX).lstat()
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        raise FileError(
            f"{folder} is not a folder, as a checkpoint is: one file is for ty.save and ty.load"
        ) from None
    except OSError as error:
        raise FileError(f"cannot read {folder}: {archive.reason_for(error)}") from None
    index: dict[str, Any] = archive.read(folder / INDEX, "checkpoint")[0]
    with archive.decoding(folder / INDEX):
        names = [(SUBFOLDER, index["folder"])]
        names += [(SHARD_FILE, name) for name in typed(index["files"], dict)]
        for pattern, name in names:
            require(bool(pattern.fullmatch(name)), f"a checkpoint has nothing named {name[:80]!r}")
    return index


def why_absent(folder: Path) -> str:
    """Why a place that has no index holds no checkpoint."""
    if not folder.exists():
        return "there is no such folder"
    if SUBFOLDER.fullmatch(folder.name):
        return "it holds the shards of one, which is the folder above it"
    if any(folder.glob("tarry-shards-*")):
        return f"its first save did not finish, or {INDEX} has been removed"
    if inner := sorted(path.parent.name for path in folder.glob(f"*/{INDEX}")):
        return f"it has no {INDEX}, but {folder / inner[-1]} does"
    return f"it has no {INDEX}, so ty.save_checkpoint did not write it"


def first_fault(shards: Path, files: Mapping[str, int]) -> str | None:
    for name, size in files.items():
        try:
            found = (shards / name).stat().st_size
        except FileNotFoundError:
            return f"{shards.name}/{name} is missing"
        if found != size:
            return f"{shards.name}/{name} has {found} bytes, and should have {size}"
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep out other saves, each of which would clear away the other's."""
    import fcntl

    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    if not missing and not folder.is_dir():
        raise FileError(f"cannot save a checkpoint in {folder}: it is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _flush(each.parent)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"another save into {folder} is in progress") from None
        yield
    finally:
        with suppress(OSError):  # A child forked meanwhile would go on holding it.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def begin(folder: Path) -> str:
    """Make the subfolder of a new save."""
    try:
        sweep(folder)
    except FileError as error:
        raise FileError(
            f"will not save over a checkpoint that cannot be read, so move it away or choose "
            f"another folder: {error.message}"
        ) from None
    name = f"tarry-shards-{os.urandom(8).hex()}"
    (folder / name).mkdir()
    return name


def commit(folder: Path, index: dict[str, Any]) -> None:
    shards = folder / index["folder"]
    if fault := first_fault(shards, index["files"]):
        raise FileError(f"cannot save in {folder}, which all hosts must share: on rank 0, {fault}")
    archive.write(shards / INDEX, "checkpoint", index, {})
    # After a power cut the index must not be there without what it names.
    _flush(shards)
    _flush(folder)
    os.replace(shards / INDEX, folder / INDEX)
    _flush(folder)


def sweep(folder: Path) -> None:
    """Remove the files of every save but the committed one, and nothing else."""
    index = read_index(folder)
    for shards in list(folder.iterdir()):
        is_committed = index is not None and shards.name == index["folder"]
        if SUBFOLDER.fullmatch(shards.name) and not is_committed and not shards.is_symlink():
            # What cannot be removed costs only space, and the next save tries again.
            with suppress(OSError):
                for file in list(shards.iterdir()):
                    if SHARD_FILE.fullmatch(file.name) or _LEFT_OVER.fullmatch(file.name):
                        file.unlink()
                shards.rmdir()


def _flush(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can do it for a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
