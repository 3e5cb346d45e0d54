"""A program whose weights are laid out once, and kept with the buffers that they came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tarry.backends.protocol import Program
from tarry.core.buffer import Buffer
from tarry.core.sizes import Symbol


class PrepackedProgram:
    """Each of `packers` makes one more input for `program`, from the input with that number.

    A buffer's contents never change while it can be read, so what is kept cannot go stale, and it
    is freed with the buffer. Memory that others may write is packed on every call.
    """

    def __init__(self, packers: Sequence[tuple[int, Program]], program: Program) -> None:
        self._packers, self._program = packers, program

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        packed = [_packed(inputs[number], packer) for number, packer in self._packers]
        return self._program.run([*inputs, *reversed(packed)], scalars, sizes, timings)


def _packed(weights: Buffer, packer: Program) -> Buffer:
    kept: dict[Program, Buffer] = weights.derived or {}
    if packer not in kept:
        (kept[packer],) = packer.run([weights], (), {})
        if weights.is_owned:
            weights.derived = kept
    return kept[packer]
