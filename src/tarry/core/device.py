"""Devices: where a tensor's values are computed."""

from __future__ import annotations

import re
from typing import Any

from tarry.core.errors import DeviceError


class Device:
    """Where values are computed. There is one instance of each, which its name gives.

    "cuda:1" or "gpu:1" is the second NVIDIA GPU, and "cuda" or "gpu" is the first. "xla" is jax's
    default platform, and "xla:cpu", "xla:gpu" or "xla:tpu" is that one.

    >>> ty.zeros(2, device="cpu").device is ty.Device("cpu")
    True
    """

    __slots__ = ("_name", "_ordinal", "kind")
    _name: str
    _ordinal: int
    kind: str

    def __new__(cls, kind: Device | str) -> Device:
        return Device.of(kind)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a device cannot be changed")

    @staticmethod
    def of(device: Device | str) -> Device:
        if isinstance(device, Device):
            return device
        if isinstance(device, str):
            if device in BY_NAME:
                return BY_NAME[device]
            if _XLA_NAME.fullmatch(device):
                return _named.setdefault(device, _created(device))
            if match := _CUDA_NAME.fullmatch(device):
                name = f"cuda:{(ordinal := int(match[1] or 0))}"
                return _named.get(name) or _named.setdefault(name, _created(name, ordinal))
        known = ", ".join(map(repr, BY_NAME))
        raise DeviceError(
            f"there is no device {device!r}: the devices are {known}, 'cuda' with or without a "
            "number, as in 'cuda:1', and 'xla' with or without a platform, as in 'xla:cpu'"
        )

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device.of, (self._name,)


def ordinal_of(device: Device) -> int:
    """Which of the GPUs that the process sees it is."""
    return device._ordinal


def _created(name: str, ordinal: int = 0) -> Device:
    device = object.__new__(Device)
    object.__setattr__(device, "_ordinal", ordinal)
    object.__setattr__(device, "_name", name)
    object.__setattr__(device, "kind", name.partition(":")[0])
    return device


CPU = _created("cpu")
REFERENCE = _created("reference")
BY_NAME = {device.kind: device for device in (CPU, REFERENCE)}
"""The devices that every installation has."""

# Which platforms and GPUs there are is for jax and the driver to say, when one is first used.
_XLA_NAME = re.compile("xla(:[a-z][a-z0-9_]*)?")
XLA = _created("xla")
_CUDA_NAME = re.compile("(?:cuda|gpu)(?::([0-9]{1,4}))?")
CUDA = _created("cuda:0")
_named = {"xla": XLA, "cuda:0": CUDA}
