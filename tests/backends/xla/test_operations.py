"""The shared tables of operations, known faults and random programs, on one device and on four."""

import numpy as np
import pytest

import tarry as ty
from tarry.core import dtypes
from tarry.core.device import XLA
from tarry.ir import build, primitives
from tarry.ir.combiners import Combiner
from tarry.ir.literal import Literal
from tests import fault_cases
from tests import test_declarations as table
from tests.support import differential
from tests.support.meshes import GRID, LINE
from tests.support.nodes import apply, data, interpret, read
from tests.support.operation_table import check_operations
from tests.support.random_programs import check, generate

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]


def test_every_primitive_that_reaches_a_back_end_has_a_rule():
    from tarry.backends.xla import operations

    kept_away = (primitives.Family.INPUT, primitives.Family.CHECK, primitives.Family.HOST)
    left = {each for each in primitives.BY_NAME.values() if each.family not in kept_away}
    left -= {each for each in left if each.family is primitives.Family.ELEMENTWISE}
    partitioned = {"shard", "shard_like", "to_local", "to_global"}
    assert {each.name for each in left - operations.RULES.keys()} == partitioned


@pytest.mark.parametrize("name", table.DECLARED)
def test_the_operation_table(name):
    """Each operation takes a third of its dtypes, and its neighbours take the others."""
    cases = list(table.cases(name, allowed=True))
    chosen = cases[table.DECLARED.index(name) % 3 :: 3] or cases
    check_operations([(name, *case) for case in chosen])


@pytest.mark.parametrize("name", [each for each in vars(fault_cases) if each.startswith("case_")])
def test_known_faults(name):
    def results(xp):
        outcome = getattr(fault_cases, name)(xp)
        return [np.asarray(each) for each in (outcome if isinstance(outcome, tuple) else [outcome])]

    with np.errstate(all="ignore"):
        expected = results(np)
    tolerance = 1e-5 if name in fault_cases.APPROXIMATE else 0
    for ours, theirs in zip(results(ty), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, strict=True)


def split(array):
    """Along the first and the last axis, whatever their sizes."""
    middle = [None] * (array.ndim - 2)
    spec = [[], [("data", "model")], ["data", *middle, "model"]][min(array.ndim, 2)]
    return ty.shard(array, GRID, spec)


def sharded(program, transform=lambda function: function):
    @transform
    def logged(*tensors):
        log = differential.Log(ty.Tensor.copy, ty.Tensor.copy)
        results = program(ty, log, *tensors)
        return [value for value, _ in log.entries] + results

    def run(inputs):
        tensors = [split(each.array()) for each in inputs]
        results = [*logged(*tensors), *tensors]
        ty.eval(results)
        return results

    return run


def sharded_and_compiled(program):
    return sharded(program, ty.compile)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check(generate(seed, ["small", "medium"][seed % 2]), device="xla")


@pytest.mark.parametrize("seed", range(12, 16))
def test_random_programs_compiled_for_many_sizes(seed):
    check(generate(seed, "small", calls=3, length=8), mode=differential.compiled, device="xla")


@pytest.mark.parametrize("seed", range(16, 32))
def test_random_programs_on_sharded_inputs(seed):
    mode = sharded if seed % 4 else sharded_and_compiled
    check(generate(seed, ["small", "medium"][seed % 2]), mode=mode, device="xla")


@pytest.mark.parametrize("dtype", [ty.float32, ty.int32], ids=repr)
@pytest.mark.parametrize("space", [(9,), (7, 8)])
def test_conv(dtype, space):
    rng, rank = np.random.default_rng(0), len(space)
    x = data(rng.integers(-3, 4, (2, *space, 3, 2)), dtype)
    weight = data(rng.integers(-3, 4, (*(3, 2)[:rank], 3, 2, 4)), dtype)
    node = build.conv(x, weight, (2, 1)[:rank], (2, 3)[:rank])
    (expected,) = interpret([node])
    np.testing.assert_array_equal(read(node, XLA), expected)


