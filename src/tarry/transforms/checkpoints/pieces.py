"""Pieces: the blocks that shards are cut into, each with a checksum of its own.

A reader takes only those that overlap what it needs, whichever way it splits the tensor, and can
still check every byte that it uses.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tarry.core.buffer import Buffer
from tarry.core.dtypes import DType, bool_
from tarry.core.errors import FileError
from tarry.ir import build
from tarry.ir.file_form import require, typed
from tarry.transforms import archive
from tarry.transforms.checkpoints.folder import shard_file

PIECE_BYTES = 4 << 20
# A file is put together in memory, so this is what a save needs beyond the tensors themselves.
FILE_BYTES = 256 << 20

Index: TypeAlias = tuple[slice, ...]


class Piece(NamedTuple):
    file: str
    key: str
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    crc32: int


def whole(shape: Sequence[int]) -> Index:
    return tuple(slice(0, size) for size in shape)


def cut(array: NDArray[Any], dtype: DType) -> Iterator[tuple[tuple[int, ...], NDArray[Any]]]:
    """Blocks and where they start. Halving the longest axis makes them as square as can be."""
    pending = [((0,) * array.ndim, array)] if array.size else []
    while pending:
        starts, block = pending.pop()
        if block.size == 1 or dtype.nbytes(block.size) <= PIECE_BYTES:
            yield starts, block
            continue
        axis = block.shape.index(max(block.shape))
        first, second = np.array_split(block, 2, axis)
        later = (*starts[:axis], starts[axis] + first.shape[axis], *starts[axis + 1 :])
        pending += [(later, second), (starts, first)]


def checksum(buffer: Buffer, so_far: int = 0) -> int:
    return zlib.crc32(np.asarray(buffer).data, so_far)


def packed(block: NDArray[Any], dtype: DType) -> Buffer:
    return Buffer.copy_of(block.astype(dtype.numpy, copy=False), dtype)


class Writer:
    """One process's files. Each is also a tree that `ty.load` opens."""

    def __init__(self, shards: Path, rank: int) -> None:
        self._shards, self._rank = shards, rank
        self._arrays: dict[str, archive.Array] = {}
        self._entries: list[Any] = []
        self._bytes = 0
        self.files: dict[str, int] = {}
        """The size of each that has been written."""

    def add(self, name: str, index: Index, array: NDArray[Any], dtype: DType) -> list[Piece]:
        pieces = []
        for offsets, block in cut(array, dtype):
            starts = tuple(part.start + offset for part, offset in zip(index, offsets))
            spans = ",".join(f"{start}:{start + size}" for start, size in zip(starts, block.shape))
            buffer = packed(block, dtype)
            data = build.data(buffer, block.shape, dtype)
            entry = archive.put(self._arrays, f"{name}[{spans}]", data, dtype)
            self._entries.append([entry["tensor"], entry])
            pieces.append(Piece(self._file, entry["tensor"], starts, block.shape, checksum(buffer)))
            self._bytes += buffer.nbytes
            if self._bytes >= FILE_BYTES:
                self.flush()
        return pieces

    @property
    def _file(self) -> str:
        return shard_file(self._rank, len(self.files))

    def flush(self) -> None:
        if self._arrays:
            path = self._shards / self._file
            archive.write(path, "tree", {"tree": {"dict": self._entries}}, self._arrays)
            self.files[path.name] = path.stat().st_size
            self._arrays, self._entries, self._bytes = {}, [], 0


def decoded(entries: Any, shape: tuple[int, ...]) -> list[Piece]:
    """A tensor's pieces from the index's JSON."""
    pieces = []
    for file, key, starts, sizes, crc32 in typed(entries, list):
        starts, sizes = archive.checked_shape(starts), archive.checked_shape(sizes)
        is_inside = len(starts) == len(sizes) == len(shape) and all(
            start + size <= limit for start, size, limit in zip(starts, sizes, shape)
        )
        require(is_inside, "a piece lies outside its tensor")
        pieces.append(Piece(typed(file, str), typed(key, str), starts, sizes, crc32))
    total = sum(math.prod(piece.shape) for piece in pieces)
    require(total == math.prod(shape), "the pieces of a tensor do not add up to it")
    return pieces


