"""Index arithmetic, with every extent, stride and offset left to the kernel's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tarry.backends.cuda.accesses import stored_as
from tarry.backends.cuda.cpp import Code, unsigned
from tarry.codegen import integers
from tarry.codegen.builder import Value
from tarry.core import sizes
from tarry.core.dtypes import DType, float64, int32, int64
from tarry.core.sizes import Monomial, Operation, Size, Symbol
from tarry.schedule.indexing import Lookup, symbols_that_vary

_DIVIDE = """\
// `n / d` for `n` below 2**31. The low word of `inverse` is a multiplier, and the high one a shift.
static __device__ __forceinline__ int32 divide(int32 n, int64 inverse) {
  return (__umulhi(n, (uint32)inverse) + n) >> (uint32)(inverse >> 32);
}"""


class Linear(NamedTuple):
    """An index as an offset, and a stride for each part that varies while the kernel runs."""

    offset: Size
    strides: tuple[tuple[Monomial, Size], ...]


@lru_cache(maxsize=4096)
def linear(index: Size) -> Linear:
    strides: defaultdict[Monomial, Size] = defaultdict(int)
    for atoms, coefficient in sizes.terms_of(index):
        fixed = [atom for atom in atoms if not symbols_that_vary(atom)]
        strides[tuple(filter(symbols_that_vary, atoms))] += sizes.product([coefficient, *fixed])
    offset = strides.pop((), 0)
    return Linear(offset, tuple(sorted(strides.items(), key=lambda each: repr(each[0]))))


def has_lookup(size: Size) -> bool:
    return any(isinstance(symbol, Lookup) for symbol in sizes.symbols_of(size))


def inverse_of(divisor: int) -> int:
    """What `divide` takes, by the round-up method of Granlund and Montgomery."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return shift << 32 | (((1 << shift) - divisor) << 32) // divisor + 1


class Pointer(NamedTuple):
    slot: int
    offset: Size
    """In bytes."""


class Number(NamedTuple):
    size: Size
    is_inverted: bool = False


class Signature(NamedTuple):
    """What a kernel's parameters stand for, in their order."""

    pointers: tuple[Pointer, ...]
    scalars: tuple[int, ...]
    numbers: tuple[Number, ...]


