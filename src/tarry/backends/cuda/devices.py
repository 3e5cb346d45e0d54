"""The GPUs that this process has started. Nothing of CUDA's is imported until one is asked for."""

from __future__ import annotations

import importlib
import os
import threading
from typing import TYPE_CHECKING

from tarry.core.device import Device, ordinal_of
from tarry.core.errors import DeviceError

if TYPE_CHECKING:
    from tarry.backends.cuda.gpu import Gpu

started: dict[Device, Gpu] = {}
is_inherited = False
"""Whether this process was forked from one that had started the driver, which is then unusable."""

_is_driver_started = False
_lock = threading.RLock()


def _after_fork() -> None:
    global is_inherited, _lock
    is_inherited, _lock = _is_driver_started, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def fork_error() -> DeviceError:
    return DeviceError(
        "CUDA cannot be used in a process that was forked from one that had used it: start "
        "processes with multiprocessing's 'spawn' or 'forkserver' method"
    )


def count() -> int:
    """How many GPUs there are. If there are none it raises, and says why."""
    global _is_driver_started
    if is_inherited:
        raise fork_error()
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError(
            "the device cuda needs cuda-bindings, which is not installed: pip install 'tarry[cuda]'"
        ) from None
    from tarry.backends.cuda import driver

    found = driver.start()
    _is_driver_started = True
    return found


def describe() -> dict[str, str]:
    """Labelled facts of the driver and each GPU. It makes no context, and so takes no memory."""
    found = count()
    from tarry.backends.cuda import driver, nvrtc

    facts = {"cuda": f"driver {driver.version()}, NVRTC {nvrtc.version()}"}
    for ordinal in range(found):
        name, architecture, memory = driver.facts_of(ordinal)
        facts[f"cuda:{ordinal}"] = f"{name}, sm_{architecture}, {memory / 2**30:.1f} GiB"
    return facts


def gpu_of(device: Device) -> Gpu:
    if device not in started:
        with _lock:
            if device not in started:
                started[device] = _start(device)
    return started[device]


def _start(device: Device) -> Gpu:
    if ordinal_of(device) >= (found := count()):
        known = f"{found} GPUs, cuda:0 to cuda:{found - 1}" if found > 1 else "one GPU, cuda:0"
        raise DeviceError(f"there is no device {device}: this process sees {known}")
    from tarry.backends.cuda.gpu import Gpu

    return Gpu(device)


def wait() -> None:
    """Until every GPU has finished the work that Tarry has given it."""
    for gpu in [] if is_inherited else list(started.values()):
        gpu.wait()
