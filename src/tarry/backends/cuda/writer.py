"""The emitter, with what a kernel needs whose loops and buffers are laid out by design."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from tarry.backends.cuda import accesses
from tarry.backends.cuda.cpp import Code
from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.steps import VECTOR_BYTES
from tarry.backends.cuda.warps import shuffle
from tarry.codegen.builder import Value
from tarry.core.dtypes import DType, uint32
from tarry.core.sizes import Size
from tarry.schedule.kernel import Loops, Term


class Registers:
    """An array of zeros to start with. It stays in registers if only unrolled loops index it."""

    def __init__(self, code: Code, dtype: DType, *shape: int) -> None:
        self.code, self.dtype, self.name = code, dtype, code.fresh("r")
        code.line(f"{dtype} {self.name}{''.join(f'[{extent}]' for extent in shape)} = {{}};")

    def _element(self, index: Sequence[Value | int]) -> str:
        return self.name + "".join(f"[{i.name if isinstance(i, Value) else i}]" for i in index)

    def __getitem__(self, index: Sequence[Value | int]) -> Value:
        return self.code.effect(self._element(index), self.dtype)

    def __setitem__(self, index: Sequence[Value | int], value: Value) -> None:
        self.code.line(f"{self._element(index)} = {value.name};")


class Shared:
    """A flat array in the block's shared memory."""

    def __init__(self, code: Code, dtype: DType, *shape: int) -> None:
        self.code, self.dtype, self.name = code, dtype, code.fresh("shared")
        kind = f"__align__({VECTOR_BYTES}) {accesses.stored_as(dtype)}"
        code.line(f"__shared__ {kind} {self.name}[{math.prod(shape)}];")

    def __getitem__(self, index: Value) -> Value:
        return accesses.load(self.code, self.name, index, self.dtype)

    def __setitem__(self, index: Value, value: Value) -> None:
        self.code.line(accesses.store(self.code, self.name, index, value))

    def run(self, start: Value, count: int) -> list[Value]:
        """Neighbours, in few loads. Their number is a power of two that divides `start`."""
        lanes = min(count, VECTOR_BYTES // self.dtype.itemsize)
        return [
            value
            for first in range(0, count, lanes)
            for value in accesses.load_vector(
                self.code, self.name, start + first, self.dtype, lanes
            )
        ]


class Writer(Emitter):
    """Positions within a block are uint32. Those in a whole nest are unsigned indices."""

    @property
    def thread(self) -> Value:
        return self.code.named("threadIdx.x", uint32)

    def block_digits(self, *extents: Size) -> list[Value]:
        """The block's place in a row-major grid of this shape."""
        flat = self.code.named("blockIdx.x", uint32).to(self.indices.dtype)
        return [self.wide(digit) for digit in self.indices.unflatten("grid", flat, extents)]

    def wide(self, position: Value) -> Value:
        return position.to(self.indices.unsigned)

    def number(self, role: str, size: Size) -> Value:
        return self.indices.number(role, size, self.indices.unsigned)

    def place(self, loops: Loops, position: Value, lanes: int = 1) -> None:
        """Open `loops` at one row-major position, which counts vectors."""
        if loops:
            self.open_flat(loops, [position], lanes=lanes)

    def place_within(self, loops: Loops, position: Value, lanes: int = 1) -> None:
        """Past the end it takes the last point, so that loads need no branch around them."""
        if loops:
            self.place(loops, position.min(self.count(loops, lanes) - 1), lanes)

    def lanes_of(self, term: Term, lanes: int) -> list[Value]:
        """A term's value in each lane of the one loop that was opened with some."""
        self.compute([term])
        values = [self.at(term, point) for point in self.points(term)]
        return values * (lanes // len(values))

    @contextmanager
    def unrolled(self, count: int, at_once: int | None = None) -> Iterator[Value]:
        if count == 1:
            with self.block(""):
                yield self.code.constant(0, uint32)
            return
        name = self.code.fresh("u")
        self.code.line(f"#pragma unroll {at_once or count}")
        with self.block(f"for (uint32 {name} = 0; {name} < {count}; ++{name})"):
            yield self.code.named(name, uint32)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.block(f"if ({condition.name})")

    def barrier(self) -> None:
        self.code.line("__syncthreads();")

    def across(
        self, value: Value, combine: Callable[[Value, Value], Value], nearest: int, span: int
    ) -> Value:
        """Combined over the lanes, `nearest` apart, of a run of `span`. All of a warp call it."""
        while span > nearest:
            span //= 2
            value = combine(value, shuffle(self.code, "_xor", value, str(span)))
        return value
