"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tarry.core.sizes import Size


class Kind(StrEnum):
    """NumPy's letters, since libraries test `dtype.kind` on whatever array they are given."""

    BOOL = "b"
    SIGNED = "i"
    UNSIGNED = "u"
    FLOAT = "f"
    COMPLEX = "c"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tensor's elements. There is one instance of each."""

    name: str
    kind: Kind
    bits: int

    @cached_property
    def itemsize(self) -> int:
        """The bytes that NumPy gives an element. For Tarry's own memory, use `nbytes`."""
        return -(-self.bits // 8)

    def nbytes(self, count: Size) -> Any:
        """The bytes that `count` elements take in a buffer: an int, if `count` is one."""
        return (count + 1) // 2 if self.is_packed else count * self.itemsize

    @cached_property
    def is_packed(self) -> bool:
        """Whether two elements share a byte, the first in its low half."""
        return self.bits < 8

    @cached_property
    def is_float(self) -> bool:
        """Whether this is a *real* floating type."""
        return self.kind is Kind.FLOAT

    @cached_property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @cached_property
    def is_inexact(self) -> bool:
        return self.is_float or self.is_complex

    @cached_property
    def real(self) -> DType:
        """The dtype of a complex number's parts. Any other dtype is its own."""
        return BY_NAME[f"float{self.bits // 2}"] if self.is_complex else self

    @cached_property
    def complex(self) -> DType:
        """The narrowest complex dtype that holds this float or complex one."""
        return complex128 if self.real is float64 else complex64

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
        if self is bfloat16 or self in QUANTIZED:
            import ml_dtypes  # Deferred: most programs never need it.

            scalar_type: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar_type)
        return np.dtype(self.name)

    @property
    def dtype(self) -> np.dtype[Any]:
        """How NumPy and pandas make one of their own dtypes from a foreign one."""
        return self.numpy

    __numpy_dtype__ = dtype

    @cached_property
    def lowest(self) -> int | float:
        """The value below which there is none."""
        if self.is_float:
            return -self.highest
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @cached_property
    def highest(self) -> int | float:
        """The value above which there is none."""
        if self.is_float:
            return 448.0 if self is float8_e4m3fn else float("inf")
        return (1 << (self.bits - self.is_signed)) - 1 if self.is_integer else 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


bool_ = DType("bool", Kind.BOOL, 8)
int4 = DType("int4", Kind.SIGNED, 4)
int8 = DType("int8", Kind.SIGNED, 8)
int16 = DType("int16", Kind.SIGNED, 16)
int32 = DType("int32", Kind.SIGNED, 32)
int64 = DType("int64", Kind.SIGNED, 64)
uint8 = DType("uint8", Kind.UNSIGNED, 8)
uint16 = DType("uint16", Kind.UNSIGNED, 16)
uint32 = DType("uint32", Kind.UNSIGNED, 32)
uint64 = DType("uint64", Kind.UNSIGNED, 64)
float8_e4m3fn = float8 = DType("float8_e4m3fn", Kind.FLOAT, 8)
float8_e5m2 = DType("float8_e5m2", Kind.FLOAT, 8)
float16 = DType("float16", Kind.FLOAT, 16)
bfloat16 = DType("bfloat16", Kind.FLOAT, 16)
float32 = DType("float32", Kind.FLOAT, 32)
float64 = DType("float64", Kind.FLOAT, 64)
complex64 = DType("complex64", Kind.COMPLEX, 64)
complex128 = DType("complex128", Kind.COMPLEX, 128)

SIGNED = (int4, int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
FLOATS = (float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64)
COMPLEX = (complex64, complex128)
INEXACT = FLOATS + COMPLEX
REALS = INTEGERS + FLOATS
NUMBERS = REALS + COMPLEX
ORDERED = (bool_, *REALS)
ALL = (bool_, *NUMBERS)

QUANTIZED = (int4, float8_e4m3fn, float8_e5m2)
"""So coarse that mixing one with another dtype is more likely a mistake than a wish."""
NATIVE = tuple(dtype for dtype in ORDERED if not dtype.is_packed)
"""What kernels handle. Passes rewrite the others in terms of these."""

BY_NAME = {dtype.name: dtype for dtype in ALL}


def named(name: str) -> DType:
    return BY_NAME[name]


def integer(bits: int, *, signed: bool) -> DType:
    return BY_NAME[f"int{bits}" if signed else f"uint{bits}"]
