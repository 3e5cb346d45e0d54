from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tarry as ty
from tarry import nn, optim
from tests.support.meshes import GRID, LINE, collectives

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("on_xla")]

SPECS = [(None, None), ("data", "model"), (None, "data"), (("model", "data"), None)]
each_mode = pytest.mark.parametrize("transform", [lambda function: function, ty.compile])


def assert_holds(x, array, sharding):
    assert x.sharding == sharding
    assert [shard.device for shard in x.local_shards] == list(range(sharding.mesh.size))
    for data, index, device, _ in x.local_shards:
        assert index == sharding.index(device, array.shape)
        np.testing.assert_array_equal(data, array[index], strict=True)
    np.testing.assert_array_equal(x.numpy(), array, strict=True)


@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("shape", [(8, 4), (5, 3), (1, 1), (0, 4)])
def test_data_and_pending_values_land_on_the_same_devices(spec, shape):
    array, sharding = np.arange(np.prod(shape)).reshape(shape), ty.Sharding(GRID, spec)
    assert_holds(ty.shard(array, GRID, spec), array, sharding)
    assert_holds(ty.shard(ty.asarray(array - 1) + 1, GRID, spec).eval(), array, sharding)


@pytest.mark.parametrize("dtype", [ty.bool, ty.int4, ty.uint64, ty.float8, ty.complex128], ids=repr)
def test_any_dtype(dtype):
    array = np.arange(7).astype(dtype.numpy)
    assert_holds(ty.shard(array, LINE, ["data"]), array, ty.Sharding(LINE, ["data"]))


def test_a_copy_keeps_its_names_and_narrow_storage():
    x = ty.Tensor(np.ones((4, 2), "f"), device="cpu", axis_names=("batch", None))
    y = ty.shard(x.stored_as(ty.bfloat16), LINE, ("data", None))
    y += 1
    assert (y.axis_names, y.storage_dtype, str(y.device)) == (x.axis_names, ty.bfloat16, "xla")
    assert y.local_shards[0].data.dtype == np.float32 and x.tolist() == [[1, 1]] * 4


def test_results_and_views_say_how_they_are_sharded():
    array = np.arange(40.0).reshape(8, 5)
    x = ty.shard(array, GRID, ("data", "model"))
    assert_holds(x * 2, array * 2, x.sharding)
    assert_holds(x.T, array.T, ty.Sharding(GRID, ("model", "data")))
    assert x.sum(1).sharding.spec == ("data",)
    line = ty.shard(array, LINE, ("data", None))
    for view in (line[:, 1], line[2:], line.reshape(2, 4, 5), line.reshape(2, 4, 5) + 0):
        assert_holds(view, view.numpy(), view.sharding)
    unrelated = ty.ones(4) * 2
    ty.eval(unrelated, x + 1)
    assert unrelated.sharding is None


@each_mode
@pytest.mark.parametrize("rows", [8, 5])
def test_a_sharding_survives_writes(transform, rows):
    def write(x, other):
        x[...] = 3
        x[1:3] += other[:2]
        x[[0, 4]] *= 2

    expected, other = np.zeros((rows, 4)), np.arange(16.0).reshape(4, 4)
    x, across = ty.shard(expected, GRID, ("data", None)), ty.shard(other, GRID, (None, "model"))
    write(expected, other)
    transform(write)(x, across)
    assert_holds(x.eval(), expected, ty.Sharding(GRID, ("data", None)))
    transform(lambda x: x.reshape(-1).__setitem__(..., 1))(x)
    transform(lambda flat: flat.__iadd__(1))(x.reshape(-1))
    assert_holds(x.eval(), expected * 0 + 2, ty.Sharding(GRID, ("data", None)))


def test_a_module_is_sharded_in_place_and_loads_into_its_shards():
    layer = nn.Linear(4, 8)
    saved = layer.state_dict()
    layer.weight[...] = ty.shard(layer.weight * 0, LINE, ("data", None))
    layer.load_state_dict(saved)
    assert_holds(layer.weight.eval(), saved["weight"].numpy(), ty.Sharding(LINE, ("data", None)))


def test_resharding_and_unsharding():
    array, pair = np.arange(12).reshape(6, 2), ty.Mesh({"half": 2})
    x = ty.shard(array, LINE, ("data", None))
    for mesh, spec in [(GRID, ("model", "data")), (pair, ("half", None)), (LINE, (None, "data"))]:
        x = ty.shard(x, mesh, spec)
        assert_holds(x, array, ty.Sharding(mesh, spec))
    for whole in (ty.unshard(x), ty.unshard(x + 0) * 1, ty.compile(ty.unshard)(x)):
        assert whole.sharding is None and whole.local_shards[0].data.tolist() == array.tolist()
        assert (ty.shard(array, pair, ("half", None)) + whole).tolist() == (array * 2).tolist()


def test_meshes_of_different_sizes_can_be_evaluated_together_but_not_mixed():
    four = ty.shard(np.arange(4), LINE, ("data",))
    two = ty.shard(np.arange(4), ty.Mesh({"half": 2}), ("half",))
    results = [four + 1, two + 1, four + two]
    ty.eval(results)
    assert [each.sharding.mesh.size for each in results[:2]] == [4, 2]
    with pytest.raises(ty.DeviceError, match="one set of devices"):
        results[2].tolist()
    assert (four + ty.shard(np.arange(4), GRID, ("model",))).tolist() == [0, 2, 4, 6]


