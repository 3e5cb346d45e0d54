"""Formulas for the numbers of a recurring graph, guessed from the values that they have had.

The scheduler fuses and merges loops only where it can prove sizes equal, so it needs to be told
that one extent is another less 2. A guess is checked on every use: a wrong one costs a compile.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tarry.core import sizes
from tarry.core.sizes import Expression, Size, Symbol
from tarry.ir import primitives
from tarry.ir.node import Node

# The values that one number has had.
Column: TypeAlias = tuple[int, ...]
# A sum or a product of the numbers in some places.
Recipe: TypeAlias = tuple[Callable[[Iterable[Any]], Any], Sequence[int]]

# Extents are taken to stay at least this large if they always were. It rules out unit axes.
LEAST_EXTENT = 2
# Extents that were never above the first are taken to stay below the second. That spares their
# sums the extra kernel that a very long one needs.
SMALL_EXTENT, SMALL_LIMIT = 1 << 12, 1 << 19
# After this many guesses, no relation is assumed that the graph does not itself suggest.
BOLD_GUESSES = 4


class Relations:
    """Each number as an int or a polynomial in a few of the others, which are its roots."""

    def __init__(self, samples: Sequence[Column], extents: int, nodes: Sequence[Node]) -> None:
        """Each sample has every number of the `nodes`, of which the first few are `extents`."""
        columns: list[Column] = list(zip(*samples))
        places = {column: place for place, column in reversed(list(enumerate(columns)))}
        guesser = _Guesser(columns, _recipes(nodes), len(samples) <= BOLD_GUESSES + 1)
        self.roots: dict[Symbol, int] = {}
        """The place of each root among the numbers."""
        # From small to large, so that parts come before their sums and products.
        for column in sorted(places, key=sum):
            formula = guesser.guess(column)
            if formula is None:
                formula = Symbol(f"n{len(self.roots)}", -math.inf)
                self.roots[formula] = places[column]
            guesser.learn(column, formula)
        self.formulas = [guesser.known[column] for column in columns]
        self.varying_extents = [
            place for column, place in places.items() if place < extents and len(set(column)) > 1
        ]

        self.bounds = {
            root: _bounds(columns[place], place < extents) for root, place in self.roots.items()
        }
        for place in self.varying_extents:
            self._bound_by(self.formulas[place], min(LEAST_EXTENT, *columns[place]))
        self._evaluate = sizes.evaluator(self.formulas, list(self.roots))

    def _bound_by(self, extent: Size, least: int) -> None:
        """An extent of the form `whole - root` sets a limit to that root."""
        for root in sizes.symbols_of(extent):
            if isinstance(whole := extent + root, int):
                low, high = self.bounds[root]
                self.bounds[root] = low, min(high, whole - least)

    def bind(self, numbers: Column) -> list[int] | None:
        """The values of the roots, if every guess holds for these numbers."""
        values = [numbers[place] for place in self.roots.values()]
        for value, (low, high) in zip(values, self.bounds.values()):
            if not low <= value <= high:
                return None
        return values if self._evaluate(*values) == numbers else None


def _bounds(column: Column, is_extent: bool) -> sizes.Bounds:
    if not is_extent:
        return 0 if min(column) >= 0 else -math.inf, math.inf
    return min(LEAST_EXTENT, *column), SMALL_LIMIT if max(column) <= SMALL_EXTENT else math.inf


def _recipes(nodes: Sequence[Node]) -> Iterator[Recipe]:
    """The products that reshapes form, and the sums that concatenations do."""
    ends = itertools.accumulate(len(node.shape) for node in nodes)
    places = {node: range(end - len(node.shape), end) for node, end in zip(nodes, ends)}
    for node in nodes:
        if node.primitive is primitives.CONCAT:
            yield sum, [places[part][node.attributes[0]] for part in node.operands]
        elif node.primitive is primitives.RESHAPE:
            for axes in (places[node], places[node.operands[0]]):
                for first, last in itertools.combinations(range(len(axes)), 2):
                    yield math.prod, axes[first : last + 1]


class _Guesser:
    """Finds a formula for a column among those that it has learnt, by look-up and not search."""

    def __init__(self, columns: list[Column], recipes: Iterable[Recipe], is_bold: bool) -> None:
        self.known: dict[Column, Size] = {
            column: column[0] for column in columns if len(set(column)) == 1
        }
        self._is_bold = is_bold
        self._by_changes: dict[Column, Column] = {}
        self._by_ratios: dict[Column, Column] = {}
        self._recipes: dict[Column, list[tuple[Callable[..., Any], list[Column]]]] = {}
        for combine, places in recipes:
            parts = [columns[place] for place in places]
            self._recipes.setdefault(tuple(map(combine, zip(*parts))), []).append((combine, parts))

    def learn(self, column: Column, formula: Size) -> None:
        self.known[column] = formula
        if isinstance(formula, Expression) and self._is_bold:
            self._by_changes.setdefault(_changes(column), column)
            self._by_ratios.setdefault(_ratios(column), column)

    def guess(self, column: Column) -> Size | None:
        known = self.known
        if column in known:
            return known[column]
        for combine, parts in self._recipes.get(column, ()):
            if all(part in known for part in parts):
                formula: Size = combine(known[part] for part in parts)
                return formula
        if other := self._by_changes.get(_changes(column)):
            return known[other] + (column[0] - other[0])
        if other := self._by_changes.get(_changes([-value for value in column])):
            return (column[0] + other[0]) - known[other]
        if other := self._by_ratios.get(_ratios(column)):
            factor, rest = divmod(math.gcd(*column), math.gcd(*other))
            if rest == 0:
                return factor * known[other]
        return None


def _changes(column: Sequence[int]) -> Column:
    return tuple([value - column[0] for value in column])


def _ratios(column: Column) -> Column:
    divisor = math.gcd(*column)
    return tuple([value // divisor for value in column])
