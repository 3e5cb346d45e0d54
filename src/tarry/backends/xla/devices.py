"""jax's devices, and the settings under which Tarry calls it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec, SingleDeviceSharding

from tarry.backends.xla import joining
from tarry.core import processes
from tarry.core.device import Device
from tarry.core.errors import ArgumentError, DeviceError
from tarry.core.mesh import Mesh, Sharding, splits_of

MOST_CPU_DEVICES = 1024

# jax has no annotations for these.
ArrayType: Any = jax.ShapeDtypeStruct
constrained: Any = jax.lax.with_sharding_constraint

_starting = threading.Lock()


@contextmanager
def own_settings() -> Iterator[None]:
    """Settings for this thread alone, so that the user's neither change nor matter."""
    with (
        jax.core.eval_context(),  # The caller may be a function that jax is tracing.
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.set_mesh(None),
    ):
        yield


def settings_to_run() -> AbstractContextManager[Any]:
    """Enough to run a program. It is cheap unless the user is debugging."""
    config: Any = jax.config
    is_debugging = config.jax_disable_jit or jax.debug_nans.value or jax.debug_infs.value
    return own_settings() if is_debugging else jax.enable_x64(True)


def is_reading_guarded() -> bool:
    """Whether the user has asked jax to object to a transfer to the host."""
    return jax.transfer_guard_device_to_host.value not in (None, "allow")


@functools.cache
def start() -> None:
    """Whatever has to come before jax is first asked for its devices."""
    if text := os.environ.get("TARRY_XLA_CPU_DEVICES", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= MOST_CPU_DEVICES):
            raise ArgumentError(
                f"TARRY_XLA_CPU_DEVICES must be a whole number from 1 to {MOST_CPU_DEVICES}, "
                f"not {text!r}"
            )
        try:
            jax.config.update("jax_num_cpu_devices", int(text))  # type: ignore[no-untyped-call]
        except RuntimeError:
            if (count := len(jax.local_devices(backend="cpu"))) != int(text):
                raise DeviceError(
                    f"TARRY_XLA_CPU_DEVICES is {text}, but jax has already started with {count}: "
                    f"set JAX_NUM_CPU_DEVICES={text} as well"
                ) from None
    joining.join()


class Platform:
    """All the devices of one kind, in every process."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.devices = sorted(jax.devices(name), key=lambda each: (each.process_index, each.id))
        own = jax.process_index(name)
        self.local = [k for k, each in enumerate(self.devices) if each.process_index == own]
        """The numbers of this process's devices."""
        self.alone = SingleDeviceSharding(self.devices[self.local[0]])
        """Where a tensor is that is not sharded."""
        self.launching = threading.Lock()
        """Two threads' programs must reach every device in one order, or collectives deadlock."""
        self._meshes: dict[Mesh, jax.sharding.Mesh] = {}

    def mesh(self, mesh: Mesh) -> jax.sharding.Mesh:
        if mesh not in self._meshes:
            self._require_room(mesh)
            grid = np.array(self.devices[: mesh.size]).reshape(tuple(mesh.axes.values()))
            kinds = (AxisType.Auto,) * grid.ndim
            self._meshes[mesh] = jax.sharding.Mesh(grid, tuple(mesh.axes), axis_types=kinds)
        return self._meshes[mesh]

    def _require_room(self, mesh: Mesh) -> None:
        count = len(self.devices)
        if mesh.size != count and len(self.local) < count:
            raise DeviceError(
                f"{mesh} has {mesh.size} devices, and the {processes.process_count()} processes "
                f"have {count}: a mesh over several processes must use them all"
            )
        if mesh.size > count:
            advice = f": set TARRY_XLA_CPU_DEVICES={mesh.size} before starting, for virtual ones"
            raise DeviceError(
                f"{mesh} needs {mesh.size} devices, and jax has {count} on {self.name}"
                + (advice if self.name == "cpu" else "")
            )

    def local_devices(self, mesh: Mesh) -> list[int]:
        return [number for number in self.local if number < mesh.size]

    def named(self, sharding: Sharding) -> NamedSharding:
        return NamedSharding(self.mesh(sharding.mesh), partition_spec(sharding))

    def everywhere(self, mesh: Mesh | None) -> jax.sharding.Sharding:
        """A whole copy on each device of a mesh, or on the one device if there is none."""
        return self.alone if mesh is None else NamedSharding(self.mesh(mesh), _spec())

    def stacked(self, mesh: Mesh) -> NamedSharding:
        """For the values of per-shard code: a first axis with one row on each device."""
        return NamedSharding(self.mesh(mesh), _spec(tuple(mesh.axes)))


def partition_spec(sharding: Sharding) -> PartitionSpec:
    return _spec(*[names or None for names in splits_of(sharding)])


def _spec(*entries: Any) -> PartitionSpec:
    return PartitionSpec(*entries)  # type: ignore[no-untyped-call]


_platform_named = functools.cache(Platform)


@functools.cache
def platform_of(device: Device) -> Platform:
    name = str(device).partition(":")[2]
    with _starting:
        start()
        try:
            # Several names may lead to one platform, whose tensors can then be shared.
            return _platform_named(jax.devices(name or None)[0].platform)
        except RuntimeError as error:
            raise DeviceError(f"jax cannot use the device {device}: {error}") from None
