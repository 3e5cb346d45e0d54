"""A model's file, and the files of external data that it names."""

from __future__ import annotations

import mmap
import os
import stat
from pathlib import Path, PurePosixPath, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

import tarry as ty

_POINTER = b"version https://git-lfs"


def parse(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    size = _size_of(path)
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ty.FileError(f"{path} is not an ONNX model: one holds at most 2 GiB")
    if not size:
        raise ty.FileError(f"{path} is empty")
    # Mapped, the file's pages are the system's to drop, and only the parser makes a copy.
    with _mapped(path) as mapping, memoryview(mapping) as content:
        if content[: len(_POINTER)] == _POINTER:
            raise ty.FileError(f"{path} is a Git LFS pointer: fetch the model with `git lfs pull`")
        try:
            model.ParseFromString(content)
        except DecodeError:
            raise ty.FileError(f"{path} is not an ONNX model, or is damaged or cut short") from None
    if not (model.HasField("graph") and model.opset_import):
        raise ty.FileError(f"{path} is not a whole ONNX model: it lacks a graph or an opset")
    return model


def external_data(tensor: onnx.TensorProto, length: int, model: Path | None) -> bytes:
    """The `length` bytes of a tensor that is stored outside the model's file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    subject = f"the data of {tensor.name!r}"
    if model is None:
        raise ty.FileError(f"{subject} is in another file: load the model by its path")
    path = _located(entries.get("location", ""), model, subject)
    offset = _count(entries.get("offset", "0"), f"the offset of {subject}")
    stated = _count(entries.get("length", str(length)), f"the length of {subject}")
    if stated != length:
        raise ty.FileError(f"{subject} is given as {stated} bytes, and its shape needs {length}")
    if offset + length > (size := _size_of(path)):
        raise ty.FileError(f"{subject} ends at byte {offset + length} of {path}, which has {size}")
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise _unreadable(path, error) from None


def _count(text: str | bytes, subject: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise ty.FileError(f"{subject} is {text!r}, which is not a count of bytes")
    return int(text)


def _located(location: str | bytes, model: Path, subject: str) -> Path:
    if not isinstance(location, str) or not location or "\0" in location:
        raise ty.FileError(f"{subject} is in {location!r}, which is not the name of a file")
    # A model written on one system must not leave its folder on the other.
    forms = (PurePosixPath(location), PureWindowsPath(location))
    if any(form.anchor or ".." in form.parts for form in forms):
        raise ty.FileError(f"{subject} is in {location!r}, which is outside the model's folder")
    folder, target = _real(model.parent), _real(model.parent / location)
    if not (target.is_relative_to(folder) or target.parent == _blobs_of(model)):
        raise ty.FileError(
            f"{subject} is in {location!r}, which is a link that leads out of the model's folder"
        )
    return target


def _blobs_of(model: Path) -> Path | None:
    """Where the files really are, if the model is in a snapshot in Hugging Face's cache."""
    store = _real(model).parent
    is_cached = _real(model.parent).is_relative_to(store.parent / "snapshots")
    return store if is_cached and store.name == "blobs" else None


def _real(path: Path) -> Path:
    # Unlike `Path.resolve`, this leaves a loop of links to be reported when the file is opened.
    return Path(os.path.realpath(path))


def _size_of(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a plain file"
        raise ty.FileError(f"cannot read {path}: it is {kind}")
    return status.st_size


def _mapped(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> ty.FileError:
    return ty.FileError(f"cannot read {path}: {(error.strerror or '').lower()}")
