"""Compiled code on disk, shared by all of one user's processes.

There are no locks and no index. Each entry is one checksummed file that is renamed into place,
and whatever goes wrong is a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

LIMIT_BYTES = 256 << 20
# Entries are spread over folders by the first two digits of their keys. Each folder has an equal
# share of the limit, so that a write need only look at a few hundred files.
_SHARDS = 256
# An entry that only names another is too small for the limit on bytes to hold their number down.
FILES_PER_SHARD = 512
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A key, or the temporary file that is written before it is renamed to one.
_NAME = re.compile(r"[0-9a-f]+(\w+\.partial)?")


def default_folder() -> Path:
    if folder := os.environ.get("TARRY_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    import platformdirs  # Deferred: importing it takes longer than a kernel takes to load.

    return platformdirs.user_cache_path("tarry", appauthor=False)


class DiskCache:
    """A `CodeStore` in a folder. Its keys are hex digests."""

    def __init__(self, folder: Path, limit: int = LIMIT_BYTES) -> None:
        self.folder = folder
        self._kernels = folder / "kernels"
        self._share = limit // _SHARDS

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                checksum, code = file.read(_CHECKSUM_BYTES), file.read(self._share)
        except OSError:
            return None
        if checksum != _checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # The least recently used entries are the first to go.
        return code

    def put(self, key: str, code: bytes) -> None:
        path, entry = self._path(key), _checksum(key, code) + code
        if len(entry) > self._share:
            return
        with contextlib.suppress(OSError):
            for folder in (self.folder, self._kernels, path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _trim(path.parent, self._share - len(entry))
            descriptor, temporary = tempfile.mkstemp(".partial", key, path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(entry)
                os.replace(temporary, path)
            finally:
                Path(temporary).unlink(missing_ok=True)

    def usage(self) -> tuple[int, int]:
        """The number of files, and their bytes."""
        sizes = [size for shard in self._shards() for _, size, _ in _files(shard)]
        return len(sizes), sum(sizes)

    def clear(self) -> tuple[int, int]:
        """Remove the cache's own files and no others. Returns their number and their bytes."""
        files = size = 0
        for shard in self._shards():
            for _, nbytes, path in _files(shard):
                with contextlib.suppress(OSError):
                    os.unlink(path)
                    files, size = files + 1, size + nbytes
        return files, size

    def _shards(self) -> Iterator[Path]:
        return self._kernels.glob("[0-9a-f][0-9a-f]")

    def _path(self, key: str) -> Path:
        return self._kernels / key[:2] / key


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written the file, which is about to be executed."""
    if not hasattr(os, "geteuid"):
        return True  # Windows keeps the user's cache folder private by its access list.
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _files(shard: Path) -> list[tuple[int, int, str]]:
    """The time of last use, the size and the path of each of the cache's files in `shard`."""
    found = []
    with contextlib.suppress(OSError), os.scandir(shard) as entries:
        for entry in entries:
            # Another process may remove a file at any moment.
            with contextlib.suppress(OSError):
                if entry.name.startswith(shard.name) and _NAME.fullmatch(entry.name):
                    status = entry.stat()
                    found.append((status.st_mtime_ns, status.st_size, entry.path))
    return found


def _trim(shard: Path, limit: int) -> None:
    total = 0
    for count, (_, size, path) in enumerate(sorted(_files(shard), reverse=True), 1):
        total += size
        if total > limit or count >= FILES_PER_SHARD:
            Path(path).unlink(missing_ok=True)
