"""Decisions about symbolic numbers, and the conditions under which they stay right.

While a function is traced, every symbol's `hint` is its value in the call at hand. A comparison
that the bounds do not settle is answered for that call, and noted. The trace then serves only
calls that would have given the same answers.

An *open* symbol has no call at hand, and no second trace to fall back on: it is a declared
dimension, or a size that the program measures. `minimum`, `maximum` and `if_negative` then build
both outcomes into the size. A comparison is taken as an operation's requirement, and a call that
breaks it is an error. The exception is a test for a degenerate size, against 0 or 1, whose answer
is taken to be no.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from tarry.core import sizes
from tarry.core.errors import TraceError
from tarry.core.sizes import Expression, Operation, Size, Symbol
from tarry.core.source import Source, here

RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


class Condition(NamedTuple):
    """A size's relation to zero."""

    size: Expression
    relation: Literal[">=", "==", "!="]

    def holds(self, symbols: Mapping[Symbol, int]) -> bool:
        return bool(RELATIONS[self.relation](self.size.evaluate(symbols), 0))

    def __str__(self) -> str:
        added = sizes.total(sizes.product([k, *atoms]) for atoms, k in self.size.terms if k > 0)
        if isinstance(added, int):
            return f"{added - self.size} {self.relation.replace('>', '<')} {added}"
        return f"{added} {self.relation} {added - self.size}"


class Place(NamedTuple):
    """One of the numbers that the host has for each call."""

    number: int


class Step(NamedTuple):
    """A number that the host works out for each call."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    """Each a `Place`, a symbolic size or a constant."""
    kind: type
    """The type of the result: `(-1.0) ** 0.5` is complex, and `2 ** -1` is a float."""

    def run(self, symbols: Mapping[Symbol, int], numbers: Sequence[Any]) -> Any:
        result = self.function(
            *[
                numbers[each.number]
                if type(each) is Place
                else (each.evaluate(symbols) if isinstance(each, Expression) else each)
                for each in self.operands
            ]
        )
        if type(result) is not self.kind:
            raise TypeError(f"{result!r} is not of the type {self.kind.__name__}, as it was traced")
        return result


class Guards:
    """What one trace assumed, and the arithmetic that Python did on its numbers."""

    def __init__(self) -> None:
        self.conditions: dict[Condition, Source | None] = {}
        self.floats = 0
        """How many of the numbers are given. The rest come from `steps`."""
        self.steps: list[Step] = []
        self.expected: dict[int, str] = {}
        """Numbers that Python looked at, by place. A repr tells -0.0 from 0.0 and matches NaN."""
        self.open: set[Symbol] = set()
        self.measured: set[Symbol] = set()
        """The open symbols that have no value until the program has run some way."""
        self.late: set[int] = set()
        """The places of the numbers that depend on them."""
        self.values: dict[Hashable, int] = {}
        """A number for each distinct computation that a measured count rests on."""
        self.measures: dict[int, tuple[Symbol, Any]] = {}
        """By that number, each count's symbol and the node that defines it."""
        self.on_open: Callable[[], None] | None = None
        """Called when a size is measured."""
        self.outer: Guards | None = None
        """The trace, if these are only the conditions of one choice within it."""
        self._places: dict[Expression, int] = {}

    def admit_measured(self, symbol: Symbol) -> None:
        self.open.add(symbol)
        self.measured.add(symbol)
        if self.on_open is not None:
            self.on_open()

    def argument(self) -> int:
        """The place of the next float that is given."""
        assert not self.steps
        self.floats += 1
        return self.floats - 1

    def compute(self, step: Step) -> int:
        place = self.floats + len(self.steps)
        self.steps.append(step)
        for each in step.operands:
            if (type(each) is Place and each.number in self.late) or (
                isinstance(each, Expression) and each.symbols & self.measured
            ):
                self.late.add(place)
        return place

    def place_of(self, size: Expression) -> int:
        if size not in self._places:
            self._places[size] = self.compute(Step(int, (size,), int))
        return self._places[size]

    def broken(self, symbols: Mapping[Symbol, int]) -> Condition | None:
        """The first condition that fails, among those whose symbols have values by now."""
        for condition in self.conditions:
            is_due = not self.measured or condition.size.symbols <= symbols.keys()
            if is_due and not condition.holds(symbols):
                return condition
        return None

    def numbers(self, symbols: Mapping[Symbol, int], floats: Sequence[float]) -> list[Any]:
        """Every number for a call. Late ones are 0 until all is measured."""
        numbers: list[Any] = list(floats)
        waiting = self.late if self.late and not self.measured <= symbols.keys() else ()
        for step in self.steps:
            numbers.append(0 if len(numbers) in waiting else step.run(symbols, numbers))
        return numbers

    def check(self, symbols: Mapping[Symbol, int], floats: Sequence[float]) -> list[Any] | None:
        """Every number for a call with these values, or None if the trace does not hold for it."""
        if self.conditions and self.broken(symbols):
            return None
        try:
            numbers = self.numbers(symbols, floats)
        except (ArithmeticError, TypeError, ValueError):
            # Tracing again raises it from the user's own line, or takes their `except` branch.
            return None
        for place, text in self.expected.items():
            if repr(numbers[place]) != text:
                return None
        return numbers

    def detached(self) -> Guards:
        """The guards alone, without whatever else a subclass holds."""
        copy = Guards()
        copy.conditions, copy.expected = dict(self.conditions), dict(self.expected)
        copy.floats, copy.steps = self.floats, self.steps
        copy.open, copy.measured, copy.late = self.open, self.measured, self.late
        return copy

    def solved(self) -> dict[Symbol, Size]:
        """Symbols that the equalities fix, in terms of the others."""
        known: dict[Symbol, Size] = {}
        for condition in self.conditions:
            if condition.relation != "==" or condition.size.symbols & self.measured:
                continue
            size = sizes.substitute(condition.size, known)
            for symbol in sorted(sizes.symbols_of(size), key=lambda s: (s.bounds[0], s.order)):
                factor = sizes.coefficient_of(size, symbol)
                if factor is not None and factor in (1, -1):
                    solution = {symbol: symbol - size * factor}
                    known = {old: sizes.substitute(new, solution) for old, new in known.items()}
                    known |= solution
                    break
        return known


