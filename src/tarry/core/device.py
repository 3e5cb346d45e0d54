"""Devices: where a tensor's values are computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tarry.core.errors import DeviceError


@dataclass(frozen=True, eq=False, repr=False)
class Device:
    """There is one instance of each: get it from `Device.of`."""

    kind: str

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


CPU = Device("cpu")
REFERENCE = Device("reference")
BY_NAME = {device.kind: device for device in (CPU, REFERENCE)}
