"""The most memory that a stretch of code takes, as Linux counts it."""

import ctypes
import gc
from pathlib import Path

_PROCESS = Path("/proc/self")
_RESET_PEAK = "5"


def _resident(field: str) -> int:
    lines = (_PROCESS / "status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


class Peak:
    """Watches the process's resident memory from the moment that it is made."""

    def __init__(self) -> None:
        self._baseline = None
        gc.collect()
        if (_PROCESS / "clear_refs").exists():
            # Memory that glibc has kept could otherwise be used again without being counted.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            (_PROCESS / "clear_refs").write_text(_RESET_PEAK)
            self._baseline = _resident("VmRSS")

    def growth(self) -> int | None:
        """Bytes from the start to the highest point so far, or None on another system."""
        return None if self._baseline is None else max(0, _resident("VmHWM") - self._baseline)


def highest() -> int | None:
    """The most bytes that the process has held, mapped files included. None on another system."""
    return _resident("VmHWM") if (_PROCESS / "status").exists() else None
