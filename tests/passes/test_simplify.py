import itertools
import math
import random

import numpy as np
import pytest

from tarry.core import dtypes
from tarry.core.dtypes import float32
from tarry.core.sizes import Symbol
from tarry.ir import build
from tarry.ir.graph import Graph
from tarry.passes.simplify import simplify
from tests.support.nodes import apply, data, interpret, total


def x(*shape, dtype=float32):
    return build.parameter(0, shape, dtype)


def steps(*outputs):
    nodes = simplify(Graph.of(outputs)).nodes
    return [node.primitive.name for node in nodes if node.primitive.name != "parameter"]


def read(base, start, count, step=1):
    return build.slice_(base, (start,), (step,), (count,))


def write(base, value, start, step=1):
    return build.update_slice(base, value, (start,), (step,))


def test_common_subexpressions_merge_but_scalars_and_inputs_do_not():
    a = x(2)
    assert steps(apply("add", apply("exp", a), apply("exp", a))) == ["exp", "add"]
    assert steps(apply("add", a, 1.0), apply("add", a, 1.0)) == ["scalar", "add"] * 2
    assert steps(apply("exp", a), apply("exp", build.parameter(1, (2,), float32))) == ["exp"] * 2


def test_signed_zeros_and_arithmetic_are_left_alone():
    a, zeros = x(2), [build.constant(zero, (2,), float32) for zero in (0.0, -0.0, 0.0)]
    sums = [apply("add", a, zero) for zero in zeros]
    found = steps(*sums, apply("multiply", a, zeros[0]), apply("subtract", a, a))
    assert found == ["constant", "constant", "add", "add", "multiply", "subtract"]


def test_chains_of_movement():
    assert steps(build.reshape(build.reshape(x(6), (2, 3)), (3, 2))) == ["reshape"]
    assert steps(build.reshape(build.reshape(x(6), (2, 3)), (6,))) == []
    assert steps(build.transpose(build.transpose(x(2, 3, 4), (1, 2, 0)), (2, 0, 1))) == []
    assert steps(build.broadcast(build.broadcast(x(1), (3,)), (2, 3))) == ["broadcast"]
    assert steps(read(read(x(9), 1, 4, 2), 1, 2)) == ["slice"]
    assert steps(read(build.reshape(build.size(Symbol("n"), (2, 3)), (6,)), 1, 2)) == ["size"]


def test_a_symbolic_axis_flipped_twice():
    n = Symbol("n")
    assert steps(read(read(x(n), n - 1, n, -1), n - 1, n, -1)) == []


def test_huge_steps_do_not_multiply():
    (result,) = simplify(Graph.of([read(read(x(4), 1, 1, 2**62), 0, 1, 2**62)])).outputs
    assert result.attributes == ((1,), (1,))


def test_reading_back_and_writing_back():
    base, value = x(8), apply("exp", x(2))
    updated = write(base, value, 3)
    assert steps(read(updated, 3, 2)) == ["exp"]
    assert steps(read(updated, 0, 2)) == ["exp", "update_slice", "slice"]
    assert steps(write(base, read(base, 3, 2), 3)) == []
    assert steps(updated, write(updated, read(updated, 3, 2), 3)) == ["exp", "update_slice"]
    assert steps(write(base, write(read(base, 1, 4), x(2), 1), 1)) == ["update_slice"]


def test_an_overwritten_update_goes_only_if_nothing_reads_it():
    first = write(x(8), x(2), 3)
    seen = total(first)
    last = write(write(first, x(2), 3), x(2), 3)
    assert steps(last) == ["update_slice"]
    _, kept = simplify(Graph.of([seen, last])).outputs
    assert kept.operands[0].primitive.name == "update_slice"
    assert steps(seen, last) == ["update_slice", "reduce", "update_slice"]


def test_empty_things_depend_on_nothing():
    assert steps(build.concat([x(0), x(3), x(0)], 0)) == []
    assert steps(write(x(3), x(0), 1)) == []
    for node in (apply("exp", x(0)), total(x(2, 0), (1,)), build.dot(x(2, 0), x(0, 3))):
        assert [each.primitive.name for each in simplify(Graph.of([node])).nodes] == ["constant"]


def test_order_and_sources_are_kept():
    a = x(2, 3)
    flat = build.reshape(a, (6,))
    made = [apply("sin", a), build.reshape(flat, (3, 2)), apply("cos", a), apply("sin", a)]
    made[1].source = "here"
    assert steps(*reversed(made)) == ["sin", "reshape", "cos"]
    assert simplify(Graph.of(made)).outputs[1].source == "here"


def assert_unchanged(outputs):
    for found, expected in zip(interpret(outputs, transform=simplify), interpret(outputs)):
        assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())


def test_only_exact_round_trips_go():
    numbers = data([0.0, -0.0, 0.1, -1.5, 255, 257, 2049, 2**24 + 1, 1e-40, 1e30, -math.inf])
    for dtype, other in itertools.product(dtypes.ALL, repeat=2):
        assert_unchanged(
            [build.convert(build.convert(build.convert(numbers, dtype), other), dtype)]
        )
    assert steps(build.convert(build.convert(x(2), dtypes.float64), float32)) == []


def random_region(rng, shape):
    starts, strides, counts = [], [], []
    for extent in shape:
        # Few choices, so that regions often coincide.
        cuts = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2)]
        picked = range(extent)[rng.choice([*cuts, slice(-1, None, -3)])]
        starts.append(max(picked.start, 0))
        strides.append(picked.step)
        counts.append(len(picked))
    return tuple(starts), tuple(strides), tuple(counts)


def random_node(rng, a):
    rank = len(a.shape)
    starts, strides, shape = random_region(rng, a.shape)
    part = build.slice_(a, starts, strides, shape)
    match rng.randrange(10):
        case 0:
            return build.reshape(a, rng.choice([a.shape[::-1], (math.prod(a.shape),)]))
        case 1:
            return build.transpose(a, tuple(rng.sample(range(rank), rank)))
        case 2 if rank < 3:
            return build.broadcast(a, (rng.randrange(3), *(n if n != 1 else 2 for n in a.shape)))
        case 3:
            return build.update_slice(a, rng.choice([part, apply("negate", part)]), starts, strides)
        case 4:
            inner = random_region(rng, shape)
            changed = build.update_slice(part, build.constant(-0.0, inner[2], a.dtype), *inner[:2])
            return build.update_slice(a, changed, starts, strides)
        case 5 if rank:
            nothing = build.constant(0, (0, *a.shape[1:]), a.dtype)
            return build.concat(rng.choices([a, nothing], k=2), 0)
        case 6:
            return total(a, tuple(sorted(rng.sample(range(rank), rng.randint(0, rank)))))
        case 7:
            return apply("add", a, rng.choice([0.0, 1.0]))
        case 8 if a.primitive.name == "update_slice":
            value = a.operands[1]
            again = build.update_slice(a, apply("negate", value), *a.attributes)
            return rng.choice([again, build.slice_(a, *a.attributes, value.shape)])
    return part


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_keep_their_bits(seed):
    rng = random.Random(seed)
    for _ in range(40):
        shape = tuple(rng.choices([1, 2, 3, 5], k=rng.randint(1, 2)))
        nodes = [build.constant(2, shape, float32)]
        nodes.append(data(np.arange(math.prod(shape)).reshape(shape), float32))
        for _ in range(20):
            nodes.append(random_node(rng, rng.choice([nodes[-1], rng.choice(nodes)])))
        assert_unchanged(rng.sample(nodes, 8))
