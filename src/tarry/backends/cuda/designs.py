"""Steps whose kernels follow a design of their own, with the terms of a launch filled in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple, cast

from tarry.backends.cuda import splitting
from tarry.backends.cuda.generated import Source
from tarry.backends.cuda.indices import Signature, inverse_of, linear
from tarry.backends.cuda.steps import Address, Call, Plan, Target
from tarry.backends.cuda.writer import Writer
from tarry.core import sizes
from tarry.core.dtypes import DType, int32, int64
from tarry.core.errors import EvaluationError
from tarry.core.sizes import Size, Symbol, Variable
from tarry.schedule.kernel import Kernel, Load
from tarry.schedule.launch import Launch

LARGEST_GRID = (1 << 31) - 1


class Written(NamedTuple):
    plan: Source
    signature: Signature


@dataclass(frozen=True, eq=False)
class Design(ABC):
    """How a kernel is laid over a grid. Launches with equal kernels share one."""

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

    def index_dtype(self, size_of: Callable[[Size], int], target: Target) -> DType:
        """Sums are kept whole, so a launch past the limit is widened rather than split."""
        return int32 if max(map(size_of, self.reaches)) <= target.index_limit else int64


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
    return Written(Source(writer.source(design.threads)), writer.indices.signature)


def extended(values: Mapping[Symbol, int], own: dict[Symbol, int]) -> Mapping[Symbol, int]:
    """Not a copy: the runtime watches which of `values` a step looks up."""
    return ChainMap(own, cast("dict[Symbol, int]", values))


def bind(
    code: Written,
    design: Design,
    launch: Launch,
    values: Mapping[Symbol, int],
    extra: Sequence[Address] = (),
) -> Call:
    """The call of `code`. Slots -1, -2 and so on stand for the addresses in `extra`."""
    blocks = sizes.evaluate(design.blocks, values)
    if blocks > LARGEST_GRID:
        raise EvaluationError(
            f"this operation needs {blocks:,} blocks of threads, and a GPU runs at most "
            f"{LARGEST_GRID:,}: apply it to slices"
        )
    pointers, scalars, numbers = code.signature
    addresses = tuple(
        extra[~slot] if slot < 0 else Address(launch.arrays[slot], sizes.evaluate(offset, values))
        for slot, offset in pointers
    )
    evaluated = ((sizes.evaluate(size, values), is_inverted) for size, is_inverted in numbers)
    return Call(
        code.plan,
        (blocks, 1, 1),
        (design.threads, 1, 1),
        0,
        addresses,
        tuple(launch.scalars[slot] for slot in scalars),
        tuple(inverse_of(number) if is_inverted else number for number, is_inverted in evaluated),
    )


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
        return [self._code(sizes.hint).plan]

    def calls(self, values: Mapping[Symbol, int]) -> Sequence[Call]:
        if sizes.evaluate(self.design.blocks, values) == 0:
            return []
        code = self._code(lambda size: sizes.evaluate(size, values))
        return [bind(code, self.design, self.launch, values)]

    def _code(self, size_of: Callable[[Size], int]) -> Written:
        remainders = self.design.remainders
        in_vectors = bool(remainders) and not any(map(size_of, remainders))
        return written(self.design, self.design.index_dtype(size_of, self.target), in_vectors)
