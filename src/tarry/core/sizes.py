"""Symbolic sizes: interned polynomials over symbols, floor division, modulo, min and max.

A size is an `int` wherever it can be and an `Expression` otherwise. Equal polynomials are one
object, so `==` means "provably equal" and costs nothing. Shapes and loop indices both use them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Size: TypeAlias = "int | Expression"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
# Inclusive. The only floats that appear are the infinities.
Bounds: TypeAlias = tuple[float, float]

# Cases that one proof may try. Each minimum in a sum would double them.
MOST_ATTEMPTS = 32

_serials = itertools.count()
_interned: WeakValueDictionary[object, Expression] = WeakValueDictionary()


class Expression:
    """A sum of products of atoms, with integer coefficients."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atoms, _ in self.terms for atom in atoms))

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for atoms, coefficient in self.terms:
            term: Bounds = (coefficient, coefficient)
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = (min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        return low, high

    def evaluate(self, values: Mapping[Symbol, int]) -> int:
        total = 0
        for atoms, product in self.terms:
            for atom in atoms:
                product *= atom.evaluate(values)
            total += product
        return total

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        return _polynomial(self.terms + terms_of(other))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return _polynomial(
            (tuple(sorted(left + right, key=_order)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return modulo(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"whether the symbolic size {self} is zero is not known")

    def __repr__(self) -> str:
        parts = []
        for atoms, coefficient in self.terms:
            factors = [str(coefficient)] if coefficient != 1 or not atoms else []
            parts.append("*".join(factors + [repr(atom) for atom in atoms]))
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


class Atom(Expression):
    """A factor that polynomial arithmetic does not look into."""

    def __init__(self, text: str) -> None:
        super().__init__((((self,), 1),))
        self.text = text
        # Text first, so that generated code does not depend on what the process did before.
        self.order = (text, next(_serials))

    def __repr__(self) -> str:
        return self.text


class Symbol(Atom):
    """An unknown integer in `[low, high]`, distinct from every other symbol.

    `hint` is a typical value. It steers heuristics, and never decides a result.
    """

    def __init__(self, name: str, low: float = 0, high: float = math.inf, hint: int = 1024) -> None:
        super().__init__(name)
        self.name = name
        self.symbols = frozenset((self,))
        self.bounds = (low, high)
        self.hint = hint

    def evaluate(self, values: Mapping[Symbol, int]) -> int:
        return values[self]


class Variable(Symbol):
    """An index that ranges over `0 <= index < extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(name, 0, max(bounds(extent)[1] - 1, 0), hint=0)
        self.extent = extent


class Operation(Atom):
    """Floor division, modulo, min or max of two sizes. Dividing by zero gives zero."""

    def __init__(self, name: str, left: Size, right: Size) -> None:
        super().__init__(f"{name}({left}, {right})")
        self.name, self.left, self.right = name, left, right
        self.symbols = symbols_of(left) | symbols_of(right)
        self.bounds = _operation_bounds(name, bounds(left), bounds(right))

    def evaluate(self, values: Mapping[Symbol, int]) -> int:
        return _ON_INTEGERS[self.name](evaluate(self.left, values), evaluate(self.right, values))


_order = operator.attrgetter("order")

_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


def _operation_bounds(name: str, left: Bounds, right: Bounds) -> Bounds:
    if name in ("min", "max"):
        pick = min if name == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    if right[0] < 0:
        return -math.inf, math.inf
    if name == "mod":
        return 0, max(0, min(right[1] - 1, left[1] if left[0] >= 0 else math.inf))
    if right[0] == right[1] > 0:
        low, high = (end if math.isinf(end) else end // right[0] for end in left)
        return low, high
    return min(left[0], 0), max(left[1], 0)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    merged: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        merged[atoms] = merged.get(atoms, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        atoms, coefficient = kept[0]
        if not atoms:
            return coefficient
        if coefficient == 1 and len(atoms) == 1:
            return atoms[0]
    kept.sort(key=lambda term: (not term[0], [atom.order for atom in term[0]]))
    key = tuple(kept)
    found = _interned.get(key)
    return _interned.setdefault(key, Expression(key)) if found is None else found


def _operation(name: str, left: Size, right: Size) -> Size:
    key = (name, left, right)
    found = _interned.get(key)
    if found is None:
        found = _interned.setdefault(key, Operation(name, left, right))
    low, high = found.bounds
    return int(low) if low == high else found


def terms_of(size: Size) -> Terms:
    return (((), size),) if isinstance(size, int) else size.terms


def symbols_of(size: Size) -> frozenset[Symbol]:
    return frozenset() if isinstance(size, int) else size.symbols


def bounds(size: Size) -> Bounds:
    return (size, size) if isinstance(size, int) else size.bounds


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    return size if isinstance(size, int) else size.evaluate(values)


def hint(size: Size) -> int:
    """The value of `size` when each symbol has its typical value."""
    if isinstance(size, int):
        return size
    return size.evaluate({symbol: symbol.hint for symbol in size.symbols})


def product(factors: Iterable[Size]) -> Size:
    result: Size = 1
    for factor in factors:
        result = result * factor
    return result


def total(addends: Iterable[Size]) -> Size:
    return _polynomial(term for addend in addends for term in terms_of(addend))


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` for every value of the symbols. False means "not proved"."""
    slacks = [right - left]
    for _ in range(MOST_ATTEMPTS):
        slack = slacks.pop()
        if bounds(slack)[0] >= 0:
            return True
        if isinstance(slack, Expression):
            slacks += reversed(_lower_bounds(slack))
        if not slacks:
            break
    return False


def _lower_bounds(size: Expression) -> list[Size]:
    """Sizes that are no greater than `size`, with one of its atoms replaced by a limit.

    Intervals cannot see that `i < n` or `min(a, b) <= a`.
    """
    for atom in {atom: None for atoms, _ in size.terms for atom in atoms}:
        if not isinstance(atom, (Variable, Operation)):
            continue
        factor = coefficient_of(size, atom)
        if factor is None:
            continue
        low, high = bounds(factor)
        if isinstance(atom, Variable):
            limits = [atom.extent - 1] if high <= 0 else []
        else:
            shrinks = (atom.name == "min" and high <= 0) or (atom.name == "max" and low >= 0)
            limits = [atom.left, atom.right] if shrinks else []
        if limits:
            # A constant limit goes last: the intervals have already had the use of it.
            limits.sort(key=lambda limit: isinstance(limit, int))
            return [size + factor * (limit - atom) for limit in limits]
    return []


def coefficient_of(size: Size, atom: Atom) -> Size | None:
    """The factor on `atom`, or None if `size` is not linear in it."""
    found = []
    for atoms, coefficient in terms_of(size):
        others = tuple(other for other in atoms if other is not atom)
        if len(others) < len(atoms) - 1 or any(atom in other.symbols for other in others):
            return None
        if len(others) < len(atoms):
            found.append((others, coefficient))
    return _polynomial(found)


def _split_multiple(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a rest with `size == quotient * divisor + rest`, by long division."""
    leading, scale = max(terms_of(divisor), key=lambda term: len(term[0]))
    quotient = []
    for atoms, coefficient in terms_of(size):
        others = list(atoms)
        for atom in leading:
            if atom not in others:
                break
            others.remove(atom)
        else:
            if coefficient % scale == 0 or not atoms:
                quotient.append((tuple(others), coefficient // scale))
    multiple = _polynomial(quotient)
    rest = size - multiple * divisor
    # A quotient that leaves more terms behind than it took is no simplification.
    return (multiple, rest) if len(terms_of(rest)) <= len(terms_of(size)) else (0, size)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """A `quotient` with `size == quotient * divisor`, if one can be found."""
    if divisor == 0:
        return None
    quotient, rest = _split_multiple(size, divisor)
    return quotient if rest == 0 else None


def floor_divide(size: Size, divisor: Size) -> Size:
    """`size // divisor`. The simplifications take a symbolic divisor to be non-zero."""
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    quotient, rest = _split_multiple(size, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return quotient
    if isinstance(rest, Operation) and rest.name == "div" and bounds(divisor)[0] >= 0:
        return quotient + floor_divide(rest.left, rest.right * divisor)
    return quotient + _operation("div", rest, divisor)


def modulo(size: Size, divisor: Size) -> Size:
    """`size % divisor`. The simplifications take a symbolic divisor to be non-zero."""
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size % divisor
    _, rest = _split_multiple(size, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return rest
    return _operation("mod", rest, divisor)


def ceil_divide(size: Size, divisor: Size) -> Size:
    return floor_divide(size + divisor - 1, divisor)


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    if at_most(right, left):
        return right
    return _operation("min", *sorted((left, right), key=repr))


def maximum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    if at_most(right, left):
        return left
    return _operation("max", *sorted((left, right), key=repr))


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "div": floor_divide,
    "mod": modulo,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    """`size` with symbols replaced, all at once, and simplified again."""
    if isinstance(size, int) or values.keys().isdisjoint(size.symbols):
        return size
    if isinstance(size, Symbol):
        return values[size]
    if isinstance(size, Operation):
        return OPERATIONS[size.name](substitute(size.left, values), substitute(size.right, values))
    return total(
        product([coefficient, *(substitute(atom, values) for atom in atoms)])
        for atoms, coefficient in size.terms
    )


def row_major_strides(shape: Shape) -> Shape:
    strides: list[Size] = []
    stride: Size = 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))


def evaluator(wanted: Sequence[Size], symbols: Sequence[Symbol]) -> Callable[..., tuple[int, ...]]:
    """A function from the values of `symbols` to those of `wanted`, for use on every call.

    It is generated Python, made only of integers and names of its own, and finds each part once.
    """
    names: dict[Size, str] = {symbol: f"s{k}" for k, symbol in enumerate(symbols)}
    lines = [f"def evaluate({', '.join(names.values())}):"]

    def name_of(size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in names:
            if isinstance(size, Operation):
                text = f"{size.name}({name_of(size.left)}, {name_of(size.right)})"
            else:
                assert not isinstance(size, Symbol), f"{size} has no value"
                products = ([str(scale), *map(name_of, atoms)] for atoms, scale in size.terms)
                text = " + ".join(" * ".join(factors) for factors in products)
            names[size] = f"s{len(names)}"
            lines.append(f"    {names[size]} = {text}")
        return names[size]

    results = "".join(f"{name_of(size)}, " for size in wanted)
    namespace: dict[str, Callable[..., Any]] = dict(_ON_INTEGERS)
    exec("\n".join([*lines, f"    return ({results})"]), namespace)
    return namespace["evaluate"]
