"""A program's steps at given sizes: what goes into the stream, with only its addresses left open.

A run supplies a *frame*: a list with the address of each input, result and temporary, and then the
bits of each scalar.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, cast

from tarry.backends.cuda import driver
from tarry.backends.cuda.driver import Geometry, Handle
from tarry.backends.cuda.gpu import Gpu
from tarry.backends.cuda.library import Enqueue, LibraryCall
from tarry.backends.cuda.loader import Kernel, Loader
from tarry.backends.cuda.steps import Call, KernelStep, Plan, Step
from tarry.core.errors import EvaluationError
from tarry.core.sizes import Symbol
from tarry.schedule.launch import Array


class KernelCommand(NamedTuple):
    code: Kernel
    slots: tuple[int, ...]
    """Where the frame has each address and scalar."""
    offsets: tuple[int, ...]
    numbers: tuple[int, ...]
    geometry: Geometry

    def arguments(self, gpu: Gpu, frame: Sequence[int]) -> tuple[Handle, Geometry, int]:
        words = [frame[slot] + offset for slot, offset in zip(self.slots, self.offsets)]
        words += self.numbers
        return self.code.function, self.geometry, gpu.parameters.holding(words)

    def enqueue(self, gpu: Gpu, frame: Sequence[int], stream: Handle) -> None:
        driver.launch(*self.arguments(gpu, frame), stream)


class LibraryCommand(NamedTuple):
    code: Enqueue
    slots: tuple[int, ...]
    offsets: tuple[int, ...]

    def enqueue(self, gpu: Gpu, frame: Sequence[int], stream: Handle) -> None:
        self.code(int(stream), [frame[slot] + each for slot, each in zip(self.slots, self.offsets)])


Command = KernelCommand | LibraryCommand


class Form:
    """What lists of commands must have in common for one CUDA graph to serve them all."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._parts = [command[:2] for command in commands]
        self._hash = hash(tuple(self._parts))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._parts == other._parts


class Script:
    def __init__(self, by_step: Sequence[Sequence[Command]]) -> None:
        self.by_step = by_step
        self.commands = list(chain.from_iterable(by_step))

    @cached_property
    def form(self) -> Hashable:
        return Form(self.commands)


class _Watched(Mapping[Symbol, int]):
    """Sizes that remember which of them were looked up."""

    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        self._sizes = sizes
        self.seen: dict[Symbol, int | None] = {}

    def __getitem__(self, symbol: Symbol) -> int:
        self.seen[symbol] = self._sizes.get(symbol)
        return self._sizes[symbol]

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)


class _Written(NamedTuple):
    sizes: tuple[tuple[Symbol, int | None], ...]
    """Those that the commands depend on."""
    commands: list[Command]


class Writer:
    """Writes a program's scripts. Its methods need the GPU's context and its lock.

    A step keeps its commands until a size that it depends on changes, as few do in a decoder.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        loader: Loader,
        arrays: Mapping[Array, int],
        scalars: Mapping[int, int],
    ) -> None:
        """`arrays` and `scalars` give the slot of each in the frame."""
        self._steps = cast(Sequence[KernelStep], steps)
        self._loader, self._arrays, self._scalars = loader, arrays, scalars
        self._written: list[_Written | None] = [None] * len(steps)
        # By identity, since a plan is a deep record, and slow to hash.
        self._likely: dict[int, tuple[Plan, Kernel]] = {}

    def load_likely_kernels(self) -> None:
        plans = [plan for step in self._steps for plan in step.plans]
        self._likely = {id(pair[0]): pair for pair in zip(plans, self._loader.load(plans))}

    def script(self, sizes: Mapping[Symbol, int]) -> Script:
        stale = []
        for place, written in enumerate(self._written):
            if written is None or (written.sizes and _differ(written.sizes, sizes)):
                watched = _Watched(sizes)
                stale.append((place, self._steps[place].calls(watched), watched.seen))
        plans = {
            id(call.plan): call.plan
            for _, calls, _ in stale
            for call in calls
            if isinstance(call, Call) and id(call.plan) not in self._likely
        }
        kernels = dict(zip(plans, self._loader.load(plans.values())))
        for place, calls, seen in stale:
            commands = [self._command(call, kernels) for call in calls]
            self._written[place] = _Written(tuple(seen.items()), commands)
        return Script([written.commands for written in self._written if written])

    def _command(self, call: Call | LibraryCall, kernels: Mapping[int, Kernel]) -> Command:
        slots = tuple([self._arrays[address.array] for address in call.addresses])
        offsets = tuple([address.offset for address in call.addresses])
        if isinstance(call, LibraryCall):
            return LibraryCommand(self._loader.prepared(call.routine), slots, offsets)
        if (count := len(slots) + len(call.scalars) + len(call.numbers)) > driver.MOST_PARAMETERS:
            raise EvaluationError(
                f"a kernel has {count} parameters, and CUDA takes {driver.MOST_PARAMETERS}: "
                "evaluate some of its operands' operands first"
            )
        return KernelCommand(
            kernels.get(id(call.plan)) or self._likely[id(call.plan)][1],
            slots + tuple([self._scalars[position] for position in call.scalars]),
            offsets + (0,) * len(call.scalars),
            call.numbers,
            Geometry(call.grid, call.block, call.shared_bytes),
        )


def _differ(known: Sequence[tuple[Symbol, int | None]], sizes: Mapping[Symbol, int]) -> bool:
    return any(sizes.get(symbol) != value for symbol, value in known)
