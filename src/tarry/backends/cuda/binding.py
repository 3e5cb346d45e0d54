"""From a kernel's source and the values of some sizes to a call of it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, cast

from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.indices import Signature, inverse_of
from tarry.backends.cuda.steps import Address, Call
from tarry.core import sizes
from tarry.core.sizes import Size, Symbol
from tarry.schedule.launch import Launch

Evaluator: TypeAlias = Callable[[Mapping[Symbol, int]], Sequence[int]]


@lru_cache(maxsize=1024)
def evaluator(wanted: tuple[Size, ...], inverted: frozenset[int] = frozenset()) -> Evaluator:
    """The values of `wanted`. Those at the positions in `inverted` come as `divide` takes them."""

    def finished(found: Sequence[int]) -> Sequence[int]:
        return tuple(inverse_of(x) if k in inverted else x for k, x in enumerate(found))

    symbols = list({symbol: None for size in wanted for symbol in sizes.symbols_of(size)})
    if not symbols:
        known = finished([sizes.evaluate(size, {}) for size in wanted])
        return lambda _: known
    evaluate = sizes.evaluator(wanted, symbols)

    # A decoder's layers want the same sizes for each token, so all but the first look them up.
    @lru_cache(maxsize=1)
    def results(*given: int) -> Sequence[int]:
        return finished(evaluate(*given))

    return lambda values: results(*[values[symbol] for symbol in symbols])


def extended(values: Mapping[Symbol, int], own: dict[Symbol, int]) -> Mapping[Symbol, int]:
    """Not a copy: the runtime watches which of `values` a step looks up."""
    return ChainMap(own, cast("dict[Symbol, int]", values))


class Source(NamedTuple):
    """A plan that is its own code. Sizes are parameters, so other sizes give an equal plan."""

    text: str

    def source(self) -> str:
        return self.text


class Grid(NamedTuple):
    """Blocks lie along x alone, since a grid's other axes end at 65,535."""

    blocks: int
    width: int
    height: int = 1


class Written(NamedTuple):
    """A kernel's code, and how to work out its arguments."""

    plan: Source
    signature: Signature
    offsets: Evaluator
    numbers: Evaluator

    @staticmethod
    def by(emitter: Emitter, most_threads: int) -> Written:
        pointers, _, numbers = signature = emitter.indices.signature
        inverted = frozenset(k for k, number in enumerate(numbers) if number.is_inverted)
        return Written(
            Source(emitter.source(most_threads)),
            signature,
            evaluator(tuple(pointer.offset for pointer in pointers)),
            evaluator(tuple(number.size for number in numbers), inverted),
        )

    def call(
        self,
        launch: Launch,
        values: Mapping[Symbol, int],
        grid: Grid,
        extra: Sequence[Address] = (),
    ) -> Call:
        """Slots -1, -2 and so on stand for the addresses in `extra`."""
        pointers, scalars, _ = self.signature
        addresses = tuple(
            extra[~slot] if slot < 0 else Address(launch.arrays[slot], offset)
            for (slot, _), offset in zip(pointers, self.offsets(values))
        )
        return Call(
            self.plan,
            (grid.blocks, 1, 1),
            (grid.width, grid.height, 1),
            0,
            addresses,
            tuple(launch.scalars[slot] for slot in scalars),
            tuple(self.numbers(values)),
        )
