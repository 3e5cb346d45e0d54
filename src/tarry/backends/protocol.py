"""What the runtime asks of a back end."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tarry.backends.facts import ProgramFacts
from tarry.core.buffer import Buffer
from tarry.core.sizes import Symbol
from tarry.ir.graph import Graph


class Program(Protocol):
    """A compiled graph. Any number of threads may run it at once."""

    def run(
        self,
        inputs: Sequence[Buffer],
        scalars: Sequence[float],
        sizes: Mapping[Symbol, int],
        timings: list[tuple[int, int]] | None = None,
    ) -> list[Buffer]:
        """One buffer for each output. Outputs may share a buffer with each other or an input.

        `timings` gains the start and the end of each kernel, from `time.perf_counter_ns`.
        """


class Backend(Protocol):
    """Graphs reach a back end verified and simplified, with no `data`, check or host nodes."""

    def compile(self, graph: Graph, donated: frozenset[int], fuse: bool) -> Program:
        """`donated` lists the inputs that nothing will read again, which may be overwritten."""

    def describe(self, graph: Graph, donated: frozenset[int], fuse: bool) -> ProgramFacts:
        """The kernels of the program that `compile` makes of the same arguments."""

    def explain(self, graph: Graph, donated: frozenset[int], fuse: bool, stage: str) -> str:
        """The code of that program as text, at one of the stages that this back end has."""


class CodeStore(Protocol):
    """Keeps compiled code between processes. It may forget anything at any time."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, code: bytes) -> None: ...