def test_any_combiner_reduces_scans_and_scatters():
    identity = [Literal.of(0, dtypes.int32)]
    combiner = Combiner.of("xor", identity, lambda a, b: [apply("xor", a, b)])
    rng = np.random.default_rng(0)
    x, base = (data(rng.integers(0, 999, shape), dtypes.int32) for shape in [(7, 3), (4, 3)])
    places = data([3, 0, 3, 9, 1, 0, -1])
    nodes = [
        *build.reduce([x], (0, 1), combiner),
        build.scan(x, 0, combiner),
        build.scatter(base, x, [places], (0,), combiner),
        build.scatter(base, x, [places], (0,)),
    ]
    for node, expected in zip(nodes, interpret(nodes)):
        np.testing.assert_array_equal(read(node, XLA), expected)


@pytest.mark.parametrize("rows", [1, 3, 8, 9])
def test_no_shard_is_taken_for_the_whole(rows):
    """With these few rows some shards are short or empty, and their padding must never count."""

    def program(xp, x):
        values = [xp.sum(x, axis=0, keepdims=True) + 100, xp.mean(x, axis=0), xp.prod(x, axis=0)]
        values += [xp.max(x), xp.min(-x), xp.argmax(x), xp.all(x < 0), xp.mean(x[rows // 2 :])]
        values += [xp.cumulative_sum(x, axis=0), xp.sort(x, axis=0), x[::-1], x.T @ x]
        return [*values, xp.var(x, axis=0), xp.prod(x + 1j)]

    array = -1.0 - np.random.default_rng(rows).permutation(rows * 2).reshape(rows, 2)
    found = program(ty, ty.shard(array, LINE, ("data", None)))
    ty.eval(found)
    for place, (ours, theirs) in enumerate(zip(found, program(np, array))):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-14, err_msg=str(place))


def test_nan_wins_a_maximum_on_whichever_device_it_is():
    array = np.where(np.eye(8, 9), np.nan, np.arange(8.0)[:, None]).astype(np.float32)
    x = ty.shard(array, LINE, ("data", None))
    for name in ("max", "min", "argmax"):
        np.testing.assert_array_equal(getattr(x, name)(0).numpy(), getattr(array, name)(0))


def test_users_combiners_work_across_shards():
    array = np.random.default_rng(0).integers(0, 1 << 40, 10)
    x = ty.shard(array, LINE, ("data",))
    assert ty.reduce(x, 0, lambda a, b: a ^ b).item() == np.bitwise_xor.reduce(array)
    both = ty.reduce((x, x), (0, 0), lambda a, b: (a[0] | b[0], a[1] + b[1]))
    assert [each.item() for each in both] == [np.bitwise_or.reduce(array), array.sum()]


def test_the_last_write_to_a_place_wins_across_shards():
    places, expected = np.arange(64) * 7 % 5, np.zeros(6, np.int64)
    x = ty.shard(expected, LINE, ("data",))
    x[ty.shard(places, LINE, ("data",))] = ty.shard(np.arange(64), LINE, ("data",))
    expected[places] = np.arange(64)
    assert x.tolist() == expected.tolist()


def test_a_scatter_whose_indices_are_split_unevenly():
    places = ty.shard(np.array([0, 5, 2, 2, 1]), LINE, ("data",))
    table = ty.shard(np.zeros((6, 2)), LINE, (None, None))
    assert ty.grad(lambda x: x[places].sum())(table)[:, 0].tolist() == [1, 1, 2, 0, 0, 1]
    table[places] = ty.shard(np.arange(10.0).reshape(5, 2), LINE, ("data", None))
    assert table[:, 0].tolist() == [0, 8, 6, 0, 0, 2]


@pytest.mark.parametrize("count", [3, 5])
def test_the_padding_of_a_scatter_lands_nowhere(count):
    def written(xp, x, values):
        x[:, (xp.arange(count) * 7 + 1) % 4] = values
        return x

    x, values = np.arange(16).reshape(4, 4), 100 + np.arange(4 * count).reshape(4, count)
    assert written(ty, split(x), split(values)).tolist() == written(np, x, values).tolist()
