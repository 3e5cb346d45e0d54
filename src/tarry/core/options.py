"""Settings: for the process, and overridden for a stretch of one thread or async task."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_args

from tarry.core.device import CPU, Device
from tarry.core.dtypes import FLOATS, QUANTIZED, DType, float32
from tarry.core.errors import ArgumentError, DeviceError

Promotion = Literal["standard", "torch", "strict"]

MAX_THREADS = 1024


class Options(NamedTuple):
    eager: bool = False
    fuse: bool = True
    promotion: Promotion = "standard"
    default_float: DType = float32
    threads: int = 1
    device: Device = CPU
    capture_source: bool = True
    tf32: bool = False

    def changed(self, changes: Changes) -> Options:
        checked = {name: _checked(name, value) for name, value in changes.items()}
        return _interned(self._replace(**checked))


@lru_cache(maxsize=256)
def _interned(settings: Options) -> Options:
    """One object for equal settings, so that caches can go by its id."""
    return settings


class Changes(TypedDict, total=False):
    eager: bool
    fuse: bool
    promotion: Promotion
    default_float: DType
    threads: int
    device: Device | str
    capture_source: bool
    tf32: bool


def _checked(name: str, value: Any) -> Any:
    if name not in Options._fields:
        raise ArgumentError(f"there is no option {name!r}: use {', '.join(Options._fields)}")
    if name == "device":
        return Device.of(value)
    if name == "promotion":
        is_valid, wanted = value in get_args(Promotion), "'standard', 'torch' or 'strict'"
    elif name == "default_float":
        is_valid = any(value is each for each in FLOATS if each not in QUANTIZED)
        wanted = "a float dtype of 16 bits or more, such as ty.float64"
    elif name == "threads":
        is_valid = type(value) is int and 1 <= value <= MAX_THREADS
        wanted = f"a whole number from 1 to {MAX_THREADS}"
    else:
        is_valid, wanted = type(value) is bool, "True or False"
    if not is_valid:
        raise ArgumentError(f"the option {name} must be {wanted}, not {value!r}")
    return value


def _from_environment() -> Options:
    if text := os.environ.get("TARRY_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
            raise ArgumentError(
                f"TARRY_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}"
            )
        threads = int(text)
    elif hasattr(os, "sched_getaffinity"):
        threads = len(os.sched_getaffinity(0))
    else:
        threads = os.cpu_count() or 1
    try:
        device = Device.of(os.environ.get("TARRY_DEVICE", "").strip().lower() or CPU)
    except DeviceError as error:
        raise DeviceError(f"TARRY_DEVICE is wrong: {error.message}") from None
    return _interned(Options(threads=threads, device=device))


# Read from the environment at first use, so that a bad variable does not break `import tarry`.
_process: Options | None = None
_overridden: ContextVar[Options | None] = ContextVar("tarry.options", default=None)


def _of_process() -> Options:
    global _process
    if _process is None:
        _process = _from_environment()
    return _process


def current() -> Options:
    return _overridden.get() or _process or _of_process()


@contextmanager
def options(**changes: Unpack[Changes]) -> Iterator[Options]:
    """Change settings inside a `with` block, for this thread or async task alone.

    - `eager`: run each operation at its line, for debugging.
    - `fuse`: let operations share a kernel.
    - `promotion`: "standard", "torch" or "strict".
    - `default_float`: the dtype that Python floats give.
    - `threads`: how many threads a kernel may use.
    - `device`: where new tensors are placed.
    - `capture_source`: note the line that makes each tensor, for error messages.
    - `tf32`: let a GPU round the factors of float32 matrix products to TensorFloat-32.

    >>> with ty.options(default_float=ty.float64):
    ...     ty.asarray(0.5).dtype
    float64
    """
    settings = current().changed(changes)
    token = _overridden.set(settings)
    try:
        yield settings
    finally:
        _overridden.reset(token)


def configure(**changes: Unpack[Changes]) -> None:
    """Change settings for the whole process. An open `options` block keeps its own.

    >>> ty.configure(promotion="standard")
    """
    global _process
    _process = _of_process().changed(changes)
