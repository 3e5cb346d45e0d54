"""Meshes of devices, and how a tensor is spread over one."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from tarry.core.device import Device
from tarry.core.errors import ArgumentError, DeviceError, DTypeError

Names: TypeAlias = tuple[str, ...]
Entry: TypeAlias = str | Sequence[str] | None
"""The axes of a mesh that split one axis of a tensor, from the coarsest to the finest."""

# A larger sharding prints without its grid.
MOST_DEVICES_DRAWN = 64


class _Value:
    """Unchangeable, and compared by its parts. A dataclass would be taken apart by `compile`."""

    __slots__: tuple[str, ...] = ()

    def _parts(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__slots__])

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__.lower()} cannot be changed")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._parts() == self._parts()

    def __hash__(self) -> int:
        return hash(self._parts())


class Mesh(_Value):
    """The first devices of an XLA platform, as a grid with named axes. The last varies fastest.

    >>> mesh = ty.Mesh({"data": 2, "model": 4})
    >>> mesh.size, mesh.axes["model"]
    (8, 4)
    """

    __slots__ = ("_axes", "device")
    _axes: tuple[tuple[str, int], ...]
    device: Device
    """The device of the tensors that are sharded over it."""

    def __init__(self, axes: Mapping[str, int], device: Device | str = "xla") -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise DTypeError(
                f"a mesh takes the name and size of each axis, as in {{'data': 4}}, not {axes!r}"
            )
        for name, size in axes.items():
            if not isinstance(name, str) or not name:
                raise DTypeError(f"the name of a mesh's axis is a string, not {name!r}")
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
                raise ArgumentError(
                    f"the size of the mesh's axis {name!r} must be an integer, at least 1, "
                    f"not {size!r}"
                )
        if Device.of(device).kind != "xla":
            raise DeviceError(f"a mesh is made of xla devices, not of {device}")
        object.__setattr__(self, "_axes", tuple((name, int(size)) for name, size in axes.items()))
        object.__setattr__(self, "device", Device.of(device))

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(self._axes)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.axes.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.axes, self.device)

    def __repr__(self) -> str:
        where = "" if str(self.device) == "xla" else f", device={str(self.device)!r}"
        return f"Mesh({self.axes}{where})"


mapped_mesh: ContextVar[Mesh | None] = ContextVar("tarry.mapped_mesh", default=None)
"""The mesh of the function for `shard_map` that is running."""


def axis_names(mesh: Mesh, entry: Any) -> Names:
    """None, a name or a sequence of names as a tuple, if the mesh has them all."""
    names = () if entry is None else tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)
    for place, name in enumerate(names):
        if not isinstance(name, str) or name not in mesh.axes:
            known = ", ".join(map(repr, mesh.axes))
            raise ArgumentError(f"the mesh has no axis {name!r}: its axes are {known}")
        if name in names[:place]:
            raise ArgumentError(f"the mesh's axis {name!r} is named twice")
    return names


def count_along(mesh: Mesh, names: Names) -> int:
    return math.prod(mesh.axes[name] for name in names)


def position_along(mesh: Mesh, names: Names, device: int) -> int:
    """Where a device comes among those that differ from it only along these axes."""
    axes, coordinates, position = mesh.axes, {}, 0
    for name in reversed(axes):
        device, coordinates[name] = divmod(device, axes[name])
    for name in names:
        position = position * axes[name] + coordinates[name]
    return position


class Sharding(_Value):
    """Which devices hold which part of a tensor. It prints as a grid of their numbers.

    >>> ty.Sharding(ty.Mesh({"data": 2, "model": 2}), ("data", None))
    ('data', None) over Mesh({'data': 2, 'model': 2})
    +------+
    | 0, 1 |
    +------+
    | 2, 3 |
    +------+
    """

    __slots__ = ("_splits", "mesh")
    mesh: Mesh
    _splits: tuple[Names, ...]

    def __init__(self, mesh: Mesh, spec: Sequence[Entry]) -> None:
        if not isinstance(mesh, Mesh):
            raise DTypeError(f"the mesh must be a ty.Mesh, not a {type(mesh).__name__}")
        if not isinstance(spec, (tuple, list)):
            raise DTypeError(
                f"a spec is a tuple with one entry for each axis, such as ('data', None), "
                f"not {spec!r}"
            )
        splits = tuple(axis_names(mesh, entry) for entry in spec)
        axis_names(mesh, sum(splits, ()))
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "_splits", splits)

    @property
    def spec(self) -> tuple[str | Names | None, ...]:
        """For each axis of the tensor: None, the axis of the mesh that splits it, or several."""
        return tuple(names[0] if len(names) == 1 else names or None for names in self._splits)

    def index(self, device: int, shape: Sequence[int]) -> tuple[slice, ...]:
        """The part of a tensor that a device holds. The last parts may be shorter, or empty."""
        self._require_device(device)
        index = []
        for names, extent, count in zip(self._splits, shape, tile_counts(self), strict=True):
            length = -(-extent // count)
            start = length * position_along(self.mesh, names, device)
            index.append(slice(min(start, extent), min(start + length, extent)))
        return tuple(index)

    def replica(self, device: int) -> int:
        """Where a device comes among those that hold the same part, counting from 0."""
        self._require_device(device)
        return position_along(self.mesh, unused_axes(self), device)

    def _require_device(self, device: int) -> None:
        if not 0 <= device < self.mesh.size:
            raise ArgumentError(f"{self.mesh} has devices 0 to {self.mesh.size - 1}, not {device}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self.mesh, self.spec)

    def __repr__(self) -> str:
        title = f"{self.spec} over {self.mesh}"
        return "\n".join([title, *(_grid(self) if self.mesh.size <= MOST_DEVICES_DRAWN else [])])


def splits_of(sharding: Sharding) -> tuple[Names, ...]:
    """The spec, with a tuple for every entry."""
    return sharding._splits


def tile_counts(sharding: Sharding) -> tuple[int, ...]:
    return tuple(count_along(sharding.mesh, names) for names in sharding._splits)


def unused_axes(sharding: Sharding) -> Names:
    """The axes of the mesh along which a tensor is repeated."""
    used = sum(sharding._splits, ())
    return tuple(name for name in sharding.mesh.axes if name not in used)


def _grid(sharding: Sharding) -> list[str]:
    """The last axis runs across, and all the others down."""
    mesh, counts = sharding.mesh, tile_counts(sharding)
    tiles: list[list[str]] = [[] for _ in range(math.prod(counts))]
    for device in range(mesh.size):
        tiles[position_along(mesh, sum(sharding._splits, ()), device)].append(str(device))
    cells = [", ".join(devices) for devices in tiles]
    width, columns = max(map(len, cells)), counts[-1] if counts else 1
    rule = "+" + f"{'-' * (width + 2)}+" * columns
    rows = (cells[start : start + columns] for start in range(0, len(cells), columns))
    lines = (["|" + "".join(f" {cell:^{width}} |" for cell in row), rule] for row in rows)
    return [rule, *itertools.chain.from_iterable(lines)]
