"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np


class Kind(Enum):
    BOOL = "bool"
    SIGNED = "signed integer"
    UNSIGNED = "unsigned integer"
    FLOAT = "real floating"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tensor's elements. There is one instance of each."""

    name: str
    kind: Kind
    bits: int

    @cached_property
    def itemsize(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @cached_property
    def is_signed(self) -> bool:
        """Whether this is a signed *integer* type."""
        return self.kind is Kind.SIGNED

    @cached_property
    def is_narrow_float(self) -> bool:
        """Whether arithmetic on it is done in float32 and rounded back."""
        return self.is_float and self.bits < 32

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # Deferred: most programs never need it.

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.name)

    @cached_property
    def lowest(self) -> int | float:
        """The value below which there is none."""
        if self.is_float:
            return float("-inf")
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @cached_property
    def highest(self) -> int | float:
        """The value above which there is none."""
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - self.is_signed)) - 1 if self.is_integer else 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


bool_ = DType("bool", Kind.BOOL, 8)
int8 = DType("int8", Kind.SIGNED, 8)
int16 = DType("int16", Kind.SIGNED, 16)
int32 = DType("int32", Kind.SIGNED, 32)
int64 = DType("int64", Kind.SIGNED, 64)
uint8 = DType("uint8", Kind.UNSIGNED, 8)
uint16 = DType("uint16", Kind.UNSIGNED, 16)
uint32 = DType("uint32", Kind.UNSIGNED, 32)
uint64 = DType("uint64", Kind.UNSIGNED, 64)
float16 = DType("float16", Kind.FLOAT, 16)
bfloat16 = DType("bfloat16", Kind.FLOAT, 16)
float32 = DType("float32", Kind.FLOAT, 32)
float64 = DType("float64", Kind.FLOAT, 64)

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
FLOATS = (float16, bfloat16, float32, float64)
NUMBERS = INTEGERS + FLOATS
ALL = (bool_, *NUMBERS)

BY_NAME = {dtype.name: dtype for dtype in ALL}


def named(name: str) -> DType:
    return BY_NAME[name]


def integer(bits: int, *, signed: bool) -> DType:
    return BY_NAME[f"int{bits}" if signed else f"uint{bits}"]
