"""A program's steps at given sizes: what goes into the stream, with only its addresses left open.

A run supplies a *frame*: a list with the address of each input, result and temporary, and then the
bits of each scalar.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, cast

from tarry.backends.cuda import driver
from tarry.backends.cuda.driver import Geometry, Handle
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

    def launch(self, frame: Sequence[int]) -> driver.Launch:
        words = [frame[slot] + offset for slot, offset in zip(self.slots, self.offsets)]
        words += self.numbers
        return driver.Launch(self.code.function, self.geometry, words)

    def enqueue(self, frame: Sequence[int], stream: Handle) -> None:
        driver.launch(self.launch(frame), stream)


class LibraryCommand(NamedTuple):
    code: Enqueue
    slots: tuple[int, ...]
    offsets: tuple[int, ...]

    def enqueue(self, frame: Sequence[int], stream: Handle) -> None:
        self.code(int(stream), [frame[slot] + each for slot, each in zip(self.slots, self.offsets)])


Command = KernelCommand | LibraryCommand


def _form_of(commands: Sequence[Command]) -> list[tuple[Hashable, ...]]:
    return [command[:2] for command in commands]


class Form:
    """What lists of commands must have in common for one CUDA graph to serve them all."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._parts = _form_of(commands)
        self._hash = hash(tuple(self._parts))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self._parts == other._parts


class Script(NamedTuple):
    by_step: Sequence[Sequence[Command]]
    commands: Sequence[Command]
    form: Form
    depends_on: Mapping[int, Mapping[Symbol, int] | None]
    """The sizes that each step looked up, if it needs any. None if it has yet to be written."""


class _Watched(Mapping[Symbol, int]):
    """Sizes that remember which of them were looked up."""

    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        self._sizes = sizes
        self.seen: dict[Symbol, int] = {}

    def __getitem__(self, symbol: Symbol) -> int:
        value = self.seen[symbol] = self._sizes[symbol]
        return value

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)


class ScriptWriter:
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
        self._last = Script([()] * len(steps), (), Form(()), dict.fromkeys(range(len(steps))))
        # By identity, since a plan is a deep record, and slow to hash.
        self._likely: dict[int, tuple[Plan, Kernel]] = {}

    def load_likely_kernels(self) -> None:
        plans = [plan for step in self._steps for plan in step.plans]
        self._likely = {id(pair[0]): pair for pair in zip(plans, self._loader.load(plans))}

    def script(self, sizes: Mapping[Symbol, int]) -> Script:
        # It is replaced whole, since this may be interrupted, or entered again by a signal handler.
        last, stale = self._last, []
        for place, known in last.depends_on.items():
            if known is None or not known.items() <= sizes.items():
                watched = _Watched(sizes)
                stale.append((place, self._steps[place].calls(watched), watched.seen))
        plans = {
            id(call.plan): call.plan
            for _, calls, _ in stale
            for call in calls
            if isinstance(call, Call) and id(call.plan) not in self._likely
        }
        kernels = dict(zip(plans, self._loader.load(plans.values())))
        by_step, depends_on, keeps_form = list(last.by_step), dict(last.depends_on), True
        for place, calls, seen in stale:
            by_step[place] = [self._command(call, kernels) for call in calls]
            keeps_form &= _form_of(by_step[place]) == _form_of(last.by_step[place])
            if seen:
                depends_on[place] = seen
            else:
                del depends_on[place]
        commands = list(chain.from_iterable(by_step))
        form = last.form if keeps_form else Form(commands)
        script = self._last = Script(by_step, commands, form, depends_on)
        return script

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
        if (blocks := call.grid[0]) > driver.LARGEST_GRID:
            raise EvaluationError(
                f"this operation needs {blocks:,} blocks of threads, and a GPU runs at most "
                f"{driver.LARGEST_GRID:,}: apply it to slices"
            )
        return KernelCommand(
            kernels.get(id(call.plan)) or self._likely[id(call.plan)][1],
            slots + tuple([self._scalars[position] for position in call.scalars]),
            offsets + (0,) * len(call.scalars),
            call.numbers,
            Geometry(call.grid, call.block, call.shared_bytes),
        )
