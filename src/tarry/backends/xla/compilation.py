"""A graph compiled by XLA for one set of extents and of layouts for its inputs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from tarry.backends.xla import communication, partitioning
from tarry.backends.xla.buffers import Extents, Layout
from tarry.backends.xla.devices import ArrayType, Platform, own_settings
from tarry.backends.xla.elements import Array, held_as
from tarry.backends.xla.numbers import Numbers
from tarry.backends.xla.operations import Operations
from tarry.core import sizes
from tarry.core.mesh import Mesh, Sharding
from tarry.core.metrics import counters
from tarry.core.sizes import Symbol
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import PARAMETER, SHARD, SHARD_LIKE

# By default XLA keeps a half in float32 from one operation to the next.
_OPTIONS: dict[str, str | bool] = {"xla_allow_excess_precision": False}


class Compilation:
    """Its arguments are the graph's inputs, in the order of `positions`, and then its numbers."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[int, Layout],
        symbols: Mapping[Symbol, int],
        donated: frozenset[int],
        platform: Platform,
    ) -> None:
        """The graph's outputs are distinct, and its meshes all have the same devices."""
        self._graph, self._symbols, self.platform = graph, dict(symbols), platform
        self._parameters = [node for node in graph.nodes if node.primitive is PARAMETER]
        self._places = places = partitioning.places_in(graph, inputs)
        self._meshes = list(dict.fromkeys(filter(None, [each.mesh for each in places.values()])))
        self.mesh: Mesh | None = next(iter(self._meshes), None)
        self.numbers = Numbers(graph)
        self.positions = list(dict.fromkeys(node.payload for node in self._parameters))
        self._inputs = {position: self._taken(position, inputs) for position in self.positions}
        self.input_layouts = list(self._inputs.values())
        self._uneven = partitioning.uneven_shardings(graph, self._shape, inputs)
        self._required = [self._required_of(node, inputs) for node in graph.outputs]
        self.donated = self._reusable(donated)
        """Places among `positions`."""

    def _shape(self, node: Node) -> Extents:
        return tuple(sizes.evaluate(extent, self._symbols) for extent in node.shape)

    def _taken(self, position: int, inputs: Mapping[int, Layout]) -> Layout:
        given = inputs[position]
        if given.is_spread:
            return given
        # A batch that the program only shards is sent to the devices in parts.
        users = self._users.get(position, [None])
        if len(users) == 1 and users[0] and users[0].primitive is SHARD:
            (where,) = users[0].attributes
            if isinstance(where, Sharding):
                return Layout.of(self.platform, self._shape(users[0]), given.dtype, where)
        return Layout.of(self.platform, given.shape, given.dtype, self.mesh)

    @functools.cached_property
    def _users(self) -> dict[int, list[Node | None]]:
        """Of each input. None stands for the caller, who gets it back."""
        users: dict[int, list[Node | None]] = {}
        uses = [(x, node) for node in self._graph.nodes for x in node.operands]
        for x, user in [*uses, *[(x, None) for x in self._graph.outputs]]:
            if x.primitive is PARAMETER:
                users.setdefault(x.payload, []).append(user)
        return users

    def _required_of(self, node: Node, inputs: Mapping[int, Layout]) -> Layout | None:
        place, shape = self._places[node], self._shape(node)
        if place.mesh is None:
            return Layout.of(self.platform, shape, node.dtype, self.mesh)
        layout = partitioning.required_layout(node, shape, place, inputs, self.platform)
        if layout is None and node in self._uneven:
            return Layout.of(self.platform, shape, node.dtype, self._uneven[node])
        return self._replicated(node) if layout is None and 0 in shape else layout

    def _replicated(self, node: Node) -> Layout:
        mesh = self._places[node].mesh
        assert mesh is not None
        sharding = Sharding(mesh, [None] * len(node.shape))
        return Layout.of(self.platform, self._shape(node), node.dtype, sharding)

    def _reusable(self, donated: frozenset[int]) -> list[int]:
        """Those of the donated inputs that an output could take over."""
        wanted = {
            (layout.array_shape if layout else self._shape(node), node.dtype)
            for node, layout in zip(self._graph.outputs, self._required)
        }
        return [
            place
            for place, (position, layout) in enumerate(self._inputs.items())
            if position in donated and (layout.array_shape, layout.dtype) in wanted
        ]

    def _traced(self, *arrays: Array) -> list[Array]:
        given = dict(zip(self.positions, arrays))
        size, scalars = self.numbers.unpacked(arrays[len(given) :], self._symbols)
        parameters = {
            node: partitioning.entering(given[k], self._inputs[k], self._shape(node))
            for node in self._parameters
            for k in [node.payload]
        }
        operations = Operations(
            self.platform.name, size, scalars, self.mesh.size if self.mesh else 1
        )
        interpreter = partitioning.Interpreter(
            self._graph, self._places, operations, self.platform, self.mesh
        )
        return [
            value if layout is None else partitioning.leaving(value, layout)
            for value, layout in zip(interpreter.run(parameters), self._required)
        ]

    def lowered(self) -> jax.stages.Lowered:
        def tarry(*arrays: Array) -> list[Array]:  # The module takes its name.
            return self._traced(*arrays)

        everywhere = self.platform.everywhere(self.mesh)
        types: list[Any] = [
            *[
                (each.array_shape, held_as(each.dtype), each.placement)
                for each in self.input_layouts
            ],
            *[((length,), dtype, everywhere) for length, dtype in self.numbers.types()],
        ]
        with own_settings(), warnings.catch_warnings():
            # Tarry offers whatever is dead, and it is no fault of the user's if XLA has no use.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            function = jax.jit(
                tarry,
                out_shardings=[layout and layout.placement for layout in self._required],
                donate_argnums=self.donated,
                keep_unused=True,
            )
            return function.lower(
                *[ArrayType(shape, dtype, sharding=at) for shape, dtype, at in types]
            )

    def compile(self) -> None:
        while True:
            counters.kernels_compiled += 1
            try:
                with own_settings():
                    self.executable = self.lowered().compile(_OPTIONS)
                layouts = self._layouts(self.executable.output_shardings)
            except ValueError:
                # jax puts every inferred sharding in terms of one mesh, and raises if it cannot.
                if len(self._meshes) < 2 or all(self._required):
                    raise
                layouts = self._required
            if all(layouts):
                break
            # The partitioner chose something that no spec can say, such as half of an axis.
            self._required = [
                layout or self._replicated(node)
                for node, layout in zip(self._graph.outputs, layouts)
            ]
        self.output_layouts = list(filter(None, layouts))
        reused = sum(self.input_layouts[place].nbytes for place in self.donated)
        self.allocated_bytes = max(sum(each.nbytes for each in self.output_layouts) - reused, 0)
        self.label = communication.label_of(self.executable) if self.mesh else ""

    def _layouts(self, chosen: Sequence[jax.sharding.Sharding]) -> list[Layout | None]:
        layouts = []
        for node, layout, found in zip(self._graph.outputs, self._required, chosen):
            if layout is None:
                own, shape = self._places[node].mesh, self._shape(node)
                meshes = sorted(self._meshes, key=lambda mesh: mesh != own)
                if sharding := partitioning.inferred_sharding(found, shape, meshes, self.platform):
                    # A whole tensor that is written stays as it was, and so does the next run.
                    stays_whole = node.primitive is SHARD_LIKE and not any(sharding.spec)
                    where = self.mesh if stays_whole else sharding
                    layout = Layout.of(self.platform, shape, node.dtype, where)
            layouts.append(layout)
        return layouts

    def text(self, stage: str) -> str:
        """The program as XLA is given it, or as it runs on each device."""
        if stage == "stablehlo":
            return self.lowered().as_text()
        if not hasattr(self, "executable"):
            self.compile()
        return self.executable.as_text() or ""
