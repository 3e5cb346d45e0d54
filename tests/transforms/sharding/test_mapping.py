import numpy as np
import pytest

import tarry as ty
from tarry import nn
from tests.support.meshes import GRID, LINE, collectives

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]

A, B = (np.random.default_rng(0).normal(size=shape) for shape in [(4, 6), (6, 8)])
each_mode = pytest.mark.parametrize("transform", [lambda function: function, ty.compile])


def product(a, b):
    assert (a.shape, b.shape) == ((2, 3), (3, 8))
    return ty.all_reduce(a @ b, "model")


matmul = ty.shard_map(product, GRID, [("data", "model"), ("model", None)], ("data", None))


@each_mode
def test_a_product_in_blocks(transform):
    result = transform(matmul)(A, B)
    np.testing.assert_allclose(result.numpy(), A @ B)
    assert result.sharding == ty.Sharding(GRID, ("data", None))


def test_the_only_collectives_are_those_written():
    a, b = ty.shard(A, GRID, ("data", "model")), ty.shard(B, GRID, ("model", None))
    assert collectives(matmul(a, b)) == {"all-reduce": 1}
    assert not collectives(ty.shard_map(ty.sort, GRID, [("data", "model")], ("data", "model"))(a))


@pytest.mark.parametrize("dtype", [ty.int4, ty.uint64, ty.bfloat16, ty.float64], ids=repr)
def test_collectives(dtype):
    def body(x):
        reductions = [ty.all_reduce(x, op=op) for op in ("sum", "max", "min")]
        return *reductions, ty.all_gather(x, ("model", "data")), ty.shard_index("model")[None]

    split = [("data", "model")]
    x = ty.asarray([1, 2, 3, 0]).astype(dtype)
    results = ty.shard_map(body, GRID, [split], [None] * 4 + [split])(x)
    ty.eval(results)
    assert [each.tolist() for each in results] == [[6], [3], [0], [1, 3, 2, 0], [0, 1, 0, 1]]
    assert [each.dtype for each in results[:4]] == [dtype] * 4


def test_nan_wins_an_all_reduce():
    top = ty.shard_map(lambda x: ty.all_reduce(x, op="max"), LINE, [("data", None)], None)
    assert np.isnan(top(np.where(np.eye(4), np.nan, 1)).numpy()).all()


@each_mode
def test_gradients_match_those_of_the_whole_program(transform):
    def body(a, b):
        row = ty.all_gather(ty.tanh(a), "model", axis=1) @ b
        return ty.all_reduce(row**2, "data", "max") + ty.all_reduce(row, "data", "mean")

    def whole(a, b):
        rows = (ty.tanh(a) @ b).reshape(2, 2, 8)
        return (rows**2).max(0) + rows.mean(0)

    def derivatives(function):
        first = ty.grad(lambda a, b: ty.sin(function(a, b)).sum(), (0, 1))
        second = ty.grad(lambda a, b: (first(a, b)[0] ** 2).sum(), 1)
        return lambda a, b: (*first(a, b), second(a, b))

    mapped = ty.shard_map(body, GRID, [("data", "model"), None], None)
    found = transform(derivatives(mapped))(A, B)
    ty.eval(found)
    with ty.options(device="reference"):
        for ours, theirs in zip(found, derivatives(whole)(A, B), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-10)


def test_a_gradient_inside_is_that_of_all_the_devices_results_added_up():
    def gradient(loss):
        return ty.shard_map(ty.grad(loss), LINE, [("data",)], ("data",))(np.arange(4.0)).tolist()

    assert gradient(lambda x: (x * x).sum()) == [0, 2, 4, 6]
    assert gradient(lambda x: ty.all_reduce((x * x).sum())) == [0, 8, 16, 24]


def test_each_result_in_a_dict_has_its_spec_and_an_array_is_a_part_too():
    def body(x):
        return {"total": ty.all_reduce(x.sum()), "ones": np.ones(1)}

    mapped = ty.shard_map(body, LINE, [("data",)], {"ones": ("data",), "total": ()})
    found = mapped(np.arange(4))
    assert (found["total"].item(), found["ones"].tolist()) == (6, [1] * 4)
    with pytest.raises(ty.ArgumentError, match="pass 'x' by position"):
        mapped(x=np.arange(4))
    with pytest.raises(ty.ArgumentError, match=r"the keys \['sum'\], and the result has"):
        ty.shard_map(body, LINE, [("data",)], {"sum": ()})(np.arange(4))


