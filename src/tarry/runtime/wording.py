"""An outline in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from tarry.backends.facts import KernelFacts, LoopFacts, Traffic
from tarry.core.sizes import Size, Symbol
from tarry.ir.node import Node
from tarry.runtime.outline import Outline, bytes_moved, sources_of, value_of

# The lines of source to quote for one kernel.
MOST_LINES = 12


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return counted(int(count), "byte")


def title(number: int, kernel: KernelFacts) -> str:
    return f"{'NumPy call' if kernel.code is None else 'kernel'} {number}"


def actions(kernel: KernelFacts) -> str:
    """What a kernel does, in brief."""
    if kernel.product is not None:
        return ", ".join(["matrix product", *kernel.operations[1:]])
    stages = [stage.action for stage in kernel.stages]
    return ", ".join(dict.fromkeys([*kernel.operations, *stages])) or "copy"


class Wording:
    """Symbolic sizes appear as the values given, or else as their typical ones."""

    def __init__(self, symbols: Mapping[Symbol, int] | None = None) -> None:
        self._symbols = symbols or {}

    def text(self, outline: Outline) -> str:
        lines = [self.summary(outline)]
        for number, kernel in enumerate(outline.kernels):
            lines += ["", title(number, kernel)]
            lines += [f"  {label:<9}{text}" for label, text in self.facts(kernel)]
        return "\n".join(lines)

    def summary(self, outline: Outline) -> str:
        if not outline.kernels:
            return "0 kernels: there is nothing left to compute"
        calls = sum(kernel.code is None for kernel in outline.kernels)
        moved = sum(bytes_moved(kernel, self._symbols) for kernel in outline.kernels)
        parts = [
            counted(len(outline.kernels) - calls, "kernel"),
            *[counted(calls, "NumPy call")] * (calls > 0),
            f"{in_bytes(moved)} moved",
            f"{in_bytes(self._number(outline.temporaries))} of temporaries",
        ]
        return ", ".join(parts)

    def facts(self, kernel: KernelFacts) -> list[tuple[str, str]]:
        """Labelled lines. A line with no label goes on from the one before."""
        sources = sources_of(kernel)
        quoted = [f"{source}  {source.text.strip()}".rstrip() for source in sources[:MOST_LINES]]
        if len(sources) > MOST_LINES:
            quoted.append(f"and {counted(len(sources) - MOST_LINES, 'more line')}")
        lines = [("" if number else "from", text) for number, text in enumerate(quoted)]
        return lines + [(label, text) for label, text in self.plan(kernel) if text]

    def plan(self, kernel: KernelFacts) -> Iterator[tuple[str, str]]:
        number = self._number
        yield "computes", ", ".join(kernel.operations)
        yield "loops", self._loops(kernel.loops)
        if product := kernel.product:
            rows, depth, columns = map(number, (product.rows, product.depth, product.columns))
            tile = f"tiles of {product.tile[0]} x {product.tile[1]} ({product.lanes} lanes)"
            yield "product", f"{rows} x {depth} by {depth} x {columns}, packed, in {tile}"
        for stage in kernel.stages:
            yield "stage", f"{stage.action} over {self._loops(stage.loops) or 1}"
        if kernel.strip is not None:
            height, rows = map(number, kernel.strip)
            yield "strips", f"{height} of {rows} rows at a time, by turns with its neighbours"
        yield "runs as", "; ".join(kernel.launches)
        if kernel.code is not None and not kernel.launches:
            yield (
                "threads",
                f"{number(kernel.threads)}, for {counted(number(kernel.tasks), 'task')}",
            )
        yield "reads", ", ".join(self._use(use) for use in kernel.reads if use.touched != 0)
        yield "writes", ", ".join(map(self._use, kernel.writes))
        moved, flops = in_bytes(bytes_moved(kernel, self._symbols)), number(kernel.flops)
        yield (
            "moves",
            f"{moved}, for {counted(flops, 'floating-point operation')}" if flops else moved,
        )

    def array(self, use: Traffic) -> str:
        if isinstance(use.array, Node):
            return self.node(use.array)
        return f"{use.dtype}[{self._number(use.length)}]"

    def node(self, node: Node) -> str:
        return f"{node.dtype}{list(map(self._number, node.shape))}"

    def _number(self, size: Size) -> int:
        return value_of(size, self._symbols)

    def _use(self, use: Traffic) -> str:
        touched = self._number(use.touched)
        part = f"{touched} of " if touched != self._number(use.length) else ""
        place = " in cache" if use.is_cached else " in place" * use.is_in_place
        return f"{part}{self.array(use)}{place}"

    def _loops(self, loops: Iterable[LoopFacts]) -> str:
        texts = []
        for loop in loops:
            merged = " x ".join(str(self._number(extent)) for extent in loop.merged)
            notes = [f"{merged} merged"] * bool(merged)
            notes += [f"{loop.lanes} lanes"] * (loop.lanes > 1)
            notes += [f"{loop.copies} copies"] * (loop.copies > 1)
            extent = self._number(loop.extent)
            texts.append(f"{extent} ({', '.join(notes)})" if notes else str(extent))
        return " x ".join(texts)