class Indices:
    """Writes indices in `dtype`, and collects the parameters that they need.

    A parameter is shared by role and never by value, so that sizes which happen to be equal get
    the same source as those which are not.
    """

    def __init__(self, code: Code, dtype: DType = int32) -> None:
        self.code, self.dtype, self.unsigned = code, dtype, unsigned(dtype)
        self._pointers: dict[Hashable, tuple[str, Pointer, DType]] = {}
        self._scalars: dict[int, Value] = {}
        self._numbers: dict[Hashable, tuple[str, Number]] = {}

    @property
    def signature(self) -> Signature:
        pointers = tuple(pointer for _, pointer, _ in self._pointers.values())
        numbers = tuple(number for _, number in self._numbers.values())
        return Signature(pointers, tuple(self._scalars), numbers)

    @property
    def declarations(self) -> list[str]:
        return [
            *(f"{stored_as(dtype)}* {name}" for name, _, dtype in self._pointers.values()),
            *(f"{value.dtype} {value.name}" for value in self._scalars.values()),
            *(f"int64 {name}" for name, _ in self._numbers.values()),
        ]

    def pointer(self, slot: int, index: Size, dtype: DType) -> str:
        """The address of an array plus the offset in `index`, which then needs no arithmetic."""
        offset = linear(index).offset
        pointer = Pointer(slot, offset // 2 if dtype.is_packed else offset * dtype.itemsize)
        new = f"array{len(self._pointers)}", pointer, dtype
        return self._pointers.setdefault((slot, index), new)[0]

    def scalar(self, slot: int, dtype: DType) -> Value:
        assert dtype in (float64, int64)
        return self._scalars.setdefault(slot, self.code.named(f"scalar{len(self._scalars)}", dtype))

    def _parameter(self, role: Hashable, number: Number) -> str:
        return self._numbers.setdefault((role, number), (f"n{len(self._numbers)}", number))[0]

    def number(self, role: Hashable, size: Size, dtype: DType | None = None) -> Value:
        """A size that does not vary while the kernel runs."""
        dtype, name = dtype or self.dtype, self._parameter(role, Number(size))
        return self.code.named(name if dtype is int64 else f"({dtype}){name}", dtype)

    def size(
        self, role: Hashable, size: Size, at: Mapping[Symbol, Value], dtype: DType | None = None
    ) -> Value:
        """Any size, given the loop variables and lookups in it."""
        offset = self.number(role, linear(size).offset, dtype)
        return self.add(self.relative(size, at, dtype), offset) if linear(size).strides else offset

    def relative(
        self, index: Size, at: Mapping[Symbol, Value], dtype: DType | None = None
    ) -> Value:
        """`index` less its offset. What involves a lookup has 64 bits, as the lookup does."""
        strides = linear(index).strides
        addends = []
        for atoms, stride in strides:
            factors = [self._atom(atom, at) for atom in atoms]
            wide = int64 if any(each.dtype is int64 for each in factors) else dtype or self.dtype
            if stride == -1:
                factors.append(self.code.constant(-1, wide))
            elif stride != 1:
                factors.append(self.number((strides, atoms), stride, wide))
            product = " * ".join(factor.to(wide).name for factor in factors)
            addends.append(self.code.value(product, wide) if factors[1:] else factors[0].to(wide))
        total, *others = sorted(addends, key=lambda each: each.dtype.bits) or [self.constant(0)]
        for addend in others:
            total = self.add(total, addend)
        return total

    def constant(self, value: int) -> Value:
        return self.code.constant(value, self.dtype)

    def add(self, left: Value, right: Value) -> Value:
        """Signed, unlike `+` on values: a compiler may then move constants into an address."""
        dtype = max(left.dtype, right.dtype, key=lambda each: each.bits)
        return self.code.value(f"{left.name} + {right.name}", dtype)

    def _atom(self, atom: sizes.Atom, at: Mapping[Symbol, Value]) -> Value:
        if not isinstance(atom, Operation):
            assert isinstance(atom, Symbol)
            return at[atom]
        dtype = int64 if has_lookup(atom) else self.dtype
        left = self.size((atom, "left"), atom.left, at, dtype)
        right = self.size((atom, "right"), atom.right, at, dtype)
        if atom.name in ("min", "max"):
            return left.min(right) if atom.name == "min" else left.max(right)
        if left.dtype is int64 or symbols_that_vary(atom.right) or sizes.bounds(atom.right)[0] < 0:
            return (integers.floor_divide if atom.name == "div" else integers.remainder)(
                left, right
            )
        if sizes.at_most(0, atom.left):
            quotient = self._quotient(atom, left, atom.right)
        else:
            # Rounded down, `n / d` is `~(~n / d)`.
            quotient = self._quotient(atom, left ^ left >> 31, atom.right) ^ left >> 31
        return quotient if atom.name == "div" else left - quotient * right

    def _quotient(self, role: Hashable, value: Value, divisor: Size) -> Value:
        """Of a value that is not negative."""
        if value.dtype is int64:
            return value / self.number(role, divisor, int64).max(1)
        self.code.define(_DIVIDE)
        inverse = self._parameter(role, Number(divisor, is_inverted=True))
        return self.code.value(f"divide({value.name}, {inverse})", int32)

    def unflatten(self, role: Hashable, flat: Value, extents: Sequence[Size]) -> list[Value]:
        """The row-major digits of `flat`. The first extent is not used."""
        digits = []
        for axis in range(len(extents) - 1, 0, -1):
            quotient = self._quotient((role, axis), flat, extents[axis])
            digits.append(flat - quotient * self.number((role, axis), extents[axis]))
            flat = quotient
        return [flat, *reversed(digits)] if extents else []
