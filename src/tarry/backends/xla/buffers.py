"""Tensors' values as jax arrays, and their way to and from the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import jax
import numpy as np
from numpy.typing import NDArray

from tarry.backends.xla import communication
from tarry.backends.xla.devices import Platform, is_reading_guarded, own_settings
from tarry.backends.xla.elements import held_as
from tarry.core.buffer import Buffer
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import DType
from tarry.core.errors import TraceError
from tarry.core.mesh import Mesh, Sharding, tile_counts
from tarry.core.metrics import counters

Extents: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice, ...]

_layouts: WeakValueDictionary[tuple[Any, ...], Layout] = WeakValueDictionary()


class Layout:
    """How a value lies on the devices. Equal layouts are one object, so that keys are cheap."""

    platform: Platform
    shape: Extents
    dtype: DType
    mesh: Mesh | None
    """With no sharding, a mesh only says that each of its devices happens to have a copy."""
    sharding: Sharding | None
    is_per_shard: bool
    """Whether it is a value of per-shard code. The array then has a row for each device."""

    @staticmethod
    def of(
        platform: Platform,
        shape: Extents,
        dtype: DType,
        where: Sharding | Mesh | None = None,
        is_per_shard: bool = False,
    ) -> Layout:
        made = Layout()
        made.platform, made.shape, made.dtype = platform, shape, dtype
        made.mesh = where.mesh if isinstance(where, Sharding) else where
        made.sharding = where if isinstance(where, Sharding) else None
        made.is_per_shard = is_per_shard
        return _layouts.setdefault((platform, shape, dtype, where, is_per_shard), made)

    @functools.cached_property
    def nbytes(self) -> int:
        return int(self.dtype.nbytes(math.prod(self.shape)))

    @functools.cached_property
    def is_spread(self) -> bool:
        """Whether a program that reads it has to run on its mesh."""
        return self.is_per_shard or self.sharding is not None

    @functools.cached_property
    def is_split(self) -> bool:
        return self.sharding is not None and math.prod(tile_counts(self.sharding)) > 1

    @functools.cached_property
    def has_remote_parts(self) -> bool:
        """Whether some process lacks a part. All must agree, since all then gather it together."""
        if self.sharding is None or len(self.platform.local) == len(self.platform.devices):
            return False
        held: dict[int, set[Any]] = {}
        for number, device in enumerate(self.platform.devices):
            part = _ends(self.sharding.index(number, self.shape))
            held.setdefault(device.process_index, set()).add(part)
        return min(map(len, held.values())) < len(set().union(*held.values()))

    @functools.cached_property
    def array_shape(self) -> Extents:
        """XLA's inputs and outputs must divide evenly over the devices, so they are padded."""
        if self.is_per_shard and self.mesh:
            return (self.mesh.size, *self.shape)
        if self.sharding is None:
            return self.shape
        pairs = zip(self.shape, tile_counts(self.sharding))
        return tuple(extent + -extent % count for extent, count in pairs)

    @functools.cached_property
    def placement(self) -> jax.sharding.Sharding:
        if self.is_per_shard and self.mesh:
            return self.platform.stacked(self.mesh)
        if self.sharding is None:
            return self.platform.everywhere(self.mesh)
        return self.platform.named(self.sharding)

    @functools.cached_property
    def local_parts(self) -> list[tuple[int, Index]]:
        """Each of this process's devices, and the part of the value that it has."""
        platform, whole = self.platform, tuple(slice(0, extent) for extent in self.shape)
        numbers = platform.local_devices(self.mesh) if self.mesh else platform.local[:1]
        return [
            (k, self.sharding.index(k, self.shape) if self.sharding else whole) for k in numbers
        ]


