"""The back end of each kind of device, made when it is first needed."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tarry.backends.protocol import Backend
from tarry.core.device import Device
from tarry.core.errors import DeviceError
from tarry.ir.graph import Graph
from tarry.ir.verify import verify
from tarry.passes.native import to_native
from tarry.passes.simplify import simplify

if TYPE_CHECKING:
    from tarry.backends.xla.backend import XlaBackend

# The imports below are deferred: a back end brings its compiler, and `import tarry` must be quick.


def _cpu(device: Device) -> Backend:
    from tarry.backends.cpu.backend import CpuBackend
    from tarry.runtime.disk_cache import DiskCache, default_folder

    return CpuBackend(DiskCache(default_folder()))


def _cuda(device: Device) -> Backend:
    from tarry.backends.cuda.backend import CudaBackend
    from tarry.runtime.disk_cache import DiskCache, default_folder

    return CudaBackend(device, DiskCache(default_folder()))


def _reference(device: Device) -> Backend:
    from tarry.backends.reference.backend import ReferenceBackend

    return ReferenceBackend()


def _xla(device: Device) -> Backend:
    if importlib.util.find_spec("jax") is None:
        raise DeviceError(
            f"the device {device} needs jax, which is not installed: pip install 'tarry[xla]'"
        )
    from tarry.backends.xla.backend import XlaBackend

    return XlaBackend(device)


def identity_checker(
    dicts: Sequence[tuple[dict[Any, Any], Sequence[Any]]],
    name: str,
    holders: Sequence[tuple[Any, Any]],
) -> Callable[[], bool]:
    """`identities.checker`. It concerns the host's objects, whichever device is in use."""
    from tarry.backends.cpu.identities import checker

    return checker(dicts, name, holders)


class Kind(NamedTuple):
    make: Callable[[Device], Backend]
    stages: tuple[str, ...]
    """What its back end can explain."""
    passes: tuple[Callable[[Graph], Graph], ...] = ()
    """Rewrites, in order, of what its back end cannot compute. Each keeps a graph simple."""


KINDS = {
    "cpu": Kind(_cpu, ("kernels", "html", "llvm", "asm"), passes=(to_native,)),
    "cuda": Kind(_cuda, ("kernels", "html", "cuda"), passes=(to_native,)),
    "reference": Kind(_reference, ()),
    "xla": Kind(_xla, ("stablehlo", "hlo")),
}

_made: dict[str, Backend] = {}


def backend_for(device: Device) -> Backend:
    if (name := str(device)) not in _made:
        # Threads that race here all go on with the one that was stored first.
        _made.setdefault(name, KINDS[device.kind].make(device))
    return _made[name]


def wait_for_gpus() -> None:
    """Other back ends have finished when they return."""
    if devices := sys.modules.get("tarry.backends.cuda.devices"):
        devices.wait()


def xla_backend(device: Device) -> XlaBackend:
    return cast("XlaBackend", backend_for(device))


def lower(graph: Graph, device: Device) -> Graph:
    """A graph with no index checks or host nodes, as the device's back end receives it."""
    lowered = simplify(graph)
    for rewrite in KINDS[device.kind].passes:
        lowered = rewrite(lowered)
    verify(lowered)
    return lowered