_active: ContextVar[Guards | None] = ContextVar("tarry.guards", default=None)
active = _active.get


@contextmanager
def noting(guards: Guards) -> Iterator[Guards]:
    if (outer := active()) is not guards and type(guards) is Guards:
        guards.outer = outer
    token = _active.set(guards)
    try:
        yield guards
    finally:
        _active.reset(token)


def is_open(size: Size) -> bool:
    """Whether `size` involves a symbol for which the trace must hold at every value."""
    guards = active()
    if isinstance(size, int) or guards is None:
        return False
    return not (guards.outer or guards).open.isdisjoint(size.symbols)


def _answer(yes: Condition, no: Condition, if_open: bool | None) -> bool:
    """Choose between two opposite conditions, and note the one chosen."""
    guards = active()
    if guards is None:
        raise TraceError(
            f"whether {yes} is not known outside the compiled function that it comes from"
        )
    if is_open(yes.size):
        if guards.outer is not None:
            # Whether strides line up: the answer that is safe at every size is that they do not.
            return False
        if yes in guards.conditions or no in guards.conditions:
            return yes in guards.conditions
    else:
        if_open = None
    holds = bool(RELATIONS[yes.relation](sizes.hint(yes.size), 0)) if if_open is None else if_open
    guards.conditions.setdefault(yes if holds else no, here())
    return holds


def decided(left: Size, right: Size) -> bool | None:
    """Whether `left <= right`, or None if the bounds do not say."""
    slack = right - left
    if isinstance(slack, int):
        return slack >= 0
    return True if sizes.at_most(0, slack) else False if sizes.at_most(slack, -1) else None


def _ordered(left: Size, right: Size, if_open: bool | None) -> bool:
    known = decided(left, right)
    if known is not None:
        return known
    slack, excess = right - left, left - right - 1
    assert isinstance(slack, Expression) and isinstance(excess, Expression)
    return _answer(Condition(slack, ">="), Condition(excess, ">="), if_open)


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right`."""
    if type(left) is int and type(right) is int:
        return left <= right
    return _ordered(left, right, right not in (-1, 0, 1))


def less(left: Size, right: Size) -> bool:
    if type(left) is int and type(right) is int:
        return left < right
    return _ordered(left + 1, right, right not in (0, 1, 2))


def typically_at_most(left: Size, right: Size) -> bool:
    """`at_most`, where neither answer is a requirement: an open size is taken at its hint."""
    return _ordered(left, right, None)


def equal(left: Size, right: Size) -> bool:
    difference = left - right
    if isinstance(difference, int):
        return difference == 0
    if difference.bounds == (0, 0):
        return True
    if sizes.at_most(1, difference) or sizes.at_most(difference, -1):
        return False
    is_remainder = isinstance(left, Operation) and left.name == "mod"
    if_open = is_remainder or (left not in (-1, 0, 1) and right not in (-1, 0, 1))
    return _answer(Condition(difference, "=="), Condition(difference, "!="), if_open)


def minimum(left: Size, right: Size) -> Size:
    """The lesser. It is a guard where it can be, so that sizes stay simple expressions."""
    if is_open(right - left):
        return sizes.minimum(left, right)
    return left if at_most(left, right) else right


def maximum(left: Size, right: Size) -> Size:
    if is_open(right - left):
        return sizes.maximum(left, right)
    return left if at_most(right, left) else right


def if_negative(test: Size, then: Size, otherwise: Size) -> Size:
    """`then if test < 0 else otherwise`."""
    if is_open(test):
        return otherwise + (then - otherwise) * sizes.minimum(sizes.maximum(-test, 0), 1)
    return then if less(test, 0) else otherwise


def can_look_up(count: Size, extent: Size) -> bool:
    """Whether `count` elements can be taken from an axis: it is not empty, or none are wanted."""
    if is_open(count) or is_open(extent):
        # With nothing on the axis, the count must be 0.
        return sizes.at_most(1, extent) or _ordered(sizes.minimum(count, 1), extent, True)
    return not equal(extent, 0) or equal(count, 0)


def pin(size: Size) -> int:
    """The value of `size`, which the trace is from now on specialised to."""
    if isinstance(size, int):
        return size
    if is_open(size) and size.bounds[0] != size.bounds[1]:
        raise TraceError(
            f"Python needs the value of {size} here, and it is not known while compiling. Keep it "
            "symbolic: use x.shape[0] rather than len(x), // or math.floor rather than int(), "
            "** 0.5 rather than math.sqrt, and tensor operations rather than a loop"
        )
    value = sizes.hint(size)
    equal(size, value)
    return value
