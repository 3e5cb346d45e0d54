"""Decisions about symbolic numbers, and the conditions under which they stay right.

While a function is traced, every symbol's `hint` is its value in the call at hand. A comparison
that the bounds do not settle is answered for that call, and noted. The trace then serves only
calls that would have given the same answers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from tarry.core import sizes
from tarry.core.errors import TraceError
from tarry.core.sizes import Expression, Size, Symbol


class Condition(NamedTuple):
    """A size's relation to zero."""

    size: Expression
    relation: Literal[">=", "==", "!="]

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


class Step(NamedTuple):
    """A number that the host works out for each call, from the symbols and earlier numbers."""

    function: Callable[..., Any]
    operands: tuple[int, ...] | None
    """The places of earlier numbers, or None if the function takes the symbols' values."""


class Guards:
    """What one trace assumed, and the arithmetic that Python did on its float arguments."""

    def __init__(self) -> None:
        self.conditions: dict[Condition, None] = {}
        self.floats = 0
        """How many of the numbers are arguments. The rest come from `steps`."""
        self.steps: list[Step] = []
        self.expected: dict[int, str] = {}
        """Numbers that Python looked at, by place. A repr tells -0.0 from 0.0 and matches NaN."""
        self._places: dict[Expression, int] = {}

    def argument(self) -> int:
        """The place of the next float argument."""
        assert not self.steps
        self.floats += 1
        return self.floats - 1

    def compute(self, function: Callable[..., Any], operands: tuple[int, ...] | None) -> int:
        self.steps.append(Step(function, operands))
        return self.floats + len(self.steps) - 1

    def place_of(self, size: Expression) -> int:
        if size not in self._places:
            self._places[size] = self.compute(size.evaluate, None)
        return self._places[size]

    def check(self, symbols: Mapping[Symbol, int], floats: Sequence[float]) -> list[Any] | None:
        """Every number for a call with these values, or None if the trace does not hold for it."""
        for size, relation in self.conditions:
            if not _RELATIONS[relation](size.evaluate(symbols), 0):
                return None
        numbers: list[Any] = list(floats)
        try:
            for function, operands in self.steps:
                if operands is None:
                    numbers.append(function(symbols))
                else:
                    numbers.append(function(*[numbers[place] for place in operands]))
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
        return copy

    def solved(self) -> dict[Symbol, Size]:
        """Symbols that the equalities fix, in terms of the others."""
        known: dict[Symbol, Size] = {}
        for condition in self.conditions:
            size = sizes.substitute(condition.size, known) if condition.relation == "==" else 0
            for symbol in sorted(sizes.symbols_of(size), key=lambda each: each.bounds[0]):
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
    token = _active.set(guards)
    try:
        yield guards
    finally:
        _active.reset(token)


def _assume(condition: Condition) -> None:
    guards = active()
    if guards is None:
        raise TraceError(
            f"whether {condition} is not known outside the compiled function that it comes from"
        )
    guards.conditions[condition] = None


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right`."""
    slack = right - left
    if isinstance(slack, int):
        return slack >= 0
    if sizes.at_most(0, slack):
        return True
    if sizes.at_most(slack, -1):
        return False
    holds = sizes.hint(slack) >= 0
    assumed = slack if holds else -1 - slack
    assert isinstance(assumed, Expression)
    _assume(Condition(assumed, ">="))
    return holds


def less(left: Size, right: Size) -> bool:
    return not at_most(right, left)


def equal(left: Size, right: Size) -> bool:
    difference = left - right
    if isinstance(difference, int):
        return difference == 0
    if sizes.at_most(1, difference) or sizes.at_most(difference, -1):
        return False
    holds = sizes.hint(difference) == 0
    _assume(Condition(difference, "==" if holds else "!="))
    return holds


def pin(size: Size) -> int:
    """The value of `size`, which the trace is from now on specialised to."""
    value = sizes.hint(size)
    equal(size, value)
    return value
