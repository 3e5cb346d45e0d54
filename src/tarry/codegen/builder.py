"""The typed builder through which element-wise code is written.

A `Value` is one element, or one vector of them; code written here never knows which. Operations
are the machine's own: they round once, never fuse, and leave the corner cases of division,
shifts and conversions undefined. `codegen.elements` builds Tarry's semantics out of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from tarry.core.dtypes import DType

Operand: TypeAlias = "Value | float"
Unary: TypeAlias = Literal["negate", "abs", "sqrt", "floor", "ceil", "trunc", "round"]
Binary: TypeAlias = Literal[
    "add", "subtract", "multiply", "divide", "remainder", "and", "or", "xor",
    "shift_left", "shift_right", "min", "max", "copysign",
]  # fmt: skip
Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]


class Value:
    """A register. A narrow float is only a bit pattern: it can be selected and bitcast.

    A Python number beside a value takes the value's dtype.
    """

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: Builder, name: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def __add__(self, other: Operand) -> Value:
        return self.code.binary("add", self, self.like(other))

    def __sub__(self, other: Operand) -> Value:
        return self.code.binary("subtract", self, self.like(other))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.code.binary("multiply", self, self.like(other))

    def __truediv__(self, other: Operand) -> Value:
        """For integers, the quotient rounded towards zero."""
        return self.code.binary("divide", self, self.like(other))

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Value:
        """The remainder of integers, with the dividend's sign."""
        return self.code.binary("remainder", self, self.like(other))

    def __and__(self, other: Operand) -> Value:
        return self.code.binary("and", self, self.like(other))

    def __or__(self, other: Operand) -> Value:
        return self.code.binary("or", self, self.like(other))

    def __xor__(self, other: Operand) -> Value:
        return self.code.binary("xor", self, self.like(other))

    def __lshift__(self, other: Operand) -> Value:
        return self.code.binary("shift_left", self, self.like(other))

    def __rshift__(self, other: Operand) -> Value:
        """Arithmetic for signed integers, logical for unsigned ones."""
        return self.code.binary("shift_right", self, self.like(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self.code.unary("negate", self)

    def __abs__(self) -> Value:
        return self.code.unary("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self.code.compare("<", self, self.like(other))

    def __le__(self, other: Operand) -> Value:
        return self.code.compare("<=", self, self.like(other))

    def __gt__(self, other: Operand) -> Value:
        return self.code.compare(">", self, self.like(other))

    def __ge__(self, other: Operand) -> Value:
        return self.code.compare(">=", self, self.like(other))

    def equals(self, other: Operand) -> Value:
        return self.code.compare("==", self, self.like(other))

    def differs(self, other: Operand) -> Value:
        return self.code.compare("!=", self, self.like(other))

    def min(self, other: Operand) -> Value:
        """`self if self < other else other`: with a NaN on either side, `other`."""
        return self.code.binary("min", self, self.like(other))

    def max(self, other: Operand) -> Value:
        """`self if self > other else other`: with a NaN on either side, `other`."""
        return self.code.binary("max", self, self.like(other))

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        """Select by this bool. At least one of the two choices is a value."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        return self.code.select(self, typed.like(if_true), typed.like(if_false))

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once if the target `has_fma` and twice if not."""
        return self.code.multiply_add(self, self.like(factor), self.like(addend))

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.code.convert(self, dtype)

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.code.bitcast(self, dtype)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs")


class Builder(ABC):
    """What a code generator provides. Operands of one operation share a dtype."""

    has_fma: bool
    has_rounding: bool
    """Whether `unary` takes `floor`, `ceil`, `trunc` and `round`."""
    has_float16_conversion: bool
    """Whether `convert` goes between float16 and float32. It always widens bfloat16."""

    @abstractmethod
    def constant(self, value: float, dtype: DType) -> Value:
        """Floats round to the dtype and integers wrap."""

    @abstractmethod
    def unary(self, operation: Unary, x: Value) -> Value:
        """`round` takes ties to even."""

    @abstractmethod
    def binary(self, operation: Binary, left: Value, right: Value) -> Value:
        """Integers wrap."""

    @abstractmethod
    def compare(self, comparison: Comparison, left: Value, right: Value) -> Value:
        """With a NaN, only `!=` is true."""

    @abstractmethod
    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value: ...

    @abstractmethod
    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value: ...

    @abstractmethod
    def convert(self, x: Value, dtype: DType) -> Value:
        """To any dtype but bool. A float must be in the range of the integer it becomes."""

    @abstractmethod
    def bitcast(self, x: Value, dtype: DType) -> Value: ...

    @abstractmethod
    def look_up(self, table: Sequence[float], dtype: DType, index: Value) -> Value:
        """`table[index]`, for an integer index that is in bounds in every lane."""

    @abstractmethod
    def repeat_while(
        self,
        condition: Callable[..., Value],
        step: Callable[..., Sequence[Value]],
        state: Sequence[Value],
    ) -> Sequence[Value]:
        """Replace `state` by `step(*state)` in each lane for as long as `condition(*state)`."""

    @abstractmethod
    def rarely(
        self,
        condition: Value,
        routine: Callable[..., Sequence[Value]],
        arguments: Sequence[Value],
        otherwise: Sequence[Value],
    ) -> Sequence[Value]:
        """`routine(*arguments)` in the lanes where `condition` holds, `otherwise` in the rest.

        The routine stays out of the hot path: it is generated once for a kernel, as a function of
        single elements, and is called only for the lanes that need it. So it is a plain function
        that uses no value but its arguments.
        """
