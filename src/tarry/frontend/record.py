"""The steps that every operation is made of: read a tensor, make one, view one, write to one."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tarry.core import guards, sizes
from tarry.core.device import CPU, Device
from tarry.core.dtypes import DType, bool_, float32, float64
from tarry.core.errors import ArgumentError, DeviceError, DTypeError, Origin, RangeError
from tarry.core.options import current
from tarry.core.sizes import Shape
from tarry.core.source import Source, here
from tarry.frontend import symbolic, views
from tarry.frontend.layout import Layout
from tarry.frontend.storage import (
    Doubt,
    HostNumber,
    Storage,
    active_recording,
    changed,
    improvise,
    is_paused,
    overwrite,
    resolve,
    settle,
    static,
)
from tarry.frontend.tensor import Tensor
from tarry.frontend.views import Step, View, Window
from tarry.ir import build
from tarry.ir.node import Node
from tarry.ir.primitives import CONVERT, PARAMETER
from tarry.runtime.placement import written_with_kept_sharding

_new = object.__new__

parts: weakref.WeakSet[Storage] = weakref.WeakSet()
"""The storages behind `.real` and `.imag`. NumPy's are views, so a write must not pass unseen."""


def convert(node: Node, dtype: DType) -> Node:
    """A cast. Widening a narrow float is exact, so narrowing it again gives back what it was."""
    if node.dtype.is_complex and not (dtype.is_complex or dtype is bool_):
        raise DTypeError(
            f"converting {node.dtype} to {dtype} would drop the imaginary part: take ty.real or "
            "ty.abs first"
        )
    if dtype.is_narrow_float and node.dtype in (float32, float64):
        if node.primitive is PARAMETER:
            improvise()
        for operand in node.operands if node.primitive is CONVERT else ():
            if operand.dtype is dtype:
                return operand
    return build.convert(node, dtype)


def widened(node: Node) -> Node:
    """`node` in the dtype that sums and compound formulas are worked out in."""
    return build.convert(node, float32) if node.dtype.is_narrow_float else node


def base_of(x: Tensor) -> Node:
    """The present value of the whole of x's storage."""
    storage = x._storage
    if storage.recording is active_recording():
        return storage.node
    return build.reshape(resolve(storage).node, storage.node.shape)


def stored(x: Tensor) -> Node:
    """The present value of `x`, in the dtype that it is stored as."""
    return views.read(base_of(x), x._view) if x._view else base_of(x)


def read(x: Tensor, dtype: DType | None = None) -> Node:
    """The present value of `x`, cast to `dtype` if that is given."""
    node = build.convert(stored(x), x._storage.dtype)
    return node if dtype is None else convert(node, dtype)


def tensor_on(storage: Storage, view: View) -> Tensor:
    return tensor_from(here(2) if current().capture_source else None, storage, view)


def tensor_from(source: Source | None, storage: Storage, view: View) -> Tensor:
    x = _new(Tensor)
    x._storage, x._view = storage, view
    x.name = x._names = x._form = None
    x._shape = view[-1].shape if view else storage.node.shape
    x._source = source
    return x


def result(node: Node, device: Device, dtype: DType | None = None, frames: int = 3) -> Tensor:
    """A tensor with storage of its own that holds `node`, and is seen as `dtype`.

    The user's line is at least `frames` calls out. Each frame that is looked at costs time.
    """
    options, recording = current(), active_recording()
    x = _new(Tensor)
    x._storage = storage = Storage(node, dtype or node.dtype, device, recording)
    x._view, x._shape = (), node.shape
    x.name = x._names = x._form = None
    x._source = source = here(frames) if options.capture_source else None
    if node.source is None:
        node.source = source
    if recording is None:
        changed(storage, options.eager)
    return x


def viewed(x: Tensor, step: Step) -> Tensor:
    storage = x._storage
    made = tensor_on(storage, views.extended(storage.node.shape, x._view, step))
    if x._names and isinstance(step, Window):
        names = tuple([None if axis is None else x._names[axis] for axis in step.axes])
        made._names = names if any(names) else None
    return made


def as_part(x: Tensor) -> Tensor:
    """A fresh real or imaginary part, made to refuse writes."""
    improvise()
    parts.add(x._storage)
    return viewed(x, views.sealed(x._shape))


def layout_of(x: Tensor) -> Layout:
    return Layout.of(x._storage.node.shape, x._view)


def array_on(memory: NDArray[Any], x: Tensor) -> NDArray[Any]:
    """The view of `x`, applied to an array that holds all its storage in row-major order."""
    shape, width = static(x._shape), memory.itemsize
    if not x._view or 0 in shape:
        return np.ndarray(shape, memory.dtype, memory)
    layout = layout_of(x)
    strides = [stride * width for stride in static(layout.strides)]
    return np.ndarray(shape, memory.dtype, memory, sizes.hint(layout.offset) * width, strides)


def view_or_copy(
    x: Tensor,
    can_view: Callable[[Layout], bool],
    view: Callable[[], Tensor],
    copy: Callable[[], Tensor],
) -> Tensor:
    """Choose by x's strides, without tying a trace to sizes where the choice cannot be seen."""
    recording = active_recording()
    if recording is None:
        return view() if can_view(layout_of(x)) else copy()
    with guards.noting(guards.Guards()) as conditions:
        is_view = can_view(layout_of(x))
    made = view() if is_view else copy()
    if conditions.conditions:
        source, outcome = resolve(x._storage), resolve(made._storage)
        recording.doubts.append(Doubt(conditions, source, outcome, len(recording.writes)))
    return made


