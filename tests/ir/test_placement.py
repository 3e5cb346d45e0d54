import pytest

import tarry as ty
from tarry.ir import build, placement
from tarry.ir.graph import Graph
from tarry.ir.node import Node
from tarry.ir.printer import format_graph
from tarry.ir.verify import MalformedGraphError, verify

MESH = ty.Mesh({"data": 2, "model": 3})
ROWS = ty.Sharding(MESH, ("data", None))
X = build.parameter(0, (4, 6), ty.float32)


def test_per_shard_code_verifies_and_prints_a_node_to_a_line():
    tile = placement.to_local(placement.shard(X, ROWS), ROWS)
    part = placement.reduce_scatter(tile, MESH, ("model",), 1)
    whole = placement.to_global(placement.all_gather(part, MESH, ("model",), 1), ROWS)
    graph = Graph.of([whole, placement.shard_index(MESH, ("data",))])
    verify(graph)
    assert (tile.shape, part.shape, whole.shape) == ((2, 6), (2, 2), (4, 6))
    assert len(format_graph(graph).splitlines()) == len(graph.nodes) + 1


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (placement.shard(X, ty.Sharding(MESH, ("data",))), "another rank"),
        (placement.to_local(X, ty.Sharding(MESH, ("model", None))), "found the shape"),
        (placement.reduce_scatter(X, MESH, ("model",), 0), "found the shape"),
        (placement.all_reduce(X, MESH, ("batch",)), "no distinct axes"),
        (placement.all_reduce(X, MESH, ("data",), "mean"), "no such reduction"),
        (Node(placement.shard(X, ROWS).primitive, (X,), (MESH,), X.shape, X.dtype), "no sharding"),
    ],
)
def test_broken_rules(node, complaint):
    with pytest.raises(MalformedGraphError, match=complaint):
        verify(Graph.of([node]))
