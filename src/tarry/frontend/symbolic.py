"""The numbers that a function sees while it is traced.

They pass for `int` and `float`, but are not subclasses: C code would then read their values
without leaving a guard. Arithmetic stays symbolic. Whatever lets Python see a value is guarded.
One that outlives its trace is simply the value that it had.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tarry.core import guards, sizes
from tarry.core.guards import Guards
from tarry.core.sizes import Expression, Size

Binary = Callable[[Any, Any], Any]

# Higher powers are worked out on the host rather than multiplied out.
_MAX_DEGREE = 8


def _forward(function: Binary) -> Binary:
    return lambda self, other: _apply(function, self, other)


def _reflected(function: Binary) -> Binary:
    return lambda self, other: _apply(function, other, self)


def _inspecting(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.pin(), *map(concrete, others))


def _inspecting_reflected(function: Binary) -> Binary:
    return lambda self, other: function(concrete(other), self.pin())


class Symbolic:
    """A number that may differ from call to call. `value` is what it is in the traced call."""

    __slots__ = ("guards", "value")
    guards: Guards
    value: Any

    @property
    def is_live(self) -> bool:
        return self.guards is guards.active()

    @property
    def place(self) -> int:
        """Where it is among the numbers that the host works out for each call."""
        raise NotImplementedError

    def pin(self) -> Any:
        """The value, which the trace is from now on specialised to."""
        raise NotImplementedError

    __add__, __radd__ = _forward(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _reflected(operator.lt), _reflected(operator.le)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)

    __hash__ = _inspecting(hash)
    __repr__ = _inspecting(repr)
    __format__ = _inspecting(format)
    __float__ = _inspecting(float)
    __complex__ = _inspecting(complex)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        # Through `__array__` this would be a 64-bit array to NumPy, not a weak Python number.
        is_plain = method == "__call__" and not keywords
        if is_plain and all(isinstance(each, (int, float, np.number)) for each in inputs):
            return on_host(ufunc, *inputs)
        return getattr(ufunc, method)(*map(concrete, inputs), **keywords)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.pin(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pin(), name)


class SymbolicInt(Symbolic):
    __slots__ = ("_size",)

    def __init__(self, size: Expression, owner: Guards) -> None:
        self._size, self.guards, self.value = size, owner, sizes.hint(size)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @property
    def place(self) -> int:
        return self.guards.place_of(self._size)

    def pin(self) -> int:
        with guards.noting(self.guards):
            return guards.pin(self._size)

    __index__ = __int__ = pin
    __invert__ = _inspecting(operator.invert)
    __and__, __rand__ = _inspecting(operator.and_), _inspecting_reflected(operator.and_)
    __or__, __ror__ = _inspecting(operator.or_), _inspecting_reflected(operator.or_)
    __xor__, __rxor__ = _inspecting(operator.xor), _inspecting_reflected(operator.xor)
    __lshift__, __rlshift__ = _inspecting(operator.lshift), _inspecting_reflected(operator.lshift)
    __rshift__, __rrshift__ = _inspecting(operator.rshift), _inspecting_reflected(operator.rshift)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pin(), digits)

    __floor__ = __ceil__ = __trunc__ = Symbolic.__pos__


class SymbolicFloat(Symbolic):
    __slots__ = ("_place",)

    def __init__(self, place: int, value: float, owner: Guards) -> None:
        self._place, self.guards, self.value = place, owner, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    @property
    def place(self) -> int:
        return self._place

    def pin(self) -> float:
        self.guards.expected[self._place] = repr(self.value)
        return cast(float, self.value)

    def __neg__(self) -> Any:
        return on_host(operator.neg, self)

    def __abs__(self) -> Any:
        return on_host(abs, self)

    def __int__(self) -> Any:
        return on_host(int, self)

    def __floor__(self) -> Any:
        return on_host(math.floor, self)

    def __ceil__(self) -> Any:
        return on_host(math.ceil, self)

    def __round__(self, digits: int | None = None) -> Any:
        return on_host(round, self, digits)

    __trunc__ = __int__


def concrete(number: Any) -> Any:
    """`number` as Python would have it, guarded if it is symbolic."""
    return number.pin() if isinstance(number, Symbolic) else number


def current(number: Any) -> Any:
    """`number`, unless it is left over from another trace: then its value."""
    return number.pin() if isinstance(number, Symbolic) and not number.is_live else number


def exposed(size: Size) -> int:
    """A size as the user sees it."""
    if isinstance(size, int):
        return size
    owner = guards.active()
    return sizes.hint(size) if owner is None else cast(int, SymbolicInt(size, owner))


def size_of(number: Any) -> Size:
    """The size that a user's integer stands for. Raises TypeError if it is no integer."""
    if type(number) is SymbolicInt and number.is_live:
        return number._size
    return operator.index(number)


def _on_sizes(function: Binary, left: Size, right: Size) -> Any:
    """An integer operation or comparison, or None if sizes have no such thing."""
    if function in (operator.floordiv, operator.mod):
        if guards.equal(right, 0):
            raise ZeroDivisionError("integer division or modulo by zero")
        # Sizes are divided only by positive numbers.
        if guards.less(right, 0):
            result = function(-left, -right)
            return exposed(-result if function is operator.mod else result)
        return exposed(function(left, right))
    if function in (operator.add, operator.sub, operator.mul):
        return exposed(function(left, right))
    if function is operator.pow and isinstance(right, int) and 0 <= right <= _MAX_DEGREE:
        return exposed(sizes.product([left] * right))
    if function in (operator.eq, operator.ne):
        return guards.equal(left, right) is (function is operator.eq)
    if function in (operator.lt, operator.le):
        return (guards.less if function is operator.lt else guards.at_most)(left, right)
    return None


def _apply(function: Binary, left: Any, right: Any) -> Any:
    left, right = current(left), current(right)
    integers = (int, np.integer)
    if isinstance(left, integers) and isinstance(right, integers):
        result = _on_sizes(function, size_of(left), size_of(right))
        if result is not None:
            return result
    numbers = (int, float, complex, np.number)
    if isinstance(left, numbers) and isinstance(right, numbers):
        return on_host(function, left, right)
    return NotImplemented


def derived(function: Callable[..., Any], *operands: Any) -> tuple[Any, int | None]:
    """`function` of some numbers, and its place if it has to be worked out for each call."""
    operands = tuple(map(current, operands))
    live = {k: each for k, each in enumerate(operands) if isinstance(each, Symbolic)}
    values = [each.value if k in live else each for k, each in enumerate(operands)]
    if not live:
        return function(*values), None
    positions = tuple(live)

    def step(*numbers: Any) -> Any:
        arguments = list(values)
        for position, number in zip(positions, numbers):
            arguments[position] = number
        result = function(*arguments)
        # `(-1.0) ** 0.5` is complex, and `2 ** -1` is a float.
        if type(result) is not type(value):
            raise TypeError("the result has changed its type")
        return result

    try:
        value = function(*values)
    except (ArithmeticError, ValueError):
        # The function may catch this, and what it does next holds only for these values.
        for each in live.values():
            each.pin()
        raise
    owner = live[positions[0]].guards
    return value, owner.compute(step, tuple(each.place for each in live.values()))


def on_host(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of some numbers. A float stays symbolic; any other result is guarded."""
    value, place = derived(function, *operands)
    owner = guards.active()
    if place is None or owner is None:
        return value
    if isinstance(value, float):
        return SymbolicFloat(place, value, owner)
    owner.expected[place] = repr(value)
    return value
