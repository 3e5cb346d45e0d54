"""Parameters and gradients are matched by name: the path to each, joined with dots."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any

import tarry as ty
from tarry.nn import Module

NAMES_SHOWN = 5
_FLOATS = ("real floating", "complex floating")


def kept(nested: Any) -> Any:
    """`nested`, in a form that can be walked more than once."""
    if isinstance(nested, (Iterator, ItemsView, ValuesView)):
        pairs = list(nested)
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            raise ty.DTypeError(
                "gradients are matched to parameters by name: pass the module itself, or some of "
                "its named_parameters()"
            )
        return dict(pairs)
    return nested


def named_tensors(nested: Any, frozen: bool = False) -> dict[str, ty.Tensor]:
    """The tensors of floats in a module or a nested container, with the `frozen` ones or not."""
    found: dict[str, ty.Tensor] = {}
    for name, value in leaves(nested, frozen):
        if isinstance(value, ty.Tensor) and ty.isdtype(value.dtype, _FLOATS):
            if name in found:
                raise ty.ArgumentError(f"two tensors are both called {name!r}")
            found[name] = value
    return found


def leaves(nested: Any, frozen: bool = False) -> Iterator[tuple[str, Any]]:
    pending: list[tuple[tuple[Any, ...], Any]] = [((), kept(nested))]
    while pending:
        path, value = pending.pop()
        name = ".".join(map(str, path))
        if isinstance(value, ty.Tensor) or type(value) in (int, float, complex):
            yield name, value
        elif hasattr(value, "__array__"):
            raise ty.DTypeError(f"{name!r} is not a Tarry tensor: convert it with ty.asarray")
        else:
            pending += [((*path, key), child) for key, child in _children(value, frozen)][::-1]


def _children(value: Any, frozen: bool) -> Iterable[tuple[Any, Any]]:
    value = inspect.unwrap(value) if callable(value) else value  # A module may be compiled.
    if isinstance(value, Module):
        return value.named_parameters(frozen=frozen)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        is_named = all(
            type(each) is tuple and len(each) == 2 and type(each[0]) is str for each in value
        )
        return value if is_named else enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def listing(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    rest = f" and {len(quoted) - NAMES_SHOWN} more" if len(quoted) > NAMES_SHOWN else ""
    return ", ".join(quoted[:NAMES_SHOWN]) + rest


def working_dtype(x: ty.Tensor) -> ty.DType:
    """The dtype of a parameter's state and arithmetic: small steps would vanish in a half."""
    return ty.float32 if ty.finfo(x.dtype).bits < 32 else x.dtype
