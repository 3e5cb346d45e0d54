"""Facts about this installation and this machine."""

from __future__ import annotations

from tarry.core import options
from tarry.core.errors import TarryError
from tarry.runtime.backends import KINDS


def describe() -> dict[str, str]:
    """Labelled facts, in the order to show them."""
    # Deferred, as in `runtime.backends`: these bring in LLVM and the file system's helpers.
    from tarry.backends.cpu.target import host_target
    from tarry.runtime.disk_cache import LIMIT_BYTES, DiskCache, default_folder

    target, cache = host_target(), DiskCache(default_folder())
    files, size = cache.usage()
    return {
        "target": f"{target.triple} ({target.cpu})",
        "vector width": f"{target.vector_bits} bits",
        "threads": str(options.current().threads),
        "back ends": ", ".join(KINDS),
        **_gpus(),
        "cache folder": str(cache.folder),
        "cache size": f"{size / 2**20:.1f} of {LIMIT_BYTES >> 20} MiB, {files} kernels",
    }


def _gpus() -> dict[str, str]:
    from tarry.backends.cuda import devices

    try:
        return devices.describe()
    except TarryError as error:
        return {"cuda": f"unavailable: {error.message}"}
