"""The numbers that a function sees while it is traced.

They pass for `int` and `float`, but are not subclasses: C code would then read their values
without leaving a guard. Arithmetic stays symbolic. Whatever lets Python see a value is guarded.
One that outlives its trace is simply the value that it had. An open size (see `core.guards`) has
no value to show, so looking at one is an error.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import numpy as np

from tarry.core import guards, sizes
from tarry.core.errors import TraceError
from tarry.core.guards import Guards, Place, Step
from tarry.core.sizes import Expression, Size, Symbol
from tarry.core.source import PACKAGE_FOLDER
from tarry.ir import build
from tarry.ir.graph import in_order
from tarry.ir.node import Node
from tarry.ir.primitives import DATA

Binary = Callable[[Any, Any], Any]

# Higher powers are worked out on the host rather than multiplied out.
_MAX_DEGREE = 8
# Up to here a float64 holds every integer.
_EXACT = 1 << 53
# A float such as 0.75, whose numerator and denominator are at most this, scales a size exactly.
_MAX_FRACTION = 1 << 10
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le)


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

    @property
    def is_open(self) -> bool:
        """Whether it depends on an open size, so that `value` is only an example."""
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
    __float__ = _inspecting(float)
    __complex__ = _inspecting(complex)

    def __repr__(self) -> str:
        return self._formula() if self.is_open else repr(self.pin())

    def __format__(self, style: str) -> str:
        return self._formula() if self.is_open else format(self.pin(), style)

    def _formula(self) -> str:
        return "a fraction of a size"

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

    @property
    def is_open(self) -> bool:
        return not self.guards.open.isdisjoint(self._size.symbols)

    def _formula(self) -> str:
        return repr(self._size)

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
        return exposed(guards.maximum(size_of(self), -size_of(self)))

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pin(), digits)

    __floor__ = __ceil__ = __trunc__ = Symbolic.__pos__


class SymbolicFloat(Symbolic):
    __slots__ = ("_is_open", "_place", "ratio")

    def __init__(self, place: int, value: float, owner: Guards, is_open: bool = False) -> None:
        self._place, self.guards, self.value, self._is_open = place, owner, value, is_open
        self.ratio: tuple[Size, Size] | None = None
        """A numerator and a positive denominator, if it is their quotient rounded once."""

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    @property
    def place(self) -> int:
        return self._place

    def pin(self) -> float:
        if self._is_open:
            raise _no_value()
        self.guards.expected[self._place] = repr(self.value)
        return cast(float, self.value)

    def __neg__(self) -> Any:
        negated = on_host(operator.neg, self)
        if self.ratio and type(negated) is SymbolicFloat:
            negated.ratio = (-self.ratio[0], self.ratio[1])
        return negated

    def __abs__(self) -> Any:
        magnitude = on_host(abs, self)
        if self.ratio and self._is_open and type(magnitude) is SymbolicFloat:
            magnitude.ratio = (guards.maximum(self.ratio[0], -self.ratio[0]), self.ratio[1])
        return magnitude

    def __int__(self) -> Any:
        return on_host(int, self)

    def __floor__(self) -> Any:
        if ratio := self.exact_ratio():
            return exposed(sizes.floor_divide(*ratio))
        return on_host(math.floor, self)

    def __ceil__(self) -> Any:
        if ratio := self.exact_ratio():
            return exposed(sizes.ceil_divide(*ratio))
        return on_host(math.ceil, self)

    def exact_ratio(self) -> tuple[Size, Size] | None:
        """The ratio, if it lies between the same two integers as the float does."""
        if self.ratio is None or not self.is_live:
            return None
        above, below = self.ratio
        is_small = all(guards.at_most(each, _EXACT) for each in (above, -above, below))
        return self.ratio if is_small else None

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


def measured(count: Node, most: Size) -> tuple[Size, Node]:
    """The value of a 0-d int64 node, from 0 to `most`, as a size; and the node that defines it.

    Counts that are computed alike get one size, so that `x[mask] + y[mask]` needs no check.
    """
    recording = guards.active()
    assert recording is not None, "outside a trace a count is simply read"
    numbers: dict[Node, int] = {}
    for node in in_order([count]):
        payload = node if node.primitive is DATA else repr(node.payload)
        operands = tuple([numbers[each] for each in node.operands])
        key = (node.primitive, node.attributes, node.shape, node.dtype, payload, operands)
        numbers[node] = recording.values.setdefault(key, len(recording.values))
    if numbers[count] not in recording.measures:
        name = f"count{len(recording.measures)}"
        symbol = Symbol(name, 0, max(sizes.bounds(most)[1], 1), hint=max(sizes.hint(most), 1))
        recording.admit_measured(symbol)
        recording.measures[numbers[count]] = symbol, build.measure(count, symbol)
    return cast("tuple[Size, Node]", recording.measures[numbers[count]])


def _no_value() -> TraceError:
    return TraceError(
        "Python needs the value of a float here, and it is made from a size that is not known "
        "while compiling: use it in tensor arithmetic, or work with // and % on the size itself"
    )


def _is_asked_by_user() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame is None or not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)


def _compare(function: Binary, left: Size, right: Size) -> bool:
    is_equality = function in (operator.eq, operator.ne)
    least = left + 1 if function is operator.lt else left
    if guards.is_open(left - right) and _is_asked_by_user():
        answers = [guards.decided(least, right)]
        answers += [guards.decided(right, left)] if is_equality else []
        if None in answers and False not in answers:
            sign = dict(zip(_COMPARISONS, ("==", "!=", "<", "<=")))[function]
            ranges = ", ".join(
                f"{each} is {each.bounds[0]} to {each.bounds[1]}".replace("to inf", "or more")
                for each in sorted(sizes.symbols_of(left - right), key=repr)
            )
            raise TraceError(
                f"whether {left} {sign} {right} is not known while compiling: {ranges}. Declare "
                "bounds that decide it, or choose between tensors with ty.where"
            )
    if is_equality:
        return guards.equal(left, right) is (function is operator.eq)
    return guards.typically_at_most(least, right)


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
    return _compare(function, left, right) if function in _COMPARISONS else None


def _ratio(function: Binary, left: Any, right: Any) -> tuple[Size, Size] | None:
    """An operation on a size as an exact fraction, where the float is that rounded once."""
    if function is operator.mul and type(left) is float:
        left, right = right, left
    if not isinstance(left, int):
        return None
    if function is operator.truediv and isinstance(right, int):
        above, below = size_of(left), size_of(right)
    elif function in (operator.mul, operator.truediv) and type(right) is float:
        if not (math.isfinite(right) and max(map(abs, right.as_integer_ratio())) <= _MAX_FRACTION):
            return None
        scale, below = right.as_integer_ratio()[:: 1 if function is operator.mul else -1]
        above = size_of(left) * scale
    else:
        return None
    if sizes.at_most(0, below):
        return above, below
    return (-above, -below) if sizes.at_most(below, 0) else None


def _apply(function: Binary, left: Any, right: Any) -> Any:
    left, right = current(left), current(right)
    integers = (int, np.integer)
    if isinstance(left, integers) and isinstance(right, integers):
        result = _on_sizes(function, size_of(left), size_of(right))
        if result is not None:
            return result
    numbers = (int, float, complex, np.number)
    if not (isinstance(left, numbers) and isinstance(right, numbers)):
        return NotImplemented
    if function in _COMPARISONS and any(
        isinstance(x, Symbolic) and x.is_open for x in (left, right)
    ):
        first, second = map(_as_fraction, (left, right))
        if first and second and 1 in (first[1], second[1]):
            return _compare(function, first[0] * second[1], second[0] * first[1])
        if first and type(right) is float and math.isinf(right):
            return function(0, right)
    result = on_host(function, left, right)
    if type(result) is SymbolicFloat:
        result.ratio = _ratio(function, left, right)
    return result


def _as_fraction(number: Any) -> tuple[Size, Size] | None:
    if type(number) is SymbolicFloat:
        return number.exact_ratio()
    if type(number) is float and number.is_integer():
        return int(number), 1
    return (size_of(number), 1) if isinstance(number, int) else None


def derived(function: Callable[..., Any], *operands: Any) -> tuple[Any, int | None]:
    """`function` of some numbers, and its place if it has to be worked out for each call."""
    operands = tuple(map(current, operands))
    live = [each for each in operands if isinstance(each, Symbolic)]
    values = [each.value if isinstance(each, Symbolic) else each for each in operands]
    if not live:
        return function(*values), None
    try:
        value = function(*values)
    except (ArithmeticError, ValueError):
        if not any(each.is_open for each in live):
            # The function may catch this, and what it does next holds only for these values.
            for each in live:
                each.pin()
            raise
        # The fault may be only in the example. A call that has it too will raise.
        examples = [
            type(value)(1) if isinstance(each, Symbolic) else value
            for each, value in zip(operands, values)
        ]
        value = function(*examples)
    places = [Place(each.place) if isinstance(each, Symbolic) else each for each in operands]
    return value, live[0].guards.compute(Step(function, tuple(places), type(value)))


def on_host(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of some numbers. A float stays symbolic; any other result is guarded."""
    value, place = derived(function, *operands)
    owner = guards.active()
    if place is None or owner is None:
        return value
    is_open = any(isinstance(each, Symbolic) and each.is_open for each in operands)
    if isinstance(value, float):
        return SymbolicFloat(place, value, owner, is_open)
    if is_open:
        raise _no_value()
    owner.expected[place] = repr(value)
    return value
