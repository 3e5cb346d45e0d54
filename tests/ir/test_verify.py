import pytest

from tarry.core.dtypes import bool_, float16, float32, float64, int64
from tarry.core.sizes import Symbol
from tarry.ir import build, combiners, primitives
from tarry.ir.graph import Graph
from tarry.ir.verify import RULES, MalformedGraphError, verify
from tests.support.nodes import apply, total

n, m = Symbol("n"), Symbol("m")


def x(*shape, dtype=float32):
    return build.parameter(0, shape, dtype)


def test_every_primitive_has_a_rule():
    assert RULES.keys() == set(primitives.BY_NAME.values())


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (x(-1), "not a size"),
        (apply("add", x(2), x(3)), "shape"),
        (apply("add", x(n), x(n + 1)), "shape"),
        (apply("add", x(2), x(2, dtype=float64)), "dtypes differ"),
        (apply("less", x(2), x(2, dtype=float64)), "dtypes differ"),
        (apply("add", x(2)), "number of operands"),
        (apply("exp", x(2, dtype=int64)), "does not take"),
        (apply("select", x(2), x(2), x(2)), "not bool"),
        (build.bitcast(x(2), int64), "widths"),
        (build.iota((2,), 1), "out of range"),
        (build.reshape(x(2, 3), (5,)), "sizes differ"),
        (build.transpose(x(2, 3), (1, 1)), "permutation"),
        (build.broadcast(x(2), (4,)), "not 1"),
        (build.slice_(x(4), (1,), (2,), (3,)), "out of bounds"),
        (build.slice_(x(4), (1,), (-1,), (3,)), "out of bounds"),
        (build.slice_(x(n), (n,), (1,), (1,)), "out of bounds"),
        (build.slice_(x(4), (1,), (0,), (3,)), "non-zero"),
        (build.gather(x(4), [x(2)], (0,)), "not int64"),
        (build.gather(x(0), [x(2, dtype=int64)], (0,)), "empty axis"),
        (build.concat([x(2, 3), x(2, 4)], 0), "shape"),
        (build.update_slice(x(4), x(2), (3,), (1,)), "out of bounds"),
        (total(x(2, 3), (1, 0)), "ascend"),
        (build.reduce([x(2)], (0,), combiners.folding(primitives.ADD, int64))[0], "combiner"),
        (build.dot(x(2, 3), x(4, 2)), "shape"),
        (build.dot(x(2, 2, dtype=float16), x(2, 2, dtype=float16)), "narrow"),
        (build.slide(x(2), 0, 4), "not a size"),
        (build.scatter(x(4), x(3), [x(2, dtype=int64)], (0,)), "shape"),
        (build.scatter(x(0), x(2), [x(2, dtype=int64)], (0,)), "empty axis"),
        (build.scan(x(2), 0, combiners.folding(primitives.ADD, int64)), "combiner"),
        (build.argsort(x(2)), "does not take"),
        (build.check_index(x(2, dtype=bool_), 3, 0), "not int64"),
    ],
    ids=str,
)
def test_refuses(node, complaint):
    with pytest.raises(MalformedGraphError, match=complaint):
        verify(Graph.of([node]))


def test_only_what_can_be_disproved_is_refused():
    undecided = [
        apply("add", x(n), x(m)),
        build.reshape(x(n, 4), (m,)),
        build.slice_(x(n), (m,), (1,), (3,)),
        build.slice_(x(4), (4,), (1,), (0,)),
        build.slice_(x(4), (4,), (1,), (n,)),
    ]
    verify(Graph.of(undecided))
    with pytest.raises(MalformedGraphError):
        verify(Graph.of([*undecided, apply("add", x(Symbol("k", low=3)), x(2))]))


def test_order_and_outputs():
    graph = Graph.of([apply("exp", x(2))])
    with pytest.raises(MalformedGraphError, match="before it"):
        verify(Graph(graph.nodes[::-1], graph.outputs))
    with pytest.raises(MalformedGraphError, match="an output"):
        verify(Graph(graph.nodes[:1], graph.outputs))