def test_a_constraint_steers_the_partitioner():
    x = ty.shard(np.ones((8, 8), "f"), LINE, ("data", None))
    assert not collectives(ty.exp(x))
    assert collectives(ty.shard(ty.exp(x), LINE, (None, None))) == {"all-gather": 1}
    assert collectives(x.sum(0)) == {"all-reduce": 1}


def test_one_trace_serves_every_sharding_and_size():
    fast = ty.compile(lambda x: ty.shard(x * 2, GRID, (None, "model")))
    for rows, spec in zip((4, 5, 6, 7), SPECS):
        array, before = np.arange(rows * 4).reshape(rows, 4), ty.metrics()
        assert_holds(
            fast(ty.shard(array, GRID, spec)), array * 2, ty.Sharding(GRID, (None, "model"))
        )
    assert (ty.metrics() - before).traces == 0
    assert fast(ty.asarray(array, device="cpu")).tolist() == (array * 2).tolist()


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_gradients_pass_through(device):
    def loss(x):
        return ty.unshard(ty.shard(x, LINE, ("data",)) ** 3).sum()

    x = ty.arange(5.0, device=device)
    gradient = ty.grad(loss)(x)
    assert gradient.device is x.device and (gradient + x).tolist() == [0, 4, 14, 30, 52]
    assert ty.grad(lambda x: ty.grad(loss)(x).sum())(x).tolist() == [0, 6, 12, 18, 24]


def test_a_gradient_on_the_cpu_is_updated_in_place_and_leaves_its_copies_alone():
    gradient = ty.grad(lambda x: ty.shard(x, LINE, ("data",)).sum())(ty.ones(4, device="cpu"))
    copy = gradient.to_device("reference")
    gradient += 1
    assert (np.from_dlpack(gradient).tolist(), copy.tolist()) == ([2] * 4, [1] * 4)


@each_mode
def test_training_follows_one_device_and_the_state_follows_the_weights(transform):
    def losses(place):
        ty.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
        for layer, spec in [(model[0], ("model", None)), (model[2], (None, "model"))]:
            layer.weight = place(layer.weight, spec)
        optimizer = optim.AdamW(model, lr=0.05)

        @transform
        def step(x, labels):
            loss, grads = ty.value_and_grad(lambda m: nn.cross_entropy(m(x), labels))(model)
            optimizer.step(grads)
            return loss

        x, labels = np.sin(np.arange(28, dtype="f")).reshape(7, 4), np.arange(7) % 3
        batch = place(ty.asarray(x), ("data", None)), place(ty.asarray(labels), ("data",))
        return [step(*batch).item() for _ in range(4)], model, optimizer

    with ty.options(device="reference"):
        expected, _, _ = losses(lambda x, spec: x)
    found, model, optimizer = losses(lambda x, spec: ty.shard(x, GRID, spec))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    for x in (model[0].weight, *optimizer.state_dict()["groups"][0]["state"]["0.weight"].values()):
        assert x.sharding.spec == ("model", None)


def test_random_numbers_do_not_depend_on_the_sharding():
    ty.random.seed(1)
    found = ty.shard(ty.random.uniform(size=9), LINE, ("data",)).tolist()
    ty.random.seed(1)
    assert found == ty.random.uniform(size=9, device="reference").tolist()


def test_saving(tmp_path):
    x = ty.shard(np.arange(5.0), LINE, ("data",))
    ty.save(tmp_path / "x.safetensors", {"x": x})
    assert ty.load(tmp_path / "x.safetensors")["x"].tolist() == x.tolist()
    placing = ty.compile(lambda x: ty.shard(x, LINE, ["data"]), args=[ty.InputInfo((4,), ty.int64)])
    with pytest.raises(ty.TraceError, match="cannot save a function that shards"):
        placing.save(tmp_path / "placing.safetensors")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ty.shard(x, LINE, ("data",)), "one entry for each axis of float32"),
        (lambda x: ty.shard(x, LINE, (None, "data"), minibatch=True), "first axis must be split"),
        (lambda x: ty.compile(lambda y: y.sharding)(x), "inside a compiled function"),
        (lambda x: ty.shard(x, LINE, (None, None)) + ty.ones(2, device="cpu"), "to_device"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ty.TarryError, match=message):
        call(ty.ones((4, 2)))


def test_a_mesh_can_be_an_argument_and_threads_can_share_one():
    fast = ty.compile(lambda x, mesh: ty.shard(x, mesh, ("data",)).sum())
    with ThreadPoolExecutor(3) as pool:
        totals = pool.map(lambda k: fast(ty.full(8, k, device="xla"), LINE).item(), range(30))
    assert list(totals) == list(range(0, 240, 8))


def test_one_program_mixes_meshes_of_one_size():
    array = np.arange(16.0).reshape(4, 4)
    line, grid = ty.shard(array, LINE, ("data", None)), ty.shard(array, GRID, ("data", "model"))
    results = [line + grid, grid + 1, line @ grid]
    ty.eval(results)
    for found, expected in zip(results, [array * 2, array + 1, array @ array]):
        assert_holds(found, expected, found.sharding)
