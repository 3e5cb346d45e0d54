"""Matching a call's arguments with the inputs that a model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tarry as ty
from tarry import Tensor
from tarry.onnx.graph import Graph, Port
from tarry.onnx.values import dtype_of, numpy_dtype


def described(port: Port) -> str:
    axes = ["..."] if port.shape is None else ["?" if k is None else str(k) for k in port.shape]
    text = f"{dtype_of(port.code) if port.code else 'tensor'}[{', '.join(axes)}]"
    return "optional " * port.is_optional + "sequence of " * (port.kind == "sequence") + text


class Inputs:
    def __init__(self, graph: Graph, device: ty.Device) -> None:
        self._ports, self._device = {port.name: port for port in graph.inputs}, device
        self.free = {k: port for k, port in self._ports.items() if k not in graph.constants}
        """Those that no initialiser gives a default."""

    def infos(self) -> list[ty.InputInfo] | None:
        """The free inputs as `compile` takes them, if all are tensors of a declared rank.

        A size is at least 1, since 0 means something else to `Reshape`.
        """
        infos, names = [], {axis for port in self.free.values() for axis in port.shape or ()}
        for port in self.free.values():
            if port.shape is None or not port.code or port.kind != "tensor" or port.is_optional:
                return None
            axes: list[int | ty.Dim] = []
            for place, axis in enumerate(port.shape):
                if axis is None:
                    axis = f"{port.name}.shape[{place}]"
                    while axis in names:
                        axis += "'"
                axes.append(ty.Dim(axis, min=1) if isinstance(axis, str) else axis)
            infos.append(ty.InputInfo(axes, dtype_of(port.code)))
        return infos

    def match(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Each input that is given, checked. The free ones come first, in the model's order."""
        if len(ordered) == 1 and isinstance(ordered[0], Mapping):
            given = dict(ordered[0])
        elif len(ordered) > len(self.free):
            raise self._error(f"the call gives {len(ordered)} inputs")
        else:
            given = dict(zip(self.free, ordered))
        for name, value in named.items():
            if name in given:
                raise self._error(f"the input {name!r} is given twice")
            given[name] = value
        if unknown := [name for name in given if name not in self._ports]:
            raise self._error(f"there is no input {' or '.join(map(repr, unknown))}")
        if absent := [k for k, port in self.free.items() if not (k in given or port.is_optional)]:
            raise self._error(f"the call lacks {' and '.join(map(repr, absent))}")
        sizes: dict[str, tuple[int, str]] = {}
        return {
            name: self._value(self._ports[name], given.get(name), sizes)
            for name in self.free | given
        }

    def _error(self, problem: str) -> ty.ArgumentError:
        takes = ", ".join(f"{name}: {described(port)}" for name, port in self.free.items())
        return ty.ArgumentError(f"{problem}: the model takes ({takes})")

    def _value(self, port: Port, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
        if value is None and port.is_optional:
            return None
        if port.kind == "tensor":
            return self._tensor(port, value, sizes)
        if not isinstance(value, (list, tuple)):
            raise ty.DTypeError(f"input {port.name!r} is a sequence: give a list of tensors")
        return [self._tensor(port, each, {}) for each in value]

    def _tensor(self, port: Port, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
        dtype = dtype_of(port.code) if port.code else None
        if isinstance(value, np.generic):
            value = np.asarray(value)
        elif not isinstance(value, (Tensor, np.ndarray)):
            value = self._imported(port, value, dtype)
        if isinstance(value, Tensor) and value.device != self._device:
            raise ty.DeviceError(
                f"input {port.name!r} is on {value.device}, and the model is on {self._device}: "
                "move it with .to_device()"
            )
        if dtype and value.dtype != (dtype if isinstance(value, Tensor) else numpy_dtype(dtype)):
            raise ty.DTypeError(
                f"input {port.name!r} holds {value.dtype}, and the model takes {described(port)}: "
                "convert it with .astype()"
            )
        if port.shape is not None:
            _check_shape(port, port.shape, value.shape, sizes)
        return value

    def _imported(self, port: Port, value: Any, dtype: ty.DType | None) -> Tensor:
        """Python's numbers take the declared dtype, unless that would drop their fractions."""
        try:
            tensor = ty.asarray(value, device=self._device)
            is_plain = isinstance(value, (int, float, list, tuple))
            if dtype and is_plain and (dtype.is_float or not tensor.dtype.is_float):
                return ty.asarray(value, dtype, device=self._device)
            return tensor
        except ty.TarryError as error:
            raise type(error)(f"input {port.name!r}: {error.message}") from None


def _check_shape(
    port: Port,
    declared: Sequence[int | str | None],
    shape: Sequence[int],
    sizes: dict[str, tuple[int, str]],
) -> None:
    pairs = list(zip(declared, shape))
    if len(shape) != len(declared) or any(type(axis) is int and axis != n for axis, n in pairs):
        raise ty.ShapeError(
            f"input {port.name!r} has the shape {shape}, and the model takes {described(port)}"
        )
    for axis, size in pairs:
        if isinstance(axis, str):
            first, where = sizes.setdefault(axis, (size, port.name))
            if first != size:
                raise ty.ShapeError(
                    f"{axis} is {first} in input {where!r} and {size} in {port.name!r}"
                )
