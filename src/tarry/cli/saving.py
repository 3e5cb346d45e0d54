"""Writing a command's results to a file, so that a failure leaves an older file as it was."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import tarry as ty


def check_writable(path: Path) -> None:
    """For before the work starts, so that a mistyped name does not waste it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ty.FileError(f"cannot write {path}: it is a folder or a device, not a file")
    if not target.parent.is_dir():
        raise ty.FileError(f"cannot write {path}: there is no folder {target.parent}")
    if not all(os.access(each, os.W_OK) for each in (target, target.parent) if each.exists()):
        raise ty.FileError(f"cannot write {path}: permission denied")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".tarry-{os.urandom(8).hex()}.partial")
    try:
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ty.FileError(f"cannot write {path}: {error.strerror or error}") from None