class _Place(NamedTuple):
    offset: int
    layout: tuple[tuple[int, ...], DType]


class Reader:
    def __init__(self, shards: Path) -> None:
        self._shards = shards
        self._places: dict[str, dict[str, _Place]] = {}

    def read(self, pieces: Sequence[Piece], index: Index, dtype: DType) -> Buffer:
        """The part of a tensor at `index`, in row-major order."""
        shape = tuple(part.stop - part.start for part in index)
        # Their headers vouch for them before any memory is spent on what the index claims.
        needed = [
            (piece, self._offset(piece, dtype), overlap)
            for piece in pieces
            if (overlap := _overlap(piece, index))
        ]
        if len(needed) == 1 and needed[0][0].shape == shape and needed[0][2][0] == whole(shape):
            return self._fetch(*needed[0][:2], dtype)
        buffer = Buffer.allocate(dtype.nbytes(math.prod(shape)))
        np.asarray(buffer).fill(0)
        out = np.zeros(shape, dtype.numpy) if dtype.is_packed else buffer.array(shape, dtype)
        for piece, offset, (target, source) in needed:
            out[target] = self._fetch(piece, offset, dtype).array(piece.shape, dtype)[source]
        return Buffer.copy_of(out, dtype) if dtype.is_packed else buffer

    def _offset(self, piece: Piece, dtype: DType) -> int:
        if piece.file not in self._places:
            self._places[piece.file] = _places(self._shards / piece.file)
        place = self._places[piece.file].get(piece.key)
        if place is None or place.layout != archive.as_stored(piece.shape, dtype):
            raise FileError(
                f"{self._shards / piece.file} is damaged, or is from another checkpoint: it does "
                f"not hold {piece.key} as {dtype}"
            )
        return place.offset

    def _fetch(self, piece: Piece, offset: int, dtype: DType) -> Buffer:
        path = self._shards / piece.file
        buffer = Buffer.allocate(dtype.nbytes(math.prod(piece.shape)))
        memory = np.asarray(buffer)
        with open(path, "rb") as file:
            file.seek(offset)
            count = file.readinto(memory.data)
        if count != buffer.nbytes or checksum(buffer) != piece.crc32:
            raise FileError(
                f"{path} is damaged, or is from another checkpoint: the checksum of {piece.key} "
                "does not match"
            )
        if dtype is bool_:  # Kernels take a bool to be 0 or 1.
            np.minimum(memory, 1, out=memory)
        return buffer


def _overlap(piece: Piece, index: Index) -> tuple[Index, Index] | None:
    """What the two share, counted from the start of `index` and from that of the piece."""
    target, source = [], []
    for part, start, size in zip(index, piece.starts, piece.shape):
        low, high = max(part.start, start), min(part.stop, start + size)
        if low >= high:
            return None
        target.append(slice(low - part.start, high - part.start))
        source.append(slice(low - start, high - start))
    return tuple(target), tuple(source)


def _places(path: Path) -> dict[str, _Place]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy", backend="pread") as opened, archive.decoding(path):
            layouts = {key: archive.layout(opened.get_slice(key)) for key in opened.offset_keys()}
    except SafetensorError as error:
        raise FileError(f"{path} is cut off, damaged or not safetensors ({error})") from None
    # safetensors has checked that the tensors fill the end of the file with no gaps.
    offset, places = os.stat(path).st_size, {}
    for key, (shape, dtype) in reversed(layouts.items()):
        offset -= dtype.nbytes(math.prod(shape))
        places[key] = _Place(offset, (shape, dtype))
    return places
