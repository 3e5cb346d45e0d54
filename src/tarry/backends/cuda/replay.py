"""CUDA graphs for the scripts that keep running, so that one call launches many kernels.

A graph is a chain with a node for each command. Before each launch, the kernels whose addresses,
scalars or sizes have changed are given their new ones. A library's call is captured as a child
graph and cannot be changed: if its addresses keep moving, it runs between two graphs instead.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from tarry.backends.cuda import driver
from tarry.backends.cuda.commands import Command, KernelCommand, LibraryCommand, Script
from tarry.backends.cuda.driver import Handle
from tarry.backends.cuda.gpu import Gpu

# A shorter script is launched about as quickly without a graph.
FEWEST_COMMANDS = 4
# Making a graph costs as much as several runs, and many programs never run a third time.
RUNS_WITHOUT_GRAPH = 2
# For each program. Its sizes may call for other kernels, and those for another graph.
MOST_FORMS = 8
# A library's call whose addresses move twice within this many runs is left out of the graph.
SETTLED_RUNS = 32


class _Graph:
    """Some consecutive commands."""

    def __init__(
        self, gpu: Gpu, commands: Sequence[Command], frame: Sequence[int], places: Sequence[int]
    ) -> None:
        self._gpu, self._graph, self.executable = gpu, None, None
        self._graph = driver.create_graph()
        self.nodes: dict[int, Handle] = {}
        after: list[Handle] = []
        for place in places:
            command = commands[place]
            if isinstance(command, KernelCommand):
                node = driver.add_kernel(self._graph, after, command.launch(frame))
            else:
                node = self._add_captured(after, command, frame)
            self.nodes[place], after = node, [node]
        self.executable = driver.instantiate(self._graph)

    def _add_captured(
        self, after: list[Handle], command: LibraryCommand, frame: Sequence[int]
    ) -> Handle:
        child = driver.captured(partial(command.enqueue, frame))
        try:
            return driver.add_graph(self._graph, after, child)
        finally:
            driver.destroy_graph(child)

    # The defaults outlive the module's globals, which are cleared as the interpreter exits.
    def __del__(
        self,
        destroy_executable: Callable[[Handle], None] = driver.destroy_executable,
        destroy_graph: Callable[[Handle], None] = driver.destroy_graph,
    ) -> None:
        if self.executable is not None:
            self._gpu.retire(destroy_executable, self.executable)
        if self._graph is not None:
            self._gpu.retire(destroy_graph, self._graph)


class _Replay:
    """The scripts of one form."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._runs, self._next_attempt = gpu, 0, RUNS_WITHOUT_GRAPH + 1
        self._pieces: list[_Graph | int] = []
        self._graph_of: dict[int, _Graph] = {}
        self._readers: defaultdict[int, list[int]] = defaultdict(list)
        """The commands in graphs that read each slot."""
        self._commands: Sequence[Command] = ()
        self._frame: Sequence[int] = ()
        """What the graphs hold."""
        self._moved_at: dict[int, int] = {}
        self._left_out: set[int] = set()

    def run(self, commands: Sequence[Command], frame: Sequence[int]) -> None:
        gpu = self._gpu
        self._runs += 1
        if self._runs < self._next_attempt or not self._prepare(commands, frame):
            _enqueue(gpu, commands, frame)
            return
        for piece in self._pieces:
            if isinstance(piece, _Graph):
                gpu.insist(driver.launch_graph, piece.executable, gpu.stream)
            else:
                gpu.insist(commands[piece].enqueue, frame, gpu.stream)

    def _prepare(self, commands: Sequence[Command], frame: Sequence[int]) -> bool:
        """Make the graphs hold these commands and this frame, if there is memory for them."""
        try:
            if not (self._pieces and self._update(commands, frame)):
                self._gpu.insist(self._build, commands, frame)
        except MemoryError:
            # To raise would lose the inputs that the run is about to overwrite.
            self._pieces, self._graph_of, self._next_attempt = [], {}, self._runs + SETTLED_RUNS
            return False
        self._commands, self._frame = commands, frame
        return True

    def _update(self, commands: Sequence[Command], frame: Sequence[int]) -> bool:
        """Bring the graphs up to date, if that can be done."""
        changed: set[int] = set()
        if frame != (held := self._frame):
            for slot in itertools.compress(itertools.count(), map(operator.ne, frame, held)):
                changed.update(self._readers[slot])
        if commands is not self._commands:
            are_new = map(operator.ne, commands, self._commands)
            changed.update(self._graph_of.keys() & itertools.compress(itertools.count(), are_new))
        moved = [place for place in changed if isinstance(commands[place], LibraryCommand)]
        for place in moved:
            if self._runs - self._moved_at.get(place, -SETTLED_RUNS) < SETTLED_RUNS:
                self._left_out.add(place)
            self._moved_at[place] = self._runs
        for place in () if moved else changed:
            command, graph = commands[place], self._graph_of[place]
            assert isinstance(command, KernelCommand)
            driver.change_kernel(graph.executable, graph.nodes[place], command.launch(frame))
        return not moved

    def _build(self, commands: Sequence[Command], frame: Sequence[int]) -> None:
        self._pieces, self._graph_of = [], {}
        self._readers.clear()
        self._gpu.destroy_retired()
        for is_left_out, group in itertools.groupby(
            range(len(commands)), self._left_out.__contains__
        ):
            places = list(group)
            if is_left_out or len(places) == 1:
                self._pieces += places
                continue
            self._pieces.append(graph := _Graph(self._gpu, commands, frame, places))
            for place in places:
                self._graph_of[place] = graph
                for slot in commands[place].slots:
                    self._readers[slot].append(place)


class Replays:
    """One program's graphs. `run` needs the GPU's context and its lock."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._by_form: dict[Hashable, _Replay] = {}
        """The least recently used comes first."""

    def run(self, script: Script, frame: Sequence[int]) -> None:
        """`frame` must never change afterwards."""
        if len(script.commands) < FEWEST_COMMANDS:
            _enqueue(self._gpu, script.commands, frame)
            return
        # It is taken out while it runs. So a signal handler cannot change its graphs, and it is
        # dropped if an exception leaves them half changed.
        replay = self._by_form.pop(script.form, None) or _Replay(self._gpu)
        replay.run(script.commands, frame)
        self._by_form[script.form] = replay
        for form in list(self._by_form)[:-MOST_FORMS]:
            self._by_form.pop(form, None)


def _enqueue(gpu: Gpu, commands: Sequence[Command], frame: Sequence[int]) -> None:
    for command in commands:
        gpu.insist(command.enqueue, frame, gpu.stream)
