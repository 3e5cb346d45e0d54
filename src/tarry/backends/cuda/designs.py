"""Steps whose kernels follow a design of their own, with the terms of a launch filled in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

from tarry.backends.cuda import splitting
from tarry.backends.cuda.binding import Evaluator, Grid, Written, evaluator
from tarry.backends.cuda.indices import linear
from tarry.backends.cuda.steps import Call, Plan, Target
from tarry.backends.cuda.writer import Writer
from tarry.core import sizes
from tarry.core.dtypes import DType, int32, int64
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Kernel, Load
from tarry.schedule.launch import Launch


@dataclass(frozen=True, eq=False)
class Design(ABC):
    """How a kernel is laid over a grid."""

    kernel: Kernel
    threads: ClassVar[int]

    @property
    @abstractmethod
    def blocks(self) -> Size: ...

    @abstractmethod
    def write(self, writer: Writer, in_vectors: bool) -> None: ...

    @property
    def remainders(self) -> Sequence[Size]:
        """Vectors may be loaded if all of these are zero."""
        return ()

    @cached_property
    def reaches(self) -> list[Size]:
        """Bounds on the magnitudes that its index arithmetic passes through."""
        return splitting.reaches(self.kernel)

    @cached_property
    def _measures(self) -> Evaluator:
        return evaluator((self.blocks, *self.remainders))

    @cached_property
    def _reaches(self) -> Evaluator:
        return evaluator(tuple(self.reaches))

    @cached_property
    def hints(self) -> dict[Symbol, int]:
        measured = self.blocks, *self.remainders, *self.reaches
        return {symbol: symbol.hint for size in measured for symbol in sizes.symbols_of(size)}

    def index_dtype(self, values: Mapping[Symbol, int], target: Target) -> DType:
        """Sums are kept whole, so a launch past the limit is widened rather than split."""
        return int32 if max(self._reaches(values)) <= target.index_limit else int64

    def code(self, values: Mapping[Symbol, int], target: Target) -> Written | None:
        """What to run at these sizes, unless there is nothing to do."""
        blocks, *remainders = self._measures(values)
        in_vectors = bool(remainders) and not any(remainders)
        return written(self, self.index_dtype(values, target), in_vectors) if blocks else None

    def grid_at(self, values: Mapping[Symbol, int]) -> Grid:
        return Grid(self._measures(values)[0], self.threads)


def remainders_of(loads: Iterable[Load], loop: Variable, lanes: int) -> list[Size]:
    """What must be zero for each of `loads` that runs along `loop` to do so in whole vectors."""
    found = [loop.extent]
    for load in loads:
        if load.stride(loop) == 1:
            offset, strides = linear(load.index - loop)
            found += [offset, *(stride for _, stride in strides)]
    return list(dict.fromkeys(_remainder(each, lanes) for each in found))


def _remainder(size: Size, divisor: int) -> Size:
    common = math.gcd(*(scale for _, scale in sizes.terms_of(size)))
    return 0 if common % divisor == 0 else size % divisor


@lru_cache(maxsize=1024)
def written(design: Design, index_dtype: DType, in_vectors: bool) -> Written:
    writer = Writer(index_dtype)
    design.write(writer, in_vectors)
    return Written.by(writer, design.threads)


@dataclass(frozen=True, eq=False)
class DesignedStep:
    launch: Launch
    design: Design
    target: Target

    @property
    def workspace(self) -> Size:
        return 0

    @property
    def plans(self) -> Sequence[Plan]:
        code = self.design.code(self.design.hints, self.target)
        return [] if code is None else [code.plan]

    def calls(self, values: Mapping[Symbol, int]) -> Sequence[Call]:
        code = self.design.code(values, self.target)
        return [] if code is None else [code.call(self.launch, values, self.design.grid_at(values))]