def writable(x: Tensor) -> Storage:
    """The storage that a write to `x` goes to, if its view allows one."""
    if x._view and (views.is_broadcast(x._view) or views.overlaps(x._view)):
        if x._storage in parts:
            raise ArgumentError(
                "cannot write into the .real or .imag of a complex tensor, which is not a view: "
                "write whole complex numbers, or into a .copy()"
            )
        what = "overlapping windows" if views.overlaps(x._view) else "a broadcast view"
        raise ArgumentError(
            f"cannot write into {what}, whose elements share memory: write into a .copy()",
            origins=origins(("the view", x)),
        )
    return resolve(x._storage)


def _replace(storage: Storage, value: Node) -> None:
    value = build.reshape(value, storage.node.shape)
    if storage.device.kind == "xla":
        improvise()
        value = written_with_kept_sharding(value, storage.node)
    storage.node = value


def _note_write(storage: Storage) -> None:
    options = current()
    if options.capture_source and storage.node.source is None:
        storage.node.source = here(3)
    if storage.recording is None:
        changed(storage, options.eager)
    else:
        storage.recording.writes.append(storage)


def write(x: Tensor, value: Callable[[], Node]) -> None:
    """Replace x's elements by a value of its shape and dtype.

    The value is built in here so that no caller holds the old one, which would keep an evaluation
    from reusing its memory.
    """
    storage = writable(x)
    if (memory := storage.memory) is not None:
        if storage.device.kind == "cuda":
            overwrite(memory, value(), storage.device, x._view)
        else:
            overwrite(array_on(memory, x), value(), storage.device)
        return
    narrowed = convert(value(), storage.node.dtype)
    _replace(storage, views.write(base_of(x), x._view, narrowed))
    del narrowed
    _note_write(storage)


def update(x: Tensor, change: Callable[[Node, View], Node]) -> None:
    """Write to `x` by a function of a stored value and a view of it, which gives the new value."""
    storage = writable(x)
    if storage.memory is not None:
        # What lies outside the view may be another tensor's, or another thread's.
        write(x, lambda: change(stored(x), ()))
        return
    _replace(storage, change(base_of(x), x._view))
    _note_write(storage)


def fitted(dtype: DType, value: Any) -> Any:
    if dtype is bool_:
        return bool(value)
    if dtype.is_integer:
        if dtype.lowest <= value <= dtype.highest:
            return operator.index(value)
        raise RangeError(
            f"{value} does not fit in {dtype}, which holds {dtype.lowest} to {dtype.highest}"
        )
    try:
        return float(value)
    except OverflowError:
        raise RangeError(f"this integer is too large for {dtype}") from None


def number(value: Any, shape: Shape, dtype: DType) -> Node:
    """A user's Python number as a run-time value."""
    if dtype.is_complex:
        pair = (value.real, value.imag) if isinstance(value, complex) else (value, 0.0)
        real, imaginary = (number(part, shape, dtype.real) for part in pair)
        return build.complex_(real, imaginary)
    if isinstance(value, complex) and dtype is not bool_:
        raise DTypeError(f"the complex number {value} does not fit in {dtype}: take its .real")
    if dtype.is_integer and isinstance(value, float):
        return build.convert(number(value, shape, float64), dtype)
    if not isinstance(value, symbolic.Symbolic):
        return build.scalar(fitted(dtype, value), shape, dtype)
    value, place = symbolic.derived(functools.partial(fitted, dtype), value)
    return build.scalar(value if place is None else HostNumber(place), shape, dtype)


def describe(x: Tensor) -> str:
    axes = zip(x.axis_names, static(x._shape))
    shape = ", ".join(f"{name}={size}" if name else str(size) for name, size in axes)
    return f"{x._storage.dtype}[{shape}]"


def origins(*operands: tuple[str, Any]) -> list[Origin]:
    """Where each tensor among some operands, given with their roles, was made."""
    return [
        Origin(f"{role}{f' {x.name!r}' if x.name else ''}, {describe(x)},", x._source)
        for role, x in operands
        if isinstance(x, Tensor) and x._source is not None
    ]


def operand_origins(operands: Sequence[Any]) -> list[Origin]:
    roles: Sequence[str] = [f"operand {place}" for place in range(1, len(operands) + 1)]
    if len(operands) <= 2:
        roles = ["the left operand", "the right operand"] if operands[1:] else ["the operand"]
    return origins(*zip(roles, operands))


def device_of(operands: Sequence[Any]) -> Device:
    """The device that all the tensors among `operands` are on. A GPU takes in 0-d CPU tensors."""
    device = None
    for x in operands:
        if isinstance(x, Tensor):
            if device is not None and x._storage.device is not device:
                return _joined_device(operands)
            device = x._storage.device
    return device or current().device


def require_device_of(x: Tensor, *others: Any) -> None:
    """For an operation whose result is on x's device, wherever its other operands are."""
    if (device := device_of([x, *others])) is not x._storage.device:
        raise _mixed_devices(x._storage.device, device, [x, *others])


def _joined_device(operands: Sequence[Any]) -> Device:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    has_gpu = any(x._storage.device.kind == "cuda" for x in tensors)
    guests = [x._storage for x in tensors if has_gpu and x._storage.device is CPU and not x._shape]
    first, *others = {x.device: None for x in tensors if x._shape or x._storage not in guests}
    if others:
        raise _mixed_devices(first, others[0], operands)
    improvise()
    if active_recording() is None and not is_paused():
        settle(map(resolve, guests))  # What was recorded for one device is computed there.
    return first


def _mixed_devices(first: Device, second: Device, operands: Sequence[Any]) -> DeviceError:
    return DeviceError(
        f"the operands are on different devices, {first} and {second}: move one with .to_device()",
        origins=operand_origins(operands),
    )
