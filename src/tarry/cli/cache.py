"""`tarry cache`: show or clear the compiled kernels on disk."""

from __future__ import annotations

import argparse

from tarry.cli.terminal import count, write
from tarry.runtime.disk_cache import LIMIT_BYTES, DiskCache, default_folder

SUMMARY = "show or clear the cache of compiled kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def run(options: argparse.Namespace) -> None:
    cache = DiskCache(default_folder())
    if options.action == "clear":
        files, size = cache.clear()
        write(f"removed {count(files, 'file')}, {_mebibytes(size)}, from {cache.folder}\n")
        if left := cache.usage()[0]:
            write(f"{count(left, 'file')} could not be removed, or came meanwhile\n")
    else:
        files, size = cache.usage()
        write(
            f"folder  {cache.folder}\nfiles   {files}\n"
            f"size    {_mebibytes(size)}\nlimit   {_mebibytes(LIMIT_BYTES)}\n"
        )


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):.2f} MiB"
