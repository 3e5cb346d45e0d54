"""Devices: where a tensor's values are computed."""

from __future__ import annotations

from typing import Any

from tarry.core.errors import DeviceError


class Device:
    """Where values are computed. There is one instance of each, which its name gives.

    >>> ty.zeros(2, device="cpu").device is ty.Device("cpu")
    True
    """

    __slots__ = ("kind",)
    kind: str

    def __new__(cls, kind: Device | str) -> Device:
        return Device.of(kind)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a device cannot be changed")

    @staticmethod
    def of(device: Device | str) -> Device:
        if isinstance(device, Device):
            return device
        if isinstance(device, str) and device in BY_NAME:
            return BY_NAME[device]
        known = " and ".join(map(repr, BY_NAME))
        raise DeviceError(f"there is no device {device!r}: the devices are {known}")

    def __str__(self) -> str:
        return self.kind

    def __repr__(self) -> str:
        return f"Device({self.kind!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device.of, (self.kind,)


def _created(kind: str) -> Device:
    device = object.__new__(Device)
    object.__setattr__(device, "kind", kind)
    return device


CPU = _created("cpu")
REFERENCE = _created("reference")
BY_NAME = {device.kind: device for device in (CPU, REFERENCE)}
