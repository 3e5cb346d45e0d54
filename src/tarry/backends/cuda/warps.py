"""How the threads of a block combine their values: by warp shuffles, and through shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from tarry.backends.cuda.accesses import from_bits, to_bits
from tarry.backends.cuda.cpp import Cell, Code
from tarry.backends.cuda.emitter import Emitter
from tarry.backends.cuda.steps import WARP
from tarry.codegen.builder import Value
from tarry.core.dtypes import uint32
from tarry.ir.combiners import Combiner


def shuffle(code: Code, kind: str, value: Value, *arguments: str) -> Value:
    """`__shfl{kind}_sync` over a whole warp, for any dtype."""
    word = value if value.dtype.bits >= 32 else to_bits(value).to(uint32)
    listed = ", ".join([word.name, *arguments])
    moved = code.effect(f"__shfl{kind}_sync(0xffffffffu, {listed})", word.dtype)
    return moved if word is value else from_bits(moved, value.dtype)


def _update(emitter: Emitter, combiner: Combiner, cells: Sequence[Cell], by: list[Value]) -> None:
    for cell, total in zip(cells, emitter.combine(combiner, [each.get() for each in cells], by)):
        cell.set(total)


def _butterfly(emitter: Emitter, combiner: Combiner, cells: Sequence[Cell], width: str) -> None:
    code = emitter.code
    code.line("#pragma unroll")
    with code.block(f"for (uint32 gap = {WARP // 2}; gap > 0; gap /= 2) if (gap < {width})"):
        _update(emitter, combiner, cells, [shuffle(code, "_xor", c.get(), "gap") for c in cells])


def combine_along_x(emitter: Emitter, combiner: Combiner, cells: Sequence[Cell]) -> list[Value]:
    """Over threads with one `threadIdx.y`: a power of two within a warp, or whole warps."""
    code = emitter.code
    _butterfly(emitter, combiner, cells, "blockDim.x")
    arrays = [code.shared(cell.dtype, WARP) for cell in cells]
    with code.block(f"if (blockDim.x > {WARP})"):
        code.line(f"uint32 warps = blockDim.x / {WARP}, lane = threadIdx.x % {WARP};")
        first = "threadIdx.y * warps"
        with code.block("if (lane == 0)"):
            for array, cell in zip(arrays, cells):
                code.line(f"{array}[{first} + threadIdx.x / {WARP}] = {cell.name};")
        code.line("__syncthreads();")
        for array, cell, identity in zip(arrays, cells, emitter.identities(combiner)):
            code.line(f"{cell.name} = lane < warps ? {array}[{first} + lane] : {identity.name};")
        _butterfly(emitter, combiner, cells, "warps")
    # Lanes met their operands in different orders, and the greater of 0.0 and -0.0 shows it.
    width = code.value(f"blockDim.x < {WARP} ? blockDim.x : {WARP}", uint32)
    return [shuffle(code, "", cell.get(), "0", width.name) for cell in cells]


def combine_along_y(
    emitter: Emitter, combiner: Combiner, cells: Sequence[Sequence[Cell]], threads: int
) -> list[list[Value]]:
    """Over threads with one `threadIdx.x`, of which there are a power of two."""
    code = emitter.code
    arrays = {cell: code.shared(cell.dtype, threads) for own in cells for cell in own}

    def publish(condition: str) -> None:
        with code.block(f"if ({condition})"):
            for cell, array in arrays.items():
                code.line(f"{array}[threadIdx.y * blockDim.x + threadIdx.x] = {cell.name};")
        code.line("__syncthreads();")

    def read(own: Sequence[Cell], place: str) -> list[Value]:
        return [code.effect(f"{arrays[cell]}[{place}]", cell.dtype) for cell in own]

    # Each thread publishes just once, so one barrier a step is enough.
    with code.block("for (uint32 half = blockDim.y / 2; half > 0; half /= 2)"):
        publish("threadIdx.y >= half && threadIdx.y < 2 * half")
        with code.block("if (threadIdx.y < half)"):
            for own in cells:
                partner = "(threadIdx.y + half) * blockDim.x + threadIdx.x"
                _update(emitter, combiner, own, read(own, partner))
    publish("threadIdx.y == 0")
    return [read(own, "threadIdx.x") for own in cells]


def scan_along_x(emitter: Emitter, combiner: Combiner, value: Value) -> Value:
    """The fold of the values before this thread's, in a team of at most a warp."""
    code = emitter.code
    running = code.cell(value)
    code.line("#pragma unroll")
    with code.block(f"for (uint32 gap = 1; gap < {WARP}; gap *= 2) if (gap < blockDim.x)"):
        own = running.get()
        (joined,) = emitter.combine(combiner, [shuffle(code, "_up", own, "gap")], [own])
        code.line(f"if (threadIdx.x >= gap) {running.name} = {joined.name};")
    before, (identity,) = shuffle(code, "_up", running.get(), "1"), emitter.identities(combiner)
    return code.value(f"threadIdx.x > 0 ? {before.name} : {identity.name}", value.dtype)
