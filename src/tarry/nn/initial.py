"""The weights that a layer starts with. Those overwritten before they are read are never computed.

They follow `ty.random.seed`. In a program that sets no seed they come from a fixed stream of their
own, so the same program gets the same weights in every run.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

import tarry as ty

_placeholders = ContextVar("tarry.nn.placeholders", default=False)


@functools.cache
def _fixed_stream() -> Any:
    # In a context of its own, since the first layer may be made while a function is traced.
    return Context().run(ty.random.Generator, 0)


def _stream() -> Any:
    return ty.random if ty.random.is_seeded() else _fixed_stream()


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
    return ty.zeros(shape) if _placeholders.get() else _stream().uniform(-bound, bound, shape)


def normal(shape: tuple[int, ...], deviation: float = 1.0) -> ty.Tensor:
    """Normal values about zero."""
    return ty.zeros(shape) if _placeholders.get() else _stream().normal(0.0, deviation, shape)