class XlaBuffer(DeviceBuffer):
    __slots__ = ("_one_copy", "jax_array", "layout")

    def __init__(self, jax_array: Any, layout: Layout) -> None:
        # This and `release` are written out, since a step does them for every one of its tensors.
        self.jax_array, self.layout = jax_array, layout
        self.nbytes, self.is_owned = layout.nbytes, True
        self.error = self.derived = self._owner = self._on_host = self._one_copy = None

    @property
    def sharding(self) -> Sharding | None:
        return self.layout.sharding

    @property
    def is_per_shard(self) -> bool:
        return self.layout.is_per_shard

    def release(self, error: Exception) -> None:
        self.error, self.is_owned = error, False
        self.jax_array = self.derived = self._on_host = self._one_copy = None

    def copy(self) -> XlaBuffer:
        counters.bytes_allocated += self.nbytes
        with own_settings():
            return XlaBuffer(self.jax_array.copy(), self.layout)

    def number(self, dtype: DType) -> Any:
        if self.layout.shape or self.layout.is_per_shard or dtype.is_narrow_float:
            return super().number(dtype)
        return _fetched(self.one_copy()).item()

    def one_copy(self) -> Any:
        """One device's copy of a 0-d value. Finding it takes longer than reading it does."""
        if self._one_copy is None:
            self._one_copy = self.jax_array.addressable_data(0)
        return self._one_copy

    def local_tiles(self) -> list[tuple[int, Index, Any]]:
        """Each of this process's devices, its part, and the jax array that has that part first."""
        devices = self.layout.platform.devices
        arrays = {shard.device: shard.data for shard in self.jax_array.addressable_shards}
        return [(k, index, arrays[devices[k]]) for k, index in self.layout.local_parts]

    def download(self) -> Buffer:
        layout = self.layout
        if layout.is_per_shard:
            raise TraceError(
                "this tensor is a value of a function for ty.shard_map, and differs from one "
                "device to the next: return it from that function, and read the result"
            )
        if not layout.is_split:
            return Buffer.copy_of(_fetched(self.jax_array), layout.dtype)
        tiles = {_ends(index): (index, tile) for _, index, tile in self.local_tiles()}
        if layout.has_remote_parts:
            tiles = {(): (tuple(slice(0, n) for n in layout.shape), self._gathered())}
        buffer = Buffer.allocate(self.nbytes)
        if layout.dtype.is_packed:
            whole = np.empty(layout.shape, held_as(layout.dtype))
        else:
            whole = buffer.array(layout.shape, layout.dtype)
        for index, tile in tiles.values():
            whole[index] = unpadded(tile, index)
        return Buffer.copy_of(whole, layout.dtype) if layout.dtype.is_packed else buffer

    def on_each_device(self, dtype: DType) -> NDArray[Any]:
        if not self.layout.is_per_shard:
            return super().on_each_device(dtype)
        is_local = self.jax_array.is_fully_addressable
        return _fetched(self.jax_array if is_local else self._gathered()).copy()

    def _gathered(self) -> Any:
        """The whole array on one of this process's devices. Every process must ask for it."""
        everywhere = self.layout.platform.everywhere(self.layout.mesh)
        with self.layout.platform.launching:
            return communication.moved(self.jax_array, everywhere).addressable_data(0)


def extents(index: Index) -> Extents:
    return tuple(part.stop - part.start for part in index)


def _ends(index: Index) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in index)


def _first(shape: Sequence[int]) -> tuple[Any, ...]:
    return (*[slice(0, extent) for extent in shape], ...)


def _fetched(array: Any) -> NDArray[Any]:
    if not is_reading_guarded():
        return np.asarray(array)
    with own_settings():
        return np.asarray(array)


def unpadded(tile: Any, index: Index) -> NDArray[Any]:
    """A part's elements. They may be jax's own memory, and are to be copied at once."""
    part: NDArray[Any] = _fetched(tile)[_first(extents(index))]
    return part


def upload(layout: Layout, read: Callable[[Index], NDArray[Any]]) -> XlaBuffer:
    """A value whose parts `read` gives. It is asked once for each that this process holds."""
    placement, devices = layout.placement, layout.platform.devices
    tile_shape = placement.shard_shape(layout.array_shape)
    holders: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for number, index in layout.local_parts:
        holders.setdefault(_ends(index), []).append(devices[number])
    tiles = []
    with own_settings():
        for ends, group in holders.items():
            index = tuple(slice(*pair) for pair in ends)
            part = read(index) if math.prod(extents(index)) else np.empty(extents(index))
            for device in group:
                # jax may read an array later, or take its memory for good, so each gets its own.
                tile = np.zeros(tile_shape, held_as(layout.dtype))
                tile[_first(extents(index))] = part
                tiles.append(jax.device_put(tile, device))
        array = jax.make_array_from_single_device_arrays(layout.array_shape, placement, tiles)
    counters.bytes_allocated += layout.nbytes
    return XlaBuffer(array, layout)


def converted(buffer: Buffer, layout: Layout) -> XlaBuffer:
    """The value of a buffer that is anywhere else, in a layout."""
    if isinstance(buffer, XlaBuffer):
        given = buffer.layout
        if given.platform is layout.platform and not (given.is_spread or layout.is_spread):
            return _repeated(buffer, layout)
    whole = buffer.array(layout.shape, layout.dtype)
    return upload(layout, whole.__getitem__)


def _repeated(buffer: XlaBuffer, layout: Layout) -> XlaBuffer:
    """A copy of a whole value on other devices, which does not pass through the host."""
    devices = layout.platform.devices
    with own_settings():
        whole = buffer.jax_array.addressable_data(0).reshape(layout.shape)
        tiles = [jax.device_put(whole, devices[k], may_alias=False) for k, _ in layout.local_parts]
        array = jax.make_array_from_single_device_arrays(layout.shape, layout.placement, tiles)
    return XlaBuffer(array, layout)
