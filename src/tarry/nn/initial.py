"""The weights that a layer starts with, from `ty.random.initial`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tarry as ty

_placeholders = ContextVar("tarry.nn.placeholders", default=False)


@contextmanager
def placeholders() -> Iterator[None]:
    """For layers that will be given a checkpoint: they do not even record their draws."""
    token = _placeholders.set(True)
    try:
        with ty.options(eager=False):
            yield
    finally:
        _placeholders.reset(token)


def uniform(shape: tuple[int, ...], bound: float) -> ty.Tensor:
    """Values spread evenly between `-bound` and `bound`."""
    if _placeholders.get():
        return ty.zeros(shape)
    return _cast((ty.random.initial(shape) - 0.5) * (2 * bound))


def normal(shape: tuple[int, ...], deviation: float = 1.0) -> ty.Tensor:
    """Normal values about zero, by the Box-Muller transform."""
    if _placeholders.get():
        return ty.zeros(shape)
    radius = ty.sqrt(-2.0 * ty.log(ty.random.initial(shape)))
    return _cast(radius * ty.cos(2 * math.pi * ty.random.initial(shape)) * deviation)


def _cast(values: ty.Tensor) -> ty.Tensor:
    """To the default float, which an option can change."""
    return values.astype(ty.zeros(()).dtype, copy=False)
