"""The table that ATen operations are entered in, and what a rule is told about its call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

import tarry as ty

Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES: dict[Any, ty.DType] = {
    getattr(torch, name): getattr(ty, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64"),
    )
}
"""An operation on any other dtype runs in PyTorch."""

PLAIN = (bool, int, float)
"""The types of numbers that are not symbolic. To look at one that is would freeze it."""


def is_float(dtype: ty.DType) -> bool:
    return ty.isdtype(dtype, "real floating")


def wide(dtype: ty.DType) -> ty.DType:
    """What PyTorch does arithmetic in, for a result of `dtype`."""
    if dtype in (ty.float16, ty.bfloat16):
        return ty.float32
    return ty.uint8 if dtype is ty.bool else dtype


def number(value: Any, dtype: ty.DType) -> Any:
    """A Python number as PyTorch converts it to `dtype`. Integers wrap, where Tarry would raise."""
    if dtype is ty.bool:
        return bool(value)
    if type(value) not in PLAIN:
        return value
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return float(np.array(float(value), wide(dtype).numpy).astype(dtype.numpy))
    limits = ty.iinfo(dtype)
    return (int(value) - limits.min) % (1 << limits.bits) + limits.min


def cast(x: Any, dtype: ty.DType) -> ty.Tensor:
    """A tensor or a number as a tensor of `dtype`."""
    if not isinstance(x, ty.Tensor):
        return ty.full((), number(x, dtype), dtype)
    if x.dtype is dtype:
        return x
    if is_float(x.dtype) and dtype in (ty.uint8, ty.int8, ty.int16):
        x = x.astype(ty.int64)  # PyTorch wraps, and a direct conversion would saturate.
    converted: ty.Tensor = x.astype(dtype)
    return converted


def widened(x: ty.Tensor) -> ty.Tensor:
    return cast(x, wide(x.dtype))


class Call(NamedTuple):
    """What PyTorch has worked out about one call. A rule's results are cast to these dtypes."""

    dtypes: tuple[Any, ...]
    used: frozenset[int]
    """Which of several results are read. A rule may give None for the others."""
    faults: list[ty.Tensor]

    @property
    def dtype(self) -> ty.DType:
        dtype: ty.DType = self.dtypes[0]
        return dtype

    def operand(self, x: Any) -> Any:
        """`x`, promoted as PyTorch does to compute the result. A number stays a number."""
        if type(x) in PLAIN:
            return number(number(x, self.dtype), wide(self.dtype))
        return widened(self.tensor(x))

    def factor(self, x: Any) -> Any:
        """What multiplies or divides. Only there is a scalar not rounded to half precision."""
        is_scalar = not isinstance(x, ty.Tensor) or x.ndim == 0
        if is_scalar and is_float(self.dtype):
            return (number if type(x) in PLAIN else cast)(x, wide(self.dtype))
        return self.operand(x)

    def tensor(self, x: Any) -> ty.Tensor:
        return cast(x, self.dtype)

    def refuse(self, is_wrong: ty.Tensor) -> None:
        """Have the call raise PyTorch's own error if any element is true."""
        self.faults.append(ty.any(is_wrong))


class Rule(NamedTuple):
    lower: Callable[..., Any]
    accepts: Callable[..., bool] | None
    needs_an_axis: bool


RULES: dict[str, Rule] = {}


def lowers(
    names: str, *, accepts: Callable[..., bool] | None = None, needs_an_axis: bool = False
) -> Callable[[Function], Function]:
    """Enter a function as the rule for some operations, such as "add.Tensor relu".

    It is given a `Call` and then all the arguments, with the defaults filled in, but for the
    keywords that only describe the result. It must not write into any. `accepts` is given the same
    arguments as PyTorch's stand-ins, and says whether the rule covers them. With `needs_an_axis`
    a 0-d tensor arrives as one of shape (1,), since PyTorch lets `dim` be 0 or -1 for it.
    """

    def enter(function: Function) -> Function:
        for name in names.split():
            whole = name if "::" in name else f"aten::{name}"
            assert whole not in RULES, whole
            RULES[whole] = Rule(function, accepts, needs_an_axis)
        return function

    return enter


def along(axis: int, entry: Any, x: ty.Tensor) -> tuple[Any, ...]:
    """The key that indexes just one axis of `x`."""
    return (*[slice(None)] * (axis % x.ndim), entry)
