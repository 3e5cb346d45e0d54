"""Modules that hold other modules in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias, overload

import tarry as ty
from tarry.nn.module import Module

Layer: TypeAlias = Callable[..., Any]


class _Ordered(Module):
    """Layers in attributes, which are named by position unless they are given names."""

    _order: tuple[str, ...] = ()

    def append(self, layer: Layer) -> Self:
        """Add a layer at the end.

        >>> from tarry import nn
        >>> len(nn.ModuleList().append(nn.ReLU()))
        1
        """
        self._add(str(len(self)), layer)
        return self

    def _add(self, name: str, layer: Layer) -> None:
        if not isinstance(name, str) or name[:1] in ("", "_") or "." in name or hasattr(self, name):
            raise ty.ArgumentError(f"{name!r} cannot name a layer of this {type(self).__name__}")
        setattr(self, name, self._checked(layer))
        self._order = (*self._order, name)

    def _checked(self, layer: Layer) -> Layer:
        if isinstance(layer, type) and issubclass(layer, Module):
            raise ty.DTypeError(
                f"{type(self).__name__} takes modules, not their classes: write {layer.__name__}()"
            )
        if not callable(layer):
            is_packed = isinstance(self, Sequential) and isinstance(layer, list | tuple)
            raise ty.DTypeError(
                f"{type(self).__name__} takes modules and functions, not {type(layer).__name__}"
                + (": write Sequential(*layers)" if is_packed else "")
            )
        return layer

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._order)

    def __len__(self) -> int:
        return len(self._order)

    def __setitem__(self, index: int, layer: Layer) -> None:
        setattr(self, self._name_at(index), self._checked(layer))

    def _name_at(self, index: int) -> str:
        kind = type(self).__name__
        if not hasattr(index, "__index__"):
            raise ty.DTypeError(
                f"a layer of a {kind} is found by its position, not by {index!r}"
                + (": one with a name is an attribute" if isinstance(index, str) else "")
            )
        if not -len(self) <= index < len(self):
            raise ty.IndexingError(f"this {kind} has no layer {index}: its length is {len(self)}")
        return self._order[index]


class Sequential(_Ordered):
    """Applies modules or plain functions in turn. They are named by position, or by one dict.

    >>> from tarry import nn
    >>> model = nn.Sequential(nn.Linear(4, 8), ty.relu, nn.Linear(8, 2, bias=False))
    >>> list(model.state_dict())
    ['0.weight', '0.bias', '2.weight']
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        named: Iterable[tuple[str, Any]] = ((str(k), layer) for k, layer in enumerate(layers))
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0].items()
        for name, layer in named:
            self._add(name, layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(*list(self)[index])
        return getattr(self, self._name_at(index))


class ModuleList(_Ordered):
    """Layers named by position, with no `forward`. A plain list in an attribute does as well.

    >>> from tarry import nn
    >>> list(nn.ModuleList(nn.RMSNorm(2) for _ in range(2)).state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Layer] = ()) -> None:
        if not isinstance(modules, Iterable):
            raise ty.DTypeError(f"ModuleList takes a list of modules, not {type(modules).__name__}")
        for module in modules:
            self.append(module)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return getattr(self, self._name_at(index))
