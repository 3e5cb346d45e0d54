"""What running a graph has to know of values that are not in the host's memory."""

from __future__ import annotations

from collections.abc import Sequence

from tarry.core.buffer import Buffer
from tarry.core.device import Device
from tarry.core.device_buffer import DeviceBuffer
from tarry.core.dtypes import int64
from tarry.core.mesh import Sharding
from tarry.ir import build, placement
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.primitives import CONVERT, DATA, PARAMETER, SHARD


def device_for(graph: Graph, device: Device) -> Device:
    """Where a graph runs. The gradient of a tensor on `cpu` may come by way of a mesh."""
    return device if device.kind == "xla" else placement.device_named_by(graph.nodes) or device


def known_sharding(node: Node) -> Sharding | None:
    """The sharding that a value has or has been given, short of asking the partitioner."""
    while node.primitive is CONVERT and node.operands[0].dtype is node.dtype:
        (node,) = node.operands
    where = None
    if node.primitive is SHARD:
        (where,) = node.attributes
    elif node.primitive is DATA and isinstance(node.payload, DeviceBuffer):
        where = node.payload.sharding
    # A compiled function may have seen a tensor, and written it back, in another shape.
    return where if isinstance(where, Sharding) and len(where.spec) == len(node.shape) else None


def keeping_shardings(graph: Graph, first: int, written: Sequence[int]) -> Graph:
    """The outputs from `first` on replace the `written` inputs. Each takes that one's sharding."""
    parameters = {node.payload: node for node in graph.nodes if node.primitive is PARAMETER}
    outputs = list(graph.outputs)
    for place, position in enumerate(written, first):
        new = outputs[place]
        old = parameters.get(position) or build.parameter(position, new.shape, new.dtype)
        outputs[place] = placement.shard_like(new, old)
    return Graph.of(outputs)


def with_input_shardings(graph: Graph, inputs: Sequence[Node]) -> Graph:
    """A graph that says itself how its `inputs` are sharded, to be explained without them."""
    shardings = list(map(known_sharding, inputs))

    def placed(node: Node) -> Node:
        sharding = shardings[node.payload] if node.primitive is PARAMETER else None
        return placement.shard(node, sharding) if sharding else node

    return graph.rewrite(placed) if any(shardings) else graph


def index_ends(ranges: Sequence[Buffer]) -> list[int]:
    """The least and the greatest index of each check. In per-shard code each device has its own."""
    return [
        int((max if place % 2 else min)(buffer.on_each_device(int64)))
        if isinstance(buffer, DeviceBuffer)
        else buffer.number(int64)
        for place, buffer in enumerate(ranges)
    ]


def written_with_kept_sharding(value: Node, old: Node) -> Node:
    """What a write leaves in the place of `old`."""
    sharding = known_sharding(old)
    if sharding is None or known_sharding(value) == sharding:
        return value
    return placement.shard(value, sharding)