def test_a_modules_gradient_from_outside_and_from_inside():
    layer, x = nn.Linear(6, 2), ty.asarray(A, ty.float32)

    def loss(layer, x):
        return (layer(x) ** 2).mean()

    def averaged(x):
        return {k: ty.all_reduce(g, op="mean") for k, g in ty.grad(loss)(layer, x).items()}

    specs = [None, ("data", None)]
    mapped = ty.shard_map(lambda *both: ty.all_reduce(loss(*both), op="mean"), LINE, specs, ())
    expected = ty.grad(loss)(layer, x)
    for found in (ty.grad(mapped)(layer, x), ty.shard_map(averaged, LINE, specs[1:], None)(x)):
        for name, gradient in expected.items():
            np.testing.assert_allclose(found[name].numpy(), gradient.numpy(), rtol=1e-5)
    with pytest.raises(ty.TraceError, match="pass it, or its module"):
        ty.grad(lambda layer: ty.shard_map(layer, LINE, specs[1:], specs[1])(x).sum())(layer)


def test_values_of_shards_outlive_an_evaluation_before_the_backward_pass():
    def loss(x):
        y = ty.shard_map(ty.exp, LINE, [("data",)], ("data",))(x)
        assert y.sum().item() > 0
        return y.sum()

    np.testing.assert_allclose(ty.grad(loss)(B[0]).numpy(), np.exp(B[0]))


def test_a_bad_index_on_one_device_is_an_error():
    look_up = ty.shard_map(lambda x, at: x[at], LINE, [("data",)] * 2, ("data",))
    assert look_up(np.arange(8), np.array([0, 1, -1, 0])).tolist() == [0, 3, 5, 6]
    with pytest.raises(IndexError, match="index 2 is out of bounds for axis 0 with size 2"):
        look_up(np.arange(8), np.array([0, 1, 2, 0])).tolist()


def test_sizes_may_vary():
    total = ty.shard_map(lambda x: ty.all_reduce(x.mean()), LINE, [("data",)], ())
    fast = ty.compile(total)
    for count in (4, 8, 12, 16):
        assert fast(ty.ones(count)).item() == total(ty.ones(count)).item() == 4
    with pytest.raises(ty.ShapeError, match="does not divide by 4"):
        fast(ty.ones(6))


@each_mode
def test_a_write_to_the_outside_is_refused_and_undone(transform):
    total = ty.zeros(2)

    def body(x):
        total[...] += x

    with pytest.raises(ty.TraceError, match="into a tensor from outside"):
        transform(ty.shard_map(body, LINE, [("data",)], None))(ty.ones(8))
    assert total.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.sum() + 100, "may differ along the mesh's axis 'data'"),
        (lambda x: ty.all_reduce(x, "data"), "may differ along the mesh's axis 'model'"),
        (lambda x: ty.all_reduce(x) + ty.shard_index("data"), "may differ"),
        (lambda x: x.sum().item(), "differs from one device to the next"),
        (lambda x: ty.all_reduce(ty.linalg.inv(x)), "to the host"),
        (lambda x: x.__iadd__(1), "cannot write to an argument"),
        (lambda x: ty.unshard(x), "inside a function for ty.shard_map"),
        (lambda x: ty.all_reduce(x, op="prod"), "op must be"),
        (lambda x: ty.all_gather(x, "batch"), "has no axis 'batch'"),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(ty.TarryError, match=message):
        ty.shard_map(body, GRID, [("data", "model")], None)(ty.ones((4, 4)))


def test_a_compiled_function_inside_follows_the_mesh_of_each_call():
    total, both = ty.compile(lambda x: ty.all_reduce(x.sum(), "data")[None]), [("data", "model")]
    assert ty.shard_map(total, LINE, [("data",)], None)(np.arange(8)).tolist() == [28]
    assert ty.shard_map(total, GRID, [both], both)(np.arange(8)).tolist() == [10, 18, 10, 18]


def test_a_value_that_leaks_from_one_call_is_refused_by_the_next():
    kept = []
    ty.shard_map(lambda x: kept.append(x * 2) or x, LINE, [("data",)], ("data",))(np.arange(8))
    for function, arguments in [(lambda: kept[0] + 0, []), (lambda x: x, kept)]:
        with pytest.raises(ty.TraceError, match="from an earlier call"):
            ty.shard_map(function, LINE, [None] * len(arguments), None)(*arguments)
