"""What a library written for the array API standard may ask about this one."""

from __future__ import annotations

from tarry.core import device as devices
from tarry.core import dtypes
from tarry.core.device import Device
from tarry.core.dtypes import DType
from tarry.core.options import current
from tarry.frontend import arguments, datatypes
from tarry.frontend.arguments import DeviceLike

_STANDARD = tuple(each for each in dtypes.ALL if not (each.is_narrow_float or each.is_packed))


class NamespaceInfo:
    def capabilities(self) -> dict[str, bool | int]:
        """Which optional parts of the standard there are."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": arguments.MAX_RANK,
        }

    def default_device(self) -> Device:
        """Where a new tensor goes, under the present options."""
        return current().device

    def devices(self) -> tuple[Device, ...]:
        """Every device."""
        return tuple(devices.BY_NAME.values())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """The dtype of each kind that Python's numbers get, under the present options."""
        arguments.device(device)
        return {
            "real floating": current().default_float,
            "complex floating": current().default_float.complex,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: DeviceLike = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The dtypes that the standard names, or those of some kinds. Tarry has more."""
        arguments.device(device)
        return {
            each.name: each for each in _STANDARD if kind is None or datatypes.isdtype(each, kind)
        }


def __array_namespace_info__() -> NamespaceInfo:
    """The standard's inspection API: capabilities, devices, dtypes and their defaults.

    >>> ty.__array_namespace_info__().default_dtypes()["real floating"]
    float32
    """
    return NamespaceInfo()
