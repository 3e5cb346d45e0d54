"""A graph's sizes and scalars: those that XLA compiles in, and those that it takes at run time."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tarry.backends.xla.elements import Array, held_as
from tarry.core.sizes import Expression, Size, Symbol
from tarry.ir import primitives
from tarry.ir.graph import Graph
from tarry.ir.node import Node


def passed_as(scalar: Node) -> np.dtype[Any]:
    """A narrow float is rounded in the program, since NumPy would round it twice."""
    return np.dtype(np.float64) if scalar.dtype.is_narrow_float else held_as(scalar.dtype)


class Numbers:
    """Extents are part of a program. Offsets and scalars reach it in one array for each dtype."""

    def __init__(self, graph: Graph) -> None:
        self._extents = _expressions([extent for node in graph.nodes for extent in node.shape])
        offsets: list[Size] = []
        self._scalars: dict[np.dtype[Any], list[int]] = {}
        for node in graph.nodes:
            if node.primitive in (primitives.SLICE, primitives.UPDATE_SLICE):
                offsets += node.attributes[0]
            elif node.primitive is primitives.SIZE:
                offsets += node.attributes
            elif node.primitive is primitives.SCALAR:
                self._scalars.setdefault(passed_as(node), []).append(node.payload)
        fixed = set(self._extents)
        self._offsets = [
            each for each in _expressions(offsets) if not (each in fixed or each.symbols <= fixed)
        ]

    def key(self, symbols: Mapping[Symbol, int]) -> tuple[int, ...]:
        return tuple([extent.evaluate(symbols) for extent in self._extents])

    def offsets(self, symbols: Mapping[Symbol, int]) -> list[int]:
        return [each.evaluate(symbols) for each in self._offsets]

    def packed(self, scalars: Sequence[float], symbols: Mapping[Symbol, int]) -> list[bytes]:
        """The contents of each array."""
        # Like a cast in C, and unlike `struct`, an `array` takes a float that is too large to inf.
        arrays: list[array[Any]] = [
            array("B" if dtype.kind == "b" else dtype.char, map(scalars.__getitem__, positions))
            for dtype, positions in self._scalars.items()
        ]
        if self._offsets:
            arrays.append(array("q", self.offsets(symbols)))
        return [each.tobytes() for each in arrays]

    def types(self) -> list[tuple[int, np.dtype[Any]]]:
        """The length and the dtype of each packed array."""
        types = [(len(positions), dtype) for dtype, positions in self._scalars.items()]
        return types + [(len(self._offsets), np.dtype(np.int64))] * bool(self._offsets)

    def unpacked(
        self, arrays: Sequence[Array], symbols: Mapping[Symbol, int]
    ) -> tuple[Callable[[Size], Any], dict[int, Array]]:
        """The value of any size, and the scalars by position."""
        offsets = {each: arrays[-1][place] for place, each in enumerate(self._offsets)}

        def value_of(size: Size) -> Any:
            if isinstance(size, int):
                return size
            return offsets[size] if size in offsets else size.evaluate(symbols)

        return value_of, {
            position: numbers[place]
            for numbers, positions in zip(arrays, self._scalars.values())
            for place, position in enumerate(positions)
        }


def _expressions(sizes: Sequence[Size]) -> list[Expression]:
    return list(dict.fromkeys(each for each in sizes if isinstance(each, Expression)))
